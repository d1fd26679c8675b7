"""Cross-entropy of a linear layer's logits, made and used up a chunk of rows at a time.

The products go to BLAS or cuBLAS, and the kernel turns each chunk into its gradient in place.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cylos import _dtypes
from cylos._arrays import Array, module_of
from cylos._batching import Batching
from cylos._dtypes import Dtype
from cylos._evaluate import Request, evaluate
from cylos._families import label_as_read
from cylos._plan import WANTS_GRAD, WANTS_VALUE

# Each chunk reads the whole weight and rewrites its gradient, so chunks should be few and tall.
_CHUNKS = 5
_ENOUGH_ROWS = 1024
_SMALL_BYTES = 4 << 20  # memory that is not worth saving

_Rows = tuple[Array, ...]  # an index along each of the samples' axes


class Layer(NamedTuple):
    input: Array
    weight: Array
    bias: Array | None

    @property
    def dtype(self) -> Dtype:
        """That of the logits."""
        return _dtypes.computing_dtype(_result_dtype(self.input))


def in_chunks(
    layer: Layer,
    entropy: Request,
    arrays: dict[str, Array],
    reduction: str,
    check: bool,
    wants: int,
) -> tuple[Array, tuple[Array | None, ...]]:
    """Return the value and the layer's gradients. Only those that are wanted mean anything."""
    xp, dtype = module_of(layer.input), layer.dtype
    samples, classes = layer.input.shape[:-1], layer.weight.shape[0]
    # A leading axis lets even a single sample be indexed by arrays.
    input, per_row = layer.input[None], _per_row_arrays(xp, arrays, samples, reduction)
    is_active = _find_active(xp, per_row, (1, *samples), ignore_index=entropy.settings[1])
    # Leaving the masked rows out would make a GPU call wait, to learn how many there are.
    skips_masked = check or xp is np
    rows = xp.nonzero(is_active) if skips_masked else _all_rows(xp, is_active.shape)
    height = _chunk_height(rows[0].size, classes * dtype.itemsize)

    weight = layer.weight.astype(dtype, copy=False)
    bias = None if layer.bias is None else layer.bias.astype(dtype, copy=False)
    room = xp.empty((height, classes), dtype)
    value = xp.zeros((1, *samples), dtype) if reduction == "none" else xp.zeros((), np.float64)
    grads = _Gradients(xp, layer, weight) if wants & WANTS_GRAD else None
    for chunk in _chunks(rows, height):
        features = input[chunk].astype(dtype, copy=False)
        if not skips_masked:
            features = xp.where(is_active[chunk][:, None], features, dtype.type(0))
        logits = xp.matmul(features, weight.T, out=room[: features.shape[0]])
        if bias is not None:
            xp.add(logits, bias, out=logits)

        own = {name: array[chunk] for name, array in per_row.items()}
        common = arrays | own | {"reduction": reduction, "check": check, "out": grads and logits}
        request = entropy._replace(input=logits, target=own["target"], common=common)
        losses = evaluate(request, Batching(), wants | WANTS_VALUE)
        if grads:
            losses = losses[0]
            grads.add(chunk, features, logits)
        if reduction == "none":
            value[chunk] = losses
        else:
            xp.add(value, losses, out=value)
    value = value.reshape(samples) if reduction == "none" else value[()]
    return value, grads.finish() if grads else ()


class _Gradients:
    def __init__(self, xp: Any, layer: Layer, weight: Array) -> None:
        self._xp, self._layer, self._weight = xp, layer, weight
        self._of_input = xp.zeros((1, *layer.input.shape), _result_dtype(layer.input))
        self._of_weight: Array | None = None
        self._of_bias = None if layer.bias is None else xp.zeros(layer.bias.shape, np.float64)

    def add(self, chunk: _Rows, features: Array, of_logits: Array) -> None:
        xp = self._xp
        of_features = xp.matmul(of_logits, self._weight)
        self._of_input[chunk] = of_features.astype(self._of_input.dtype, copy=False)
        if self._of_bias is not None:
            ones = xp.ones(features.shape[:1], features.dtype)
            xp.add(self._of_bias, xp.matmul(ones, of_logits), out=self._of_bias)
        if self._of_weight is None:
            self._of_weight = xp.matmul(of_logits.T, features)
            return
        # matmul cannot add to its result, and a whole product would be as large as the weight.
        classes, width = self._of_weight.shape
        step = max(3 * _SMALL_BYTES // max(width * features.itemsize, 1), _ENOUGH_ROWS)
        room = xp.empty((min(step, classes), width), features.dtype)
        for first in range(0, classes, step):
            part = self._of_weight[first : first + step]
            product = xp.matmul(of_logits.T[first : first + step], features, out=room[: len(part)])
            xp.add(part, product, out=part)

    def finish(self) -> tuple[Array | None, ...]:
        of_input = self._of_input.reshape(self._layer.input.shape)
        return tuple(
            None if grad is None else grad.astype(_result_dtype(argument), copy=False)
            for grad, argument in zip(
                (of_input, self._of_weight, self._of_bias), self._layer, strict=True
            )
        )


def _result_dtype(argument: Array) -> Dtype:
    return _dtypes.float_dtype("input", argument.dtype).newbyteorder("=")


def _per_row_arrays(
    xp: Any, arrays: dict[str, Array], samples: tuple[int, ...], reduction: str
) -> dict[str, Array]:
    """Return the arguments that vary by sample, each with all of the samples' axes and one more."""
    found = {"target": xp.asarray(arrays["target"])}
    if "sample_weight" in arrays:
        weights = xp.asarray(arrays["sample_weight"])
        trailing = (1,) * (len(samples) - weights.ndim)
        found["sample_weight"] = xp.broadcast_to(weights.reshape(weights.shape + trailing), samples)
    if "grad_output" in arrays and reduction == "none":
        found["grad_output"] = xp.broadcast_to(xp.asarray(arrays["grad_output"]), samples)
    return {name: array[None] for name, array in found.items()}


def _find_active(
    xp: Any, per_row: dict[str, Array], shape: tuple[int, ...], ignore_index: int | None
) -> Array:
    is_active, target = xp.ones(shape, bool), per_row["target"]
    if "sample_weight" in per_row:
        is_active = per_row["sample_weight"].astype(bool)
    ignored = label_as_read(ignore_index, target.dtype)
    if target.shape == shape and ignored is not None:
        labels = target.astype(np.int64 if _dtypes.is_integer(target.dtype) else np.float64)
        is_active = xp.logical_and(is_active, xp.not_equal(labels, ignored))
    return is_active


def _all_rows(xp: Any, shape: tuple[int, ...]) -> _Rows:
    indices = xp.indices(shape)
    return tuple(indices[axis].reshape((-1,)) for axis in range(len(shape)))


def _chunk_height(rows: int, row_bytes: int) -> int:
    most = max(min(-(-rows // _CHUNKS), _ENOUGH_ROWS), _SMALL_BYTES // row_bytes, 1)
    chunks = max(-(-rows // most), 1)
    return -(-rows // chunks)


def _chunks(rows: _Rows, height: int) -> Iterator[_Rows]:
    """Yield at least one chunk, so that a loss of no rows follows the kernel's rules too."""
    for first in range(0, max(rows[0].size, 1), max(height, 1)):
        yield tuple(index[first : first + height] for index in rows)
