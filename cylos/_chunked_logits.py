"""Cross-entropy of a linear layer's logits, made and used up a chunk of rows at a time.

The products go to BLAS or cuBLAS, and the kernel turns each chunk into its gradient in place.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cylos import _dtypes
from cylos._arrays import Array, address_of, module_of
from cylos._batching import Batching
from cylos._dtypes import Dtype
from cylos._evaluate import Request
from cylos._execute import execute
from cylos._families import label_as_read
from cylos._plan import WANTS_GRAD, WANTS_VALUE
from cylos._reductions import prepare_loss

# Each chunk reads the whole weight and rewrites its gradient, so chunks should be few and tall.
_CHUNKS = 5
_ENOUGH_ROWS = 1024
_SMALL_BYTES = 4 << 20  # memory that is not worth saving
_BLOCK_BYTES = 12 << 20  # of the weight, in one product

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

    weight = layer.weight.astype(dtype, copy=not _suits_blas(layer.weight))
    bias = None if layer.bias is None else layer.bias.astype(dtype, copy=False)
    room = xp.empty((height, classes), dtype)
    value = xp.zeros((1, *samples), dtype) if reduction == "none" else xp.zeros((), np.float64)
    grads = _Gradients(xp, layer, weight) if wants & WANTS_GRAD else None
    settings = entropy.family, entropy.settings, Batching(), wants | WANTS_VALUE, reduction
    for chunk in _chunks(rows, height):
        features = input[chunk].astype(dtype, copy=False)
        if not skips_masked:
            features = xp.where(is_active[chunk][:, None], features, dtype.type(0))
        logits = room[: features.shape[0]]
        for block in _interruptible_blocks(xp, weight):
            xp.matmul(features, weight[block].T, out=logits[:, block])
        if bias is not None:
            xp.add(logits, bias, out=logits)

        own = arrays | {name: array[chunk] for name, array in per_row.items()} | {"input": logits}
        outs = {"grad": logits} if grads else None
        execute(prepare_loss, settings, own, entropy.options, outs, ["input"], check)
        if grads:
            grads.add(chunk, features, logits)
        if reduction == "none":
            value[chunk] = own["value"]
        else:
            xp.add(value, own["value"], out=value)
    value = value.reshape(samples) if reduction == "none" else value[()]
    return value, grads.finish() if grads else ()


class _Gradients:
    def __init__(self, xp: Any, layer: Layer, weight: Array) -> None:
        self._xp, self._layer, self._weight = xp, layer, weight
        self._of_input = xp.zeros((1, *layer.input.shape), _result_dtype(layer.input))
        self._of_weight: Array | None = None
        self._of_bias = None if layer.bias is None else xp.zeros(layer.bias.shape, np.float64)

    def add(self, chunk: _Rows, features: Array, of_logits: Array) -> None:
        xp, weight = self._xp, self._weight
        of_features = xp.zeros(features.shape, features.dtype)
        for block in _interruptible_blocks(xp, weight):
            xp.add(of_features, xp.matmul(of_logits[:, block], weight[block]), out=of_features)
        # In a product, the zeros of a row that has no gradient would not cancel a NaN.
        # Looking for one first spares the CPU a pass over the logits, but a GPU would have to wait.
        if xp is not np or not (np.isfinite(features).all() and np.isfinite(of_features).all()):
            has_gradient, zero = xp.any(of_logits, axis=1)[:, None], features.dtype.type(0)
            features, of_features = (
                xp.where(has_gradient, a, zero) for a in (features, of_features)
            )

        self._of_input[chunk] = of_features.astype(self._of_input.dtype, copy=False)
        if self._of_bias is not None:
            ones = xp.ones(features.shape[:1], features.dtype)
            xp.add(self._of_bias, xp.matmul(ones, of_logits), out=self._of_bias)
        self._add_to_weight(features, of_logits)

    def _add_to_weight(self, features: Array, of_logits: Array) -> None:
        xp, blocks = self._xp, _class_blocks(self._weight)
        if self._of_weight is None:
            self._of_weight = xp.empty(self._weight.shape, features.dtype)
            for block in blocks:
                xp.matmul(of_logits.T[block], features, out=self._of_weight[block])
            return
        # matmul cannot add to its result, and a whole product would be as large as the weight.
        room = xp.empty(self._of_weight[blocks[0]].shape, features.dtype)
        for block in blocks:
            part = self._of_weight[block]
            xp.add(part, xp.matmul(of_logits.T[block], features, out=room[: len(part)]), out=part)

    def finish(self) -> tuple[Array | None, ...]:
        of_input = self._of_input.reshape(self._layer.input.shape)
        return tuple(
            None if grad is None else grad.astype(_result_dtype(argument), copy=False)
            for grad, argument in zip(
                (of_input, self._of_weight, self._of_bias), self._layer, strict=True
            )
        )


def _suits_blas(matrix: Array) -> bool:
    """Whether matmul takes it as it lies. Any other matrix would be copied for every chunk."""
    is_aligned = not any(n % matrix.itemsize for n in (address_of(matrix), *matrix.strides))
    return is_aligned and bool(min(matrix.strides) == matrix.itemsize)


def _class_blocks(weight: Array) -> list[slice]:
    classes, width = weight.shape
    step = max(_BLOCK_BYTES // max(width * weight.itemsize, 1), _ENOUGH_ROWS)
    return [slice(first, first + step) for first in range(0, classes, step)]


def _interruptible_blocks(xp: Any, weight: Array) -> list[slice]:
    """Ctrl-C has to wait for a product on the CPU, so each is kept short."""
    return _class_blocks(weight) if xp is np else [slice(None)]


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
