"""From a query and its arrays' layouts to plans. Every declared operator is planned here."""

from dataclasses import replace

from cylos._core.arrays.views import Shape
from cylos._core.declarations.operator import Views
from cylos._core.plan import Pipeline, Plan
from cylos._core.planning.aligned_call import AlignedCall, aligned_parts
from cylos._core.planning.denominators import plan_denominator
from cylos._core.planning.query import Query


def plan_operator(views: Views, outs: Views, query: Query) -> Pipeline:
    parts = aligned_parts(views, query, outs)
    if query.results == ("denominator",):  # It does not depend on the earlier parts' values.
        last = parts[-1]
        plan = plan_denominator(last, last.results["denominator"])
        return Pipeline([plan], last.places.allocations, None, last.expected)
    plans = [plan for part in parts for plan in _plans_of(part)]
    allocations = [new for part in parts for new in part.places.allocations]
    # The earlier of several parts check the values, before the last can write over any. A mean's
    # weights are checked in the same way, by the plan that sums them.
    first, validation = parts[0], None
    if len(parts) == 1 and first.aligned.expected:
        validation = first.aligned.plan(first.kept).with_views(first.common)
    expected = {name: text for part in parts for name, text in part.expected.items()}
    return Pipeline(plans, allocations, validation, expected)


def _plans_of(call: AlignedCall) -> list[Plan]:
    aligned, query = call.aligned, call.query
    plans, scales = [], dict(call.common)
    divisor = aligned.classes if query.declaration.averages_core_axis else 1
    if query.reduction == "mean" and "denominator" not in scales:
        if call.mean_weights:
            scales["denominator"] = call.add_denominator()
            plans.append(plan_denominator(call, scales["denominator"]))
        else:
            divisor *= call.count

    def reading(kept: Shape) -> Plan:
        return replace(aligned.plan(kept).with_views(scales), divisor=divisor)

    written = {}
    for name, result in call.results.items():
        repeated = set(result.repeated_axes).intersection(aligned.item_axes)
        if name in query.declaration.results or not repeated:
            written[name] = result
            continue
        # The gradient of an array that broadcasts is a sum over other axes than the loss's, and
        # so needs a plan of its own. That comes before the last, which may overwrite an argument.
        plan = reading(tuple(set(aligned.item_axes) - repeated))
        plan = replace(plan, summed_grad=plan.kernel.role_of(name))
        plans.append(plan.with_views({"value": result}))
    if written:
        # Only a loss or a value needs a group for each sample, and fewer groups are less work.
        kept = call.kept if query.declaration.is_loss or "value" in written else ()
        plans.append(reading(kept).with_views(written))
    return plans
