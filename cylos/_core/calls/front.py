"""The compiled front, which spares a small NumPy call all Python once one like it has been made.

Compiled code reads the arguments, allocates the results and starts the prepared call's launches.
It gives up at whatever else there is to do, from converting an argument to wording an error.
"""

from collections.abc import Collection, Iterable
from typing import Any

from cylos._core.arrays.conversion import Array
from cylos._core.calls.callers import NUMPY
from cylos._core.calls.evaluation import (
    Returned,
    converted,
    execute,
    is_in_place,
    overwritable,
    pick,
)
from cylos._core.calls.prepared import Cache, Call, cache, prepare
from cylos.cpu import _backend as cpu
from cylos.gpu._backend import backend_on

# A loop may have a few calls that differ only in a number. One that changes it at every step
# soon fills these places, and so costs a parse each time, but it displaces no other call.
_MOST_PARSES = 8


# By a call's key and then by its numbers: the first batch size's replay, the options and the query.
parses = Cache()
replays = Cache()  # by a call's key and its query, and if need be its batch size


def forget() -> None:
    """Drop every plan, for a change of the kernels or of their limits to take effect."""
    for each in cache, parses, replays:
        each.clear()
    backend_on.cache_clear()


def run(operator: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the call's results, or None if it has to go through Python."""
    plain = cpu._kernels.read_call(operator._identity, method, operator._array_names, args, kwargs)
    if plain is None:
        return None
    if (known := parses.get(plain.key)) is None:
        if operator._declaration.head:  # Its products are not launches.
            return None
        known = parses.add(plain.key, {})
    if (parsed := known.get(plain.numbers)) is None:
        call, returned = operator._parse(method, args, {**kwargs})
        replay = replays.get(key := (plain.key, call.query))
        replay = replay or replays.add(key, _record(plain, call, returned, len(args), kwargs))
        if len(known) >= _MOST_PARSES:
            known.clear()
        parsed = known[plain.numbers] = replay, call.options, call.query
    replay, options, query = parsed
    if (results := replay.run(plain, options)) is not None or replay.serves(plain):
        return results

    # This replay is for another batch size. From a second one it may learn to serve all of them.
    if (other := replays.get(with_batch := (plain.key, query, plain.batch))) is None:
        call, returned = operator._parse(method, args, {**kwargs})
        other = _record(plain, call, returned, len(args), kwargs)
        if not replay.learn_from(other):
            replays.add(with_batch, other)
    return other.run(plain, options)


def result_of(call: Call, may_overwrite: Collection[str]) -> Array:
    """Run any planner's call whose one result is named "result", as `execute` does.

    The caller has checked and converted its arguments in Python. Compiled code does the rest.
    """
    arrays, outs = (*call.arrays.values(),), {"out": call.outs.get("result")}
    if (plain := cpu._kernels.read_call(call.planner, "", frozenset(), arrays, outs)) is not None:
        key = plain.key, plain.batch, call.query, call.check, *call.arrays
        if (replay := replays.get(key)) is None:
            replay = replays.add(key, _replay(plain, call, call.arrays, may_overwrite, "result"))
        if (result := replay.run(plain, call.options)) is not None:
            return result
    return execute(call, may_overwrite)["result"]


def _record(plain: Any, call: Call, returned: Returned, positional: int, keywords: Any) -> Any:
    call = converted(call)
    given = [*[*call.arrays][:positional], *(name for name in keywords if name in call.arrays)]
    may_overwrite = overwritable(call.query, call.arrays)
    return _replay(plain, call, given, may_overwrite, returned, call.query.total)


def _replay(
    plain: Any,
    call: Call,
    given: Iterable[str],
    may_overwrite: Collection[str],
    returned: Returned,
    total: str | None = None,
) -> Any:
    """The front has the arrays in the order in which they were `given`, and those of `out` last."""
    in_place = is_in_place(call, may_overwrite)
    prepared, _ = prepare(call, NUMPY, {**call.arrays, **call.outs})
    stages, allocations = prepared.stages[call.check, in_place], prepared.pipeline.allocations
    names = [*given, *call.outs, *(new.name for new in allocations)]
    places = {name: place for place, name in enumerate(names)}
    return cpu._kernels.Replay(
        plain,
        names,
        allocations,
        stages,
        total=places.get(total or "", -1),
        returned=pick(places, returned),
        is_resizable=all(cpu.has_one_arrangement(stage.plan) for stage in stages),
    )
