"""Running a call on what a user gave: converting its arrays, and guarding them against `out`."""

import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias, cast

import numpy as np

from cylos._core.arrays import dtypes
from cylos._core.arrays.conversion import Array, as_array
from cylos._core.arrays.dimensions import REMEDY, require_aligned, with_dimensions
from cylos._core.arrays.views import views_of
from cylos._core.calls.callers import Caller, caller_of
from cylos._core.calls.overlap import check_out
from cylos._core.calls.prepared import Call, run
from cylos._core.declarations.kernel import grad_of
from cylos._core.declarations.operator import Head
from cylos._core.declarations.options import non_negative
from cylos._core.planning.aligned_call import aligned_parts
from cylos._core.planning.query import Query

Returned: TypeAlias = "str | tuple[Returned, ...]"  # results' names, as a method returns them


def execute(call: Call, may_overwrite: Collection[str] = ()) -> dict[str, Array]:
    """Run any planner's call on NumPy or CuPy arrays. An `out` may be one of `may_overwrite`."""
    in_place = bool(call.outs) and is_in_place(call, may_overwrite)
    results = run(call, caller_of(*call.arrays.values(), *call.outs.values()), in_place)
    for name, out in call.outs.items():
        if results[name] is not out:  # It was unaligned or byte-swapped, so a copy was written.
            out[...], results[name] = results[name], out
    return results


def evaluate(call: Call) -> dict[str, Array]:
    """Run a declared operator's call on NumPy or CuPy arrays, and return its results by name."""
    query: Query = call.query
    if head := query.declaration.head:
        is_in_place(call, ())
        results = head.run(call, caller_of(*call.arrays.values(), *call.outs.values()))
    else:
        results = execute(call, overwritable(query, call.arrays) if call.outs else ())
    if (total := query.total) and type(results[total]) is np.ndarray:
        results[total] = results[total][()]
    return results


def evaluate_for(caller: Caller, call: Call) -> dict[str, Array]:
    """Run a declared operator's call on a framework's own arrays, with outs that are new."""
    head: Head | None = call.query.declaration.head
    return head.run(call, caller) if head else run(call, caller)


def is_in_place(call: Call, may_overwrite: Collection[str]) -> bool:
    """Return whether an `out` is one of the arguments in `may_overwrite`. Other overlaps raise."""
    others, in_place = {**call.arrays}, False
    for name, out in call.outs.items():
        in_place |= check_out(out, others, may_overwrite)
        others[name] = out
    return in_place


def overwritable(query: Query, arrays: Mapping[str, Array]) -> list[str]:
    """Return the first array, and those of its shape whose gradient could take their place."""
    first, declared = query.declaration.first, query.declaration.results
    if any(output.like and name in query.results for name, output in declared.items()):
        return []  # A result for each id has the first array's shape only by chance.
    return [
        name
        for name, array in arrays.items()
        if (
            name == first or (grad_of(name) in query.results and array.shape == arrays[first].shape)
        )
        and query.batching.leads(name)
    ]


def pick(results: Mapping[str, Any], names: Returned) -> Any:
    """An optional array that is absent has None for a gradient."""
    if isinstance(names, str):
        return results.get(names)
    picked = [results.get(name) if type(name) is str else pick(results, name) for name in names]
    return tuple(picked) if type(names) is tuple else cast(Any, names)._make(picked)


def converted(call: Call, convert: Callable[[str, Any], Array] = as_array) -> Call:
    """Return the call with arrays for its arguments."""
    arrays, is_changed = {}, False
    for name, given in call.arrays.items():
        array = arrays[name] = convert(name, given)
        is_changed |= array is not given
    if "denominator" in arrays and isinstance(arrays["denominator"], np.ndarray):
        checked_denominator(arrays["denominator"])
    if not is_changed:
        return call
    if "xarray" in sys.modules and (named := with_dimensions(call.arrays)):
        _require_names_aligned(call.query, arrays, named)
    return call._replace(arrays=arrays)


def _require_names_aligned(
    query: Query, arrays: Mapping[str, Array], named: Mapping[str, Any]
) -> None:
    """`named` has the arguments that name their dimensions."""
    try:
        parts = aligned_parts(views_of(arrays), query)
    except ValueError as error:  # the order of the dimensions may be the cause
        found = ", ".join(f"{array.dims} for {name}" for name, array in named.items())
        raise ValueError(f"{error}. Dimensions are {found}, read by position: {REMEDY}") from None
    for placements in (part.placements for part in parts):
        require_aligned({n: array for n, array in named.items() if n in placements}, placements)


def checked_denominator(given: Array) -> Array:
    """Check the values, which no kernel does. Its dtype and shape are checked in planning."""
    if given.ndim == 0 and dtypes.is_real(given.dtype):
        non_negative("denominator", given.item())
    elif given.size and dtypes.is_real(given.dtype):
        distinct = given[tuple(slice(None if stride else 1) for stride in given.strides)]
        with np.errstate(invalid="ignore"):  # bfloat16 warns of NaN
            non_negative("denominator", distinct.min())
    return given
