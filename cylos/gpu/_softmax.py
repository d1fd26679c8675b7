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

_FILES = "softmax/statistics", "softmax/adjustment", "softmax/kept", "softmax/driver"
_HEAD_PACKS = 2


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


class _Keeping(NamedTuple):
    """How rows lie in shared memory."""

    per_row: int  # threads
    block: int
    packs: int  # for each thread, of each array
    arrays: int

    @property
    def size(self) -> int:
        """Return a block's bytes, as KeptRow::room and KeptRow::load lay them out."""
        lanes = min(self.per_row, WARP)
        per_team = (_HEAD_PACKS + self.packs * lanes) * self.arrays
        # An odd number of packs for each team keeps teams out of each other's banks.
        return (per_team | 1) * (self.block // lanes) * PACK_BYTES

    def applied_to(self, launch: Launch) -> Launch:
        launch = launch.with_fields(kept_packs=self.packs, keeps_target=self.arrays > 1)
        return launch._replace(shared_bytes=REDUCTION_BYTES + self.size)


def over_softmax(plan: Plan, limits: Limits, operator: RowOperator) -> list[Launch]:
    """Take the first of these that has room: a tile, the whole row on chip, streaming, a split."""
    kernel = _kernel(plan, limits, operator, "whole_rows", limits.block)
    arrays = 1 + operator.keeps_target
    in_tiles = threads_in_tiles(plan, limits, kernel.element, arrays)
    if launch := rows_in_tiles(plan, limits, kernel, in_tiles):
        return [launch]
    if operator.stages == 1 and not operator.has_output:
        # Such a row is read once whether or not it is kept, so a cluster would only add exchanges.
        limits = replace(limits, blocks_per_cluster=1)
    packs = ceil_div(plan.classes, pack_size(kernel.element))
    threads = threads_for_a_row(plan, limits, kernel.element, arrays)
    threads = min(threads, limits.wide_block * limits.blocks_per_cluster)
    if whole := _whole(limits, threads, packs, arrays, operator.stages):
        return [_whole_rows(plan, limits, operator, whole)]
    segments = _in_segments(limits, threads, arrays)
    # With a thread for each long row, there may be too few to keep the device busy.
    is_too_long = threads == 1 or packs > threads * segments.packs * limits.most_segments
    # A unit needs the whole row's gradient before any of it is written.
    if is_too_long and plan.group_size and "grad_unit" not in plan.views:
        sections = segments._replace(per_row=min(threads, segments.block))
        # Merging sections takes more registers than a light kernel has.
        return _split(plan, limits, operator._replace(is_light=False), sections)
    # Merging segments takes registers, so a light kernel's limit on them makes it spill a few. That
    # pays only if shared memory has room for the further block that the limit allows.
    if segments.size > limits.room(ceil_div(limits.light_resident_threads, segments.block)):
        operator = operator._replace(is_light=False)
    return [_whole_rows(plan, limits, operator, segments).with_fields(is_streamed=True)]


def _whole(limits: Limits, threads: int, packs: int, arrays: int, stages: int) -> _Keeping | None:
    """Return a way to keep all of a row's packs, with at least that many threads."""

    def among(per_row: int, block: int) -> _Keeping:
        return _Keeping(per_row, block, _even(ceil_div(packs, per_row)), arrays)

    # Two blocks should share a multiprocessor, so that one computes while the other loads.
    # Where shared memory is scarce, that takes more threads for each row.
    while (keeping := among(threads, block_for(threads, limits))).size > limits.room(2):
        if threads == 1:  # Its classes are strided, so more would not read neighbouring ones.
            return None
        if threads >= limits.wide_block * limits.blocks_per_cluster:
            # A cluster of whole multiprocessors idles for longer than one more read would take.
            if limits.blocks_per_cluster > 1 and stages == 1:
                return None
            # A block that has a multiprocessor to itself gets more warps.
            block = min(2 * keeping.block, MOST_THREADS)
            alone = among(threads // keeping.block * block, block)
            return alone if alone.size <= limits.room(1) else None
        threads *= 2
    return keeping


def _in_segments(limits: Limits, threads: int, arrays: int) -> _Keeping:
    """Return the longest segments that leave a multiprocessor room for two blocks."""
    block, packs = block_for(threads, limits), _even(limits.streamed_packs // arrays)
    while packs > 2 and _Keeping(threads, block, packs, arrays).size > limits.room(2):
        packs -= 2
    return _Keeping(threads, block, packs, arrays)


def _whole_rows(plan: Plan, limits: Limits, operator: RowOperator, keeping: _Keeping) -> Launch:
    kernel = _kernel(plan, limits, operator, "whole_rows", keeping.block)
    kernel = kernel._replace(cluster=ceil_div(keeping.per_row, keeping.block))
    return keeping.applied_to(distribute(plan, kernel, keeping.per_row, keeping.block, limits))


def _split(plan: Plan, limits: Limits, operator: RowOperator, keeping: _Keeping) -> list[Launch]:
    """Each section of a row is kept as a whole row would be."""
    rows, per_section, block = plan.groups * plan.group_size, keeping.per_row, keeping.block
    kernel = _kernel(plan, limits, operator, "split_rows", block)
    size = per_section * keeping.packs * pack_size(kernel.element)
    sections = ceil_div(plan.classes, size)
    every_section = replace(plan, space=Space((rows * sections,), kept=(0,)))
    by_section = distribute(every_section, kernel, per_section, block, limits)
    by_section = keeping.applied_to(by_section)
    # These items are not those of the plan's groups, so each looks up the scale of its own row.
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


def _kernel(
    plan: Plan, limits: Limits, operator: RowOperator, driver: str, block: int
) -> CudaKernel:
    threads = max(block, Limits.block)
    resident = limits.resident_threads
    if operator.is_light and not plan.is_double:
        resident = max(resident, limits.light_resident_threads)
    if plan.is_double and not operator.is_light:
        resident = threads
    has_units = ", true" * ("grad_unit" in plan.views)
    call = f"{driver}<{operator.row}{has_units}>(job)"
    return row_kernel(plan, (*_FILES, *operator.files), call, operator.element)._replace(
        bounds=(threads, max(resident // threads, 1)), inlined=operator.inlined
    )
