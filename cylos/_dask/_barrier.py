"""Keeping chunks unread until the denominator is known.

A scheduler runs whatever is ready. While it waited for a denominator, it would read chunk after
chunk that it could neither use nor drop. So a mean works on copies of the tasks that make its
arguments, and those wait too. `dask.graph_manipulation.bind` has this purpose, but leaves the
references inside `Task` objects as they were, so its copy of a sliced or rechunked array breaks.
"""

from collections.abc import Hashable, Mapping
from importlib import import_module
from typing import Any

from cylos._arrays import Array, is_dask_array

base = import_module("dask.base")
core = import_module("dask.core")
da = import_module("dask.array")
spec = import_module("dask._task_spec")
HighLevelGraph = import_module("dask.highlevelgraph").HighLevelGraph


def after(first: Array, array: Array) -> Array:
    """Return an equal array, whose chunks are not made until all of `first` has been."""
    if not is_dask_array(array):
        return array
    barrier = f"cylos-barrier-{base.tokenize(first)}"
    keys = _keys(array)
    tasks = spec.convert_legacy_graph(dict(array.dask.cull(set(keys))))
    copies = _waiting_copies(tasks, barrier)
    if not all(key in copies for key in keys):
        return array
    layer = {copy.key: copy for copy in copies.values()}
    layer[barrier] = spec.Task(barrier, _head, None, *map(spec.TaskRef, _keys(first)))
    name = base.clone_key(array.name, barrier)
    graph = HighLevelGraph.from_collections(name, layer, dependencies=[first, array])
    return da.Array(graph, name, array.chunks, meta=array)


def _waiting_copies(tasks: Mapping[Hashable, Any], barrier: str) -> dict[Hashable, Any]:
    """Return the copies by their originals' keys. Data that is in memory already needs none."""
    copies: dict[Hashable, Any] = {}
    # What follows another barrier is left alone. A shuffle cannot be copied, and copying an
    # earlier mean would double the graph at each step of a lazy loop.
    past_barrier: set[Hashable] = set()
    for key in core.toposort(tasks, {k: t.dependencies & tasks.keys() for k, t in tasks.items()}):
        task = tasks[key]
        if (isinstance(key, str) and "-barrier-" in key) or past_barrier & task.dependencies:
            past_barrier.add(key)
        elif not isinstance(task, spec.DataNode):
            new_key = base.clone_key(key, barrier)
            renamed = {old: copies[old].key for old in task.dependencies if old in copies}
            if renamed:
                copies[key] = task.substitute(renamed, key=new_key)
            else:
                copies[key] = spec.Task(new_key, _head, task, spec.TaskRef(barrier))
    return copies


def _keys(array: Array) -> list[Hashable]:
    return list(core.flatten(array.__dask_keys__()))


def _head(first: Any, *_: Any) -> Any:
    return first
