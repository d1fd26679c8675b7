"""The gradient of a weight or of a bias, summed over the chunks and rounded once."""

from cylos._core.arrays.conversion import Array
from cylos._core.library import Library
from cylos._ops.head.products import Products


class Total:
    """It fills `out`, which has a row for each class."""

    def __init__(self, xp: Library, products: Products, out: Array) -> None:
        self._xp, self._products, self._out = xp, products, out
        is_fit = xp.has_dtype(out, products.wide_dtype) and xp.suits_blas(out)
        self._sum = out if is_fit else xp.empty(out.shape, products.wide_dtype)
        self._is_started = False
        self._unit: Array | None = None

    def add(self, of_logits: Array, features: Array, units: Array | None) -> None:
        """Add `of_logits.T @ features`. Any `units` are what its rows have been divided by."""
        if units is not None and len(units):
            features = self._in_one_unit(features, units)
        self._products.of_weight(of_logits, features, self._sum, self._is_started)
        self._is_started = True

    def finish(self) -> None:
        if self._unit is not None:
            self._xp.multiply(self._sum, self._unit, out=self._out)
        elif self._sum is not self._out:
            self._out[...] = self._sum

    def _in_one_unit(self, features: Array, units: Array) -> Array:
        """The sum is kept in the largest unit so far, and the features make up for smaller ones.

        Units are powers of 2, so nothing is rounded. They stay on the GPU, which spares a wait.
        """
        xp, earlier = self._xp, self._unit
        self._unit = xp.amax(units)
        if earlier is not None:
            self._unit = xp.maximum(self._unit, earlier)
            xp.multiply(self._sum, xp.divide(earlier, self._unit), out=self._sum)
        scaled = xp.multiply(features, xp.divide(units, self._unit)[:, None])
        return xp.astype(scaled, self._products.dtype, copy=False)
