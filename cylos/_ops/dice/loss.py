"""The loss of the overlap between predicted and true regions."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack

from cylos._core.arrays.conversion import Array
from cylos._core.declarations.arguments import CoreAxis
from cylos._core.declarations.operator import (
    LOSS_OF_SAMPLES,
    Axes,
    Declaration,
    Selection,
    Settings,
)
from cylos._core.declarations.options import choice, finite_non_negative, flag, optional_integer
from cylos._core.interface import Common
from cylos._core.loss import define_first_order_loss
from cylos._ops.dice.kernels import SUMS
from cylos._ops.dice.parts import ARRAYS, Form, parts


def _unreduced(shape: Sequence[Any], axis: int, options: Mapping[str, Any]) -> dict[int, Any]:
    of_batch = {0: shape[0]} if options["per_sample"] else {}
    return of_batch | {axis: shape[axis] if options["include_background"] else shape[axis] - 1}


@define_first_order_loss(
    Declaration(
        ARRAYS,
        {
            "smooth": finite_non_negative,
            "axis": optional_integer,
            "ignore_index": optional_integer,
            "activation": partial(choice, choices=("softmax", "sigmoid")),
            "per_sample": flag,
            "include_background": flag,
            "alpha": finite_non_negative,
            "beta": finite_non_negative,
            "cross_entropy_weight": finite_non_negative,
        },
        CoreAxis.CHOSEN,
        results={"value": LOSS_OF_SAMPLES._replace(axes=Axes.CLASSES, lengths=_unreduced)},
        parts=parts,
    )
)
def dice_loss(
    input: Array,
    target: Array,
    *,
    smooth: float = 1.0,
    axis: int | None = None,
    ignore_index: int | None = -100,
    activation: str = "softmax",
    per_sample: bool = False,
    include_background: bool = True,
    weight: Array | None = None,
    alpha: float = 0.5,
    beta: float = 0.5,
    cross_entropy_weight: float = 0.0,
    **common: Unpack[Common],
) -> Selection:
    """The soft Dice or Tversky loss of each class, alone or with cross-entropy.

    ``1 - (2 TP + smooth) / (2 TP + 2 alpha FP + 2 beta FN + smooth)`` for TP = sum(p q),
    FP = sum(p (1 - q)) and FN = sum((1 - p) q), where p is the softmax or the sigmoid of x and q
    is the target. The sums are over all samples, whose terms `sample_weight` multiplies. The
    unreduced loss has one value for each class.

    Parameters
    ----------
    input : array_like
        The logits x.
    target : array_like
        Probabilities, of `input`'s shape. A softmax also takes class ids, whose class axis is
        missing or has length 1.
    smooth : float
        Keeps a class that is neither present nor predicted from 0 / 0.
    axis : int, optional
        The class axis. It defaults to the last for up to two axes, and is required beyond, except
        in `cylos.torch`, where it is then 1.
    ignore_index : int or None
        Samples with this class id are masked.
    activation : {"softmax", "sigmoid"}
        A sigmoid makes each channel a binary problem of its own.
    per_sample : bool
        Sum over each item of the first axis by itself. The unreduced loss is (batch, classes).
    include_background : bool
        If false, class 0 has no Dice loss, and the unreduced loss is one class shorter.
    weight : array_like, optional
        Multiplies each class's loss. A mean still divides by the number of losses. Without the
        background, its weight may be left out, unless there is a cross-entropy.
    alpha, beta : float
        The weights of false positives and of false negatives. Halves give Dice, and ones Jaccard.
    cross_entropy_weight : float
        Adds this multiple of the mean cross-entropy over all classes, with `weight`, which for a
        sigmoid is the binary one. It costs no further pass, and needs ``reduction="mean"``.

    References
    ----------
    Milletari, Navab and Ahmadi, "V-Net: Fully Convolutional Neural Networks for Volumetric Medical
    Image Segmentation", 2016.
    https://ar5iv.labs.arxiv.org/html/1606.04797

    optax, `dice_loss`, whose `smooth` is half of this one.
    https://github.com/google-deepmind/optax/blob/006cebd2/optax/losses/_segmentation.py

    MONAI, `DiceLoss`, `TverskyLoss` and `DiceCELoss`.
    https://github.com/Project-MONAI/MONAI/blob/1.6.2/monai/losses/dice.py

    Examples
    --------
    >>> cylos.dice_loss(np.zeros((4, 2)), [0, 0, 0, 1], smooth=0.0, reduction="none").round(4)
    array([0.4   , 0.6667])
    """
    form = Form(activation == "sigmoid", per_sample, include_background, cross_entropy_weight != 0)
    options = {"smooth": smooth, "alpha": alpha, "beta": beta}
    options["cross_entropy_weight"] = cross_entropy_weight
    return Selection(SUMS["ids"], options, Settings(axis, ignore_index, for_rules=form))
