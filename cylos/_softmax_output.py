"""MXNet's SoftmaxOutput operator and its backward pass."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any, Literal

from cylos import _dtypes, _options
from cylos._arrays import Array, address_of, as_array
from cylos._dimensions import require_aligned, with_dimensions
from cylos._execute import Prepared, Preparer, execute
from cylos._families import label_as_read
from cylos._out import check_out
from cylos._plan import WANTS_VALUE, Plan, Slot, plan_walks
from cylos._results import Result, new_result, outs_for
from cylos._softmax import plan_like_first, prepare_rows
from cylos._views import Placement, Shape, View, require_same_shape, without

_NORMALIZATIONS = ("null", "batch", "valid")


def softmax_output(
    data: Array,
    *,
    multi_output: bool = False,
    preserve_shape: bool = False,
    out: Array | None = None,
) -> Array:
    """Return the softmax of `data`, as MXNet's SoftmaxOutput does.

    By default the first axis is the batch, and all the others together are the classes.

    multi_output
        The second axis is the classes. This wins over `preserve_shape`.
    preserve_shape
        The last axis is the classes.
    out
        Receives the result. May be `data`.

    >>> cylos.softmax_output([[0.0, 0.0], [0.0, -np.inf]])
    array([[0.5, 0.5],
           [1. , 0. ]])
    """
    arrays = {"data": as_array("data", data)}
    shape, axis = _as_seen("data", arrays["data"].shape, multi_output, preserve_shape)
    return _execute_as(shape, prepare_rows, ("softmax", axis), arrays, out)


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

    `output` is what `softmax_output` returned, with the same `multi_output` and
    `preserve_shape`. A `label` of its shape is q itself, and then D is 1 and the options
    below do not apply. Otherwise `label` holds one class id for each softmax, in any shape.

    ignore_label, use_ignore
        With `use_ignore`, positions with this label get zeros.
    normalization
        D is the number of positions in one sample for "null" (1, unless `multi_output`),
        of all positions for "batch", and of labels other than `ignore_label` for "valid".
    smooth_alpha
        q is 1 - smooth_alpha at the label, and the other classes share the rest equally.
        `multi_output` does not smooth.
    out
        Receives the gradient. May be `output`.
    check
        If false, a bad label gives NaN for its position instead of an error.

    >>> cylos.softmax_output_backward([[0.25, 0.75]], [1])
    array([[ 0.25, -0.25]])
    """
    arrays = {"output": as_array("output", output), "label": as_array("label", label)}
    if grad_output is not None:
        arrays["grad_output"] = as_array("grad_output", grad_output)
    arrays["grad_scale"] = as_array("grad_scale", _options.real_number("grad_scale", grad_scale))
    shape, axis = _as_seen("output", arrays["output"].shape, multi_output, preserve_shape)
    alpha = _options.fraction("smooth_alpha", smooth_alpha)
    settings = (
        axis,
        _options.whole_number("ignore_label", ignore_label),
        _options.flag("use_ignore", use_ignore),
        _options.choice("normalization", normalization, _NORMALIZATIONS),
    )
    check = _options.flag("check", check)

    ids, positions = arrays["label"], without(shape, axis)
    if named := with_dimensions({"output": output, "label": label, "grad_output": grad_output}):
        placements: dict[str, Placement] = {n: (*range(a.ndim),) for n, a in named.items()}
        if ids.shape != arrays["output"].shape:
            placements["label"] = _placement_of_ids(ids.shape, shape, axis)
        require_aligned(named, placements)
    if ids.shape == arrays["output"].shape:
        return _execute_as(ids.shape, _prepare_difference, (), arrays, out)
    if ids.size != prod(positions):
        raise ValueError(
            f"label has shape {ids.shape}, expected {prod(positions)} class ids, "
            f"or probabilities of shape {arrays['output'].shape}"
        )
    if out is not None:  # now, since reshaping may copy the labels
        check_out(out, {"label": ids}, [])
    arrays["label"] = ids.reshape(positions)
    options = (0.0 if multi_output else alpha,)
    return _execute_as(shape, _prepare_backward, settings, arrays, out, options, check)


