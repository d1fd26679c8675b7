"""Losses of predicted classes."""

from typing import Unpack

from cylos._arrays import Array
from cylos._evaluate import Request
from cylos._families import NEARLY_PROBABILITY, PROBABILITY, Elementwise, OverClasses
from cylos._loss import Common, define_loss, define_unreduced_loss
from cylos._options import flag, fraction, optional_integer

_LOG_LOSS = Elementwise("probability_log_loss", {"input": PROBABILITY, "target": PROBABILITY})
_LOGISTIC = Elementwise("logistic", {"target": NEARLY_PROBABILITY})
_POS_WEIGHTED_LOGISTIC = Elementwise("pos_weighted_logistic", _LOGISTIC.bounds, extra="pos_weight")
_ROW_LOGISTIC = Elementwise("logistic", averages_rows=True)
_ROW_LOG_D_TRICK = Elementwise("log_d_trick", averages_rows=True)
_ROW_UNJOINED = Elementwise("unjoined_logistic", averages_rows=True)
_CROSS_ENTROPY = OverClasses("cross_entropy")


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
    **common: Unpack[Common],
) -> Request:
    """Binary cross-entropy of logits: pos_weight t softplus(-x) + (1 - t) softplus(x).

    Targets lie in [0, 1], give or take 0.01.

    weight
        Multiplies each element's loss, and broadcasts to `input`.
        A mean divides by the number of elements.
    pos_weight
        Multiplies the positive class's term, and broadcasts to `input`.

    >>> print(f"{cylos.binary_cross_entropy_with_logits([50.0], [1]):.6e}")
    1.928750e-22
    """
    family = _LOGISTIC if pos_weight is None else _POS_WEIGHTED_LOGISTIC
    return Request(family, input, target, common, {"weight": weight, "pos_weight": pos_weight})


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
def cross_entropy(
    input: Array,
    target: Array,
    *,
    axis: int | None = None,
    weight: Array | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    **common: Unpack[Common],
) -> Request:
    """Softmax cross-entropy of logits: -sum(weight * q * log_softmax(input)) over the classes.

    A `target` of `input`'s shape holds the probabilities q. One without the class axis
    holds class ids.

    axis
        The class axis. It defaults to the last for up to two axes, and is required beyond.
    weight
        One weight for each class. A mean over class ids divides by the labels' summed
        weights, and one over probabilities by the number of samples.
    ignore_index
        Samples with this class id are masked.
    label_smoothing
        Mixes this much of the uniform distribution into q.

    >>> value, grad = cylos.cross_entropy.value_and_grad([[0.0, 0.0], [3.0, 1.0]], [1, -100])
    >>> round(value, 4), grad.tolist()
    (np.float64(0.6931), [[0.5, -0.5], [0.0, 0.0]])
    """
    options = (fraction("label_smoothing", label_smoothing),)
    settings = optional_integer("axis", axis), optional_integer("ignore_index", ignore_index)
    return Request(_CROSS_ENTROPY, input, target, common, {"weight": weight}, options, settings)
