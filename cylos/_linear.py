"""linear_cross_entropy: its definition, and the checks on its arguments."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np

from cylos import _dtypes
from cylos._arrays import Array, as_array, device_of, is_on_gpu, module_of, stand_in
from cylos._batching import Batching
from cylos._chunked_logits import Layer, in_chunks
from cylos._evaluate import (
    Request,
    arguments_of,
    check_layer_dimensions,
    evaluate,
    find_denominator,
)
from cylos._loss import Loss, P, Weighing, new_loss
from cylos._multiclass import cross_entropy
from cylos._plan import WANTS_GRAD, WANTS_VALUE
from cylos._views import View, require_countable, require_real

_MOST_INPUT_AXES = 63  # the chunks add one, and NumPy has 64


class _CommonWithoutOut(Weighing, total=False):
    reduction: Literal["mean", "sum", "none"]


class _Call(NamedTuple):
    layer: Layer
    entropy: Request  # of the whole, with stand-ins for the logits that take no memory


def _evaluate(call: _Call, batching: Batching, wants: int) -> Any:
    layer, entropy = call
    arrays, reduction, check = arguments_of(entropy)
    _check_scales(arrays, reduction)
    # This also checks the shapes and the labels.
    unscaled = entropy._replace(common={**entropy.common, "grad_output": None})
    total = find_denominator(unscaled, batching)
    if reduction == "mean":
        arrays.setdefault("denominator", as_array("denominator", total))
    try:
        # Infinities and NaN pass through the products silently, as through the kernels.
        with device_of(layer.input), np.errstate(all="ignore"):
            value, grads = in_chunks(layer, entropy, arrays, reduction, check, wants)
    except ValueError as in_chunk:
        try:  # to name a bad probability by its place in the whole target
            evaluate(entropy, batching, WANTS_VALUE)
        except ValueError as in_whole:
            raise in_whole from None
        raise in_chunk
    return {WANTS_VALUE: value, WANTS_GRAD: grads}.get(wants, (value, grads))


class LinearLoss(Loss[P]):
    _lacks = ("out",)
    _evaluate = staticmethod(_evaluate)
    _find_denominator = staticmethod(lambda call, batch: find_denominator(call.entropy, batch))


def _define_linear_loss(define: Callable[P, _Call]) -> LinearLoss[P]:
    return new_loss(LinearLoss[P], define)


@_define_linear_loss
def linear_cross_entropy(
    input: Array,
    linear_weight: Array,
    target: Array,
    *,
    linear_bias: Array | None = None,
    weight: Array | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    **common: Unpack[_CommonWithoutOut],
) -> _Call:
    """cross_entropy(input @ linear_weight.T + linear_bias, target), a chunk of rows at a time.

    `input` has shape (..., H), `linear_weight` (C, H) and `linear_bias` (C,). `target` holds
    class ids of shape (...), or probabilities of shape (..., C). The logits are never all in
    memory, and those of masked samples are not computed.

    The gradient is a tuple: that of `input`, of `linear_weight`, and of `linear_bias` or None.

    weight, ignore_index, label_smoothing, z_loss, softcap
        As for `cross_entropy`.

    >>> hidden, head = [[1.0, 2.0], [3.0, 4.0]], [[1.0, 0.0], [-1.0, 1.0]]
    >>> value, grads = cylos.linear_cross_entropy.value_and_grad(hidden, head, [1, -100])
    >>> round(value, 4), grads[0].tolist(), grads[1].tolist(), grads[2]
    (np.float64(0.6931), [[1.0, -0.5], [0.0, 0.0]], [[0.5, 1.0], [-0.5, -1.0]], None)
    """
    layer = _checked_layer(input, linear_weight, linear_bias)
    shape = (*layer.input.shape[:-1], layer.weight.shape[0])
    require_countable("input @ linear_weight.T", shape)
    with device_of(layer.input):
        logits = stand_in(shape, layer.dtype, module_of(layer.input))
    entropy = type(cross_entropy)._define(
        logits,
        target,
        axis=-1,
        weight=weight,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        **common,
    )
    check_layer_dimensions(entropy, input, linear_weight, linear_bias)
    return _Call(layer, entropy)


def _view(name: str, array: Array) -> View:
    return View(name, array.dtype, array.shape, array.strides)


def _checked_layer(input: Array, weight: Array, bias: Array | None) -> Layer:
    given = {"input": input, "linear_weight": weight}
    given |= {} if bias is None else {"linear_bias": bias}
    arrays = {name: as_array(name, value) for name, value in given.items()}
    require_real({name: _view(name, array) for name, array in arrays.items()})
    for name, array in arrays.items():
        _dtypes.float_dtype(name, array.dtype)
        require_countable(name, array.shape)
    if any(map(is_on_gpu, arrays.values())):
        from cylos.gpu._backend import backend_for

        backend_for(arrays)  # refuses a mix of devices

    input, weight, bias = arrays["input"], arrays["linear_weight"], arrays.get("linear_bias")
    if input.ndim == 0:
        raise ValueError("input has shape (), expected an axis of features")
    if input.ndim > _MOST_INPUT_AXES:
        raise ValueError(f"input has {input.ndim} axes, expected at most {_MOST_INPUT_AXES}")
    if weight.ndim != 2 or weight.shape[0] == 0 or weight.shape[1] != input.shape[-1]:
        raise ValueError(
            f"linear_weight has shape {weight.shape}, expected (C, {input.shape[-1]}): "
            "a row of input's features for each of at least one class"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"linear_bias has shape {bias.shape}, expected {weight.shape[:1]}")
    return Layer(input, weight, bias)


def _check_scales(arrays: dict[str, Array], reduction: str) -> None:
    """Check what a chunk cannot: that grad_output suits the whole loss."""
    if "grad_output" in arrays and reduction == "none":
        grad_output = _view("grad_output", arrays["grad_output"])
        grad_output.broadcast_to(arrays["input"].shape[:-1], "the unreduced loss's shape")
