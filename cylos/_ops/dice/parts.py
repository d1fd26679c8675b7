"""A call's three parts, each planned like a loss of its own.

They are the sums over the samples, their ratio with its reduction, and the way back to the logits.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple, cast

from cylos._core.arrays.views import View, without
from cylos._core.declarations.arguments import (
    NEARLY_PROBABILITY,
    NON_NEGATIVE,
    Argument,
    CoreAxis,
    Extent,
)
from cylos._core.declarations.kernel import Kernel, grad_of
from cylos._core.declarations.operator import Axes, Declaration, Output, Settings
from cylos._core.planning.alignment import Alignment
from cylos._core.planning.batching import Batching
from cylos._core.planning.query import Query
from cylos._ops.dice import kernels
from cylos._ops.dice.kernels import CLASS_SUMS, ENTROPY_SUMS, GRADIENTS, SUMS


class Form(NamedTuple):
    """What the options change in the parts."""

    is_sigmoid: bool
    per_sample: bool
    include_background: bool
    has_cross_entropy: bool


def _form_of(aligned: Alignment) -> Form:
    return cast(Form, aligned.settings.for_rules)


def _logits(aligned: Alignment, input: View) -> View:
    """Check the classes, and set the kernels' dimensions."""
    form, found = _form_of(aligned), f"input has shape {input.shape}"
    if aligned.classes == 1 and not form.is_sigmoid:
        raise ValueError(
            f"{found}, expected at least two classes: a softmax of one class is always 1 and has "
            'no gradient. For a single channel, pass activation="sigmoid"'
        )
    if aligned.classes == 1 and not form.include_background:
        raise ValueError(f"{found}, expected a class besides 0, since include_background is False")
    if form.per_sample and aligned.core_axis == 0:
        raise ValueError(f"{found} and axis is 0, expected a batch axis first for per_sample")
    aligned.dims["scored"] = aligned.classes - (not form.include_background)
    aligned.dims["images"] = input.shape[0] if form.per_sample else 1
    return input


def _target(aligned: Alignment, target: View) -> View:
    """Class ids may have the class axis, with a length of 1."""
    axis, shape = cast(int, aligned.core_axis), aligned.shape
    if target.shape == (*shape[:axis], 1, *shape[axis + 1 :]):
        return target._replace(shape=without(target.shape, axis), axes=without(target.axes, axis))
    return target


def _masks(aligned: Alignment, target: View) -> View:
    if target.shape != aligned.shape and aligned.classes > 1:
        raise ValueError(
            f"target has shape {target.shape}, expected input's, {aligned.shape}: "
            'activation="sigmoid" takes a mask for each channel, and no class ids'
        )
    return target


def _entropy_weights(aligned: Alignment, weight: View) -> View:
    if weight.shape == (aligned.dims["scored"],) != (aligned.classes,):
        raise ValueError(
            f"weight has shape {weight.shape}, expected ({aligned.classes},): "
            "the cross-entropy counts the background too, and needs its weight"
        )
    return weight


def _scored_weights(aligned: Alignment, weight: View) -> View:
    """Line them up with the scored classes. A weight for the background may come first."""
    last = len(aligned.shape) - 1
    scored, has_background = aligned.shape[last], _form_of(aligned).include_background
    aligned.coupled_axes = (last,)
    if weight.shape == (scored + 1,) and not has_background:
        weight = weight.after_first()
    if weight.shape != (scored,):
        lengths = f"({scored},)" if has_background else f"({scored + 1},), or ({scored},)"
        raise ValueError(
            f"weight has shape {weight.shape}, expected one per class, {lengths}"
            f"{'' if has_background else ' without the background'}"
        )
    return weight.along([last], aligned.shape)


def _class_slopes(aligned: Alignment, slopes: View) -> View:
    slopes = aligned.with_own_dim(slopes, "scored")
    return slopes.along(range(len(slopes.shape)), aligned.shape)


