"""From a plan to kernel launches: which kernel, and how its work is divided among threads.

Every choice depends on the plan and the device model alone, so results repeat bit for bit.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cylos._declarations.formula import GRAD_ROLES, Formula
from cylos._declarations.kernel import COMMON_ROLES
from cylos._planning.plan import Operand, Plan, Space
from cylos.gpu._source import MOST_THREADS, CudaKernel

WARP = 32
PACK_BYTES = 16
REDUCTION_BYTES = 256  # of shared memory
_C_TYPES = {"float16": "__half", "bfloat16": "__nv_bfloat16", "float32": "float"}
_PLAIN_ROLES = {"argument_0", "argument_1", "grad_0", "value", "grad_output", "denominator"}
_LONG_FORMULA = 64  # operations
_GOALS = {
    "softmax": "SOFTMAX",
    "logsumexp": "SOFTMAX",
    "log_softmax": "LOG_SOFTMAX",
    "cross_entropy_of_ids": "IDS",
    "adjusted_cross_entropy_of_ids": "ADJUSTED_IDS",
    "cross_entropy_of_probabilities": "PROBABILITIES",
}
_MEASURE, _MERGE, _DIFFERENTIATE = range(3)


@dataclass(frozen=True)
class Limits:
    """The thresholds between regimes. Tests lower them, so that small inputs reach each one."""

    block: int = 256
    wide_block: int = MOST_THREADS  # for rows of more than packs_per_thread * block packs
    most_blocks: int = 8192
    packs_per_thread: int = 8  # the part of a row, or of a range, that is worth one thread
    busy_threads: int = 2**17  # with fewer at work than this, rows are split
    shortest_segment: int = 1024  # classes, for a single thread; a block takes 8 times as many
    most_segments: int = 128
    shared_bytes: int = 2**20  # at most, whatever the device allows
    most_list_blocks: int = 512


class Launch(NamedTuple):
    kernel: CudaKernel
    grid: int
    block: int
    fields: dict[str, int]  # of the Job
    shared_bytes: int = REDUCTION_BYTES
    scratch_bytes: int = 0

    def with_fields(self, **fields: int) -> "Launch":
        return self._replace(fields=self.fields | fields)


def launches_for(plan: Plan, limits: Limits) -> list[Launch]:
    """Return the launches in order."""
    if plan.groups == 0:
        return []
    match plan.kernel.name:
        case _ if isinstance(plan.kernel, Formula):
            launches = [_elementwise(plan, plan.kernel, limits)]
        case "addcmul" | "addcdiv":
            launches = [_arithmetic(plan, limits)]
        case "multilabel_margin" | "listed_classes":
            launches = [_lists(plan, limits)]
        case "label_weights":
            kernel = _over_rows(plan, (), f"label_weights<{_c_type(plan, None)}>(job)")
            launches = [_distribute(plan, kernel, 1, limits.block, limits.packs_per_thread, limits)]
        case "nll" | "multi_margin" | "softmax_backward":
            launches = [_one_pass(plan, limits)]
        case _:
            launches = _over_classes(plan, limits)
    for launch in launches:
        if launch.fields["sums"] and launch.fields["pieces"] > 1:
            second_stage = CudaKernel(COMMON_ROLES, (), "add_pieces(job)")
            return [*launches, Launch(second_stage, plan.groups, limits.block, launch.fields)]
    return launches


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two_from(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _c_type(plan: Plan, operand: Operand | None) -> str:
    """Return the type that a kernel is specialised on. Integers are read as doubles."""
    return "double" if plan.is_double else _C_TYPES[operand.dtype.name if operand else "float32"]


def _distribute(
    plan: Plan, kernel: CudaKernel, per_item: int, block: int, items: int, limits: Limits
) -> Launch:
    """Cut the plan's items into ranges and pieces, so that each thread meets about `items`."""
    ranges, size = (1, plan.groups) if plan.group_size == 1 else (plan.groups, plan.group_size)
    per_range = max(_ceil_div(size, items), 1) * per_item  # threads, as are the others
    per_piece = _power_of_two_from(per_range) if per_range <= WARP else block
    pieces = max(1, min(_ceil_div(per_range, per_piece), limits.most_blocks // ranges))
    blocks = _ceil_div(ranges * pieces, block // per_piece)
    writes_value = "value" in plan.views
    fields = {"ranges": ranges, "range_size": size, "pieces": pieces, "blocks": blocks}
    fields |= {"threads_per_item": per_item, "threads_per_piece": per_piece}
    fields |= {"writes_value": writes_value, "sums": writes_value and plan.group_size != 1}
    return Launch(kernel, min(blocks, limits.most_blocks), block, fields)


def _in_strips(plan: Plan, kernel: CudaKernel, operand: Operand | None, limits: Limits) -> Launch:
    pack = PACK_BYTES // operand.dtype.itemsize if operand else 1
    return _distribute(plan, kernel, 1, limits.block, pack * limits.packs_per_thread // 2, limits)


def _variant_for(plan: Plan) -> str:
    """Return the lightest of the elementwise driver's variants that serves the plan."""
    operands, third = plan.operands, plan.operands.get("argument_2")
    if plan.summed_grad or operands.keys() & GRAD_ROLES[1:] or (third and third.bounds):
        return "GENERAL"
    is_plain = _PLAIN_ROLES.issuperset(operands)
    if plan.group_size == 1:  # every element has a scale of its own, unless they are all alike
        scales = [operands[role] for role in ("grad_output", "denominator") if role in operands]
        is_plain &= not any(stride for scale in scales for _, stride in scale.axes)
    return "PLAIN" if is_plain else "WEIGHTED"


def _elementwise(plan: Plan, formula: Formula[...], limits: Limits) -> Launch:
    first, variant = plan.operands.get("argument_0"), _variant_for(plan)
    c_type = _c_type(plan, first)
    terms = f"[](const Job& job, auto x) {{ return formula_{formula.name}(job, x); }}"
    call = f"elementwise<{c_type}, {variant}>(job, {terms})"
    # More resident threads keep more loads in flight, but leave each fewer registers.
    is_long = len(formula.trace().steps) > _LONG_FORMULA
    blocks = 1 if is_long and variant == "GENERAL" else 2
    if variant == "PLAIN":
        blocks = {"float": 3 if is_long else 4, "double": 2}.get(c_type, 3)
    bounds = Limits.block, blocks
    kernel = CudaKernel(formula.roles, ("elementwise/driver",), call, bounds, formula)
    return _in_strips(plan, kernel, first, limits)


def _arithmetic(plan: Plan, limits: Limits) -> Launch:
    result, divides = plan.operands["result"], str(plan.kernel.name == "addcdiv").lower()
    if result.dtype.kind in "iu":
        call = "combine_integers(job)"
    elif result.dtype.kind == "c":
        call = f"combine_complexes<{_c_type(plan, None)}, {divides}>(job)"
    else:
        call = f"combine_reals<{_c_type(plan, result)}, {divides}>(job)"
    kernel = CudaKernel(plan.kernel.roles, ("elementwise/arithmetic",), call)
    return _in_strips(plan, kernel, result, limits)


def _over_rows(plan: Plan, files: tuple[str, ...], call: str) -> CudaKernel:
    return CudaKernel(plan.kernel.roles, ("rows/rows", *files), call)


def _threads_for_rows(plan: Plan, input: Operand, limits: Limits) -> tuple[int, int]:
    """Return the threads for each row, and for each block."""
    rows_in_a_run, row_stride = input.axes[0]
    if abs(row_stride) < abs(input.class_stride) and rows_in_a_run >= WARP // 4:
        return 1, limits.block  # strided classes: neighbouring threads take neighbouring rows
    packs = _ceil_div(plan.classes * input.dtype.itemsize, PACK_BYTES)
    per_row = _power_of_two_from(_ceil_div(packs, limits.packs_per_thread))
    if per_row <= WARP:
        return per_row, limits.block  # few classes, which are read again from the L1 cache
    block = min(per_row, limits.wide_block)
    return block, block


def _one_pass(plan: Plan, limits: Limits) -> Launch:
    name, input = plan.kernel.name, plan.operands["input"]
    per_row, block = _threads_for_rows(plan, input, limits)
    if name == "nll" and not plan.has_derivatives:
        per_row, block = 1, limits.block  # only the label's score is read
    kernel = _over_rows(plan, (f"labelled/{name}",), f"{name}<{_c_type(plan, input)}>(job)")
    return _distribute(plan, kernel, per_row, block, 1, limits)


def _most_threads(plan: Plan) -> int:
    """Two gradients in float64 need more registers than a full block leaves to each thread."""
    return MOST_THREADS // 2 if plan.is_double and "target_grad" in plan.views else MOST_THREADS


def _over_classes(plan: Plan, limits: Limits) -> list[Launch]:
    input, rows = plan.operands["input"], plan.groups * plan.group_size
    limits = replace(limits, wide_block=min(limits.wide_block, _most_threads(plan)))
    per_row, block = _threads_for_rows(plan, input, limits)
    shortest = limits.shortest_segment * (1 if per_row == 1 else 8)
    wanted = limits.busy_threads // max(rows * per_row, 1)
    segments = max(1, min(wanted, plan.classes // shortest, limits.most_segments))
    size = _ceil_div(plan.classes, segments)
    segments = _ceil_div(plan.classes, size)
    # A block keeps as much of its row on chip as fits, and reads the rest again from L2.
    packs = _ceil_div(size * input.dtype.itemsize, PACK_BYTES * block)
    room = (limits.shared_bytes - REDUCTION_BYTES) // (PACK_BYTES * block)
    cached = min(packs, room) if per_row > WARP else 0
    shared_bytes = REDUCTION_BYTES + cached * PACK_BYTES * block

    kernel = _class_kernel(plan, is_split=segments > 1 and rows > 0)
    if segments == 1 or rows == 0:
        launch = _distribute(plan, kernel, per_row, block, 1, limits)
        return [launch.with_fields(cached_packs=cached)._replace(shared_bytes=shared_bytes)]

    every_segment = Space((rows * segments,), kept=(0,))
    by_segment = _distribute(replace(plan, space=every_segment), kernel, per_row, block, 1, limits)
    by_segment = by_segment.with_fields(writes_value=False)
    rounds = [
        by_segment.with_fields(round=_MEASURE, cached_packs=cached)._replace(
            shared_bytes=shared_bytes
        ),
        _distribute(plan, kernel, 1, limits.block, 1, limits).with_fields(round=_MERGE),
        *[by_segment.with_fields(round=_DIFFERENTIATE)] * plan.has_derivatives,
    ]
    scratch_bytes = rows * segments * 4 * (8 if plan.is_double else 4)
    return [
        launch.with_fields(segments=segments, segment_size=size)._replace(
            scratch_bytes=scratch_bytes
        )
        for launch in rounds
    ]


def _class_kernel(plan: Plan, is_split: bool) -> CudaKernel:
    c_type, goal = _c_type(plan, plan.operands["input"]), _GOALS[plan.kernel.name]
    if goal == "IDS" and "hessian" in plan.views:
        goal = "ADJUSTED_IDS"
    elif "target_grad" in plan.views:
        goal = "LEARNED_PROBABILITIES"
    call = f"{'split' if is_split else 'whole'}_rows<{c_type}, {goal}>(job)"
    # With two blocks to a multiprocessor, one loads its row while the other computes.
    is_light = goal in ("SOFTMAX", "LOG_SOFTMAX", "IDS") and c_type != "double" and not is_split
    kernel = _over_rows(plan, ("cross_entropy/cross_entropy",), call)
    return kernel._replace(bounds=(_most_threads(plan), 2 if is_light else 1))


def _lists(plan: Plan, limits: Limits) -> Launch:
    call = "listed_classes(job)"
    if plan.kernel.name == "multilabel_margin":
        call = f"multilabel_margin<{_c_type(plan, plan.operands['input'])}>(job)"
    kernel = _over_rows(plan, ("multilabel/multilabel",), call)
    block = min(max(_power_of_two_from(plan.classes // 4), WARP), limits.block)
    launch = _distribute(plan, kernel, block, block, 1, limits)
    size = PACK_BYTES * plan.classes  # a score and two counts for each class
    if REDUCTION_BYTES + size <= limits.shared_bytes:
        return launch._replace(shared_bytes=REDUCTION_BYTES + size)
    grid = min(launch.grid, limits.most_list_blocks)
    return launch.with_fields(scratch_per_block=size)._replace(grid=grid, scratch_bytes=grid * size)
