"""How many rows of logits are computed at once, and which."""

from collections.abc import Collection, Iterator
from math import prod

from cylos._core.arrays.conversion import Array
from cylos._core.library import Library

# Each chunk reads the whole weight and rewrites its gradient, so chunks should be few and tall.
_CHUNKS = 5
_ENOUGH_ROWS = 1024
_SMALL_BYTES = 4 << 20  # memory that is not worth saving

Chunk = tuple[Array, ...]  # an index along each of the samples' axes


class Chunks:
    def __init__(
        self,
        xp: Library,
        weights: Collection[Array],
        itemsize: int,
        is_needed: Array,
        count: int | None,
    ) -> None:
        """`weights` has each layer's, and `itemsize` is that of a logit.

        `count` is how many rows are needed. If the host cannot know that, none is left out.
        """
        self._xp, self._mask = xp, is_needed if count is None else None
        shape = is_needed.shape
        if count is None or count == prod(shape):
            rows = xp.arange(0, prod(shape))
        else:  # This is `nonzero`, without its own wait for a GPU to count.
            rows = xp.searchsorted(xp.cumsum(is_needed.reshape(-1), 0), xp.arange(1, count + 1))
        self._rows = _unravelled(xp, rows, shape)
        self.height = _height(len(rows), weights, itemsize)

    def __iter__(self) -> Iterator[Chunk]:
        """Yield at least one, so that a loss of no rows follows the kernel's rules too."""
        for first in range(0, max(len(self._rows[0]), 1), max(self.height, 1)):
            yield tuple(index[first : first + self.height] for index in self._rows)

    def masked(self, chunk: Chunk, features: Array) -> Array:
        """Zero the rows that could not be left out."""
        return features if self._mask is None else only_rows(self._xp, features, self._mask[chunk])


def only_rows(xp: Library, matrix: Array, is_kept: Array) -> Array:
    """Return it with zeros in its other rows. CuPy's `where` widens bfloat16."""
    return xp.astype(xp.where(is_kept[:, None], matrix, 0), matrix.dtype, copy=False)


def _unravelled(xp: Library, positions: Array, shape: tuple[int, ...]) -> Chunk:
    """A GPU library's own `unravel_index` waits for the device."""
    indices = []
    for length in reversed(shape[1:]):
        indices.append(xp.remainder(positions, length or 1))
        positions = xp.floor_divide(positions, length or 1)
    return positions, *reversed(indices)


def _height(rows: int, weights: Collection[Array], itemsize: int) -> int:
    row_bytes = sum(map(len, weights)) * itemsize
    # Logits that are no larger than the weights are not worth cutting either.
    features = sum(weight.shape[1] for weight in weights) // len(weights)
    most = max(min(-(-rows // _CHUNKS), _ENOUGH_ROWS), _SMALL_BYTES // row_bytes, features, 1)
    chunks = max(-(-rows // most), 1)
    return int(-(-rows // chunks))
