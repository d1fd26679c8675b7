"""From a call with Dask arrays to lazy results: a task for each block, and sums over them."""

from collections.abc import Mapping
from importlib import import_module
from math import isnan
from typing import Any

import numpy as np

from cylos._arrays import Array, as_array, is_dask_array, is_on_gpu
from cylos._batching import Batching
from cylos._dask._axes import Axes, find_axes
from cylos._dask._barrier import after
from cylos._dask._chunks import choose_grid, cut
from cylos._dask._tasks import BlockTask, add_up, divide, pick
from cylos._dtypes import FLOAT64, Dtype
from cylos._evaluate import Request, arguments_of, checked_denominator
from cylos._placement import labelled_views
from cylos._plan import WANTS_GRAD, WANTS_HESSIAN, WANTS_VALUE
from cylos._reductions import prepare_denominator, prepare_loss
from cylos._views import Shape

da = import_module("dask.array")
ArraySliceDep = import_module("dask.layers").ArraySliceDep

_RESULTS = {WANTS_VALUE: "value", WANTS_GRAD: "grad", WANTS_HESSIAN: "hessian"}


def lazy_results(request: Request, batching: Batching, wants: int) -> Any:
    """Return the wanted result, or the pair of them."""
    if request.common.get("out") is not None:
        raise TypeError(
            "out is given with Dask arrays, whose results are lazy: "
            "leave it out, and write the result with dask.array.store"
        )
    arrays, reduction, check = arguments_of(request, batching, _lazy_or_in_memory)
    axes = find_axes(arrays, request, batching, reduction)
    if reduction != "mean":
        return _from_blocks(arrays, request, batching, wants, reduction, check)
    # Cut once for both passes. If only the second splits the labels, Dask reads input far ahead.
    grid = choose_grid(arrays, axes, axes.rows)
    arrays |= {n: cut(a, axes.placements[n], grid) for n, a in arrays.items() if is_dask_array(a)}
    if "denominator" in arrays:
        denominator = arrays.pop("denominator")
        if is_dask_array(denominator):
            denominator = denominator.map_blocks(checked_denominator, meta=denominator)
    else:
        denominator = _denominator_of_mean(arrays, axes, request, batching)
        if wants == WANTS_VALUE and is_dask_array(denominator):  # no block has to wait for it
            total = _from_blocks(arrays, request, batching, wants, "sum", check)
            return total.map_blocks(divide, denominator.rechunk(total.chunks), meta=total)
        levels = (dict(level) | {"denominator": 0} for level in batching.levels)
        batching = Batching(tuple(tuple(level.items()) for level in levels))
    if is_dask_array(denominator):
        arrays = {name: after(denominator, array) for name, array in arrays.items()}
    # With the denominator of the whole, the blocks' values add up to the mean.
    return _from_blocks(
        arrays | {"denominator": denominator}, request, batching, wants, "mean", check
    )


def _from_blocks(
    arrays: Mapping[str, Array],
    request: Request,
    batching: Batching,
    wants: int,
    reduction: str,
    check: bool,
) -> Any:
    axes = find_axes(arrays, request, batching, reduction)
    settings = request.family, request.settings, batching, wants, reduction
    planned = prepare_loss(labelled_views(arrays), {}, *settings).results
    dtypes = {result.view.name: result.view.dtype for result in planned}
    task = BlockTask(
        prepare_loss, settings, request.options, check, axes.placements, (*arrays,), {}
    )
    blocks = _map_over_blocks(task, arrays, axes, whole=axes.rows)

    def result(name: str) -> Array:
        if name != "value":
            return _result(blocks, name, dtypes[name])
        if reduction == "none":
            return _result(blocks, name, dtypes[name], axes.rows).squeeze(axes.rows)
        return _total(blocks, name, axes)

    results = tuple(result(name) for wanted, name in _RESULTS.items() if wants & wanted)
    return results if len(results) > 1 else results[0]


def lazy_denominator(request: Request, batching: Batching) -> Array:
    arrays, _, check = arguments_of(request, batching, _lazy_or_in_memory)
    axes = find_axes(arrays, request, batching, "mean")
    return _summed_shares(_shares_task(arrays, axes, request, batching, check), arrays, axes)


def _lazy_or_in_memory(name: str, value: Any) -> Array:
    is_lazy = is_dask_array(value)
    array = value if is_lazy else as_array(name, value)
    if is_on_gpu(da.utils.meta_from_array(array) if is_lazy else array):
        raise TypeError(f"{name} is on a GPU, expected host memory in a call with Dask arrays")
    if any(map(isnan, array.shape)):
        raise ValueError(
            f"{name} has shape {array.shape}, expected known chunk sizes: "
            f"call {name}.compute_chunk_sizes()"
        )
    # Dask does not rechunk an empty array, and there is nothing in it to read.
    return array if array.size else np.empty(array.shape, array.dtype)


def _denominator_of_mean(
    arrays: Mapping[str, Array], axes: Axes, request: Request, batching: Batching
) -> Array:
    """Find it now if that reads no Dask array, so that no block has to wait for it."""
    if not axes.shares_from:
        return np.full(axes.batch, axes.mean_count, FLOAT64)
    shares = [arrays[name] for name in axes.shares_from]
    task = _shares_task(arrays, axes, request, batching, check=False)  # the blocks will check
    if any(map(is_dask_array, shares)):
        return _summed_shares(task, arrays, axes)
    return task(tuple(slice(0, length) for length in axes.shape), *shares)["denominator"]


def _shares_task(
    arrays: Mapping[str, Array], axes: Axes, request: Request, batching: Batching, check: bool
) -> BlockTask:
    settings, read = (request.family, request.settings, batching), axes.shares_from
    unread = {name: array.dtype for name, array in arrays.items() if name not in read}
    return BlockTask(prepare_denominator, settings, (), check, axes.placements, read, unread)


def _summed_shares(task: BlockTask, arrays: Mapping[str, Array], axes: Axes) -> Array:
    # A share is an average over the uncounted axes, and averages of parts do not add up.
    blocks = _map_over_blocks(task, arrays, axes, whole=axes.rows + axes.uncounted)
    return _total(blocks, "denominator", axes)


def _map_over_blocks(
    task: BlockTask, arrays: Mapping[str, Array], axes: Axes, whole: Shape
) -> Array:
    """Return a Dask array of the call's shape, each of whose chunks is a block's results."""
    read = {name: arrays[name] for name in task.read}
    grid, every_axis = choose_grid(read, axes, whole), tuple(range(len(axes.shape)))
    arguments = [ArraySliceDep(grid), every_axis]
    for name, array in read.items():
        placement = axes.placements[name]
        labels = tuple(-1 - i if axis is None else axis for i, axis in enumerate(placement))
        arguments += cut(array, placement, grid), labels
    meta = np.empty((0,) * len(grid), object)
    return da.blockwise(task, every_axis, *arguments, align_arrays=False, meta=meta, token="cylos")


def _result(blocks: Array, name: str, dtype: Dtype, summed: Shape = ()) -> Array:
    chunks = [(1,) * len(c) if axis in summed else c for axis, c in enumerate(blocks.chunks)]
    meta = np.empty((0,) * blocks.ndim, dtype)
    return blocks.map_blocks(pick, name, summed, chunks=chunks, meta=meta, token=f"cylos-{name}")


def _total(blocks: Array, name: str, axes: Axes) -> Array:
    parts = _result(blocks, name, FLOAT64, axes.of_example)
    return da.reduction(parts, add_up, add_up, axes.of_example, dtype=FLOAT64)
