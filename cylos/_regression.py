"""Losses of the difference between a prediction and its target."""

from typing import Unpack

from cylos._arrays import Array
from cylos._evaluate import Request
from cylos._families import Elementwise
from cylos._loss import Common, define_loss
from cylos._options import fraction, non_negative, positive

_SQUARED_ERROR = Elementwise("squared_error", mean_divides_by_weight=True)
_ABSOLUTE_ERROR = Elementwise("absolute_error", mean_divides_by_weight=True)
_HUBER = Elementwise("huber")
_SMOOTH_L1 = Elementwise("smooth_l1")
_LOG_COSH = Elementwise("log_cosh")
_PINBALL = Elementwise("pinball")


@define_loss
def mse_loss(
    input: Array, target: Array, *, weight: Array | None = None, **common: Unpack[Common]
) -> Request:
    """Squared error: (input - target)^2.

    weight
        Multiplies each element's loss, and broadcasts to `input`.
        A mean divides by the summed weights.

    >>> cylos.mse_loss.value_and_grad([1.0, 4.0], [0.0, 1.0])
    (np.float64(5.0), array([1., 3.]))
    """
    return Request(_SQUARED_ERROR, input, target, common, {"weight": weight})


@define_loss
def huber_loss(
    input: Array,
    target: Array,
    *,
    delta: float = 1.0,
    weight: Array | None = None,
    **common: Unpack[Common],
) -> Request:
    """Huber loss of d = input - target: d^2 / 2 within delta of 0, else delta (|d| - delta / 2).

    delta
        Where the loss turns from quadratic to linear. Positive.
    weight
        Multiplies each element's loss, and broadcasts to `input`.
        A mean divides by the number of elements.

    >>> cylos.huber_loss([1.0, 4.0], [0.0, 1.0], delta=2.0, reduction="none")
    array([0.5, 4. ])
    """
    return Request(_HUBER, input, target, common, {"weight": weight}, (positive("delta", delta),))


@define_loss
def smooth_l1_loss(
    input: Array, target: Array, *, beta: float = 1.0, **common: Unpack[Common]
) -> Request:
    """Smooth L1 loss of d = input - target: d^2 / (2 beta) within beta of 0, else |d| - beta / 2.

    beta
        Where the loss turns from quadratic to linear. 0 gives the absolute error.

    >>> cylos.smooth_l1_loss([1.0, 4.0], [0.0, 1.0], beta=2.0, reduction="none")
    array([0.25, 2.  ])
    """
    return Request(_SMOOTH_L1, input, target, common, {}, (non_negative("beta", beta),))


@define_loss
def l1_loss(
    input: Array, target: Array, *, weight: Array | None = None, **common: Unpack[Common]
) -> Request:
    """Absolute error: |input - target|.

    weight
        Multiplies each element's loss, and broadcasts to `input`.
        A mean divides by the summed weights.

    >>> cylos.l1_loss.value_and_grad([1.0, -2.0], [0.0, 1.0])
    (np.float64(2.0), array([ 0.5, -0.5]))
    """
    return Request(_ABSOLUTE_ERROR, input, target, common, {"weight": weight})


@define_loss
def log_cosh_loss(input: Array, target: Array, **common: Unpack[Common]) -> Request:
    """log(cosh(d)) of d = input - target: about d^2 / 2 near 0, and |d| - log(2) far from it.

    >>> cylos.log_cosh_loss([1e-10, 1000.0], [0, 0], reduction="none")
    array([5.00000000e-21, 9.99306853e+02])
    """
    return Request(_LOG_COSH, input, target, common)


@define_loss
def pinball_loss(
    input: Array, target: Array, *, quantile: float = 0.5, **common: Unpack[Common]
) -> Request:
    """Quantile loss of d = input - target: max((1 - quantile) d, -quantile d).

    quantile
        The quantile of the targets that minimises the loss, in [0, 1].

    >>> cylos.pinball_loss([0.0, 2.0], [1.0, 1.0], quantile=0.75, reduction="none")
    array([0.75, 0.25])
    """
    quantile = fraction("quantile", quantile)
    return Request(_PINBALL, input, target, common, {}, (quantile, 1 - quantile))
