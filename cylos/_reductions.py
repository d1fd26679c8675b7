"""From a loss's layouts to its plans. Reductions and denominators are decided here, for all."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from cylos import _dtypes
from cylos._batching import Batching
from cylos._dtypes import FLOAT64, Dtype
from cylos._execute import Prepared
from cylos._families import Arrangement, Family
from cylos._plan import WANTS_GRAD, WANTS_HESSIAN, WANTS_VALUE, Plan, Slot, Space, plan_walks
from cylos._results import Result, new_result, result_or_out
from cylos._views import Shape, View, memory_order, order_without, require_real, without


class Problem(NamedTuple):
    """A loss's arguments, lined up. The unreduced loss has one element for each sample."""

    own: Arrangement
    views: Mapping[str, View]
    batch: Shape
    float_type: Dtype
    order: Shape  # of the input's axes in memory

    @property
    def input_shape(self) -> Shape:
        return self.views["input"].shape

    @property
    def sample_shape(self) -> Shape:
        return without(self.input_shape, self.own.row_axis)

    @property
    def sample_order(self) -> Shape:
        return order_without(self.order, self.own.row_axis)

    @property
    def mean_count(self) -> int:
        """What an unweighted mean divides by."""
        return prod(self.sample_shape[: self.own.counted_axes])

    def per_sample(self, view: View) -> View:
        """Repeat a view of the unreduced loss's shape over the input's."""
        return view.repeat_along(self.own.row_axis, self.input_shape)

    def per_example(self, view: View) -> View:
        if view.shape != ():
            raise ValueError(f"{view.name} has shape {view.shape}, expected a scalar")
        return view.broadcast_to(self.input_shape, "input's shape")

    def blank_plan(self, reduced: bool) -> Plan:
        """Return a plan with no operands yet. Its axes are the batch's, then the input's."""
        own, first = self.own, len(self.batch)
        class_axis = None if own.row_axis is None or own.is_elementwise else first + own.row_axis
        axes = tuple(first + axis for axis in self.order if first + axis != class_axis)
        summed = tuple(axis for axis in axes if reduced or axis - first == own.row_axis)
        kept = (*range(first), *(axis for axis in axes if axis not in summed))
        space = Space(self.batch + self.input_shape, kept, summed, class_axis)
        is_double = self.float_type == FLOAT64
        plan = Plan(own.kernel, 0, is_double, space, ())
        return replace(plan, ignored_label=own.ignored_label, has_options=own.has_options)


def prepare_loss(
    views: Mapping[str, View],
    outs: Mapping[str, View],
    family: Family,
    settings: tuple[Any, ...],
    batching: Batching,
    wants: int,
    reduction: str,
) -> Prepared:
    problem = line_up(views, family, settings, batching)
    own = problem.own
    operands = own.operands | common_operands(problem, reduction)
    plan = problem.blank_plan(reduced=reduction != "none")
    screen = replace(plan, walks=plan_walks(plan.space, operands, own.bounds))
    written, results = _plan_results(problem, outs, wants, reduction)

    shares, divisor = None, own.divisor
    if reduction == "mean" and Slot.DENOMINATOR not in operands:
        if share_operands(own, operands):
            shares, denominator = _plan_shares(problem, operands)
            operands[Slot.DENOMINATOR] = problem.per_example(denominator.view)
            results.append(denominator)
        else:
            divisor *= problem.mean_count

    walks = plan_walks(plan.space, operands | written, own.bounds)
    return Prepared(
        replace(plan, wants=wants, walks=walks, divisor=divisor),
        tuple(results),
        shares,
        screen if own.expected else None,
        own.expected,
        batching,
    )


def prepare_denominator(
    views: Mapping[str, View],
    outs: object,
    family: Family,
    settings: tuple[Any, ...],
    batching: Batching,
) -> Prepared:
    problem = line_up(views, family, settings, batching)
    plan, result = _plan_shares(problem, problem.own.operands | common_operands(problem, "mean"))
    return Prepared(plan, (result,), expected=problem.own.expected, batching=batching)


