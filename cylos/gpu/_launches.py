"""From a plan to kernel launches: which kernel, and how its work is spread over threads.

Every choice depends on the plan and the device model alone, so results repeat bit for bit.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cylos._plan import WANTS_GRAD, WANTS_HESSIAN, WANTS_VALUE, Plan, Slot, Space, Walk
from cylos.gpu._source import MOST_THREADS, Kernel

WARP = 32
PACK_BYTES = 16
REDUCTION_BYTES = 256  # of shared memory
_C_TYPES = {"float16": "__half", "bfloat16": "__nv_bfloat16", "float32": "float"}
_FORMULAS = ("formulas", "formulas/regression", "formulas/binary", "formulas/likelihood")
_ONE_PASS = {  # kernels over rows with a class id each, and their files
    "softmax_backward": "softmax_backward",
    "nll_of_ids": "nll",
    "multi_margin_of_ids": "multi_margin",
}
_MEASURE, _MERGE, _DIFFERENTIATE = range(3)


@dataclass(frozen=True)
class Limits:
    """The thresholds between regimes. Tests lower them, so that small inputs reach each one."""

    block: int = 256
    wide_block: int = MOST_THREADS  # for rows of more than packs_per_thread * block packs
    most_blocks: int = 8192
    packs_per_thread: int = 8  # the share of a row, or of a span, that is worth one thread
    busy_threads: int = 2**17  # with fewer at work than this, rows are split
    shortest_segment: int = 1024  # classes, for a single thread; a block takes 8 times as many
    most_segments: int = 128
    shared_bytes: int = 2**20  # at most, whatever the device allows
    most_list_blocks: int = 512


class Launch(NamedTuple):
    kernel: Kernel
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
    walks = {walk.slot: walk for walk in plan.walks}
    if plan.kernel in ("addcmul", "addcdiv"):
        launches = [_arithmetic(plan, walks[Slot.VALUE], limits)]
    elif plan.kernel in ("multilabel_margin", "listed_classes"):
        launches = [_lists(plan, walks, limits)]
    elif plan.kernel == "label_shares":
        kernel = Kernel(("rows",), f"label_shares<{_c_type(plan, None)}>(job)")
        launches = [_spread(plan, kernel, 1, limits.block, limits.packs_per_thread, limits)]
    elif plan.kernel in _ONE_PASS:
        launches = [_one_pass(plan, walks[Slot.INPUT], limits)]
    elif plan.space.class_axis is not None:
        launches = _over_classes(plan, walks[Slot.INPUT], limits)
    else:
        launches = [_elementwise(plan, walks, limits)]
    for launch in launches:
        if launch.fields["sums"] and launch.fields["pieces"] > 1:
            second_stage = Kernel((), "add_pieces(job)")
            return [*launches, Launch(second_stage, plan.groups, limits.block, launch.fields)]
    return launches


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two_from(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _c_type(plan: Plan, walk: Walk | None) -> str:
    """Return the type that a kernel is specialised on. Integers are read as doubles."""
    return "double" if plan.is_double else _C_TYPES[walk.dtype.name if walk else "float32"]


def _spread(
    plan: Plan, kernel: Kernel, team: int, block: int, items: int, limits: Limits
) -> Launch:
    """Cut the plan's items into spans and pieces, with about `items` of them for each team."""
    spans, size = (1, plan.groups) if plan.group_size == 1 else (plan.groups, plan.group_size)
    teams = _ceil_div(size, items)
    crew = _power_of_two_from(max(teams, 1) * team)
    crew = crew if crew <= WARP else block
    pieces = max(1, min(_ceil_div(teams * team, crew), limits.most_blocks // spans))
    blocks = _ceil_div(spans * pieces, block // crew)
    sums = bool(plan.wants & WANTS_VALUE) and plan.group_size != 1
    fields = {"spans": spans, "span_size": size, "pieces": pieces, "blocks": blocks}
    fields |= {"team": team, "crew": crew, "sums": sums}
    return Launch(kernel, min(blocks, limits.most_blocks), block, fields)


def _in_strips(plan: Plan, kernel: Kernel, walk: Walk | None, limits: Limits) -> Launch:
    pack = PACK_BYTES // walk.dtype.itemsize if walk else 1
    return _spread(plan, kernel, 1, limits.block, pack * limits.packs_per_thread // 2, limits)


def _elementwise(plan: Plan, walks: dict[Slot, Walk], limits: Limits) -> Launch:
    varying = {Slot.WEIGHT, Slot.SAMPLE_WEIGHT, Slot.EXTRA, Slot.HESSIAN} & walks.keys()
    if plan.group_size == 1:  # every element has a scale of its own, unless they are all alike
        scales = {Slot.GRAD_OUTPUT, Slot.DENOMINATOR} & walks.keys()
        varying |= {slot for slot in scales if any(stride for _, stride in walks[slot].axes)}
    input = walks.get(Slot.INPUT)
    kernel = _elementwise_kernel(plan.kernel, _c_type(plan, input), is_plain=not varying)
    return _in_strips(plan, kernel, input, limits)


def _elementwise_kernel(formula: str, c_type: str, is_plain: bool) -> Kernel:
    arguments = f"{c_type}, {str(is_plain).lower()}"
    call = f"elementwise<{arguments}>(job, [](auto arguments) {{ return {formula}(arguments); }})"
    # More resident threads keep more loads in flight, but leave each fewer registers.
    resident = {"float": 4, "double": 2}.get(c_type, 3) if is_plain else 2
    return Kernel((*_FORMULAS, "elementwise"), call, (Limits.block, resident))


def _arithmetic(plan: Plan, result: Walk, limits: Limits) -> Launch:
    divides = str(plan.kernel == "addcdiv").lower()
    if result.dtype.kind in "iu":
        call = "combine_integers(job)"
    elif result.dtype.kind == "c":
        call = f"combine_complexes<{_c_type(plan, None)}, {divides}>(job)"
    else:
        call = f"combine_reals<{_c_type(plan, result)}, {divides}>(job)"
    return _in_strips(plan, Kernel(("arithmetic",), call), result, limits)


def _team_for_rows(plan: Plan, input: Walk, limits: Limits) -> tuple[int, int]:
    """Return the threads for each row, and for each block."""
    rows_in_a_run, row_stride = input.axes[0]
    if abs(row_stride) < abs(input.class_stride) and rows_in_a_run >= WARP // 4:
        return 1, limits.block  # strided classes: neighbouring threads take neighbouring rows
    packs = _ceil_div(plan.classes * input.dtype.itemsize, PACK_BYTES)
    team = _power_of_two_from(_ceil_div(packs, limits.packs_per_thread))
    if team <= WARP:
        return team, limits.block  # few classes, which are read again from the L1 cache
    block = min(team, limits.wide_block)
    return block, block


def _one_pass(plan: Plan, input: Walk, limits: Limits) -> Launch:
    team, block = _team_for_rows(plan, input, limits)
    if plan.kernel == "nll_of_ids" and not plan.wants & WANTS_GRAD:
        team, block = 1, limits.block  # only the label's score is read
    kernel = Kernel(("rows", _ONE_PASS[plan.kernel]), f"{plan.kernel}<{_c_type(plan, input)}>(job)")
    return _spread(plan, kernel, team, block, 1, limits)


def _over_classes(plan: Plan, input: Walk, limits: Limits) -> list[Launch]:
    c_type, rows = _c_type(plan, input), plan.groups * plan.group_size
    team, block = _team_for_rows(plan, input, limits)
    shortest = limits.shortest_segment * (1 if team == 1 else 8)
    wanted = limits.busy_threads // max(rows * team, 1)
    segments = max(1, min(wanted, plan.classes // shortest, limits.most_segments))
    size = _ceil_div(plan.classes, segments)
    segments = _ceil_div(plan.classes, size)
    # A block keeps as much of its row on chip as fits, and reads the rest again from L2.
    packs = _ceil_div(size * input.dtype.itemsize, PACK_BYTES * block)
    room = (limits.shared_bytes - REDUCTION_BYTES) // (PACK_BYTES * block)
    cached = min(packs, room) if team > WARP else 0
    shared_bytes = REDUCTION_BYTES + cached * PACK_BYTES * block

    is_adjusted = plan.has_options or plan.wants & WANTS_HESSIAN
    goal = {
        "softmax": "SOFTMAX",
        "logsumexp": "SOFTMAX",
        "log_softmax": "LOG_SOFTMAX",
        "cross_entropy_of_ids": "ADJUSTED_IDS" if is_adjusted else "IDS",
        "cross_entropy_of_probabilities": "PROBABILITIES",
    }[plan.kernel]
    kernel = _class_kernel(c_type, goal, is_split=segments > 1 and rows > 0)
    if segments == 1 or rows == 0:
        launch = _spread(plan, kernel, team, block, 1, limits)
        return [launch.with_fields(cached_packs=cached)._replace(shared_bytes=shared_bytes)]

    every_segment = Space((rows * segments,), kept=(0,))
    by_segment = _spread(replace(plan, space=every_segment), kernel, team, block, 1, limits)
    by_segment = by_segment.with_fields(wants=plan.wants & ~WANTS_VALUE)
    rounds = [
        by_segment.with_fields(round=_MEASURE, cached_packs=cached)._replace(
            shared_bytes=shared_bytes
        ),
        _spread(plan, kernel, 1, limits.block, 1, limits).with_fields(round=_MERGE),
        *[by_segment.with_fields(round=_DIFFERENTIATE)] * bool(plan.wants & WANTS_GRAD),
    ]
    scratch_bytes = rows * segments * 4 * (8 if plan.is_double else 4)
    return [
        launch.with_fields(segments=segments, segment_size=size)._replace(
            scratch_bytes=scratch_bytes
        )
        for launch in rounds
    ]


def _class_kernel(c_type: str, goal: str, is_split: bool) -> Kernel:
    call = f"{'split' if is_split else 'whole'}_rows<{c_type}, {goal}>(job)"
    # With two blocks to a multiprocessor, one loads its row while the other computes.
    is_light = goal in ("SOFTMAX", "LOG_SOFTMAX", "IDS") and c_type != "double" and not is_split
    return Kernel(("rows", "cross_entropy"), call, (MOST_THREADS, 2 if is_light else 1))


def _lists(plan: Plan, walks: dict[Slot, Walk], limits: Limits) -> Launch:
    call = "listed_classes(job)"
    if plan.kernel == "multilabel_margin":
        call = f"multilabel_margin<{_c_type(plan, walks[Slot.INPUT])}>(job)"
    block = min(max(_power_of_two_from(plan.classes // 4), WARP), limits.block)
    launch = _spread(plan, Kernel(("rows", "multilabel"), call), block, block, 1, limits)
    size = PACK_BYTES * plan.classes  # a score and two counts for each class
    if REDUCTION_BYTES + size <= limits.shared_bytes:
        return launch._replace(shared_bytes=REDUCTION_BYTES + size)
    grid = min(launch.grid, limits.most_list_blocks)
    return launch.with_fields(scratch_per_block=size)._replace(grid=grid, scratch_bytes=grid * size)
