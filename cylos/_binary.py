"""Losses of scores that each decide between two classes."""

from typing import Unpack

from cylos._arrays import Array
from cylos._evaluate import Request
from cylos._families import NEARLY_PROBABILITY, PROBABILITY, Elementwise
from cylos._loss import Common, define_loss, define_unreduced_loss
from cylos._options import finite, flag, fraction

_LOG_LOSS = Elementwise("probability_log_loss", {"input": PROBABILITY, "target": PROBABILITY})
_LOGISTIC = Elementwise("logistic", {"target": NEARLY_PROBABILITY})
_SMOOTHED_LOGISTIC = Elementwise("smoothed_logistic", _LOGISTIC.bounds)
_POS_WEIGHTED_LOGISTIC = Elementwise("pos_weighted_logistic", _LOGISTIC.bounds, extra="pos_weight")
_ROW_LOGISTIC = Elementwise("logistic", averages_rows=True)
_ROW_LOG_D_TRICK = Elementwise("log_d_trick", averages_rows=True)
_ROW_UNJOINED = Elementwise("unjoined_logistic", averages_rows=True)
_SOFT_MARGIN = Elementwise("soft_margin")
_HINGE_EMBEDDING = Elementwise("hinge_embedding")
_FOCAL = Elementwise("focal", {"target": PROBABILITY})
_SQUARED_FOCAL = Elementwise("squared_focal", _FOCAL.bounds)


@define_loss
def binary_cross_entropy(
    input: Array, target: Array, *, weight: Array | None = None, **common: Unpack[Common]
) -> Request:
    """Binary cross-entropy of probabilities: -t log(p) - (1 - t) log(1 - p).

    Both `input` and `target` lie in [0, 1]. As in PyTorch, each log is at least -100,
    and the p (1 - p) that divides the gradient is at least 1e-12.

    weight
        Multiplies each element's loss, and broadcasts to `input`.
        A mean divides by the number of elements.

    >>> cylos.binary_cross_entropy([0.5, 0.0], [1, 1], reduction="none").round(4)
    array([  0.6931, 100.    ])
    """
    return Request(_LOG_LOSS, input, target, common, {"weight": weight})


@define_loss
def binary_cross_entropy_with_logits(
    input: Array,
    target: Array,
    *,
    weight: Array | None = None,
    pos_weight: Array | None = None,
    label_smoothing: float = 0.0,
    **common: Unpack[Common],
) -> Request:
    """Binary cross-entropy of logits: pos_weight t softplus(-x) + (1 - t) softplus(x).

    Targets lie in [0, 1], give or take 0.01.

    weight
        Multiplies each element's loss, and broadcasts to `input`.
        A mean divides by the number of elements.
    pos_weight
        Multiplies the positive class's term, and broadcasts to `input`.
    label_smoothing
        Moves each target this fraction of the way to 1/2.

    >>> print(f"{cylos.binary_cross_entropy_with_logits([50.0], [1]):.6e}")
    1.928750e-22
    """
    smoothing = fraction("label_smoothing", label_smoothing)
    if pos_weight is None and smoothing == 0:
        return Request(_LOGISTIC, input, target, common, {"weight": weight})
    family = _SMOOTHED_LOGISTIC if pos_weight is None else _POS_WEIGHTED_LOGISTIC
    arrays = {"weight": weight, "pos_weight": pos_weight}
    return Request(family, input, target, common, arrays, (1 - smoothing, smoothing / 2))


@define_unreduced_loss
def sigmoid_cross_entropy_with_logits(
    input: Array,
    target: Array,
    *,
    log_D_trick: bool = False,
    unjoined_lr_loss: bool = False,
    weight: Array | None = None,
    **common: Unpack[Common],
) -> Request:
    """Caffe2's sigmoid cross-entropy: the mean of softplus(x) - t x over the last axis.

    A sample is a row, and `reduction` defaults to "none". Targets may be any real number.

    log_D_trick
        The terms are (2 t - 1) softplus(-x) instead.
    unjoined_lr_loss
        The terms are (1 - t) softplus(x) - t x instead. This wins over `log_D_trick`.
    weight
        Multiplies each term, and broadcasts to `input`.

    >>> cylos.sigmoid_cross_entropy_with_logits([[0.0, 0.0], [2.0, -2.0]], [[1, 0]] * 2).round(4)
    array([0.6931, 0.1269])
    """
    family = _ROW_LOG_D_TRICK if flag("log_D_trick", log_D_trick) else _ROW_LOGISTIC
    family = _ROW_UNJOINED if flag("unjoined_lr_loss", unjoined_lr_loss) else family
    return Request(family, input, target, common, {"weight": weight})


@define_loss
def multilabel_soft_margin_loss(
    input: Array, target: Array, *, weight: Array | None = None, **common: Unpack[Common]
) -> Request:
    """The mean over the last axis of t softplus(-x) + (1 - t) softplus(x). A sample is a row.

    weight
        Multiplies each term, and broadcasts to `input`.

    >>> cylos.multilabel_soft_margin_loss([[0.0, 0.0], [2.0, -2.0]], [[1, 0]] * 2).round(4)
    np.float64(0.41)
    """
    return Request(_ROW_LOGISTIC, input, target, common, {"weight": weight})


@define_loss
def soft_margin_loss(input: Array, target: Array, **common: Unpack[Common]) -> Request:
    """The logistic loss for targets of 1 and -1: softplus(-target input).

    >>> cylos.soft_margin_loss([-1000.0, 0.0], [1, -1], reduction="none").round(4).tolist()
    [1000.0, 0.6931]
    """
    return Request(_SOFT_MARGIN, input, target, common)


@define_loss
def hinge_embedding_loss(
    input: Array, target: Array, *, margin: float = 1.0, **common: Unpack[Common]
) -> Request:
    """A loss of distances: input where the target is 1, and max(0, margin - input) where it is -1.

    As in PyTorch, any other target takes the sum of the two.

    margin
        The distance beyond which a dissimilar pair costs nothing.

    >>> cylos.hinge_embedding_loss([0.25, 0.25, 3.0], [1, -1, -1], reduction="none")
    array([0.25, 0.75, 0.  ])
    """
    return Request(_HINGE_EMBEDDING, input, target, common, {}, (finite("margin", margin),))


@define_loss
def sigmoid_focal_loss(
    input: Array,
    target: Array,
    *,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    **common: Unpack[Common],
) -> Request:
    """Focal loss: (alpha t + (1 - alpha) (1 - t)) miss^gamma times the logistic loss.

    miss = t sigmoid(-x) + (1 - t) sigmoid(x) is the probability of a wrong prediction.
    Targets lie in [0, 1].

    alpha
        The positive class's share of the weight, in [0, 1]. None weighs both classes by 1.
    gamma
        How strongly easy samples are discounted. 0 gives the logistic loss.

    >>> cylos.sigmoid_focal_loss([0.0, 2.0], [1, 1], alpha=None, reduction="none").round(4)
    array([0.1733, 0.0018])
    """
    positive = 1.0 if alpha is None else fraction("alpha", alpha)
    negative, gamma = 1.0 if alpha is None else 1 - positive, finite("gamma", gamma, least=0)
    family = _SQUARED_FOCAL if gamma == 2 else _FOCAL
    return Request(family, input, target, common, {}, (positive, negative, gamma))