def line_up(
    views: Mapping[str, View], family: Family, settings: tuple[Any, ...], batching: Batching
) -> Problem:
    require_real(views)
    batch, views = batching.split(views)
    float_type = _dtypes.float_dtype("input", views["input"].dtype)
    own = family.arrange(views, *settings)
    return Problem(own, views, batch, float_type, memory_order(views["input"]))


def common_operands(problem: Problem, reduction: str) -> dict[Slot, View]:
    operands, views = {}, problem.views
    loss_shape = problem.sample_shape, "the unreduced loss's shape"
    if "sample_weight" in views:
        operands[Slot.SAMPLE_WEIGHT] = problem.per_sample(views["sample_weight"].lead(*loss_shape))
    if "grad_output" in views and reduction == "none":
        per_sample = views["grad_output"].broadcast_to(*loss_shape)
        operands[Slot.GRAD_OUTPUT] = problem.per_sample(per_sample)
    elif "grad_output" in views:
        operands[Slot.GRAD_OUTPUT] = problem.per_example(views["grad_output"])
    if "denominator" in views:
        if reduction != "mean":
            raise ValueError(f"denominator is given with reduction={reduction!r}, expected 'mean'")
        operands[Slot.DENOMINATOR] = problem.per_example(views["denominator"])
    return operands


def _plan_results(
    problem: Problem, outs: Mapping[str, View], wants: int, reduction: str
) -> tuple[dict[Slot, View], list[Result]]:
    """Return where the kernel writes, and which of those arrays have to be allocated."""
    written, batch = {}, problem.batch
    results: list[Result] = []
    computing = _dtypes.computing_dtype(problem.float_type)
    for wanted, slot in (WANTS_GRAD, Slot.GRAD), (WANTS_HESSIAN, Slot.HESSIAN):
        if wants & wanted:
            layout = batch, problem.input_shape, problem.order
            derivative = new_result(slot.name.lower(), problem.float_type, *layout)
            written[slot], allocated = result_or_out(derivative, outs, also=computing)
            results += allocated
    if wants & WANTS_VALUE and reduction == "none":
        value = new_result("value", computing, batch, problem.sample_shape, problem.sample_order)
        view, allocated = result_or_out(value, outs)
        written[Slot.VALUE], results = problem.per_sample(view), results + allocated
    elif "value" in outs:
        raise ValueError(
            f"out is given with reduction={reduction!r}, expected reduction='none' "
            "or a gradient method"
        )
    elif wants & WANTS_VALUE:
        value = new_result("value", FLOAT64, batch)
        written[Slot.VALUE], results = problem.per_example(value.view), [*results, value]
    return written, results


def share_operands(own: Arrangement, operands: Mapping[Slot, View]) -> dict[Slot, View]:
    return {s: operands[s] for s in (*own.shares_from, Slot.SAMPLE_WEIGHT) if s in operands}


def _plan_shares(problem: Problem, operands: Mapping[Slot, View]) -> tuple[Plan, Result]:
    """Plan the sum of the samples' shares, which a mean divides by."""
    own, plan = problem.own, problem.blank_plan(reduced=True)
    read = share_operands(own, operands)
    is_empty = bool(read) and 0 in problem.sample_shape
    # An axis along which nothing varies is a multiplication, not a loop.
    varying = [a for a in plan.space.summed if any(v.all_strides[a] for v in read.values())]
    space = plan.space._replace(summed=plan.space.summed if is_empty else tuple(varying))
    if Slot.TARGET not in read:
        space = space._replace(class_axis=None)
    repeats = (
        0 if is_empty else problem.mean_count / prod(space.shape[axis] for axis in space.summed)
    )
    result = new_result("denominator", FLOAT64, problem.batch)
    walks = plan_walks(space, read | {Slot.VALUE: problem.per_example(result.view)})
    kernel = "label_shares" if Slot.TARGET in read else "one"
    plan = replace(plan, kernel=kernel, wants=WANTS_VALUE, space=space, walks=walks, scale=repeats)
    return plan, result
