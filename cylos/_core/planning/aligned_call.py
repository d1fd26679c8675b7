"""All of a call's arguments and results, lined up with its first array. No values are read."""

from collections.abc import Mapping
from functools import lru_cache
from math import prod
from typing import Any

from cylos._core.arrays import dtypes
from cylos._core.arrays.dtypes import FLOAT64
from cylos._core.arrays.views import Placement, View, require_same_shape
from cylos._core.declarations.kernel import grad_of
from cylos._core.declarations.operator import Axes, Output, Views
from cylos._core.declarations.shapes import kept_axes
from cylos._core.planning.alignment import Alignment
from cylos._core.planning.query import Query
from cylos._core.planning.results import Results

# Weights of both signs can sum to nearly 0, or below it, which reverses the gradient.
_UNSIGNED = (
    "a non-negative weight, since the mean divides by their sum: "
    "for signed weights, give a denominator or use reduction='sum'"
)


class AlignedCall:
    """Over a linear head, the logits take the first array's place."""

    def __init__(self, views: Views, query: Query, outs: Mapping[str, View] = {}) -> None:
        self.query, declaration = query, query.declaration
        batch, self._given = query.batching.split(views)
        given: Views = self._given
        of_layers: Views = {}
        if declaration.head:
            given, of_layers = declaration.head.line_up(given)
            declaration = declaration.head.of_logits
        self.aligned = aligned = Alignment(given, declaration, query.kernel, query.settings, batch)

        # All of these are axes of the first array.
        self.kept = kept_axes(aligned.sample_axes, query.reduction, query.reduce_axes)
        if query.keeps_first_axis:
            self.kept = aligned.sample_axes[:1]
        self.reduced = tuple(axis for axis in aligned.sample_axes if axis not in self.kept)
        self.uncounted = tuple(axis for axis in self.reduced if axis and query.is_batch_mean)
        self.count = prod(aligned.shape[a] for a in self.reduced if a not in self.uncounted)

        self.common = self._common_arrays(given)
        self.arguments = {n: view for n, view in aligned.views.items() if n in views}
        self.arguments |= {**self.common, **of_layers}
        self.places = Results(outs, batch, declaration.may_narrow)
        self.results = self._results(outs)

    @property
    def placements(self) -> dict[str, Placement]:
        return {name: view.placement for name, view in self.arguments.items()}

    @property
    def mean_weights(self) -> dict[str, View]:
        """The arrays that a mean's denominator depends on."""
        aligned, names = self.aligned, ["sample_weight"]
        has_probabilities = aligned.kernel is self.query.settings.probability_kernel
        if aligned.declaration.mean_divides_by_weight and not has_probabilities:
            names = [*([aligned.ids] if aligned.ids else []), "weight", *names]
        return {name: self.arguments[name] for name in names if name in self.arguments}

    @property
    def signed_weights(self) -> list[str]:
        """The weights that the call divides by, and whose dtype would let them be negative."""
        if self.query.reduction != "mean" or "denominator" in self.common:
            return []
        weights = self.mean_weights.items()
        return [n for n, view in weights if n != self.aligned.ids and view.dtype.kind not in "ub"]

    @property
    def expected(self) -> dict[str, str]:
        """What each checked array should hold."""
        return self.aligned.expected | dict.fromkeys(self.signed_weights, _UNSIGNED)

    def add_denominator(self) -> View:
        return self.aligned.add_result(self.places, "denominator", [FLOAT64], self.kept)

    def _common_arrays(self, given: Views) -> dict[str, View]:
        """Line up the arrays that operators take without declaring them."""
        aligned, reduction, common = self.aligned, self.query.reduction, {}
        if "sample_weight" in given:
            samples = aligned.shape_along(aligned.sample_axes), "the unreduced loss's shape"
            weight = given["sample_weight"].lead(*samples)
            common["sample_weight"] = weight.along(aligned.sample_axes, aligned.shape)
        if "vector" in given:
            require_same_shape(given["vector"], given[aligned.declaration.first])
            common["vector"] = given["vector"]
        if "denominator" in given and reduction != "mean":
            raise ValueError(f"denominator is given with reduction={reduction!r}, expected 'mean'")
        for output in aligned.declaration.results.values():
            if (name := output.incoming) and name in given:
                common[name] = self._per_value(given[name], aligned.dim_of(output))
        if "denominator" in given:
            common["denominator"] = self._per_value(given["denominator"])
        return common

    def _per_value(self, view: View, dim: str | None = None) -> View:
        is_unreduced = self.query.reduction == "none"
        if view.shape != () and not is_unreduced and self.query.reduce_axes is None:
            raise ValueError(f"{view.name} has shape {view.shape}, expected a scalar")
        what = f"the {'unreduced' if is_unreduced else 'reduced'} loss's shape"
        what = what if self.query.declaration.is_loss else "the shape of the samples"
        shape = self.aligned.shape_along(self.kept)
        if dim:
            shape = (*shape, self.aligned.dims[dim])
            per_value = view.broadcast_to(shape, "the shape of the ids").with_own_dim(dim)
        else:
            per_value = view.broadcast_to(shape, what)
        return per_value.along(self.kept, self.aligned.shape)

    def _results(self, outs: Views) -> dict[str, View]:
        declaration, wanted = self.query.declaration, self.query.results
        # The gradient of an optional array that is absent is left out.
        of = {grad_of(name): name for name in self.arguments} | {"hessian": declaration.first}
        results = {name: self._derivative(name, of[name]) for name in of if name in wanted}
        for name, output in declaration.results.items():
            if name in wanted:
                results[name] = self._declared(name, output, outs.get(name))
        if wanted == ("denominator",):
            results["denominator"] = self.add_denominator()
        return results

    def _declared(self, name: str, output: Output, out: View | None) -> View:
        aligned = self.aligned
        axes = self.kept if output.axes is Axes.GROUPS else aligned.axes(output.axes)
        computing = dtypes.computing_dtype(aligned.dtype)
        allowed = [aligned.dtype, computing] if output.axes is Axes.ALL else [computing]
        if name == self.query.total:
            # Only a framework gives an `out` for this, and the kernel rounds the sum to its type.
            axes, allowed = self.kept, [FLOAT64 if out is None else out.dtype]
        allowed = [output.dtype] if output.dtype else allowed
        return aligned.add_result(self.places, name, allowed, axes, aligned.dim_of(output))

    def _derivative(self, name: str, argument: str) -> View:
        """It has its argument's shape and float type, and the first array's memory order."""
        if argument == self.aligned.ids:
            raise ValueError(f"wrt names {argument}, which holds class ids, expected probabilities")
        given, seen = self._given[argument], self.arguments[argument]
        dtype = dtypes.float_dtype(argument, given.dtype)
        # The view's axes lead back to the argument's own, but for some of length 1.
        moving = [seen.axes[axis] for axis in self.aligned.order if seen.axes[axis] is not None]
        moving += [] if seen.own_axis is None else [seen.own_axis]
        order = [given.axes.index(a) for a in [a for a in given.axes if a not in moving] + moving]
        result = self.places.add(name, [dtype, dtypes.computing_dtype(dtype)], given.shape, order)
        return result.lined_up_like(seen, given)


def aligned_call(views: Views, query: Query, outs: Mapping[str, View] = {}) -> AlignedCall:
    """For code that has no prepared call to keep it, and yet lines a call up at every step."""
    return _aligned_call(tuple(views.items()), query, tuple(outs.items()))


@lru_cache(maxsize=64)
def _aligned_call(views: Any, query: Query, outs: Any) -> AlignedCall:
    return AlignedCall(dict(views), query, dict(outs))


def aligned_parts(views: Views, query: Query, outs: Mapping[str, View] = {}) -> list[AlignedCall]:
    """Line up each of the query's parts. This finds all that is wrong with shapes and dtypes."""
    parts, known = [], dict(views)
    for part, names in query.parts(views):
        parts.append(AlignedCall({n: known[n] for n in names if n in known}, part, outs))
        known |= {new.name: new.view for new in parts[-1].places.allocations}
    return parts
