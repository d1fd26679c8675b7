"""The launches of softmax/driver.cuh: where a row is kept, and how often it is read."""

from dataclasses import replace
from typing import NamedTuple

from cylos._core.plan import Plan, Space
from cylos.gpu._drivers import (
    block_for,
    row_kernel,
    rows_in_tiles,
    threads_for_a_row,
    threads_in_tiles,
)
from cylos.gpu._grid import (
    PACK_BYTES,
    WARP,
    Launch,
    Limits,
    ceil_div,
    distribute,
    pack_size,
    power_of_two_from,
)
from cylos.gpu._source import MOST_THREADS, REDUCTION_BYTES, TALLY_REALS, CudaKernel

_FILES = "softmax/statistics", "softmax/kept", "softmax/driver"


class RowOperator(NamedTuple):
    """What the driver runs on each row, and what its launches must allow for."""

    files: tuple[str, ...]
    row: str  # its type in C++
    has_output: bool  # of the input's shape
    is_light: bool  # its loops need few registers
    stages: int = 1
    inlined: tuple[str, ...] = ()
    element: str | None = None  # if it is not the input's type
    keeps_target: bool = False  # It must have the input's shape, and fit `element`.


def has_like_target(plan: Plan) -> bool:
    """Whether the target has the input's dtype, so that it can be kept beside it."""
    return plan.operands["target"].dtype == plan.operands["input"].dtype


def over_softmax(plan: Plan, limits: Limits, operator: RowOperator) -> list[Launch]:
    """Take the first of these that has room: a tile, the whole row on chip, streaming, a split."""
    kernel = _kernel(plan, operator, "whole_rows", limits.block)
    arrays = 1 + operator.keeps_target
    in_tiles = threads_in_tiles(plan, limits, kernel.element, arrays)
    if launch := rows_in_tiles(plan, limits, kernel, in_tiles):
        return [launch]
    packs = ceil_div(plan.classes, pack_size(kernel.element))

    def fits(kept: int, per_row: int, block: int, blocks: int = 2) -> bool:
        """While one of a multiprocessor's blocks waits for its row, a second computes."""
        return _bytes_for(kept, per_row, block, arrays) <= limits.room(blocks)

    def share(per_row: int) -> int:
        return _even(ceil_div(packs, per_row))

    most = limits.wide_block * limits.blocks_per_cluster
    per_row = min(threads_for_a_row(plan, limits, kernel.element, arrays), most)
    while 1 < per_row < most and not fits(share(per_row), per_row, block_for(per_row, limits)):
        per_row *= 2  # This device has little shared memory.
    block = block_for(per_row, limits)
    is_streamed = not fits(share(per_row), per_row, block)
    # A block that has a multiprocessor to itself gets more warps.
    wider = min(2 * block, MOST_THREADS) // block
    is_wide = per_row >= block
    if is_streamed and is_wide and fits(share(per_row * wider), per_row * wider, block * wider, 1):
        per_row, block, is_streamed = per_row * wider, block * wider, False
    kept = share(per_row)
    if is_streamed:
        sizes = range(_even(limits.streamed_packs // arrays), 2, -2)
        kept = next((size for size in sizes if fits(size, per_row, block)), 2)
        # With a thread for each long row, there may be too few to keep the device busy.
        if plan.group_size and (per_row == 1 or packs > per_row * kept * limits.most_segments):
            return _split(plan, limits, operator, min(per_row, block), kept)
        operator = operator._replace(is_light=False)  # Its loops over segments take registers.
    kernel = _kernel(plan, operator, "whole_rows", block)._replace(cluster=ceil_div(per_row, block))
    launch = distribute(plan, kernel, per_row, block, limits).with_fields(is_streamed=is_streamed)
    return [_keeping(launch, operator, kept)]


def _split(
    plan: Plan, limits: Limits, operator: RowOperator, per_section: int, packs: int
) -> list[Launch]:
    rows, block = plan.groups * plan.group_size, block_for(per_section, limits)
    kernel = _kernel(plan, operator, "split_rows", block)
    size = per_section * packs * pack_size(kernel.element)
    sections = ceil_div(plan.classes, size)
    every_section = replace(plan, space=Space((rows * sections,), kept=(0,)))
    by_section = distribute(every_section, kernel, per_section, block, limits)
    # These items are not those of the plan's groups, so each looks up the scale of its own row.
    by_section = _keeping(by_section, operator, packs)
    by_section = by_section.with_fields(writes_value=False, has_own_scales=True)
    per_row = min(power_of_two_from(ceil_div(sections, limits.items_per_thread)), block)
    by_row = distribute(plan, kernel, per_row, per_row if per_row > WARP else block, limits)
    rounds = [by_section, by_row.with_fields(writes_value=False, sums=False)] * operator.stages
    rounds[-1:] = [by_row, *[by_section] * operator.has_output]
    scratch_bytes = rows * (sections + 2) * TALLY_REALS * (8 if plan.is_double else 4)
    return [
        launch.with_fields(round=i, sections=sections, section_size=size)._replace(
            scratch_bytes=scratch_bytes
        )
        for i, launch in enumerate(rounds)
    ]


def _even(packs: int) -> int:
    """A segment is whole sectors long."""
    return max(packs + packs % 2, 2)


def _bytes_for(packs: int, per_row: int, block: int, arrays: int) -> int:
    """Return the size of a block's segments, as softmax/kept.cuh lays them out."""
    lanes = min(per_row, WARP)
    return ((packs * lanes + 2) * arrays | 1) * (block // lanes) * PACK_BYTES


def _keeping(launch: Launch, operator: RowOperator, packs: int) -> Launch:
    per_row, arrays = launch.fields["threads_per_item"], 1 + operator.keeps_target
    launch = launch.with_fields(kept_packs=packs, keeps_target=operator.keeps_target)
    size = _bytes_for(packs, per_row, launch.block, arrays)
    return launch._replace(shared_bytes=REDUCTION_BYTES + size)


def _kernel(plan: Plan, operator: RowOperator, driver: str, block: int) -> CudaKernel:
    threads = max(block, Limits.block)
    resident = 768 if operator.is_light and not plan.is_double else 512
    if plan.is_double and not operator.is_light:
        resident = threads
    call = f"{driver}<{operator.row}>(job)"
    return row_kernel(plan, (*_FILES, *operator.files), call, operator.element)._replace(
        bounds=(threads, max(resident // threads, 1)), inlined=operator.inlined
    )
