"""MXNet's SoftmaxOutput operator and its backward pass."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from math import prod
from typing import Literal

from cylos._core.arrays import dtypes
from cylos._core.arrays.conversion import Array, address_of, as_array
from cylos._core.arrays.dimensions import require_aligned, with_dimensions
from cylos._core.arrays.dtypes import FLOAT64
from cylos._core.arrays.views import Placement, Shape, View, without
from cylos._core.calls.front import result_of
from cylos._core.calls.overlap import check_out
from cylos._core.calls.prepared import Call
from cylos._core.declarations import options
from cylos._core.declarations.arguments import Argument, CoreAxis, Extent
from cylos._core.declarations.formula import Formula, Terms
from cylos._core.declarations.kernel import Kernel
from cylos._core.declarations.operator import Axes, Declaration, Output, Settings
from cylos._core.plan import Pipeline, Plan, Space
from cylos._core.planning.alignment import Alignment, label_as_read
from cylos._core.planning.batching import Batching
from cylos._core.planning.denominators import LABEL_WEIGHTS
from cylos._core.planning.pipelines import plan_operator
from cylos._core.planning.query import Query
from cylos._core.planning.results import Results
from cylos._core.tracing.primitives import at_least
from cylos._core.tracing.program import Traced
from cylos._ops.regression import squared_error
from cylos._ops.softmax import SOFTMAX
from cylos.gpu._drivers import by_rows

_FORWARD = Declaration(
    {"data": Argument(role="input")},
    core_axis=CoreAxis.CHOSEN,
    results={"result": Output()},
    reductions=(),
)
_OF_IDS = Declaration(
    {
        "output": Argument(role="input"),
        "label": Argument(Extent.IDS, role="target"),
        "grad_output": Argument(role="element_scale"),
        "grad_scale": Argument(Extent.BROADCAST, role="grad_output"),
    },
    core_axis=CoreAxis.CHOSEN,
)
# output - label is half the gradient of their squared error, which grad_output weighs.
_OF_PROBABILITIES = Declaration(
    {**_OF_IDS.arrays, "label": Argument(role="target"), "grad_output": Argument(role="weight")},
)
_BACKWARD = Kernel(
    "softmax_backward",
    cpu="softmax_backward.run_softmax_backward",
    gpu=by_rows("softmax_backward"),
    reads=["input", "target", "element_scale"],
    writes=["result"],
    options=["smooth_alpha"],
)
_NORMALIZATIONS = ("null", "batch", "valid")


@Formula
def at_least_one(count: Traced) -> Terms:
    """MXNet divides by 1 where no label is valid."""
    return Terms(at_least(count, 1), {})


def softmax_output(
    data: Array,
    *,
    multi_output: bool = False,
    preserve_shape: bool = False,
    out: Array | None = None,
) -> Array:
    """Return the softmax of `data`, as MXNet's SoftmaxOutput does.

    By default the first axis is the batch, and all the others together are the classes.

    Parameters
    ----------
    data : array_like
        The logits.
    multi_output : bool
        The second axis is the classes. This wins over `preserve_shape`.
    preserve_shape : bool
        The last axis is the classes.
    out : ndarray, optional
        Receives the result. May be `data`.

    Returns
    -------
    ndarray
        The probabilities, of `data`'s shape and float type.

    References
    ----------
    MXNet, `SoftmaxOutput`.
    https://github.com/apache/mxnet/blob/05321655/src/operator/softmax_output.cc

    Examples
    --------
    >>> cylos.softmax_output([[0.0, 0.0], [0.0, -np.inf]])
    array([[0.5, 0.5],
           [1. , 0. ]])
    """
    arrays = {"data": as_array("data", data)}
    shape, axis = _as_seen("data", arrays["data"].shape, multi_output, preserve_shape)
    query = Query(_FORWARD, SOFTMAX, Settings(axis), Batching(), ("result",))
    return _execute_as(shape, plan_operator, query, arrays, out)


def softmax_output_backward(
    output: Array,
    label: Array,
    *,
    grad_output: Array | None = None,
    grad_scale: float = 1.0,
    ignore_label: float = -1,
    use_ignore: bool = False,
    multi_output: bool = False,
    preserve_shape: bool = False,
    normalization: Literal["null", "batch", "valid"] = "null",
    smooth_alpha: float = 0.0,
    out: Array | None = None,
    check: bool = True,
) -> Array:
    """Return the gradient of MXNet's SoftmaxOutput: grad_scale (output - q) grad_output / D.

    Parameters
    ----------
    output : array_like
        What `softmax_output` returned.
    label : array_like
        One class id for each softmax, in any shape. If it has `output`'s shape it is q itself,
        and then D is 1, and nothing is ignored or smoothed.
    grad_output : array_like, optional
        Of `output`'s shape.
    grad_scale : float
        Multiplies the result.
    multi_output, preserve_shape : bool
        As given to `softmax_output`.
    ignore_label : int
    use_ignore : bool
        If true, positions labelled `ignore_label` get zeros.
    normalization : str
        D is the number of positions in one sample for "null" (1, unless `multi_output`),
        of all positions for "batch", and of labels other than `ignore_label` for "valid".
    smooth_alpha : float
        q is 1 - smooth_alpha at the label, and the other classes share the rest equally.
        `multi_output` does not smooth.
    out : ndarray, optional
        Receives the gradient. May be `output`.
    check : bool
        If false, a bad label gives NaN for its position instead of an error.

    Returns
    -------
    ndarray
        The gradient by the logits, of `output`'s shape and float type.

    References
    ----------
    MXNet, `SoftmaxOutput`.
    https://github.com/apache/mxnet/blob/05321655/src/operator/softmax_output.cc

    Examples
    --------
    >>> cylos.softmax_output_backward([[0.25, 0.75]], [1])
    array([[ 0.25, -0.25]])
    """
    arrays = {"output": as_array("output", output), "label": as_array("label", label)}
    if grad_output is not None:
        arrays["grad_output"] = as_array("grad_output", grad_output)
    arrays["grad_scale"] = as_array("grad_scale", options.real_number("grad_scale", grad_scale))
    shape, axis = _as_seen("output", arrays["output"].shape, multi_output, preserve_shape)
    alpha = options.fraction("smooth_alpha", smooth_alpha)
    counting = (
        axis,
        options.whole_number("ignore_label", ignore_label),
        options.flag("use_ignore", use_ignore),
        options.choice("normalization", normalization, _NORMALIZATIONS),
    )
    check = options.flag("check", check)

    ids, positions = arrays["label"], without(shape, axis)
    if named := with_dimensions({"output": output, "label": label, "grad_output": grad_output}):
        placements: dict[str, Placement] = {n: (*range(a.ndim),) for n, a in named.items()}
        if ids.shape != arrays["output"].shape:
            placements["label"] = _placement_of_ids(ids.shape, shape, axis)
        require_aligned(named, placements)
    if ids.shape == arrays["output"].shape:
        return _execute_as(ids.shape, _plan_difference, (), arrays, out)
    if ids.size != prod(positions):
        raise ValueError(
            f"label has shape {ids.shape}, expected {prod(positions)} class ids, "
            f"or probabilities of shape {arrays['output'].shape}"
        )
    if out is not None:  # now, since reshaping may copy the labels
        check_out(out, {"label": ids}, [])
    arrays["label"] = ids.reshape(positions)
    return _execute_as(
        shape, _plan_backward, counting, arrays, out, 0.0 if multi_output else alpha, check
    )


def _as_seen(
    name: str, shape: Shape, multi_output: bool, preserve_shape: bool
) -> tuple[Shape, int]:
    """Return the shape with the classes as one axis, and that axis."""
    multi_output = options.flag("multi_output", multi_output)
    preserve_shape = options.flag("preserve_shape", preserve_shape)
    if len(shape) < 1 + multi_output:
        wanted = "two axes for multi_output" if multi_output else "one axis"
        raise ValueError(f"{name} has shape {shape}, expected at least {wanted}")
    if multi_output or preserve_shape:
        return shape, 1 if multi_output else len(shape) - 1
    return (shape[0], prod(shape[1:])), 1


def _placement_of_ids(ids: Shape, shape: Shape, class_axis: int) -> Placement:
    """Ids are read in C order, so an axis of theirs runs along the one with an equal step."""
    positions, axes = without(shape, class_axis), without((*range(len(shape)),), class_axis)
    by_step = {prod(positions[i + 1 :]): a for i, a in enumerate(axes) if positions[i] != 1}
    return tuple(by_step.get(prod(ids[i + 1 :])) for i in range(len(ids)))


def _execute_as(
    shape: Shape,
    planner: Callable[..., Pipeline],
    query: Hashable,
    arrays: dict[str, Array],
    out: Array | None,
    smooth_alpha: float = 0.0,
    check: bool = True,
) -> Array:
    """Run with the first array, grad_output and `out` reshaped, by a copy if need be."""
    name, first = next(iter(arrays.items()))

    def run(out: Array | None) -> Array:
        outs = {} if out is None else {"result": out}
        call = Call(query, arrays, {"smooth_alpha": smooth_alpha}, outs, check, planner)
        return result_of(call, [name])

    if shape == first.shape:
        return run(out)
    if out is not None:
        check_out(out, arrays, [name])
    for key, array in ("grad_output", arrays.get("grad_output")), ("out", out):
        if array is not None and array.shape != first.shape:
            raise ValueError(f"{key} has shape {array.shape}, expected {first.shape}")
    arrays |= {key: arrays[key].reshape(shape) for key in (name, "grad_output") if key in arrays}
    result = run(None if out is None else out.reshape(shape)).reshape(first.shape)
    if out is not None and address_of(result) != address_of(out):
        out[...] = result
    return result if out is None else out


def _result(aligned: Alignment, results: Results) -> View:
    allowed = [aligned.dtype, dtypes.computing_dtype(aligned.dtype)]
    return aligned.add_result(results, "result", allowed, aligned.axes(Axes.ALL))


def _plan_difference(views: Mapping[str, View], outs: Mapping[str, View], _: object) -> Pipeline:
    aligned, results = Alignment(views, _OF_PROBABILITIES, squared_error, Settings()), Results(outs)
    plan = aligned.plan(kept=()).with_views({"input_grad": _result(aligned, results)})
    return Pipeline([replace(plan, divisor=2)], results.allocations)


def _plan_backward(
    views: Mapping[str, View], outs: Mapping[str, View], query: tuple[int, int, bool, str]
) -> Pipeline:
    axis, ignore_label, use_ignore, normalization = query
    settings = Settings(axis, ignore_label if use_ignore else None)
    aligned, results = Alignment(views, _OF_IDS, _BACKWARD, settings), Results(outs)
    reading, shape = aligned.plan(kept=()), aligned.shape
    writing = reading.with_views({"result": _result(aligned, results)})
    if normalization == "valid":
        labels = aligned.views["label"]
        count, divisor = (
            aligned.add_result(results, n, [FLOAT64], ()) for n in ("count", "divisor")
        )
        counting = replace(
            reading,
            kernel=LABEL_WEIGHTS,
            views={"target": labels, "value": count},
            ignored_label=label_as_read(ignore_label, labels.dtype),
        )
        clamping = Plan(at_least_one, True, Space(shape, kept=()), {})
        plans = [
            counting,
            clamping.with_views({"count": count, "value": divisor}),
            writing.with_views({"denominator": divisor}),
        ]
    else:
        counted = without(shape, axis) if normalization == "batch" else shape[axis + 1 :]
        plans = [replace(writing, divisor=prod(counted))]
    expected = {"label": aligned.expected["label"].replace("ignore_index", "ignore_label")}
    return Pipeline(plans, results.allocations, reading, expected)