def _as_seen(
    name: str, shape: Shape, multi_output: bool, preserve_shape: bool
) -> tuple[Shape, int]:
    """Return the shape with the classes as one axis, and that axis."""
    multi_output = _options.flag("multi_output", multi_output)
    preserve_shape = _options.flag("preserve_shape", preserve_shape)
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
    prepare: Preparer,
    settings: tuple[Any, ...],
    arrays: dict[str, Array],
    out: Array | None,
    options: tuple[float, ...] = (),
    check: bool = True,
) -> Array:
    """Run with the first array, grad_output and `out` reshaped, by a copy if need be."""
    name, first = next(iter(arrays.items()))
    if shape == first.shape:
        execute(prepare, settings, arrays, options, outs_for("result", out), [name], check)
        return arrays["result"]
    if out is not None:
        check_out(out, arrays, [name])
    for key, array in ("grad_output", arrays.get("grad_output")), ("out", out):
        if array is not None and array.shape != first.shape:
            raise ValueError(f"{key} has shape {array.shape}, expected {first.shape}")
    arrays |= {key: arrays[key].reshape(shape) for key in (name, "grad_output") if key in arrays}
    flat_out = None if out is None else out.reshape(shape)
    execute(prepare, settings, arrays, options, outs_for("result", flat_out), [name], check)
    result = arrays["result"].reshape(first.shape)
    if out is not None and address_of(result) != address_of(out):
        out[...] = result
    return result if out is None else out


def _plan_for(
    kernel: str, views: Mapping[str, View], outs: Mapping[str, View], axis: int | None
) -> tuple[Plan, dict[Slot, View], list[Result]]:
    """Return a backward plan with no walks yet, its operands but for the labels, and its result."""
    plan, operands, results = plan_like_first(kernel, views, outs, axis)
    first = operands[Slot.INPUT]
    operands[Slot.GRAD_OUTPUT] = views["grad_scale"].broadcast_to(first.shape, "")
    if "grad_output" in views:
        require_same_shape(views["grad_output"], first)
        operands[Slot.WEIGHT if axis is None else Slot.EXTRA] = views["grad_output"]
    return plan, operands, results


def _prepare_difference(views: Mapping[str, View], outs: Mapping[str, View]) -> Prepared:
    # output - label is half the gradient of their squared error.
    plan, operands, results = _plan_for("squared_error", views, outs, None)
    walks = plan_walks(plan.space, operands | {Slot.TARGET: views["label"]})
    return Prepared(replace(plan, walks=walks, divisor=2), (*results,))


def _prepare_backward(
    views: Mapping[str, View],
    outs: Mapping[str, View],
    axis: int,
    ignore_label: int,
    use_ignore: bool,
    normalization: str,
) -> Prepared:
    plan, operands, results = _plan_for("softmax_backward", views, outs, axis)
    shape = plan.space.shape
    labels = operands[Slot.TARGET] = views["label"].repeat_along(axis, shape)
    ignored = label_as_read(ignore_label, labels.dtype)
    plan = replace(plan, ignored_label=ignored if use_ignore else None)
    screen = replace(plan, wants=0, walks=plan_walks(plan.space, operands))

    shares = None
    if normalization == "valid":
        count = new_result("count", _dtypes.FLOAT64, ())
        results.append(count)
        operands[Slot.DENOMINATOR] = count.view.broadcast_to(shape, "")
        walks = plan_walks(
            plan.space, {Slot.TARGET: labels, Slot.VALUE: operands[Slot.DENOMINATOR]}
        )
        shares = replace(plan, kernel="label_shares", wants=WANTS_VALUE, walks=walks)
        shares = replace(shares, ignored_label=ignored, least_value=1)
    else:
        counted = without(shape, axis) if normalization == "batch" else shape[axis + 1 :]
        plan = replace(plan, divisor=prod(counted))
    ignoring = f" or ignore_label, {ignore_label}" if use_ignore else ""
    expected = {"label": f"a whole class id in [0, {shape[axis]}){ignoring}"}
    main = replace(plan, walks=plan_walks(plan.space, operands))
    return Prepared(main, (*results,), shares, screen, expected)
