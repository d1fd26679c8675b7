"""From a plan to its launches: those of the kernel's driver, and one to finish their sums."""

from cylos._core.declarations.formula import Formula
from cylos._core.plan import Plan
from cylos.gpu._drivers import in_strips
from cylos.gpu._grid import Launch, Limits, c_type_of
from cylos.gpu._source import CudaKernel

ADD_PIECES = CudaKernel(None, (), "add_pieces(job)", "double")


def launches_for(plan: Plan, limits: Limits) -> list[Launch]:
    """Return the launches in order."""
    if plan.groups == 0:
        return []
    launches: list[Launch] = (plan.kernel.gpu or _elementwise)(plan, limits)
    for launch in launches:
        if launch.piece_sum_bytes:
            return [*launches, Launch(ADD_PIECES, plan.groups, limits.block, launch.fields)]
    return launches


def _elementwise(plan: Plan, limits: Limits) -> list[Launch]:
    assert isinstance(plan.kernel, Formula)
    terms = f"[](Options options, Arguments x) {{ return formula_{plan.kernel.name}(options, x); }}"
    kernel = CudaKernel(
        plan.kernel,
        ("math/rough", "elementwise/strips", "elementwise/driver"),
        f"elementwise(job, {terms})",
        c_type_of(plan, plan.operands.get("argument_0")),
        bounds=(max(limits.block, Limits.block), 1),
    )
    return in_strips(plan, limits, kernel)
