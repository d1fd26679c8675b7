"""Which operands a block moves through shared memory, and where they lie, for core/tiles.cuh."""

from typing import NamedTuple

from cylos._core.declarations.kernel import COMMON_ROLES
from cylos._core.plan import Operand, Plan
from cylos.gpu._grid import PACK_BYTES, WARP, Launch, Limits, Slot, ceil_div, pack_size
from cylos.gpu._source import REDUCTION_BYTES

_SHORTEST_RUN = 128  # items. Shorter ones would leave most of a block idle between its barriers.


class Tile(NamedTuple):
    items: int
    run_items: int  # A tile ends at each multiple of this, where an operand's next axis begins.
    slots: dict[str, Slot]
    size: int  # in bytes

    def applied_to(self, launch: Launch) -> Launch:
        launch = launch.with_fields(is_tiled=True, tile_items=self.items, run_items=self.run_items)
        return launch._replace(slots=self.slots, shared_bytes=REDUCTION_BYTES + self.size)


def in_spans(launch: Launch, tile: Tile) -> Launch:
    """Give each piece of a launch from `distribute` one span of its range, to take in tiles."""
    size, threads = launch.fields["range_size"], launch.fields["threads_per_piece"]
    each = ceil_div(size, launch.fields["pieces"])
    # Pieces start at whole sectors, and long ones hold whole tiles.
    unit = tile.items if each > tile.items else WARP
    piece_items = ceil_div(each, unit) * unit
    pieces = ceil_div(size, piece_items)
    blocks = ceil_div(launch.fields["ranges"] * pieces * threads, launch.block)
    launch = launch.with_fields(piece_items=piece_items, pieces=pieces, blocks=blocks)
    return tile.applied_to(launch._replace(grid=min(launch.grid, blocks)))


def tile_for(
    plan: Plan, limits: Limits, element: str, at_once: int, reads_input: bool = True
) -> Tile | None:
    """Return a tile of some multiple of `at_once` items, or None if it cannot be had.

    It must hold the *leader*: the kernel's first array, or the gradient if it reads no input.
    """
    roles = [role for role in plan.kernel.roles if _is_of_each_item(plan, role)]
    leader = next((role for role in roles if role not in COMMON_ROLES), None)
    if not reads_input:
        roles, leader = [role for role in roles if role != "input"], "input_grad"
    operands = {
        role: operand
        for role in roles
        if _is_dense(operand := plan.operands[role], plan.classes)
        and operand.dtype.itemsize >= PACK_BYTES // pack_size(element)
    }
    if leader not in operands or not plan.results or not plan.groups * plan.group_size:
        return None
    run_items = min(operand.axes[0][0] for operand in operands.values())
    least = _laid_out(plan, operands, leader, at_once, run_items)
    if least.size > limits.room(2):
        return None
    # A longer tile has fewer barriers for each item, but must leave room for other blocks.
    size = min(limits.tile_bytes, limits.room(3))
    rounds = min(max(size // least.size, 1), limits.items_per_thread)
    return _laid_out(plan, operands, leader, at_once * rounds, run_items)


def _is_of_each_item(plan: Plan, role: str) -> bool:
    """Whether the kernel reads or writes it for every item."""
    if role not in plan.views or role in plan.kernel.group_sums:
        return False
    if plan.space.class_axis is not None and role in plan.results:
        return plan.operands[role].class_stride != 0
    return plan.group_size == 1 or role not in ("value", "grad_output", "denominator")


def _is_dense(operand: Operand, classes: int) -> bool:
    """Whether a span of its items is one line of memory, or else one for each class."""
    (run, stride), *outer = operand.axes
    size = operand.dtype.itemsize
    in_rows = operand.class_stride == size and stride == classes * size
    return (in_rows or stride == size) and (run >= _SHORTEST_RUN or not outer)


def _laid_out(
    plan: Plan, operands: dict[str, Operand], leader: str, items: int, run_items: int
) -> Tile:
    slots: dict[str, Slot] = {}
    end, can_lend = 0, leader not in plan.results
    for role, operand in operands.items():
        stride = operand.axes[0][1]
        line = ceil_div(items * stride, PACK_BYTES) * PACK_BYTES
        by_class = stride == operand.dtype.itemsize and operand.class_stride and plan.classes > 1
        is_alike = _layout_of(operand) == _layout_of(operands[leader])
        if can_lend and is_alike and role in plan.results and role != "value":
            # Every kernel can work in place, so one result takes the leader's slot.
            slots[role], can_lend = slots[leader], False
        else:
            slots[role] = Slot(end, line if by_class else min(abs(operand.class_stride), stride))
            end += line * plan.classes if by_class else line
    return Tile(items, run_items, slots, end)


def _layout_of(operand: Operand) -> tuple[object, ...]:
    """Dense operands that agree in this take the same places in a slot."""
    return operand.dtype, operand.axes[0][1], operand.class_stride != 0
