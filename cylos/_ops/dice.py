"""Losses of the overlap between predicted and true regions.

A class's Dice loss is mismatch / (2 overlap + mismatch + smooth), for the sums over all samples

    overlap = sum(p q),    mismatch = sum(p (1 - q) + q (1 - p))

in which nothing cancels. A call has three parts, each planned like a loss of its own: the sums,
that ratio with its reduction, and the way back through the softmax.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Unpack

from cylos._core.arrays.conversion import Array
from cylos._core.arrays.views import View
from cylos._core.declarations.arguments import (
    CLASS_WEIGHT,
    NEARLY_PROBABILITY,
    Argument,
    CoreAxis,
    Extent,
)
from cylos._core.declarations.formula import Formula, Terms
from cylos._core.declarations.kernel import Kernel, grad_of
from cylos._core.declarations.operator import (
    LOSS_OF_SAMPLES,
    Axes,
    Declaration,
    Output,
    Selection,
    Settings,
)
from cylos._core.declarations.options import finite_non_negative, optional_integer
from cylos._core.interface import Common
from cylos._core.loss import define_first_order_loss
from cylos._core.plan import Plan
from cylos._core.planning.alignment import Alignment
from cylos._core.planning.batching import Batching
from cylos._core.planning.query import Query
from cylos._core.tracing.program import Traced
from cylos.gpu._drivers import row_kernel
from cylos.gpu._grid import WARP, Launch, Limits, ceil_div
from cylos.gpu._softmax import RowOperator, has_like_target, over_softmax
from cylos.gpu._tiles import tile_for

_SUMS = ("overlap", "mismatch")
_SUMS_GRADS = (grad_of("overlap"), grad_of("mismatch"))
_OF_SAMPLES = ("input", "target", "sample_weight")
_SUMMED_ROWS = 4  # at least, for each thread


def _several_classes(aligned: Alignment, input: View) -> View:
    if aligned.classes == 1:
        raise ValueError(
            f"input has shape {input.shape}, expected at least two classes: a softmax of one class "
            "is always 1 and has no gradient. A single channel needs a sigmoid, and dice_loss has "
            'no activation="sigmoid": put a channel of zeros before it, whose softmax is that '
            "sigmoid, and give the mask as class ids"
        )
    return input


_FORWARD = Declaration(
    {
        "input": Argument(rule=_several_classes),
        "target": Argument(Extent.IDS_OR_PROBABILITIES, NEARLY_PROBABILITY, differentiable=False),
    },
    core_axis=CoreAxis.CHOSEN,
    results=dict.fromkeys(_SUMS, Output(Axes.CLASSES)),
)
_RATIO = Declaration(dict.fromkeys(_SUMS, Argument()))
_BACKWARD = replace(
    _FORWARD, arrays={**_FORWARD.arrays, **dict.fromkeys(_SUMS_GRADS, CLASS_WEIGHT)}
)


def _sums_on_gpu(has_ids: str, plan: Plan, limits: Limits) -> list[Launch]:
    """Each block sums a section of a group's rows, and a second launch adds up the sections."""
    kernel = row_kernel(plan, ("softmax/statistics", "ops/dice_sums"), f"dice_sums<{has_ids}>(job)")
    rows, block = plan.groups * plan.group_size, limits.block
    size = block * max(_SUMMED_ROWS, ceil_div(rows, 2 * limits.busy_threads))
    sections = ceil_div(plan.group_size, size)
    fields = {"sections": sections, "section_size": size, "sums": 0, "ranges": 0, "pieces": 0}
    summing, adding = (
        Launch(
            kernel,
            min(max(blocks, 1), limits.most_blocks),
            block,
            fields | {"round": i},
            scratch_bytes=16 * plan.groups * sections * (block // WARP) * plan.classes,
        )
        for i, blocks in enumerate(
            [plan.groups * sections, ceil_div(plan.groups * plan.classes, block)]
        )
    )
    if tile := tile_for(plan, limits, kernel.element, block):
        summing = tile.applied_to(summing)
    return [summing, adding] if plan.results else [summing]


def _grad_on_gpu(has_ids: str, plan: Plan, limits: Limits) -> list[Launch]:
    operator = RowOperator(
        ("softmax/jacobian", "ops/dice_gradient"),
        f"DiceRow<{has_ids}>",
        has_output=plan.has_derivatives,
        is_light=False,
        stages=2,
        keeps_target=has_ids == "false" and has_like_target(plan),
    )
    return over_softmax(plan, limits, operator)


_TARGETS = [("ids", "true"), ("probabilities", "false")]
_SUMS_OF_IDS, _SUMS_OF_PROBABILITIES = (
    Kernel(
        f"dice_sums_of_{kind}",
        cpu=f"dice.run_dice_sums_of_{kind}",
        gpu=partial(_sums_on_gpu, has_ids),
        reads=_FORWARD.arrays,
        class_sums=_SUMS,
    )
    for kind, has_ids in _TARGETS
)
_GRAD_OF_IDS, _GRAD_OF_PROBABILITIES = (
    Kernel(
        f"dice_grad_of_{kind}",
        cpu=f"dice.run_dice_grad_of_{kind}",
        gpu=partial(_grad_on_gpu, has_ids),
        reads=["input", "target", "by_overlap", "by_mismatch"],
        aliases={grad_of(name): f"by_{name}" for name in _SUMS},
        writes=["input_grad"],
    )
    for kind, has_ids in _TARGETS
)


@Formula
def dice_ratio(overlap: Traced, mismatch: Traced, *, smooth: Traced) -> Terms:
    agreement = 2 * overlap + smooth
    total = agreement + mismatch
    loss = mismatch / total
    return Terms(loss, {"overlap": -2 * loss / total, "mismatch": agreement / total / total})


def _parts(query: Query, given: Collection[str]) -> list[tuple[Query, Collection[str]]]:
    # A vmap over the ratio's own arguments alone, such as grad_output, shares the sums.
    levels, read = query.batching.levels, set(_OF_SAMPLES).intersection(given)
    of_sums = Batching(tuple(level for level in levels if not read.isdisjoint(dict(level))))
    sums = Query(_FORWARD, query.kernel, query.settings, of_sums, _SUMS, "sum")
    has_grad = "input_grad" in query.results
    ratio = query._replace(
        declaration=_RATIO,
        kernel=dice_ratio,
        settings=Settings(),
        batching=query.batching.leading(_SUMS, only_with=read),
        results=query.results + _SUMS_GRADS * has_grad,
    )
    backward = sums._replace(
        declaration=_BACKWARD,
        kernel=_GRAD_OF_IDS,
        settings=query.settings._replace(probability_kernel=_GRAD_OF_PROBABILITIES),
        batching=query.batching.leading(_SUMS_GRADS),
        results=("input_grad",),
    )
    return [
        (sums, _OF_SAMPLES),
        (ratio, (*_SUMS, "grad_output", "denominator")),
        *[(backward, _OF_SAMPLES + _SUMS_GRADS)] * has_grad,
    ]


@define_first_order_loss(
    replace(
        _FORWARD,
        options={
            "smooth": finite_non_negative,
            "axis": optional_integer,
            "ignore_index": optional_integer,
        },
        results={"value": LOSS_OF_SAMPLES._replace(axes=Axes.CLASSES)},
        parts=_parts,
    )
)
def dice_loss(
    input: Array,
    target: Array,
    *,
    smooth: float = 1.0,
    axis: int | None = None,
    ignore_index: int | None = -100,
    **common: Unpack[Common],
) -> Selection:
    """The soft Dice loss of each class.

    ``1 - (2 sum(p q) + smooth) / (sum(p) + sum(q) + smooth)`` for p = softmax(x) and class ids or
    probabilities q. The sums are over all samples, whose terms `sample_weight` multiplies. The
    unreduced loss has one value for each class, and `vmap` gives it for each image.

    Parameters
    ----------
    input : array_like
        The logits x.
    target : array_like
        Probabilities, of `input`'s shape, or class ids, which lack the class axis.
    smooth : float
        Keeps a class that is neither present nor predicted from 0 / 0.
    axis : int, optional
        The class axis. It defaults to the last for up to two axes, and is required beyond.
    ignore_index : int or None
        Samples with this class id are masked.

    References
    ----------
    Milletari, Navab and Ahmadi, "V-Net: Fully Convolutional Neural Networks for Volumetric Medical
    Image Segmentation", 2016.
    https://ar5iv.labs.arxiv.org/html/1606.04797

    optax, `dice_loss`, whose `smooth` is half of this one.
    https://github.com/google-deepmind/optax/blob/006cebd2/optax/losses/_segmentation.py

    Examples
    --------
    >>> cylos.dice_loss(np.zeros((4, 2)), [0, 0, 0, 1], smooth=0.0, reduction="none").round(4)
    array([0.4   , 0.6667])
    """
    settings = Settings(axis, ignore_index, probability_kernel=_SUMS_OF_PROBABILITIES)
    return Selection(_SUMS_OF_IDS, {"smooth": smooth}, settings)
