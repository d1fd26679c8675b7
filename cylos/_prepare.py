"""From a call's layouts to its plans. Reductions are decided here, for every loss.

Nothing here sees data, so a loop that repeats a call prepares it once.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from cylos import _dtypes
from cylos._batching import Batching
from cylos._families import Arrangement, Family
from cylos._plan import WANTS_GRAD, WANTS_VALUE, Plan, Slot, Space, plan_walks
from cylos._results import Result, new_result, view_of_out
from cylos._views import Layout, Shape, View, memory_order, without


class Prepared(NamedTuple):
    main: Plan
    shares: Plan | None  # finds the mean's denominator, if that depends on the data
    screen: Plan | None  # only checks the arguments, if there is anything to check
    results: tuple[Result, ...]  # the arrays to allocate
    value_name: str
    grad_name: str
    batch: Shape
    expected: Mapping[str, str]


class _Samples(NamedTuple):
    """The axes of the unreduced loss, as some of those of the input."""

    batch: Shape
    input_shape: Shape
    input_order: Shape
    consumed: int | None  # the input's axis that the loss lacks

    @property
    def shape(self) -> Shape:
        return without(self.input_shape, self.consumed)

    @property
    def order(self) -> Shape:
        axes = without(tuple(range(len(self.input_shape))), self.consumed)
        return tuple(axes.index(axis) for axis in self.input_order if axis in axes)

    def spread(self, view: View) -> View:
        """Repeat a view of the unreduced loss's shape over the input's."""
        return view.repeat_along(self.consumed, self.input_shape)

    def spread_scalar(self, view: View) -> View:
        if view.shape != ():
            raise ValueError(f"{view.name} has shape {view.shape}, expected a scalar")
        return view.broadcast_to(self.input_shape, "input's shape")

    def space(self, reduced: bool) -> Space:
        """Return the axes of the whole call: the batch's, then the input's."""
        first = len(self.batch)
        batch_axes = tuple(range(first))
        sample_axes = tuple(first + a for a in self.input_order if a != self.consumed)
        class_axis = None if self.consumed is None else first + self.consumed
        kept, summed = (batch_axes, sample_axes) if reduced else (batch_axes + sample_axes, ())
        return Space(self.batch + self.input_shape, kept, summed, class_axis)


def prepare(
    family: Family,
    settings: tuple[Any, ...],
    batching: Batching,
    wants: int,
    reduction: str,
    layouts: tuple[Layout, ...],
) -> Prepared:
    out = next((View(*layout) for layout in layouts if layout[0] == "out"), None)
    batch, views = batching.split(layout for layout in layouts if layout[0] != "out")
    input = views["input"]
    float_type = _dtypes.float_dtype("input", input.dtype)
    computing = _dtypes.computing_dtype(float_type)
    own = family.arrange(views, *settings)
    samples = _Samples(batch, input.shape, memory_order(input), own.class_axis)
    reduced = reduction != "none"
    operands = own.operands | _common_operands(views, samples, reduction)

    results: dict[Slot, Result] = {}
    if wants & WANTS_VALUE and reduced:
        results[Slot.VALUE] = new_result("value", _dtypes.FLOAT64, batch, (), ())
    elif wants & WANTS_VALUE:
        results[Slot.VALUE] = new_result("value", computing, batch, samples.shape, samples.order)
    if wants & WANTS_GRAD:
        results[Slot.GRAD] = new_result("grad", float_type, batch, input.shape, samples.input_order)
    written = {slot: result.view for slot, result in results.items()}
    if out is not None:
        if reduced and not wants & WANTS_GRAD:
            raise ValueError(
                f"out is given with reduction={reduction!r}, expected reduction='none' "
                "or a gradient method"
            )
        slot = Slot.GRAD if wants & WANTS_GRAD else Slot.VALUE
        written[slot] = view_of_out(out, results.pop(slot).view, batch, also=computing)
    if Slot.VALUE in written:
        spread = samples.spread_scalar if reduced else samples.spread
        written[Slot.VALUE] = spread(written[Slot.VALUE])

    space = samples.space(reduced)
    plan = Plan(own.kernel, 0, computing == _dtypes.FLOAT64, space, (), 1, 1, own.ignored_label)
    screen = replace(plan, walks=plan_walks(space, operands, own.bounds)) if own.expected else None
    shares = None
    if reduction == "mean" and Slot.DENOMINATOR not in operands:
        denominator = new_result("denominator", _dtypes.FLOAT64, batch, (), ())
        shares = _plan_shares(plan, own, operands, samples.spread_scalar(denominator.view))
        if shares is None:
            plan = replace(plan, divisor=prod(samples.shape))
        else:
            results[Slot.DENOMINATOR] = denominator
            operands[Slot.DENOMINATOR] = samples.spread_scalar(denominator.view)

    return Prepared(
        replace(plan, wants=wants, walks=plan_walks(space, operands | written, own.bounds)),
        shares,
        screen,
        tuple(results.values()),
        written[Slot.VALUE].name if Slot.VALUE in written else "",
        written[Slot.GRAD].name if Slot.GRAD in written else "",
        batch,
        own.expected,
    )


def _common_operands(
    views: Mapping[str, View], samples: _Samples, reduction: str
) -> dict[Slot, View]:
    operands = {}
    loss_shape = samples.shape, "the unreduced loss's shape"
    if "sample_weight" in views:
        operands[Slot.SAMPLE_WEIGHT] = samples.spread(views["sample_weight"].lead(*loss_shape))
    if "grad_output" in views and reduction == "none":
        operands[Slot.GRAD_OUTPUT] = samples.spread(views["grad_output"].broadcast_to(*loss_shape))
    elif "grad_output" in views:
        operands[Slot.GRAD_OUTPUT] = samples.spread_scalar(views["grad_output"])
    if "denominator" in views:
        if reduction != "mean":
            raise ValueError(f"denominator is given with reduction={reduction!r}, expected 'mean'")
        operands[Slot.DENOMINATOR] = samples.spread_scalar(views["denominator"])
    return operands


def _plan_shares(
    plan: Plan, own: Arrangement, operands: Mapping[Slot, View], denominator: View
) -> Plan | None:
    """Plan the sum of the samples' shares, unless it is just their number."""
    read = {s: operands[s] for s in (*own.shares_from, Slot.SAMPLE_WEIGHT) if s in operands}
    if not read:
        return None
    space = plan.space if own.shares_kernel != "one" else plan.space._replace(class_axis=None)
    # An axis along which nothing varies is a multiplication, not a loop.
    varying = tuple(a for a in space.summed if any(v.all_strides[a] for v in read.values()))
    repeats = prod(space.shape[a] for a in space.summed if a not in varying)
    if repeats > 0:
        space, plan = space._replace(summed=varying), replace(plan, scale=repeats)
    walks = plan_walks(space, read | {Slot.VALUE: denominator})
    return replace(plan, kernel=own.shares_kernel, wants=WANTS_VALUE, space=space, walks=walks)
