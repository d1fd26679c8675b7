"""How a GPU's threads share the Dice loss's rows and classes. See ops/dice_sums.cuh."""

from dataclasses import replace

from cylos._core.plan import Plan
from cylos.gpu._drivers import (
    block_for,
    row_kernel,
    share_rows,
    threads_for_a_row,
    threads_in_tiles,
)
from cylos.gpu._grid import WARP, Launch, Limits, c_type_of, ceil_div, power_of_two_from
from cylos.gpu._softmax import RowOperator, has_like_target, over_softmax
from cylos.gpu._source import REDUCTION_BYTES, CudaKernel
from cylos.gpu._tiles import Tile, tile_for

# These mirror ClassSums, RowSummary and Pair.
_CLASSES_PER_THREAD, _PLAIN_ADDS, _SUMMARY_REALS, _PAIR_BYTES = 4, 32, 6, 16


def sums_on_gpu(targets: str, plan: Plan, limits: Limits) -> list[Launch]:
    """Each block sums a section of a group's rows, and a second launch adds up the sections."""
    element = c_type_of(plan, plan.operands["input"])
    summaries = limits.block * _SUMMARY_REALS * (8 if plan.is_double else 4)
    per_row, tile = _tiled_rows(plan, limits, element, summaries)
    block = min(block_for(per_row, limits), limits.block)
    class_threads = min(power_of_two_from(ceil_div(plan.classes, _CLASSES_PER_THREAD)), block)
    span = min(block, _PLAIN_ADDS * block // class_threads)
    if not tile:  # A span of long rows is short, and its rows must keep all threads at work.
        per_row = min(max(per_row, block // span), block)

    unit, rows = tile.items if tile else span, plan.groups * plan.group_size
    size = unit * max(ceil_div(rows * block, 2 * limits.busy_threads * unit), 1)
    sections = ceil_div(plan.group_size, size)
    pairs = plan.groups * sections * (1 + block // max(class_threads, WARP) * plan.classes)

    def launch(call: str, blocks: int, per_item: int) -> Launch:
        kernel = _kernel(plan, ("softmax/statistics", "ops/dice_sums"), call, "dice_terms")
        if plan.is_double:  # Its sums take twice the registers.
            kernel = kernel._replace(bounds=(max(block, Limits.block), 1))
        fields = {"sections": sections, "section_size": size, "threads_per_item": per_item}
        fields |= {"sums": 0, "ranges": 0, "pieces": 0}
        grid = min(max(blocks, 1), limits.most_blocks)
        return Launch(kernel, grid, block, fields, scratch_bytes=pairs * _PAIR_BYTES)

    call = f"dice_sums<OF_{targets.upper()}, {class_threads}>(job)"
    summing = launch(call, plan.groups * sections, per_row)
    summing = summing._replace(shared_bytes=REDUCTION_BYTES + summaries)
    # Few classes have many parts to add up, so each gets a block. Many get a warp each.
    per_sum = block if class_threads < block else WARP
    blocks = ceil_div(plan.groups * (plan.classes + 1) * per_sum, block)
    adding = launch(f"add_dice_sections<{class_threads}>(job)", blocks, per_sum)
    return [tile.applied_to(summing) if tile else summing, *[adding] * bool(plan.results)]


def _tiled_rows(plan: Plan, limits: Limits, element: str, taken: int) -> tuple[int, Tile | None]:
    """Return the threads for each row, and any tile, which lies after the `taken` bytes."""
    rest = replace(limits, shared_bytes=limits.shared_bytes - 2 * taken)
    for per_row in threads_in_tiles(plan, limits, element, 1):
        if tile := tile_for(plan, rest, element, limits.block // per_row):
            slots = {role: s._replace(start=s.start + taken) for role, s in tile.slots.items()}
            return per_row, tile._replace(slots=slots, size=tile.size + taken)
    return threads_for_a_row(plan, limits, element), None


def gradient_on_gpu(targets: str, plan: Plan, limits: Limits) -> list[Launch]:
    if targets == "masks":
        files = "ops/dice_slopes", "ops/dice_sigmoid"
        kernel = _kernel(plan, files, "sigmoid_dice_gradient(job)", "dice_direction")
        return share_rows(plan, limits, kernel, arrays=2)
    operator = RowOperator(
        ("softmax/jacobian", "ops/dice_slopes", "ops/dice_gradient"),
        f"DiceRow<{str(targets == 'ids').lower()}>",
        has_output=plan.has_derivatives,
        is_light=False,
        stages=2,
        inlined=("dice_direction", "softmax_entropy_slope"),
        keeps_target=targets != "ids" and has_like_target(plan),
    )
    return over_softmax(plan, limits, operator)


def _kernel(plan: Plan, files: tuple[str, ...], call: str, inlined: str) -> CudaKernel:
    return row_kernel(plan, files, call)._replace(inlined=(inlined, "sigmoid_terms"))
