"""Cutting a call into blocks, and each argument into the chunks that those need."""

from collections.abc import Collection, Mapping
from importlib import import_module
from math import prod

from cylos._core.arrays.conversion import Array, is_dask_array
from cylos._core.arrays.views import Placement, Shape
from cylos._dask.axes import CallAxes

dask = import_module("dask")
da = import_module("dask.array")

Grid = tuple[Shape, ...]  # the blocks' lengths along each of the call's axes


def choose_grid(arrays: Mapping[str, Array], axes: CallAxes, whole: Collection[int]) -> Grid:
    """Cut each axis but those in `whole` as the largest Dask array along it is cut."""
    lazy = {name: array for name, array in arrays.items() if is_dask_array(array)}
    cuts: dict[int, Shape] = {}
    for name in sorted(lazy, key=lambda name: -lazy[name].size):
        for axis, lengths in zip(axes.placements[name], lazy[name].chunks, strict=True):
            # Beside an empty chunk, a gradient that broadcasts along one element would come twice.
            if axis is not None and axis not in whole and sum(lengths) > 1:
                cuts.setdefault(axis, lengths)
    grid = [cuts.get(axis, (length,)) for axis, length in enumerate(axes.shape)]

    # Joining a row's chunks must not make blocks that outgrow a worker.
    most = _most_elements(arrays)
    read = sorted({axis for name in arrays for axis in axes.placements[name] if axis is not None})
    for axis in read:
        elements = prod(max(grid[a]) for a in read)
        if elements > most and axis not in whole:
            grid[axis] = _subdivided(grid[axis], max(max(grid[axis]) * most // elements, 1))
    return tuple(grid)


def cut(array: Array, placement: Placement, grid: Grid) -> Array:
    places = zip(placement, array.shape, strict=True)
    # An axis that is not cut keeps its own length, of which the call may see only a part.
    chunks = tuple(
        (length,) if axis is None or len(grid[axis]) == 1 else grid[axis] for axis, length in places
    )
    return array.rechunk(chunks) if is_dask_array(array) else da.from_array(array, chunks)


def _most_elements(arrays: Mapping[str, Array]) -> int:
    """Return the size of the largest chunk given, or Dask's usual size if that is larger."""
    usual: int = dask.utils.parse_bytes(dask.config.get("array.chunk-size"))
    itemsize = max((array.dtype.itemsize for array in arrays.values()), default=1)
    given = [prod(array.chunksize) for array in arrays.values() if is_dask_array(array)]
    return max(1, usual // itemsize, *given)


def _subdivided(lengths: Shape, longest: int) -> Shape:
    return tuple(min(longest, n - start) for n in lengths for start in range(0, n, longest))
