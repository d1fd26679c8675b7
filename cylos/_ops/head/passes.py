"""A layer's passes over the chunks: forward to the logits, and back from their gradient."""

from math import prod

from cylos._core.arrays import dtypes
from cylos._core.arrays.conversion import Array
from cylos._core.declarations.kernel import grad_of
from cylos._core.library import Library
from cylos._ops.head.chunks import Chunk
from cylos._ops.head.layers import Layer
from cylos._ops.head.products import Products
from cylos._ops.head.rows import Rows
from cylos._ops.head.totals import Total


class Passes:
    """It fills those of the call's outs that are gradients of the layer's arrays.

    `biases` has the layer's, if there is one, by name. The row kernel adds it to the logits.
    """

    def __init__(self, xp: Library, layer: Layer, rows: Rows) -> None:
        call, self._xp, self._rows = rows.call, xp, rows
        self._input, weight = call.arrays[layer.input][None], call.arrays[layer.weight]
        dtype = dtypes.float_dtype(layer.input, rows.views[layer.input].dtype)
        wide, is_shared = dtypes.computing_dtype(dtype), dtype == rows.views[layer.weight].dtype
        factors = dtype if is_shared and xp.multiplies_halves(dtype) else wide
        self.products = Products(xp, weight, factors, call.options.get("max_memory"))
        self.biases = {
            name: xp.astype(bias, wide, copy=False)
            for name, bias in call.arrays.items()
            if name == layer.bias
        }
        grads = [call.outs.get(grad_of(name)) for name in layer]
        self.learns = any(grad is not None for grad in grads)
        self._input_grad, of_weight, of_bias = grads
        if self._input_grad is not None:
            xp.fill(self._input_grad, 0)  # for the rows that no chunk has
        self._weight_total = None if of_weight is None else Total(xp, self.products, of_weight)
        self._bias_total = None if of_bias is None else Total(xp, self.products, of_bias[:, None])
        self.weight_grad_size = 0 if of_weight is None else prod(weight.shape)

    def forward(self, chunk: Chunk) -> Array:
        """Return the chunk's logits, as they are before the bias."""
        features = self._xp.astype(self._input[chunk], self.products.dtype, copy=False)
        self._chunk, self._features = chunk, features
        return self.products.logits_of(features)

    def backward(self, of_logits: Array, units: Array | None) -> None:
        """Take the gradient by the last chunk's logits. `units` are as `Total.add` takes them."""
        xp, products = self._xp, self.products
        has_gradient = self._rows.has_gradient[self._chunk][:, None]

        def cleared(rows: Array, dtype: dtypes.Dtype) -> Array:
            """In a product, the zeros of a row that has no gradient would not cancel a NaN."""
            return xp.astype(xp.where(has_gradient, rows, 0), dtype, copy=False)

        if (grad := self._input_grad) is not None:
            of_features = products.of_features(of_logits)
            if units is not None:
                xp.multiply(of_features, units[:, None], out=of_features)
            grad[None][self._chunk] = cleared(of_features, grad.dtype)
        if self._weight_total:
            self._weight_total.add(of_logits, cleared(self._features, products.dtype), units)
        if self._bias_total:  # A bias is the weight of a feature that is always 1.
            self._bias_total.add(of_logits, xp.full((len(of_logits), 1), 1, products.dtype), units)

    def finish(self) -> None:
        for total in filter(None, (self._weight_total, self._bias_total)):
            total.finish()
