"""Losses of rows of scores that each choose one class among several."""

from typing import Unpack

from cylos._arrays import Array
from cylos._evaluate import Request
from cylos._families import AgainstLabel, OverClasses
from cylos._loss import Common, define_first_order_loss, define_loss
from cylos._options import finite, fraction, optional_integer, positive, whole_number

_CROSS_ENTROPY = OverClasses("cross_entropy", takes_probabilities=True)
_NLL = OverClasses("nll")
_MARGIN = AgainstLabel("multi_margin")


@define_loss
def cross_entropy(
    input: Array,
    target: Array,
    *,
    axis: int | None = None,
    weight: Array | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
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
    z_loss
        Adds z_loss * logsumexp(input)^2 to each sample's loss, whatever its class's weight.
    softcap
        First replaces the logits by softcap * tanh(input / softcap).

    >>> value, grad = cylos.cross_entropy.value_and_grad([[0.0, 0.0], [3.0, 1.0]], [1, -100])
    >>> round(value, 4), grad.tolist()
    (np.float64(0.6931), [[0.5, -0.5], [0.0, 0.0]])
    """
    options = (
        fraction("label_smoothing", label_smoothing),
        finite("z_loss", z_loss, least=0),
        0.0 if softcap is None else finite("softcap", positive("softcap", softcap)),
    )
    axis, ignored = optional_integer("axis", axis), optional_integer("ignore_index", ignore_index)
    settings = axis, ignored, any(options)
    return Request(_CROSS_ENTROPY, input, target, common, {"weight": weight}, options, settings)


@define_first_order_loss
def nll_loss(
    input: Array,
    target: Array,
    *,
    axis: int | None = None,
    weight: Array | None = None,
    ignore_index: int | None = -100,
    **common: Unpack[Common],
) -> Request:
    """Negative log-likelihood of log-probabilities: -weight[target] * input[target].

    `target` holds class ids, and lacks the class axis.

    axis
        The class axis. It defaults to the last for up to two axes, and is required beyond.
    weight
        One weight for each class. A mean divides by the labels' summed weights.
    ignore_index
        Samples with this class id are masked.

    >>> cylos.nll_loss([[-0.5, -1.0], [-2.0, -0.25]], [0, 1])
    np.float64(0.375)
    """
    axis, ignored = optional_integer("axis", axis), optional_integer("ignore_index", ignore_index)
    return Request(_NLL, input, target, common, {"weight": weight}, (), (axis, ignored, False))


@define_first_order_loss
def multi_margin_loss(
    input: Array,
    target: Array,
    *,
    p: int = 1,
    margin: float = 1.0,
    weight: Array | None = None,
    **common: Unpack[Common],
) -> Request:
    """Multi-class hinge loss: weight[y] sum(max(0, margin - x[y] + x[i])^p) / C over i != y.

    `input` has shape (), (C,) or (N, C), and `target` holds each row's class id y.

    p
        1 or 2.
    margin
        The lead over another class from which the label pays nothing for it.
    weight
        One weight for each class. A mean divides by the number of samples.

    >>> cylos.multi_margin_loss([[0.5, 2.0, 0.0, 1.0]], [3])
    np.float64(0.625)
    """
    if whole_number("p", p) not in (1, 2):
        raise ValueError(f"p is {p}, expected 1 or 2")
    options = finite("margin", margin), float(p)
    return Request(_MARGIN, input, target, common, {"weight": weight}, options)
