"""The CPU backend: the kernels of the best SIMD level that this processor runs."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from cylos._core.arrays.conversion import Array
from cylos._core.declarations.formula import Formula
from cylos._core.plan import Fault, Plan, Stage
from cylos._threads import get_num_threads
from cylos.cpu._bytecode import bytecode_for
from cylos.cpu._compiled import runtime
from cylos.cpu._contention import account_for


def _choose_level(supported: list[str], requested: str) -> str:
    if not requested:
        return supported[-1]
    if requested not in supported:
        raise ImportError(
            f"CYLOS_SIMD is {requested!r}, expected a level that this processor supports: "
            + ", ".join(supported)
        )
    return requested


SIMD_LEVELS = [level for level in runtime.simd_levels() if find_spec(f"cylos._kernels_{level}")]
SIMD_LEVEL = _choose_level(SIMD_LEVELS, os.environ.get("CYLOS_SIMD", ""))
_kernels = import_module(f"cylos._kernels_{SIMD_LEVEL}")

_LEAST_MATRIX = 1024  # elements. A smaller one does not repay a task of its own.


def layout_key(arrays: dict[str, Array]) -> Hashable:
    """Return their dtypes, shapes and strides, or None if one is unaligned or byte-swapped."""
    return _kernels.layout_key(arrays)  # type: ignore[no-any-return]


def has_one_arrangement(plan: Plan) -> bool:
    """Whether `rearranged` leaves the plan alone, however long its axes are."""
    return not isinstance(plan.kernel, Formula) or 1 in (plan.groups, plan.group_size)


def rearranged(plan: Plan) -> Plan:
    """Let a formula follow memory where that runs along kept axes, as in sums down columns."""
    space = plan.space
    if has_one_arrangement(plan) or 0 in (plan.groups, plan.group_size):
        return plan
    strides = [abs(stride) for stride in next(iter(plan.views.values())).all_strides]
    down = min(strides[axis] for axis in space.summed if space.shape[axis] > 1)
    kept = len(space.kept)
    while kept and (0 < strides[(axis := space.kept[kept - 1])] < down or space.shape[axis] == 1):
        kept -= 1
    columns = space.size_of(space.kept[kept:])
    if columns == 1 or columns * plan.group_size < _LEAST_MATRIX:
        return plan
    return replace(plan, space=space._replace(kept=space.kept[:kept], inner=space.kept[kept:]))


def launcher(plan: Plan) -> Any:
    return _kernels.Launcher(plan, bytecode_for(plan), get_num_threads, account_for)


def launch(
    stages: list[Stage], addresses: dict[str, Any], options: Mapping[str, float], *_: object
) -> Fault | None:
    """It needs nothing of the caller's, and returns a fault at once, since that costs no wait."""
    for plan, run, check in stages:
        if found := run(addresses, options, check):
            return Fault(plan, *found)
    return None


def has_fast_products() -> bool:
    """Whether `multiply_matrices` may be called, and is faster than PyTorch's own product."""
    return bool(_kernels.HAS_FAST_PRODUCTS)


def multiply_matrices(a: Array, b: Array, out: Array, accumulates: bool, threads: int) -> None:
    """Write a @ b to a float32 `out`, or add it. Its rows or its columns must be dense."""
    if out.strides[1] != out.itemsize and out.shape[1] > 1:
        a, b, out = b.T, a.T, out.T
    _kernels.multiply_matrices(a, b, out, accumulates, threads)
