"""A linear layer's three matrix products, for one chunk of rows at a time."""

import numpy as np

from cylos._core.arrays.conversion import Array
from cylos._core.arrays.dtypes import FLOAT32, Dtype, computing_dtype
from cylos._core.library import Library

_BLOCK_BYTES = 12 << 20  # of the weight, in one product
_LEAST_BLOCK = 1024  # classes
_ALIGNMENT = 8  # elements. Tensor cores need lengths and strides that are multiples of it.
_LARGEST_SCALED = 2.0**15  # half of what float16 can hold


def products_for(xp: Library, weight: Array, dtypes: tuple[Dtype, Dtype], rows: int) -> "Products":
    """`dtypes` are those of the factors and of their product, and `rows` the most in a chunk."""
    factors, product = dtypes
    if factors == product:
        return Products(xp, weight, dtypes, rows)
    return (ScaledProducts if factors == np.float16 else HalfProducts)(xp, weight, dtypes, rows)


class Products:
    """The logits, and the two gradients that follow from theirs."""

    def __init__(self, xp: Library, weight: Array, dtypes: tuple[Dtype, Dtype], rows: int) -> None:
        self._xp, (self.dtype, self._product_dtype) = xp, dtypes
        self._weight = xp.astype(weight, self.dtype, copy=not xp.suits_blas(weight))
        self._logits = self._room_for_logits(rows, self._product_dtype)
        self._blocks = self._blocks_of_classes()
        self._weight_total: Array | None = None

    def logits_of(self, features: Array, bias: Array | None) -> Array:
        """The next chunk's logits take the same memory."""
        logits = self._logits[: len(features)]
        for block in self._blocks:
            self._multiply(features, self._weight[block].T, logits[:, block], accumulates=False)
        if bias is not None:
            self._xp.add_to(logits, bias)
        return logits

    def as_factor(self, of_logits: Array) -> Array:
        """Return the logits' gradient as the two products below take it."""
        return of_logits

    def of_features(self, of_logits: Array) -> Array:
        total = self._xp.empty((len(of_logits), self._weight.shape[1]), self._product_dtype)
        for i, block in enumerate(self._blocks):
            self._multiply(of_logits[:, block], self._weight[block], total, accumulates=i > 0)
        return total

    def add_to_weight_total(self, of_logits: Array, features: Array, out: Array) -> None:
        """The first chunk starts the total, in the weight's gradient `out` if it can."""
        xp, earlier = self._xp, self._weight_total
        if earlier is not None:  # A total of halves would be rounded again for each chunk.
            total = xp.astype(earlier, computing_dtype(self._product_dtype), copy=False)
        elif out.dtype == self._logits.dtype and xp.suits_blas(out):
            total = out
        else:
            total = xp.empty(out.shape, self._product_dtype)
        for block in self._blocks:
            self._multiply(of_logits.T[block], features, total[block], earlier is not None)
        self._weight_total = total

    def finish_weight_total(self, out: Array) -> None:
        if self._weight_total is not out:
            out[...] = self._weight_total

    def _room_for_logits(self, rows: int, dtype: Dtype) -> Array:
        return self._xp.empty((rows, len(self._weight)), dtype)

    def _blocks_of_classes(self) -> list[slice]:
        return _row_blocks(self._weight) if self._xp.multiplies_in_blocks else [slice(None)]

    def _multiply(self, a: Array, b: Array, out: Array, accumulates: bool) -> None:
        """Write a @ b to `out`, or add it."""
        xp = self._xp
        if 0 in (*a.shape, *b.shape):  # BLAS need not take empty matrices.
            if not accumulates:
                xp.fill(out, 0)
        elif not accumulates or xp.can_accumulate(a, out):
            xp.multiply_matrices(a, b, out, accumulates)
        else:  # A whole product, to be added afterwards, could be as large as the weight.
            for rows in _row_blocks(out):
                term = xp.empty(out[rows].shape, self._product_dtype)
                xp.multiply_matrices(a[rows], b, term, False)
                xp.add_to(out[rows], term)


class HalfProducts(Products):
    """Tensor cores multiply halves, and give float32 logits and totals."""

    def as_factor(self, of_logits: Array) -> Array:
        halves = self._room_for_logits(len(of_logits), self.dtype)
        halves[...] = of_logits
        return halves

    def _room_for_logits(self, rows: int, dtype: Dtype) -> Array:
        classes = len(self._weight)
        return self._xp.empty((rows, classes + -classes % _ALIGNMENT), dtype)[:, :classes]

    def _blocks_of_classes(self) -> list[slice]:
        """The few classes beyond a multiple of the alignment get a product of their own."""
        classes = len(self._weight)
        aligned = classes - classes % _ALIGNMENT
        return [slice(a, b) for a, b in [(0, aligned), (aligned, classes)] if a < b]


class ScaledProducts(HalfProducts):
    """A mean's gradient would underflow float16, so it is multiplied in units that fit it.

    The largest element so far sets the unit. That stays on the GPU, since nothing may wait for it.
    """

    def __init__(self, xp: Library, weight: Array, dtypes: tuple[Dtype, Dtype], rows: int) -> None:
        super().__init__(xp, weight, dtypes, rows)
        self._unit = xp.full((), float(np.finfo(FLOAT32).tiny), FLOAT32)

    def as_factor(self, of_logits: Array) -> Array:
        xp, earlier = self._xp, self._unit
        if len(of_logits):
            sizes = xp.maximum(xp.amax(of_logits, 1), xp.negative(xp.amin(of_logits, 1)))
            largest = xp.amax(xp.where(xp.isfinite(sizes), sizes, 0))
            self._unit = xp.maximum(earlier, xp.divide(largest, _LARGEST_SCALED))
        if (total := self._weight_total) is not None:
            xp.multiply(total, xp.divide(earlier, self._unit), out=total)
        halves = self._room_for_logits(len(of_logits), self.dtype)
        return xp.divide(of_logits, self._unit, out=halves)

    def of_features(self, of_logits: Array) -> Array:
        return self._xp.multiply(super().of_features(of_logits), self._unit)

    def finish_weight_total(self, out: Array) -> None:
        self._xp.multiply(self._weight_total, self._unit, out=out)


def _row_blocks(matrix: Array) -> list[slice]:
    rows, width = matrix.shape
    step = max(_BLOCK_BYTES // max(width * matrix.itemsize, 1), _LEAST_BLOCK)
    return [slice(first, first + step) for first in range(0, rows, step)]
