"""A layer's passes over the chunks: forward to the logits, and back from their gradient."""

from collections.abc import Callable
from functools import cache

from cylos._core.arrays import dtypes
from cylos._core.arrays.conversion import Array
from cylos._core.declarations.kernel import grad_of
from cylos._core.library import Library
from cylos._core.products import products_for
from cylos._ops.head.chunks import Chunk, Chunks, only_rows
from cylos._ops.head.layers import Layer
from cylos._ops.head.rows import Rows


class Passes:
    """It fills those of the call's outs that are gradients of the layer's arrays."""

    def __init__(self, xp: Library, layer: Layer, rows: Rows, chunks: Chunks) -> None:
        arrays = rows.call.arrays
        input, weight, bias = arrays[layer.input], arrays[layer.weight], arrays.get(layer.bias)
        self._xp, self._input, self._chunks = xp, input[None], chunks
        dtype = dtypes.float_dtype(layer.input, rows.views[layer.input].dtype)
        computing = dtypes.computing_dtype(dtype)
        is_shared = dtype == rows.views[layer.weight].dtype
        types = xp.product_dtypes(dtype) if is_shared else (computing, computing)
        self._products = products_for(xp, weight, types, chunks.height)
        self._bias = None if bias is None else xp.astype(bias, computing, copy=False)
        grads = [rows.call.outs.get(grad_of(name)) for name in layer]
        self._input_grad, self._weight_grad, self._bias_grad = grads
        self.learns = any(grad is not None for grad in grads)
        if self._input_grad is not None:
            xp.fill(self._input_grad, 0)  # for the rows that no chunk has
        if self._bias_grad is not None:
            self._bias_total = xp.full(self._bias_grad.shape, 0, float)

    def forward(self, chunk: Chunk) -> Array:
        """Return the chunk's logits, which the caller may overwrite."""
        features = self._xp.astype(self._input[chunk], self._products.dtype, copy=False)
        self._chunk, self._features = chunk, self._chunks.masked(chunk, features)
        return self._products.logits_of(self._features, self._bias)

    def backward(self, of_logits: Array) -> None:
        """Take the gradient by the last chunk's logits."""
        xp, products = self._xp, self._products
        has_gradient = cache(lambda: xp.any(of_logits, 1))
        if self._bias_grad is not None:
            xp.add(self._bias_total, xp.column_sums(of_logits), out=self._bias_total)
        if self._input_grad is None and self._weight_grad is None:
            return
        factor = products.as_factor(of_logits)
        if (grad := self._input_grad) is not None:
            of_features = _cleared(xp, products.of_features(factor), has_gradient)
            grad[None][self._chunk] = xp.astype(of_features, grad.dtype, copy=False)
        if (grad := self._weight_grad) is not None:
            products.add_to_weight_total(factor, _cleared(xp, self._features, has_gradient), grad)

    def finish(self) -> None:
        """Round the totals, which are wider than a half, into their results."""
        if self._weight_grad is not None:
            self._products.finish_weight_total(self._weight_grad)
        if self._bias_grad is not None:
            self._bias_grad[...] = self._bias_total


def _cleared(xp: Library, rows: Array, has_gradient: Callable[[], Array]) -> Array:
    """Zero the rows that have no gradient, since in a product its zeros would not cancel a NaN."""
    # Looking for one first spares the CPU a pass over the logits, but a GPU would have to wait.
    if not xp.is_on_gpu and xp.isfinite(rows).all():
        return rows
    return only_rows(xp, rows, has_gradient())
