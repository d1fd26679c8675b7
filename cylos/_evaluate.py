"""Running a loss: arguments, to arrays, to prepared plans, to the backend, to results."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cylos import _cpu, _options
from cylos._arrays import Array, as_array, readable
from cylos._batching import Batching
from cylos._families import Family
from cylos._out import check_out
from cylos._plan import WANTS_GRAD, WANTS_VALUE, Plan
from cylos._prepare import Prepared, prepare
from cylos._views import without

REDUCTIONS = ("mean", "sum", "none")


class Request(NamedTuple):
    """A call to a loss, as its definition restates it."""

    family: Family
    input: object
    target: object
    common: Mapping[str, Any]
    arrays: Mapping[str, object] = {}  # the loss's own array arguments, which may be None
    options: tuple[float, ...] = ()  # numbers for the kernel
    settings: tuple[Any, ...] = ()  # what the family needs to arrange the arguments


class _Call(NamedTuple):
    prepared: Prepared
    launchers: dict[Plan, _cpu.Launcher]
    batching: Batching

    def run(
        self, plan: Plan, arrays: dict[str, Array], options: tuple[float, ...], check: bool
    ) -> None:
        fault = self.launchers[plan](arrays, options)
        if fault is not None and check:
            raise self._error(plan, arrays, *fault)

    def _error(self, plan: Plan, arrays: dict[str, Array], position: int, slot: int) -> ValueError:
        name = next(walk.name for walk in plan.walks if walk.slot == slot)
        first = len(self.prepared.batch)
        index = plan.space.coordinates(position)
        whole = self.batching.index_into(name, index[:first], index[first:])
        if len(whole) > arrays[name].ndim:  # class ids lack the class axis
            index = without(index, plan.space.class_axis)
            whole = self.batching.index_into(name, index[:first], index[first:])
        where = f"{name}[{', '.join(map(str, whole))}]" if whole else name
        expected = self.prepared.expected[name]
        return ValueError(f"{where} is {arrays[name][whole]!s}, expected {expected}")


@lru_cache(maxsize=512)
def _call_for(family: Family, settings: tuple[Any, ...], batching: Batching, *rest: Any) -> _Call:
    prepared = prepare(family, settings, batching, *rest)
    plans = prepared.main, prepared.shares, prepared.screen
    return _Call(prepared, {plan: _cpu.launcher(plan) for plan in plans if plan}, batching)


def _arguments_of(request: Request) -> dict[str, Array]:
    arrays = {
        "input": as_array("input", request.input),
        "target": as_array("target", request.target),
    }
    for name, value in request.arrays.items():
        if value is not None:
            arrays[name] = as_array(name, value)
    common = request.common
    for name in ("sample_weight", "denominator", "grad_output") if common else ():
        if common.get(name) is not None:
            arrays[name] = as_array(name, common[name])
    return arrays


def _start(
    request: Request, batching: Batching, wants: int, reduction: str, arrays: dict[str, Array]
) -> _Call:
    """Make `arrays` readable, and find the call that suits them."""
    layouts = []
    for name, array in arrays.items():
        array = arrays[name] = readable(name, array)
        layouts.append((name, array.dtype, array.shape, array.strides))
    return _call_for(request.family, request.settings, batching, wants, reduction, tuple(layouts))


def _common_options(common: Mapping[str, Any]) -> tuple[str, bool]:
    return (
        _options.choice("reduction", common.get("reduction", "mean"), REDUCTIONS),
        _options.flag("check", common.get("check", True)),
    )


def evaluate(request: Request, batching: Batching, wants: int) -> Any:
    """Return the value, the gradient, or the pair of them."""
    common, options = request.common, request.options
    reduction, check = _common_options(common) if common else ("mean", True)
    arrays = _arguments_of(request)
    out, in_place = common.get("out"), False
    if out is not None:
        in_place = check_out(out, arrays, ["input"] if batching.leads("input") else [])
        arrays["out"] = out
    call = _start(request, batching, wants, reduction, arrays)
    prepared = call.prepared
    if "denominator" in arrays:
        _check_denominator(arrays["denominator"])
    for result in prepared.results:
        arrays[result.view.name] = result.allocate()

    if in_place and check and prepared.screen:
        call.run(prepared.screen, arrays, options, check)
    if prepared.shares:
        call.run(prepared.shares, arrays, (), check)
    call.run(prepared.main, arrays, options, check)

    if out is not None and arrays["out"] is not out:  # it was unaligned or byte-swapped
        out[...], arrays["out"] = arrays["out"], out
    if not wants & WANTS_VALUE:
        return arrays[prepared.grad_name]
    value = arrays[prepared.value_name]
    if reduction != "none":
        value = value[()]
    return (value, arrays[prepared.grad_name]) if wants & WANTS_GRAD else value


def find_denominator(request: Request, batching: Batching) -> Array:
    """Return what a mean would divide by."""
    _, check = _common_options(request.common)
    arrays = _arguments_of(request)
    call = _start(request, batching, WANTS_VALUE, "mean", arrays)
    denominator = arrays["denominator"] = np.full(
        call.prepared.batch, call.prepared.main.divisor, np.float64
    )
    if call.prepared.shares:
        call.run(call.prepared.shares, arrays, (), check)
    return denominator[()]


def _check_denominator(denominator: Array) -> None:
    lowest = denominator.item() if denominator.size == 1 else denominator.min(initial=0)
    _options.non_negative("denominator", lowest)
