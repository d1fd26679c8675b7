"""Running any operator: arrays, to prepared plans, to the backend, to results."""

import operator
import sys
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

from cylos import _cpu
from cylos._arrays import Array, is_on_gpu
from cylos._batching import Batching
from cylos._dtypes import Dtype
from cylos._out import check_out
from cylos._plan import Launcher, Plan
from cylos._results import RESULT_NAMES, Result
from cylos._views import Shape, View, require_countable, without


class Prepared(NamedTuple):
    """All that a call needs and that follows from its layouts alone."""

    main: Plan
    results: tuple[Result, ...]  # the arrays to allocate
    shares: Plan | None = None  # finds the denominator, if that depends on the data
    screen: Plan | None = None  # only checks the arguments, if there is anything to check
    expected: Mapping[str, str] = {}  # what each checked argument should hold
    batching: Batching = Batching()


class Backend(Protocol):
    def __hash__(self) -> int: ...
    def make_readable(self, arrays: dict[str, Array]) -> Hashable: ...
    def empty(self, shape: Shape, dtype: Dtype, /) -> Array: ...
    def launcher(self, plan: Plan) -> Launcher: ...


# Takes the arguments' views by name, those of the results that are given, and the settings.
Preparer = Callable[..., Prepared]

# A prepared call and its steps. The second list checks everything before it writes anything.
_Steps = list[tuple[Plan, Launcher]]
_Program = tuple[Prepared, _Steps, _Steps]

_MOST_PROGRAMS = 512
_programs: dict[Hashable, _Program] = {}


def execute(
    prepare: Preparer,
    settings: tuple[Any, ...],
    arrays: dict[str, Array],
    options: tuple[float, ...] = (),
    outs: Mapping[str, Array] | None = None,
    may_overwrite: Collection[str] = (),
    check: bool = True,
    origins: Mapping[str, Shape] | None = None,
) -> None:
    """Run an operator, and add its results to `arrays`. `outs` has any that the caller gives.

    For arrays that are chunks of larger ones, `origins` has the indices that errors count from.
    """
    in_place = False
    if outs:
        for name, out in outs.items():
            in_place |= check_out(out, arrays, may_overwrite)
            arrays[name] = out
    if "cupy" in sys.modules and any(map(is_on_gpu, arrays.values())):
        from cylos.gpu._backend import backend_for

        backend = backend_for(arrays)
        with backend.device():
            _run(backend, prepare, settings, arrays, options, in_place, check, origins)
    else:
        _run(_cpu, prepare, settings, arrays, options, in_place, check, origins)
    if outs:
        for name, out in outs.items():
            if arrays[name] is not out:  # it was unaligned or byte-swapped
                out[...], arrays[name] = arrays[name], out


def _run(
    backend: Backend,
    prepare: Preparer,
    settings: tuple[Any, ...],
    arrays: dict[str, Array],
    options: tuple[float, ...],
    in_place: bool,
    check: bool,
    origins: Mapping[str, Shape] | None,
) -> None:
    key = backend.make_readable(arrays), backend, prepare, settings, *arrays
    program = _programs.get(key)
    if program is None:
        if len(_programs) >= _MOST_PROGRAMS:
            _programs.clear()
        program = _programs[key] = _program_for(backend, prepare, settings, arrays)
    prepared, steps, checking_steps = program

    for view, _, dense_shape, transposition in prepared.results:
        dense = backend.empty(dense_shape, view.dtype)
        arrays[view.name] = dense if transposition is None else dense.transpose(transposition)
    check = check and bool(prepared.expected)
    for plan, launch in checking_steps if in_place and check else steps:
        fault = launch(arrays, options, check)
        if fault is not None:
            raise _error(prepared, plan, arrays, origins, *fault)


def _program_for(
    backend: Backend, prepare: Preparer, settings: tuple[Any, ...], arrays: Mapping[str, Array]
) -> _Program:
    views = {name: View(name, a.dtype, a.shape, a.strides) for name, a in arrays.items()}
    outs = {name: views.pop(name) for name in RESULT_NAMES if name in views}
    prepared = prepare(views, outs, *settings)
    require_countable(f"{next(iter(views))}, as broadcast,", prepared.main.space.shape)
    screen, shares, main = (
        [(plan, backend.launcher(plan))] if plan else []
        for plan in (prepared.screen, prepared.shares, prepared.main)
    )
    return prepared, shares + main, screen + shares + main


def _error(
    prepared: Prepared,
    plan: Plan,
    arrays: dict[str, Array],
    origins: Mapping[str, Shape] | None,
    position: int,
    slot: int,
) -> ValueError:
    name = next(walk.name for walk in plan.walks if walk.slot == slot)
    index = plan.space.coordinates(position)
    whole = prepared.batching.index_into(name, index)
    if len(whole) > arrays[name].ndim:  # class ids lack the class axis
        whole = prepared.batching.index_into(name, without(index, plan.space.class_axis))
    shown = map(operator.add, origins[name], whole) if origins else whole
    where = f"{name}[{', '.join(map(str, shown))}]" if whole else name
    return ValueError(f"{where} is {arrays[name][whole]!s}, expected {prepared.expected[name]}")
