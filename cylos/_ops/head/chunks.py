"""Which rows of logits are computed together."""

from collections.abc import Iterator
from math import prod

from cylos._core.arrays.conversion import Array
from cylos._core.library import Library
from cylos.gpu._grid import ceil_div

# Products work in tiles of up to this many rows, which a multiple of it fills.
_TILE = 128

Chunk = tuple[Array, ...]  # an index along each of the samples' axes


def chunks_of(xp: Library, is_needed: Array, count: int | None, most: int) -> Iterator[Chunk]:
    """Yield as few as have at most that many rows, of nearly one height, with the tallest first.

    `count` is how many rows are needed. If the host cannot know that, none is left out. There is
    always a chunk, so that a loss of no rows follows the kernel's rules too.
    """
    shape = is_needed.shape
    if count is None or count == prod(shape):
        positions = xp.arange(0, prod(shape))
    else:  # This is `nonzero`, without its own wait for a GPU to count.
        positions = xp.searchsorted(xp.cumsum(is_needed.reshape(-1), 0), xp.arange(1, count + 1))
    indices, rows = _unravelled(xp, positions, shape), max(len(positions), 1)
    height = ceil_div(rows, ceil_div(rows, most))
    if (in_tiles := ceil_div(height, _TILE) * _TILE) <= most:
        height = in_tiles
    for first in range(0, rows, height):
        yield tuple(index[first : first + height] for index in indices)


def _unravelled(xp: Library, positions: Array, shape: tuple[int, ...]) -> Chunk:
    """A GPU library's own `unravel_index` waits for the device."""
    indices = []
    for length in reversed(shape[1:]):
        indices.append(xp.remainder(positions, length or 1))
        positions = xp.floor_divide(positions, length or 1)
    return positions, *reversed(indices)
