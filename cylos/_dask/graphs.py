"""From a call with Dask arrays to lazy results: a task for each block, and sums over them."""

from collections.abc import Mapping
from importlib import import_module
from math import isnan
from typing import Any

import numpy as np

from cylos._core.arrays.conversion import Array, as_array, is_dask_array, is_on_gpu
from cylos._core.arrays.dtypes import FLOAT64
from cylos._core.arrays.views import Shape, view_of
from cylos._core.calls.evaluation import checked_denominator, converted
from cylos._core.calls.prepared import Call
from cylos._core.planning.query import Query
from cylos._dask.axes import CallAxes
from cylos._dask.barrier import after
from cylos._dask.chunks import choose_grid, cut
from cylos._dask.tasks import BlockTask, add_up, divide, pick

da = import_module("dask.array")
ArraySliceDep = import_module("dask.layers").ArraySliceDep


def evaluate_lazily(call: Call) -> dict[str, Array]:
    """Return the results by name."""
    if call.outs:
        raise TypeError(
            "out is given with Dask arrays, whose results are lazy: "
            "leave it out, and write the result with dask.array.store"
        )
    known = dict(converted(call, _lazy_or_in_memory).arrays)
    for query, names in call.query.parts(known.copy()):
        arrays = {name: known[name] for name in names if name in known}
        known |= _lazy_results(call._replace(query=query), arrays)
    return known


def _lazy_results(call: Call, arrays: dict[str, Array]) -> dict[str, Array]:
    query = call.query
    axes = CallAxes(arrays, query)
    if query.total == "denominator":
        task = _denominator_task(arrays, axes, query, call.check)
        return {"denominator": _lazy_denominator(task, arrays, axes)}
    if query.reduction != "mean":
        return _from_blocks(arrays, call, query)
    # Cut once for both passes. If only the second splits the labels, Dask reads input far ahead.
    grid = choose_grid(arrays, axes, axes.whole)
    arrays |= {n: cut(a, axes.placements[n], grid) for n, a in arrays.items() if is_dask_array(a)}
    if "denominator" in arrays:
        denominator, mean = arrays.pop("denominator"), None
        if is_dask_array(denominator):
            denominator = denominator.map_blocks(checked_denominator, meta=denominator)
    else:
        denominator = _denominator_of_mean(arrays, axes, query)
        mean = query._replace(results=("denominator",)) if axes.signed_weights else None
        if query.results == ("value",) and is_dask_array(denominator):  # no block has to wait
            total = _from_blocks(arrays, call, query._replace(reduction="sum"), mean)["value"]
            value = total.map_blocks(divide, denominator.rechunk(total.chunks), meta=total)
            return {"value": value}
        query = query._replace(batching=query.batching.leading(["denominator"]))
    if is_dask_array(denominator):
        arrays = {name: after(denominator, array) for name, array in arrays.items()}
    # With the denominator of the whole, the blocks' values add up to the mean.
    return _from_blocks(arrays | {"denominator": denominator}, call, query, mean)


def _from_blocks(
    arrays: Mapping[str, Array], call: Call, query: Query, mean: Query | None = None
) -> dict[str, Array]:
    axes = CallAxes(arrays, query)
    task = BlockTask(query, call.options, call.check, axes.placements, (*arrays,), {}, mean)
    blocks = _map_over_blocks(task, arrays, axes, whole=axes.whole)
    return {name: _result(blocks, name, axes) for name in axes.results}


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


def _denominator_of_mean(arrays: Mapping[str, Array], axes: CallAxes, query: Query) -> Array:
    """Find it now if that reads no Dask array, so that no block has to wait for it."""
    if not axes.mean_weights:
        return np.full(axes.aligned.batch, axes.count, FLOAT64)
    weights = [arrays[name] for name in axes.mean_weights]
    # The blocks check instead. An error here would also fail input's chunks, which wait for this.
    task = _denominator_task(arrays, axes, query, check=False)
    if any(map(is_dask_array, weights)):
        return _lazy_denominator(task, arrays, axes)
    everything = tuple(slice(0, length) for length in axes.shape)
    return np.asarray(task(everything, *weights)["denominator"])


def _denominator_task(
    arrays: Mapping[str, Array], axes: CallAxes, query: Query, check: bool
) -> BlockTask:
    read = (*axes.mean_weights,)
    unread = {name: view_of(name, array) for name, array in arrays.items() if name not in read}
    return BlockTask(
        query._replace(results=("denominator",)), {}, check, axes.placements, read, unread
    )


def _lazy_denominator(task: BlockTask, arrays: Mapping[str, Array], axes: CallAxes) -> Array:
    # Weights are averaged over the uncounted axes, and averages of parts do not add up.
    blocks = _map_over_blocks(task, arrays, axes, axes.whole + axes.after_batch(axes.uncounted))
    return _result(blocks, "denominator", CallAxes(arrays, task.query))


def _map_over_blocks(
    task: BlockTask, arrays: Mapping[str, Array], axes: CallAxes, whole: Shape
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


def _result(blocks: Array, name: str, axes: CallAxes) -> Array:
    """Join the blocks' parts along the axes that the result has, and add them up along others."""
    view = axes.results[name]
    lacking = tuple(i for i, axis in enumerate(view.batch_axes + view.axes) if axis is None)
    chunks = [(1,) * len(c) if i in lacking else c for i, c in enumerate(blocks.chunks)]
    # A named dimension of the result's own, such as a layer's features, comes after the call's.
    own = [] if view.own_axis is None else [view.own_axis]
    [shape] = (new.view.shape for new in axes.places.allocations if new.name == name)
    chunks += [(shape[axis],) for axis in own]
    stretched = tuple(a for a, place in enumerate(view.placement) if place is None and a not in own)
    key = f"cylos-{name}-{import_module('dask.base').tokenize(blocks, lacking, chunks)}"
    result = blocks.map_blocks(
        pick,
        name,
        stretched,
        lacking,
        chunks=chunks,
        new_axis=[blocks.ndim] if own else None,
        meta=np.empty((0,) * len(chunks), view.dtype),
        name=key,
    )
    if summed := tuple(axis for axis in lacking if blocks.numblocks[axis] > 1):
        total = da.reduction(result, add_up, add_up, summed, keepdims=True, dtype=FLOAT64)
        result = total.astype(view.dtype)
    result = result.squeeze(lacking) if lacking else result
    return da.expand_dims(result, stretched) if stretched else result
