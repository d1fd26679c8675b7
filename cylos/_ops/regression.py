"""Losses of the difference between a prediction and its target."""

import math
from typing import Unpack

from cylos._core.arrays.conversion import Array
from cylos._core.declarations.arguments import ELEMENT_WEIGHT, INPUT_AND_TARGET
from cylos._core.declarations.formula import Formula, Terms, rough_on_halves
from cylos._core.declarations.operator import Declaration, Selection
from cylos._core.declarations.options import fraction, non_negative, positive
from cylos._core.interface import Common
from cylos._core.loss import define_loss
from cylos._core.tracing.primitives import (
    at_least,
    log1p_finite,
    sech_squared,
    sinh_squared,
    tanh,
    times,
    where,
)
from cylos._core.tracing.program import Real, Traced

_WEIGHTED = INPUT_AND_TARGET | {"weight": ELEMENT_WEIGHT}


def _of_difference(loss: Real, slope: Real, hessian: Real = 0) -> Terms:
    return Terms(loss, {"input": slope, "target": 0 - slope}, hessian)


def _by_side(input: Traced, target: Traced, above: Real, below: Real) -> Traced:
    """Choose by the side of the target that the input is on. Otherwise return input - target.

    That is 0 on a finite tie, and NaN if either is NaN or both are the same infinity.
    """
    return where(input > target, above, where(input < target, below, input - target))


@Formula
def squared_error(input: Traced, target: Traced) -> Terms:
    d = input - target
    return _of_difference(d * d, d + d, 2)


@define_loss(Declaration(_WEIGHTED, mean_divides_by_weight=True))
def mse_loss(
    input: Array, target: Array, *, weight: Array | None = None, **common: Unpack[Common]
) -> Selection:
    """Squared error.

    ``(input - target)^2``

    Parameters
    ----------
    input, target : array_like
        Of one shape.
    weight : array_like, optional
        Multiplies each element's loss, and broadcasts to `input`.
        A mean divides by the summed weights.

    References
    ----------
    PyTorch, `torch.nn.MSELoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> cylos.mse_loss.value_and_grad([1.0, 4.0], [0.0, 1.0])
    (np.float64(5.0), array([1., 3.]))
    """
    return Selection(squared_error)


@Formula
def absolute_error(input: Traced, target: Traced) -> Terms:
    return _of_difference(abs(input - target), _by_side(input, target, 1, -1))


@define_loss(Declaration(_WEIGHTED, mean_divides_by_weight=True))
def l1_loss(
    input: Array, target: Array, *, weight: Array | None = None, **common: Unpack[Common]
) -> Selection:
    """Absolute error.

    ``|input - target|``

    Parameters
    ----------
    input, target : array_like
        Of one shape.
    weight : array_like, optional
        Multiplies each element's loss, and broadcasts to `input`.
        A mean divides by the summed weights.

    References
    ----------
    PyTorch, `torch.nn.L1Loss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> cylos.l1_loss.value_and_grad([1.0, -2.0], [0.0, 1.0])
    (np.float64(2.0), array([ 0.5, -0.5]))
    """
    return Selection(absolute_error)


@Formula
def huber(input: Traced, target: Traced, *, delta: Traced) -> Terms:
    d = input - target
    slope = where(d > delta, delta, at_least(d, -delta))
    return _of_difference(slope * (d - 0.5 * slope), slope, where(abs(d) < delta, 1, 0))


@define_loss(Declaration(_WEIGHTED, {"delta": positive}))
def huber_loss(
    input: Array,
    target: Array,
    *,
    delta: float = 1.0,
    weight: Array | None = None,
    **common: Unpack[Common],
) -> Selection:
    """Huber's loss.

    ``d^2 / 2`` for d = input - target within delta of 0, and ``delta (|d| - delta / 2)`` beyond.

    Parameters
    ----------
    input, target : array_like
        Of one shape.
    delta : float
        Where the loss turns from quadratic to linear. Positive.
    weight : array_like, optional
        Multiplies each element's loss, and broadcasts to `input`.
        A mean divides by the number of elements.

    References
    ----------
    PyTorch, `torch.nn.HuberLoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> cylos.huber_loss([1.0, 4.0], [0.0, 1.0], delta=2.0, reduction="none")
    array([0.5, 4. ])
    """
    return Selection(huber, {"delta": delta})


