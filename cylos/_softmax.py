"""softmax, log_softmax and logsumexp, on the kernels of cross-entropy."""

from collections.abc import Mapping
from dataclasses import replace

from cylos import _dtypes
from cylos._arrays import Array, as_array
from cylos._execute import Prepared, Preparer, execute
from cylos._families import class_axis
from cylos._options import optional_integer
from cylos._plan import WANTS_GRAD, WANTS_VALUE, Plan, Slot, Space, plan_walks
from cylos._results import Result, new_result, outs_for, result_or_out
from cylos._views import View, memory_order, order_without, require_real, without


def softmax(input: Array, *, axis: int | None = None, out: Array | None = None) -> Array:
    """Return exp(input) / sum(exp(input)) over an axis.

    axis
        It defaults to the last for up to two axes, and is required beyond.
    out
        Receives the result. May be `input`.

    >>> cylos.softmax([[0.0, 0.0], [1000.0, -np.inf]])
    array([[0.5, 0.5],
           [1. , 0. ]])
    """
    return _over_axis(prepare_rows, "softmax", input, axis, out)


def log_softmax(input: Array, *, axis: int | None = None, out: Array | None = None) -> Array:
    """Return input - log(sum(exp(input))) over an axis.

    axis
        It defaults to the last for up to two axes, and is required beyond.
    out
        Receives the result. May be `input`.

    >>> cylos.log_softmax([50.0, 0.0])
    array([-1.92874985e-22, -5.00000000e+01])
    """
    return _over_axis(prepare_rows, "log_softmax", input, axis, out)


def logsumexp(input: Array, *, axis: int | None = None, out: Array | None = None) -> Array:
    """Return log(sum(exp(input))) over an axis, in float32 for half types.

    axis
        It defaults to the last for up to two axes, and is required beyond.
    out
        Receives the result.

    >>> cylos.logsumexp([[1000.0, 1000.0], [-np.inf, -np.inf]]).round(4)
    array([1000.6931,      -inf])
    """
    return _over_axis(_prepare_totals, "logsumexp", input, axis, out)


def _over_axis(
    prepare: Preparer, kernel: str, input: Array, axis: int | None, out: Array | None
) -> Array:
    arrays, settings = {"input": as_array("input", input)}, (kernel, optional_integer("axis", axis))
    execute(prepare, settings, arrays, (), outs_for("result", out), ["input"])
    return arrays["result"]


def plan_like_first(
    kernel: str, views: Mapping[str, View], outs: Mapping[str, View], axis: int | None
) -> tuple[Plan, dict[Slot, View], list[Result]]:
    """Plan a result like the first argument. Return the plan, with no walks yet, and the two."""
    require_real(views)
    first = next(iter(views.values()))
    dtype, order = _dtypes.float_dtype(first.name, first.dtype), memory_order(first)
    if axis is not None:
        class_axis(first, axis)
    result = new_result("result", dtype, (), first.shape, order)
    written, results = result_or_out(result, outs, also=_dtypes.computing_dtype(dtype))
    space = Space(first.shape, (), tuple(a for a in order if a != axis), axis)
    plan = Plan(kernel, WANTS_GRAD, dtype == _dtypes.FLOAT64, space, ())
    return plan, {Slot.INPUT: first, Slot.GRAD: written}, results


def prepare_rows(
    views: Mapping[str, View], outs: Mapping[str, View], kernel: str, axis: int | None
) -> Prepared:
    [input] = views.values()
    plan, operands, results = plan_like_first(kernel, views, outs, class_axis(input, axis))
    return Prepared(replace(plan, walks=plan_walks(plan.space, operands)), (*results,))


def _prepare_totals(
    views: Mapping[str, View], outs: Mapping[str, View], kernel: str, requested_axis: int | None
) -> Prepared:
    require_real(views)
    input = views["input"]
    axis, order = class_axis(input, requested_axis), memory_order(input)
    dtype = _dtypes.computing_dtype(_dtypes.float_dtype("input", input.dtype))
    result = new_result("result", dtype, (), without(input.shape, axis), order_without(order, axis))
    written, results = result_or_out(result, outs)
    space = Space(input.shape, tuple(a for a in order if a != axis), (), axis)
    operands = {Slot.INPUT: input, Slot.VALUE: written.repeat_along(axis, input.shape)}
    plan = Plan(kernel, WANTS_VALUE, dtype == _dtypes.FLOAT64, space, plan_walks(space, operands))
    return Prepared(plan, (*results,))
