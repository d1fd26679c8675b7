"""The prepared call: the one way by which any library's arrays reach the kernels.

A call is planned once for its query and its arrays' layouts. What may differ the next time is
given to it anew: addresses, options, and its caller's memory and stream.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from cylos._core.arrays.conversion import Array
from cylos._core.arrays.views import Shape
from cylos._core.calls.callers import Caller
from cylos._core.plan import Fault, Pipeline, Stage
from cylos._core.planning.pipelines import plan_operator

MOST_CACHED = 512


class Call(NamedTuple):
    query: Any  # a `Query`, or whatever hashable thing another planner takes
    arrays: Mapping[str, Array]
    options: Mapping[str, float] = {}  # the kernels'
    outs: Mapping[str, Array] = {}  # the results that the caller gives
    check: bool = True
    # It takes the views of the arrays and of the outs, and the query.
    planner: Callable[..., Pipeline] = plan_operator
    # For arrays that are chunks of larger ones, the indices that errors count from.
    origins: Mapping[str, Shape] | None = None


class Cache(OrderedDict[Hashable, Any]):
    """It forgets its oldest entries. Many threads may use it at once."""

    def add(self, key: Hashable, value: Any) -> Any:
        self[key] = value
        if len(self) > MOST_CACHED:
            self.popitem(last=False)
        return value


cache = Cache()


class Prepared:
    def __init__(self, pipeline: Pipeline, backend: Any) -> None:
        self.pipeline, checks = pipeline, bool(pipeline.expected)
        plans = [backend.rearranged(plan) for plan in pipeline.plans]
        unchecked = [Stage(plan, backend.launcher(plan), False) for plan in plans]
        checked = [stage._replace(check=checks) for stage in unchecked]
        validation = []
        if checks and pipeline.validation:
            plan = backend.rearranged(pipeline.validation)
            validation.append(Stage(plan, backend.launcher(plan), True))
        # In place, nothing may be overwritten until all has been checked. A GPU reports faults
        # only after its last checked stage, which therefore must not be the one that writes.
        in_place = validation + checked
        if len(in_place) > 1:
            in_place[-1] = unchecked[-1]
        # By whether the call checks values, and whether it is in place.
        self.stages = {
            (True, False): checked or validation,
            (True, True): in_place,
            (False, False): unchecked,
            (False, True): unchecked,
        }


def prepare(call: Call, caller: Caller, operands: dict[str, Array]) -> tuple[Prepared, Any]:
    """Plan the call, unless one like it has been. Return it with the operands' addresses."""
    layouts, addresses = caller.describe(operands)
    key = call.planner, call.query, caller.backend, layouts, *operands
    if (prepared := cache.get(key)) is None:
        views = caller.views_of(operands, call.outs)
        outs = {name: views.pop(name) for name in call.outs}
        prepared = cache.add(key, Prepared(call.planner(views, outs, call.query), caller.backend))
    return prepared, addresses


def run(call: Call, caller: Caller, in_place: bool = False, report: int = 0) -> dict[str, Array]:
    """Return all of the call's arrays by name, with its results among them.

    A GPU waits to raise for a bad value. Given the address of a word as `report`, it instead makes
    that nonzero, so that one later wait can serve several calls.
    """
    operands = {**call.arrays, **call.outs}
    with caller.on_device():
        prepared, addresses = prepare(call, caller, operands)
        for new in prepared.pipeline.allocations:
            operands[new.name], addresses[new.name] = caller.allocate(new)
        stages = prepared.stages[call.check and caller.may_wait(), in_place]
        if fault := caller.backend.launch(stages, addresses, call.options, caller, report):
            raise _error(fault, prepared.pipeline, call, caller)
    return operands


def _error(fault: Fault, pipeline: Pipeline, call: Call, caller: Caller) -> ValueError:
    plan, position, role = fault
    name, index = plan.views[role].name, plan.index_of(role, position)
    shown = map(operator.add, call.origins[name], index) if call.origins else index
    where = f"{name}[{', '.join(map(str, shown))}]" if index else name
    found = caller.element(call.arrays[name], index)
    return ValueError(f"{where} is {found!s}, expected {pipeline.expected[name]}")