ARRAYS = {
    "input": Argument(rule=_logits),
    "target": Argument(Extent.IDS_OR_PROBABILITIES, NEARLY_PROBABILITY, False, rule=_target),
    "weight": Argument(Extent.PER_CLASS, differentiable=False, rule=_entropy_weights),
}
_SOFTMAX_SUMS = Declaration(
    ARRAYS
    | {grad_of(name): Argument(Extent.OWN, rule=_class_slopes) for name in CLASS_SUMS}
    | {grad_of("cross_entropy"): Argument(Extent.PER_SAMPLE)},
    core_axis=CoreAxis.CHOSEN,
    results=dict.fromkeys(CLASS_SUMS, Output(Axes.GROUPS, dim="scored"))
    | dict.fromkeys(ENTROPY_SUMS, Output(Axes.NONE)),
)
_SIGMOID_SUMS = replace(
    _SOFTMAX_SUMS,
    arrays={**_SOFTMAX_SUMS.arrays, "target": Argument(bounds=NEARLY_PROBABILITY, rule=_masks)},
)
_RATIO = Declaration(
    dict.fromkeys(CLASS_SUMS, Argument()) | {"weight": Argument(Extent.OWN, rule=_scored_weights)}
)
_RATIO_AND_ENTROPY = Declaration(
    dict.fromkeys(CLASS_SUMS, Argument())
    | dict.fromkeys(ENTROPY_SUMS, Argument(Extent.BROADCAST))
    | {"weight": _RATIO.arrays["weight"]}
)
# The cross-entropy's mean divides by the samples' weights, times their labels' where the target
# holds class ids. Weights of both signs could reverse its gradient, so the sums check them.
_UNSIGNED = ("sample_weight", NON_NEGATIVE), ("weight", NON_NEGATIVE)


def parts(query: Query, given: Collection[str]) -> list[tuple[Query, Collection[str]]]:
    form = cast(Form, query.settings.for_rules)
    summed: tuple[str, ...] = CLASS_SUMS
    sloped = tuple(map(grad_of, CLASS_SUMS))
    of_samples: tuple[str, ...] = ("input", "target", "sample_weight")
    declaration, formula = _RATIO, cast(Kernel, kernels.dice_ratio)
    if form.has_cross_entropy:
        _require_whole_mean(query)
        summed, sloped = summed + ENTROPY_SUMS, (*sloped, grad_of("cross_entropy"))
        of_samples, declaration = (*of_samples, "weight"), _RATIO_AND_ENTROPY
        is_weighted = "weight" in given
        formula = kernels.weighted_dice_and_entropy if is_weighted else kernels.dice_and_entropy

    def over_samples(of: dict[str, Kernel], batching: Batching, results: tuple[str, ...]) -> Query:
        return Query(
            _SIGMOID_SUMS if form.is_sigmoid else _SOFTMAX_SUMS,
            of["masks" if form.is_sigmoid else "ids"],
            query.settings._replace(
                probability_kernel=of["probabilities"],
                bounds=_UNSIGNED if "count" in results else (),
            ),
            batching,
            results,
            "sum",
            keeps_first_axis=form.per_sample,
        )

    # A vmap over the ratio's own arguments alone, such as grad_output, shares the sums.
    levels, read = query.batching.levels, set(of_samples).intersection(given)
    of_sums = Batching(tuple(level for level in levels if not read.isdisjoint(dict(level))))
    has_grad = "input_grad" in query.results
    ratio = query._replace(
        declaration=declaration,
        kernel=formula,
        settings=Settings(for_rules=form),
        batching=query.batching.leading(summed, only_with=read),
        results=query.results + sloped * has_grad,
    )
    backward = over_samples(GRADIENTS, query.batching.leading(sloped), ("input_grad",))
    return [
        (over_samples(SUMS, of_sums, summed), of_samples),
        (ratio, (*summed, "weight", "grad_output", "denominator")),
        *[(backward, of_samples + sloped)] * has_grad,
    ]


def _require_whole_mean(query: Query) -> None:
    if query.reduction != "mean" or query.reduce_axes is not None:
        found = "reduce_axes" if query.reduction == "mean" else f"reduction={query.reduction!r}"
        raise ValueError(
            f"cross_entropy_weight is given with {found}, expected a 'mean' over everything: "
            "the two losses have no other shape in common"
        )
