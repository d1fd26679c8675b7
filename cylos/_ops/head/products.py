"""A linear layer's three matrix products, for one chunk of rows at a time."""

from cylos._core.arrays.conversion import Array
from cylos._core.arrays.dtypes import Dtype, computing_dtype
from cylos._core.library import Library

_BLOCK_BYTES = 12 << 20  # of the weight, where it is taken a block of classes at a time
_LEAST_BLOCK = 64  # classes


class Products:
    """The logits, and the two gradients that follow from theirs.

    The factors have `dtype`, and so has the logits' gradient. That may be a half type, but the
    logits and all sums have `wide_dtype`, which never is.
    """

    def __init__(self, xp: Library, weight: Array, dtype: Dtype, max_memory: float | None) -> None:
        self._xp, self.dtype, self.wide_dtype = xp, dtype, computing_dtype(dtype)
        self._is_mixed = self.dtype != self.wide_dtype
        self._alignment = xp.alignment_of_halves if self._is_mixed else 1
        self._pitch = len(weight) + -len(weight) % self._alignment
        self._logits: Array | None = None
        self._halves: Array | None = None
        # A weight that has to be converted would be as large as many rows of logits. Under a limit
        # on memory it is converted for each product instead, a small block at a time.
        self._weight = self._as_factor(weight) if max_memory is None else weight
        self._block_bytes = int(min(_BLOCK_BYTES, (max_memory or float("inf")) / 8))
        self._blocks = self._blocks_of_classes()

    def bytes_of_a_row(self, with_gradient: bool) -> int:
        """A gradient of the logits' own type takes their place."""
        of_gradient = self.dtype.itemsize if with_gradient and self._is_mixed else 0
        return self._pitch * (self.wide_dtype.itemsize + of_gradient)

    def logits_of(self, features: Array) -> Array:
        """Later chunks take the same memory, and so must be no taller than the first."""
        if self._logits is None:
            self._logits = self._room_for(len(features), self.wide_dtype)
        logits = self._logits[: len(features)]
        for block in self._blocks:
            weight = self._as_factor(self._weight[block])
            self._multiply(features, weight.T, logits[:, block], accumulates=False)
        return logits

    def room_for_gradient(self, logits: Array) -> Array:
        if not self._is_mixed:
            return logits
        if self._halves is None:
            self._halves = self._room_for(len(logits), self.dtype)
        return self._halves[: len(logits)]

    def of_features(self, of_logits: Array) -> Array:
        total = self._xp.empty((len(of_logits), self._weight.shape[1]), self.wide_dtype)
        for i, block in enumerate(self._blocks):
            weight = self._as_factor(self._weight[block])
            self._multiply(of_logits[:, block], weight, total, accumulates=i > 0)
        return total

    def of_weight(self, of_logits: Array, features: Array, total: Array, accumulates: bool) -> None:
        for block in self._blocks:
            self._multiply(of_logits.T[block], features, total[block], accumulates)

    def _room_for(self, rows: int, dtype: Dtype) -> Array:
        return self._xp.empty((rows, self._pitch), dtype)[:, : len(self._weight)]

    def _is_factor(self, weight: Array) -> bool:
        return self._xp.has_dtype(weight, self.dtype) and self._xp.suits_blas(weight)

    def _as_factor(self, weight: Array) -> Array:
        return weight if self._is_factor(weight) else self._xp.astype(weight, self.dtype, copy=True)

    def _blocks_of_classes(self) -> list[slice]:
        if self._xp.multiplies_in_blocks or not self._is_factor(self._weight):
            return self._row_blocks(self._weight)
        # The few classes beyond a multiple of the alignment get a product of their own.
        classes = len(self._weight)
        aligned = classes - classes % self._alignment
        return [slice(a, b) for a, b in [(0, aligned), (aligned, classes)] if a < b]

    def _row_blocks(self, matrix: Array) -> list[slice]:
        rows, width = matrix.shape
        step = self._block_bytes // max(width * self.wide_dtype.itemsize, 1)
        step = max(step - step % _LEAST_BLOCK, _LEAST_BLOCK)
        return [slice(first, first + step) for first in range(0, rows, step)]

    def _multiply(self, a: Array, b: Array, out: Array, accumulates: bool) -> None:
        """Write a @ b to `out`, or add it."""
        xp = self._xp
        if 0 in (*a.shape, *b.shape):  # BLAS need not take empty matrices.
            if not accumulates:
                xp.fill(out, 0)
        elif not accumulates or xp.can_accumulate(a):
            xp.multiply_matrices(a, b, out, accumulates)
        else:  # A whole product, to be added afterwards, could be as large as the weight.
            for rows in self._row_blocks(out):
                term = xp.empty(out[rows].shape, self.wide_dtype)
                xp.multiply_matrices(a[rows], b, term, False)
                xp.add(out[rows], term, out=out[rows])
