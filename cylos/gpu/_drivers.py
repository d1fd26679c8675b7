"""The usual ways to divide a plan's work among a GPU's threads, for kernels to declare.

A kernel's `gpu` takes a plan and the device's limits, and returns the launches in order.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from cylos._core.plan import Operand, Plan, Space
from cylos.gpu._grid import (
    PACK_BYTES,
    WARP,
    Launch,
    Limits,
    c_type_of,
    ceil_div,
    distribute,
    pack_size,
    power_of_two_from,
)
from cylos.gpu._source import MOST_STATISTICS, REDUCTION_BYTES, CudaKernel

_PACKS_IN_A_LINE = 8

Driver = Callable[[Plan, Limits], list[Launch]]


class RowOperator(NamedTuple):
    """What softmax/driver.cuh runs on each row, and what its launches must allow for."""

    files: tuple[str, ...]
    row: str  # its type in C++, which may have a field for whether rows overflow shared memory
    c_type: str
    has_output: bool  # of the input's shape
    is_light: bool  # its loops read the input alone, and need few registers
    stages: int = 1
    kept_arrays: int = 1
    inlined: tuple[str, ...] = ()


def in_strips(plan: Plan, limits: Limits, kernel: CudaKernel, c_type: str) -> list[Launch]:
    """Give each thread a few packs of elements."""
    pack = pack_size(c_type)
    to_keep_busy = plan.groups * plan.group_size // (pack * limits.busy_threads)
    packs = min(max(to_keep_busy, 1), limits.items_per_thread)
    return [distribute(plan, kernel, 1, limits.block, limits, pack * packs)]


def label_weights(plan: Plan, limits: Limits) -> list[Launch]:
    """Give each thread a few labels."""
    kernel = row_kernel(plan, (), f"label_weights<{c_type_of(plan)}>(job)")
    return [distribute(plan, kernel, 1, limits.block, limits, limits.items_per_thread)]


def by_rows(name: str, inlined: tuple[str, ...] = ()) -> Driver:
    """Return the driver for the function `name<T>(job)` of ops/`name`.cuh. See `share_rows`.

    `inlined` names the functions in Python that it calls.
    """

    def driver(plan: Plan, limits: Limits) -> list[Launch]:
        kernel = row_kernel(plan, (f"ops/{name}",), f"{name}<{leading_type(plan)}>(job)")
        return share_rows(plan, limits, kernel._replace(inlined=inlined))

    return driver


def share_rows(plan: Plan, limits: Limits, kernel: CudaKernel, arrays: int = 1) -> list[Launch]:
    """Give each row from one thread to a block of them, by its length in that many arrays."""
    per_row = min(_threads_for_a_row(plan, limits, leading_type(plan), arrays), limits.wide_block)
    return [distribute(plan, kernel, per_row, _block_for(per_row, limits), limits)]


def block_per_item(plan: Plan, limits: Limits, kernel: CudaKernel, threads: int) -> Launch:
    """Give each item a whole block, of about that many threads."""
    block = min(max(power_of_two_from(threads), WARP), limits.block)
    return distribute(plan, kernel, block, block, limits)


def with_scratch(launch: Launch, bytes_per_block: int, most_blocks: int) -> Launch:
    """Give each block working memory of its own, which limits how many there can be."""
    grid = min(launch.grid, most_blocks)
    launch = launch.with_fields(scratch_per_block=bytes_per_block)
    return launch._replace(grid=grid, scratch_bytes=grid * bytes_per_block)


def over_softmax(plan: Plan, limits: Limits, operator: RowOperator) -> list[Launch]:
    """Keep each row in the shared memory of a block or a cluster, or else split it."""
    rows = plan.groups * plan.group_size
    per_row = _threads_for_a_row(plan, limits, operator.c_type, operator.kept_arrays)
    per_row = min(per_row, limits.wide_block * limits.blocks_per_cluster)
    block, pack = _block_for(per_row, limits), pack_size(operator.c_type)
    packs = ceil_div(plan.classes // pack, per_row)  # of each thread, from each kept array
    room = (limits.shared_bytes - REDUCTION_BYTES) // (PACK_BYTES * block * operator.kept_arrays)
    # What finds no room is read by all three passes, so up to half a row makes two reads in all.
    input = plan.operands["input"]
    may_overflow = operator.is_light and input.dtype.kind not in "iub"
    may_overflow &= input.class_stride * pack == PACK_BYTES == input.dtype.itemsize * pack
    if rows and packs > room * (2 if may_overflow else 1):
        packs = min(room, limits.row_packs_per_thread)
        return _split(plan, operator, min(per_row, block), packs, limits)
    kernel = _softmax_kernel(plan, operator, "whole_rows", block, may_overflow and packs > room)
    kernel = kernel._replace(cluster=ceil_div(per_row, block))
    launch = distribute(plan, kernel, per_row, block, limits)
    return [_keeping(launch, operator, min(packs, room))]


def _split(
    plan: Plan, operator: RowOperator, per_segment: int, packs: int, limits: Limits
) -> list[Launch]:
    rows, block = plan.groups * plan.group_size, _block_for(per_segment, limits)
    size = per_segment * packs * pack_size(operator.c_type)
    segments = ceil_div(plan.classes, size)
    kernel = _softmax_kernel(plan, operator, "split_rows", block)
    every_segment = replace(plan, space=Space((rows * segments,), kept=(0,)))
    by_segment = distribute(every_segment, kernel, per_segment, block, limits)
    by_segment = _keeping(by_segment, operator, packs).with_fields(writes_value=False)
    per_row = min(power_of_two_from(ceil_div(segments, limits.items_per_thread)), block)
    by_row = distribute(plan, kernel, per_row, per_row if per_row > WARP else block, limits)
    rounds = [by_segment, by_row.with_fields(writes_value=False, sums=False)] * operator.stages
    rounds[-1:] = [by_row, *[by_segment] * operator.has_output]
    scratch_bytes = rows * (segments + 1) * MOST_STATISTICS * (8 if plan.is_double else 4)
    return [
        launch.with_fields(round=i, segments=segments, segment_size=size)._replace(
            scratch_bytes=scratch_bytes
        )
        for i, launch in enumerate(rounds)
    ]


def _keeping(launch: Launch, operator: RowOperator, packs: int) -> Launch:
    shared_bytes = REDUCTION_BYTES + packs * operator.kept_arrays * PACK_BYTES * launch.block
    return launch.with_fields(kept_packs=packs)._replace(shared_bytes=shared_bytes)


def _threads_for_a_row(plan: Plan, limits: Limits, c_type: str, arrays: int = 1) -> int:
    """It ignores how many rows there are, so that a new batch size needs no new kernel."""
    input = _leader(plan)
    rows_in_a_run, row_stride = input.axes[0]
    if abs(row_stride) < abs(input.class_stride) and rows_in_a_run >= WARP // 4:
        return 1  # strided classes: neighbouring threads take neighbouring rows
    packs = ceil_div(plan.classes, pack_size(c_type))
    # Each thread repeats the row's set-up, but too few would not fill a cache line together.
    to_fill_a_line = min(ceil_div(packs, 4), _PACKS_IN_A_LINE)
    to_hold = ceil_div(packs * arrays, limits.row_packs_per_thread)
    return power_of_two_from(max(to_fill_a_line, to_hold))


def _block_for(per_row: int, limits: Limits) -> int:
    return limits.block if per_row <= WARP else min(per_row, limits.wide_block)


def leading_type(plan: Plan) -> str:
    """Return the C++ type of the first array."""
    return c_type_of(plan, _leader(plan))


def _leader(plan: Plan) -> Operand:
    return plan.operands["input" if "input" in plan.views else "argument_0"]


def row_kernel(plan: Plan, files: tuple[str, ...], call: str) -> CudaKernel:
    return CudaKernel(plan.kernel, ("rows/parts", "rows/samples", *files), call)


def _softmax_kernel(
    plan: Plan, operator: RowOperator, driver: str, block: int, overflows: bool = False
) -> CudaKernel:
    threads, row = max(block, Limits.block), operator.row.format(overflows=str(overflows).lower())
    # With several blocks to a multiprocessor, one loads its row while the others compute.
    resident = 768 if operator.is_light and not (plan.is_double or overflows) else 512
    if plan.is_double and not operator.is_light:
        resident = threads
    files = "softmax/statistics", "softmax/driver", *operator.files
    return row_kernel(plan, files, f"{driver}<{row}>(job)")._replace(
        bounds=(threads, ceil_div(resident, threads)), inlined=operator.inlined
    )