@Formula
def smooth_l1(input: Traced, target: Traced, *, beta: Traced) -> Terms:
    d = input - target
    is_near, ratio = abs(d) < beta, d / beta
    return _of_difference(
        where(is_near, 0.5 * ratio * d, abs(d) - 0.5 * beta),
        where(is_near, ratio, _by_side(input, target, 1, -1)),
        where(is_near, 1 / beta, 0),
    )


@define_loss(Declaration(INPUT_AND_TARGET, {"beta": non_negative}))
def smooth_l1_loss(
    input: Array, target: Array, *, beta: float = 1.0, **common: Unpack[Common]
) -> Selection:
    """Huber's loss with a delta of beta, divided by beta.

    ``d^2 / (2 beta)`` for d = input - target within beta of 0, and ``|d| - beta / 2`` beyond.

    Parameters
    ----------
    input, target : array_like
        Of one shape.
    beta : float
        Where the loss turns from quadratic to linear. 0 gives the absolute error.

    References
    ----------
    PyTorch, `torch.nn.SmoothL1Loss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> cylos.smooth_l1_loss([1.0, 4.0], [0.0, 1.0], beta=2.0, reduction="none")
    array([0.25, 2.  ])
    """
    return Selection(smooth_l1, {"beta": beta})


@rough_on_halves
@Formula
def log_cosh(input: Traced, target: Traced) -> Terms:
    # cosh(d) rounds to 1 for a small d, and overflows for a large one. So use log1p(sinh(d)^2) / 2,
    # and from 20 on use |d| - log(2), which equals it to working precision.
    d = input - target
    loss = where(abs(d) < 20, 0.5 * log1p_finite(sinh_squared(d)), abs(d) - math.log(2))
    return _of_difference(loss, tanh(d), sech_squared(d))


@define_loss(Declaration(INPUT_AND_TARGET))
def log_cosh_loss(input: Array, target: Array, **common: Unpack[Common]) -> Selection:
    """The logarithm of the error's hyperbolic cosine.

    ``log(cosh(d))`` for d = input - target: about d^2 / 2 near 0, and ``|d| - log(2)`` far from it.

    Parameters
    ----------
    input, target : array_like
        Of one shape.

    References
    ----------
    optax, `log_cosh`.
    https://github.com/google-deepmind/optax/blob/006cebd2/optax/losses/_regression.py

    Examples
    --------
    >>> cylos.log_cosh_loss([1e-10, 1000.0], [0, 0], reduction="none")
    array([5.00000000e-21, 9.99306853e+02])
    """
    return Selection(log_cosh)


@Formula
def pinball(input: Traced, target: Traced, *, slope_above: Traced, slope_below: Traced) -> Terms:
    slope = _by_side(input, target, slope_above, slope_below)
    return _of_difference(times(slope, input - target), slope)


@define_loss(Declaration(INPUT_AND_TARGET, {"quantile": fraction}))
def pinball_loss(
    input: Array, target: Array, *, quantile: float = 0.5, **common: Unpack[Common]
) -> Selection:
    """Absolute error, tilted so that its minimum is at a quantile.

    ``max((1 - quantile) d, -quantile d)`` for d = input - target.

    Parameters
    ----------
    input, target : array_like
        Of one shape.
    quantile : float
        The quantile of the targets that minimises the loss, in [0, 1].

    References
    ----------
    scikit-learn, `PinballLoss`.
    https://github.com/scikit-learn/scikit-learn/blob/00328b29/sklearn/_loss/loss.py

    Examples
    --------
    >>> cylos.pinball_loss([0.0, 2.0], [1.0, 1.0], quantile=0.75, reduction="none")
    array([0.75, 0.25])
    """
    return Selection(pinball, {"slope_above": 1 - quantile, "slope_below": -quantile})
