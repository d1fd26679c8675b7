"""Running any operator: arrays, to a cached pipeline, to the backend, to results."""

import operator
import sys
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

from cylos._arrays.conversion import Array, is_on_gpu
from cylos._arrays.dtypes import Dtype
from cylos._arrays.views import Shape, views_of
from cylos._engine.overlap import check_out
from cylos._planning.plan import Launcher, Pipeline, Plan
from cylos.cpu import _backend as cpu


class Backend(Protocol):
    def __hash__(self) -> int: ...
    def make_readable(self, arrays: dict[str, Array]) -> Hashable: ...
    def empty(self, shape: Shape, dtype: Dtype, /) -> Array: ...
    def rearranged(self, plan: Plan) -> Plan: ...
    def launcher(self, plan: Plan) -> Launcher: ...


# Takes the arguments' views by name, those of the results that are given, and its own arguments.
Planner = Callable[..., Pipeline]


class _Compiled(NamedTuple):
    pipeline: Pipeline
    steps: list[tuple[Plan, Launcher]]
    validating_steps: list[tuple[Plan, Launcher]]  # these write nothing until all is checked


_NOTHING: Mapping[str, Any] = {}
_MOST_CACHED = 512
_cache: dict[Hashable, _Compiled] = {}


def execute(
    planner: Planner,
    planner_arguments: tuple[Hashable, ...],
    arrays: Mapping[str, Array],
    options: Mapping[str, float] = _NOTHING,
    outs: Mapping[str, Array] = _NOTHING,
    may_overwrite: Collection[str] = (),
    check: bool = True,
    origins: Mapping[str, Shape] | None = None,
) -> dict[str, Array]:
    """Run an operator, and return its results by name. `outs` has any that the caller gives.

    For arrays that are chunks of larger ones, `origins` has the indices that errors count from.
    """
    operands, in_place = {**arrays}, False
    for name, out in outs.items():
        in_place |= check_out(out, operands, may_overwrite)
        operands[name] = out
    call = planner, planner_arguments, operands, outs, options, in_place, check, origins
    if "cupy" in sys.modules and any(map(is_on_gpu, operands.values())):
        from cylos.gpu._backend import backend_for

        backend = backend_for(operands)
        with backend.device():
            results = _run(backend, *call)
    else:
        results = _run(cpu, *call)
    for name, out in outs.items():
        if operands[name] is not out:  # it was unaligned or byte-swapped
            out[...] = operands[name]
        results[name] = out
    return results


def _run(
    backend: Backend,
    planner: Planner,
    planner_arguments: tuple[Hashable, ...],
    operands: dict[str, Array],
    outs: Collection[str],
    options: Mapping[str, float],
    in_place: bool,
    check: bool,
    origins: Mapping[str, Shape] | None,
) -> dict[str, Array]:
    key = backend.make_readable(operands), backend, planner, planner_arguments, *operands
    compiled = _cache.get(key)
    if compiled is None:
        if len(_cache) >= _MOST_CACHED:
            _cache.clear()
        views = views_of(operands)
        given = {name: views.pop(name) for name in outs}
        compiled = _cache[key] = _compile(backend, planner(views, given, *planner_arguments))
    pipeline, steps, validating_steps = compiled

    results = {}
    for name, dtype, dense_shape, transposition in pipeline.allocations:
        dense = backend.empty(dense_shape, dtype)
        operands[name] = results[name] = dense.transpose(transposition) if transposition else dense
    check = check and bool(pipeline.expected)
    for plan, launch in validating_steps if in_place and check else steps:
        fault = launch(operands, options, check)
        if fault is not None:
            raise _error(pipeline, plan, operands, origins, *fault)
    return results


def _compile(backend: Backend, pipeline: Pipeline) -> _Compiled:
    validation = [pipeline.validation] if pipeline.validation and pipeline.expected else []
    plans = map(backend.rearranged, validation + pipeline.stages)
    steps = [(plan, backend.launcher(plan)) for plan in plans]
    return _Compiled(pipeline, steps[len(validation) :], steps)


def _error(
    pipeline: Pipeline,
    plan: Plan,
    arrays: dict[str, Array],
    origins: Mapping[str, Shape] | None,
    position: int,
    role: str,
) -> ValueError:
    view, coordinates = plan.views[role], plan.space.coordinates(position)
    name, index = view.name, tuple(0 if a is None else coordinates[a] for a in view.placement)
    shown = map(operator.add, origins[name], index) if origins else index
    where = f"{name}[{', '.join(map(str, shown))}]" if index else name
    return ValueError(f"{where} is {arrays[name][index]!s}, expected {pipeline.expected[name]}")
