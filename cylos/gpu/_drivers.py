"""The usual ways to divide a plan's work among a GPU's threads, for kernels to declare.

A kernel's `gpu` takes a plan and the device's limits, and returns the launches in order. Threads
are given out by the length of a row, and never by how many there are, so that a new batch size
needs no new kernel unless it changes whether the items can move in tiles.
"""

from collections.abc import Callable

from cylos._core.plan import Operand, Plan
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
from cylos.gpu._source import CudaKernel
from cylos.gpu._tiles import in_spans, tile_for

_PACKS_IN_A_LINE = 8

Driver = Callable[[Plan, Limits], list[Launch]]


def in_strips(plan: Plan, limits: Limits, kernel: CudaKernel) -> list[Launch]:
    """Give each thread a few packs of elements, in tiles if they would straddle an alignment."""
    pack = pack_size(kernel.element)
    has_short_groups = (
        plan.groups > 1 and 1 < plan.group_size <= pack * limits.tiled_row_bytes // PACK_BYTES
    )
    tile = None
    if has_short_groups or not plan.is_aligned or _has_shifted_runs(plan):
        tile = tile_for(plan, limits, kernel.element, limits.block * pack)
    most = tile.items // (limits.block * pack) if tile else limits.items_per_thread
    packs = min(max(plan.groups * plan.group_size // (pack * limits.busy_threads), 1), most)
    launch = distribute(plan, kernel, 1, limits.block, limits, pack * packs)
    return [in_spans(launch, tile) if tile else launch]


def _has_shifted_runs(plan: Plan) -> bool:
    """Whether some operand's dense runs do not all start at whole packs, as in x[:, 1:]."""
    return any(
        operand.axes[0][1] == operand.dtype.itemsize
        and any(stride % PACK_BYTES for _, stride in operand.axes[1:])
        for operand in plan.operands.values()
    )


def label_weights(plan: Plan, limits: Limits) -> list[Launch]:
    """Give each thread a few labels."""
    kernel = row_kernel(plan, (), "label_weights(job)", c_type_of(plan))
    return [distribute(plan, kernel, 1, limits.block, limits, limits.items_per_thread)]


def by_rows(name: str) -> Driver:
    """Return the driver for the function `name(job)` of ops/`name`.cuh. See `share_rows`."""

    def driver(plan: Plan, limits: Limits) -> list[Launch]:
        return share_rows(plan, limits, row_kernel(plan, (f"ops/{name}",), f"{name}(job)"))

    return driver


def share_rows(
    plan: Plan, limits: Limits, kernel: CudaKernel, arrays: int = 1, reads_input: bool = True
) -> list[Launch]:
    """Give each row from one thread to a block of them, by its length in that many arrays."""
    choices = threads_in_tiles(plan, limits, kernel.element, arrays)
    if not plan.is_aligned:
        choices += [WARP, limits.block]  # A tile also lines up the packs of longer rows.
    if launch := rows_in_tiles(plan, limits, kernel, choices, reads_input):
        return [launch]
    per_row = min(threads_for_a_row(plan, limits, kernel.element, arrays), limits.wide_block)
    return [distribute(plan, kernel, per_row, block_for(per_row, limits), limits)]


def threads_in_tiles(plan: Plan, limits: Limits, element: str, arrays: int) -> list[int]:
    """Return how many a row could have in a tile, if it is short and dense or in an image."""
    if _has_strided_classes(plan):
        return [1, 2, 4]  # More would meet in the same banks of shared memory.
    packs = plan.classes // pack_size(element)
    if packs * PACK_BYTES > limits.tiled_row_bytes:
        return []
    # Rows of several whole packs would meet there too, if each had only one thread.
    least = max(min(packs // 2, 4), ceil_div(packs * arrays, limits.row_packs_per_thread))
    return [min(power_of_two_from(least), WARP)]


def rows_in_tiles(
    plan: Plan, limits: Limits, kernel: CudaKernel, choices: list[int], reads_input: bool = True
) -> Launch | None:
    """Give each row the first of these numbers of threads for which a tile can be had."""
    for per_row in choices:
        at_once = limits.block // per_row
        if tile := tile_for(plan, limits, kernel.element, at_once, reads_input):
            to_keep_busy = plan.groups * plan.group_size * per_row // limits.busy_threads
            rows = min(max(to_keep_busy, 1), tile.items // at_once)
            return in_spans(distribute(plan, kernel, per_row, limits.block, limits, rows), tile)
    return None


def block_per_item(plan: Plan, limits: Limits, kernel: CudaKernel, threads: int) -> Launch:
    """Give each item a whole block, of about that many threads."""
    block = min(max(power_of_two_from(threads), WARP), limits.block)
    return distribute(plan, kernel, block, block, limits)


def with_scratch(launch: Launch, bytes_per_block: int, most_blocks: int) -> Launch:
    """Give each block working memory of its own, which limits how many there can be."""
    grid = min(launch.grid, most_blocks)
    launch = launch.with_fields(scratch_per_block=bytes_per_block)
    return launch._replace(grid=grid, scratch_bytes=grid * bytes_per_block)


def threads_for_a_row(plan: Plan, limits: Limits, element: str, arrays: int = 1) -> int:
    """Return how many it takes to hold a row of that many arrays."""
    if _has_strided_classes(plan) and _leader(plan).axes[0][0] >= WARP // 4:
        return 1  # Neighbouring threads take neighbouring rows.
    packs = ceil_div(plan.classes, pack_size(element))
    # Each thread repeats the row's set-up, but too few would not fill a cache line together.
    to_fill_a_line = min(ceil_div(packs, 4), _PACKS_IN_A_LINE)
    to_hold = ceil_div(packs * arrays, limits.row_packs_per_thread)
    return power_of_two_from(max(to_fill_a_line, to_hold))


def _has_strided_classes(plan: Plan) -> bool:
    leader = _leader(plan)
    return 0 < abs(leader.axes[0][1]) < abs(leader.class_stride)


def block_for(per_row: int, limits: Limits) -> int:
    return limits.block if per_row <= WARP else min(per_row, limits.wide_block)


def _leader(plan: Plan) -> Operand:
    return plan.operands["input" if "input" in plan.views else "argument_0"]


def row_kernel(
    plan: Plan, files: tuple[str, ...], call: str, element: str | None = None
) -> CudaKernel:
    """Return a kernel over rows, which is by default for the type of the first array."""
    element = element or c_type_of(plan, _leader(plan))
    return CudaKernel(plan.kernel, ("rows/parts", "rows/samples", *files), call, element)
