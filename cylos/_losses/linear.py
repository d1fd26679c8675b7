"""Losses of a linear layer's logits."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NoReturn, Unpack

import numpy as np

from cylos._arrays import dtypes
from cylos._arrays.conversion import Array, as_array, device_of, is_on_gpu, module_of, stand_in
from cylos._arrays.dimensions import require_aligned, with_dimensions
from cylos._arrays.views import require_countable, require_real, views_of
from cylos._declarations.operator import Argument, CoreAxis, Declaration, Extent, Selection
from cylos._engine import replays
from cylos._engine.requests import Request, arrays_of, evaluate, placements_of
from cylos._losses.chunked_logits import LAYER, Layer, in_chunks
from cylos._losses.interface import Scaling
from cylos._losses.loss import Loss, P, new_loss
from cylos._losses.multiclass import cross_entropy
from cylos._planning.batching import Batching

_MOST_INPUT_AXES = 63  # the chunks add one, and NumPy has 64

_ENTROPY = cross_entropy._declaration
_DECLARATION = Declaration(
    {
        "input": Argument(),
        "linear_weight": Argument(Extent.OWN),
        "target": _ENTROPY.arrays["target"]._replace(differentiable=False),
        "linear_bias": Argument(Extent.OWN),
        "weight": _ENTROPY.arrays["weight"],
    },
    {name: check for name, check in _ENTROPY.options.items() if name != "axis"},
    core_axis=CoreAxis.LAST,
    wrt=LAYER,
)


class _CommonWithoutOut(Scaling, total=False):
    reduction: Literal["mean", "sum", "none"]


class LinearLoss(Loss[P]):
    _lacks = ("out",)
    _call = replays.call_afresh  # its products are not launches

    def _evaluate(self, request: Request) -> Mapping[str, Array]:
        layer = _checked_layer({n: a for n, a in request.arguments.items() if n in LAYER})
        entropy = _of_whole_logits(request, layer)
        arrays = arrays_of(entropy)
        _check_dimensions(request.arguments, entropy, arrays)
        # This also checks the shapes and the labels.
        counting = entropy._replace(query=entropy.query._replace(results=()))
        total = evaluate(counting, arrays)
        if not request.query.results:
            return total
        if request.query.reduction == "mean":
            arrays.setdefault("denominator", as_array("denominator", total["denominator"]))
        try:
            # Infinities and NaN pass through the products silently, as through the kernels.
            with device_of(layer.input), np.errstate(all="ignore"):
                return in_chunks(layer, entropy, arrays)
        except ValueError as in_chunk:
            try:  # to name a bad probability by its place in the whole target
                evaluate(entropy._replace(query=entropy.query._replace(results=("value",))), arrays)
            except ValueError as in_whole:
                raise in_whole from None
            raise in_chunk

    def _over(self, batching: Batching) -> NoReturn:
        raise TypeError(f"loss is {self!r}, expected one without a linear layer")


def _define(definition: Callable[P, Selection]) -> LinearLoss[P]:
    return new_loss(LinearLoss, _DECLARATION, definition)


@_define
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
) -> Selection:
    """Cross-entropy of a linear layer's logits, which are never all in memory.

    ``cross_entropy(input @ linear_weight.T + linear_bias, target)``, a chunk of rows at a time.
    The logits of masked samples are not computed.

    Parameters
    ----------
    input, linear_weight : array_like
        Of shapes (..., H) and (C, H).
    target : array_like
        Class ids of shape (...), or probabilities of shape (..., C).
    linear_bias : array_like, optional
        Of shape (C,). Its gradient is None if it is absent.
    weight, ignore_index, label_smoothing, z_loss, softcap
        As for `cross_entropy`.

    Examples
    --------
    >>> hidden, head = [[1.0, 2.0], [3.0, 4.0]], [[1.0, 0.0], [-1.0, 1.0]]
    >>> value, grads = cylos.linear_cross_entropy.value_and_grad(hidden, head, [1, -100])
    >>> round(value, 4), grads[0].tolist(), grads[1].tolist(), grads[2]
    (np.float64(0.6931), [[1.0, -0.5], [0.0, 0.0]], [[0.5, 1.0], [-0.5, -1.0]], None)
    """
    return cross_entropy._interface.definition(
        input,
        target,
        axis=-1,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
    )


def _of_whole_logits(request: Request, layer: Layer) -> Request:
    """Return the call to cross_entropy, with a stand-in for the logits that takes no memory."""
    shape = (*layer.input.shape[:-1], layer.weight.shape[0])
    require_countable("input @ linear_weight.T", shape)
    with device_of(layer.input):
        logits = stand_in(shape, layer.dtype, module_of(layer.input))
    others = {name: array for name, array in request.arguments.items() if name not in LAYER}
    query = request.query._replace(declaration=_ENTROPY)
    return request._replace(query=query, arguments={"input": logits, **others})


def _check_dimensions(given: Mapping[str, Any], entropy: Request, arrays: dict[str, Array]) -> None:
    """Compare the names of dimensions across the layer and the loss of its logits."""
    if named := with_dimensions(given):
        *samples, classes, features = range(arrays["input"].ndim + 1)
        placements = placements_of(entropy.query, arrays, named)
        placements["input"] = (*samples, features)
        placements |= {"linear_weight": (classes, features), "linear_bias": (classes,)}
        require_aligned(named, placements)


def _checked_layer(given: Mapping[str, Any]) -> Layer:
    arrays = {name: as_array(name, value) for name, value in given.items()}
    require_real(views_of(arrays))
    for name, array in arrays.items():
        dtypes.float_dtype(name, array.dtype)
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
