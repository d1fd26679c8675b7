"""Divergences, and the likelihoods of counts, amounts and measurements."""

import math
from typing import Literal, Unpack

from cylos._core.arrays.conversion import Array
from cylos._core.declarations.arguments import (
    INPUT_AND_TARGET,
    NON_NEGATIVE,
    POSITIVE,
    Argument,
    Extent,
)
from cylos._core.declarations.formula import Formula, Terms, rough_on_halves
from cylos._core.declarations.operator import REDUCTIONS, Declaration, Selection, Settings
from cylos._core.declarations.options import finite, finite_non_negative, flag
from cylos._core.interface import Common, Scaling
from cylos._core.loss import define_loss
from cylos._core.tracing.gamma import HALF_LOG_TWO_PI
from cylos._core.tracing.primitives import (
    at_least,
    exp,
    exp_remainder,
    expm1_near_zero,
    log,
    nan_if_nan,
    over_moderate,
    sqrt,
    times,
    where,
)
from cylos._core.tracing.program import Real, Traced


def _unless_infinite(dominant: Traced, target: Traced, loss: Real) -> Traced:
    """Return the loss, or inf where its fastest-growing term, `dominant`, is infinite.

    As written the loss could be inf - inf there, which is NaN, although its limit is inf.
    """
    return nan_if_nan(target, where(abs(dominant) == math.inf, math.inf, loss))


def _minus_inf_where(is_zero: Traced, input: Traced, by_target: Traced) -> Traced:
    """Return the target's gradient, which is -inf where the target is 0.

    As written it could be NaN there if the input is infinite too. It is -inf at every finite input,
    so that is also its limit.
    """
    return nan_if_nan(input, where(is_zero, -math.inf, by_target))


def count_deviance(count: Real, log_ratio: Traced, excess: Traced) -> Traced:
    """excess - count log_ratio, for a mean of count + excess, which is count exp(log_ratio).

    Near its minimum of 0 those two terms cancel, and their rounding errors grow with the count.
    There it is count (exp(log_ratio) - 1 - log_ratio), from a series that starts at the square.
    """
    near = times(log_ratio, count) * log_ratio * exp_remainder(log_ratio)
    return where(abs(log_ratio) < 1, near, excess - times(count, log_ratio))


@Formula
def kl_divergence(input: Traced, target: Traced) -> Terms:
    log_ratio = log(target) - input
    loss = nan_if_nan(input, times(target, log_ratio))
    by_target = _minus_inf_where(target == 0, input, log_ratio + 1)
    return Terms(loss, {"input": 0 - target, "target": by_target})


@Formula
def kl_divergence_of_logs(input: Traced, target: Traced) -> Terms:
    probability, log_ratio = exp(target), target - input
    loss, by_target = (nan_if_nan(input, times(probability, x)) for x in (log_ratio, log_ratio + 1))
    return Terms(loss, {"input": 0 - probability, "target": by_target})


class _CommonWithBatchMean(Scaling, total=False):
    reduction: Literal["mean", "sum", "none", "batchmean"]
    out: Array | None


@define_loss(
    Declaration(INPUT_AND_TARGET, {"log_target": flag}, reductions=(*REDUCTIONS, "batchmean"))
)
def kl_div(
    input: Array, target: Array, *, log_target: bool = False, **common: Unpack[_CommonWithBatchMean]
) -> Selection:
    """Kullback-Leibler divergence.

    ``t (log(t) - x)``, or ``exp(t) (t - x)`` with `log_target`. The divergence proper is
    ``reduction="batchmean"``: a mean that counts only the first axis.

    Parameters
    ----------
    input, target : array_like
        Log-probabilities x and probabilities t, of one shape.
    log_target : bool
        `target` holds log-probabilities too.

    References
    ----------
    PyTorch, `torch.nn.KLDivLoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> cylos.kl_div([[-np.inf, -0.5]], [[0.0, 1.0]], reduction="batchmean")
    np.float64(0.5)
    """
    return Selection(kl_divergence_of_logs if log_target else kl_divergence)


@Formula
def poisson_of_log(input: Traced, target: Traced) -> Terms:
    rate = exp(input)
    loss = _unless_infinite(rate, target, rate - times(target, input))
    return Terms(loss, {"input": rate - target, "target": nan_if_nan(target, 0 - input)}, rate)


@Formula
def poisson_of_rate(input: Traced, target: Traced, *, eps: Traced) -> Terms:
    rate = input + eps
    ratio = target / rate
    loss = _unless_infinite(input, target, input - times(target, log(rate)))
    slope = where(target == 0, nan_if_nan(input, 1), 1 - ratio)
    grads = {"input": slope, "target": nan_if_nan(target, 0 - log(rate))}
    return Terms(loss, grads, where(target == 0, 0, ratio / rate))


def _with_stirling(terms: Terms, t: Traced, deviance: Traced) -> Terms:
    """Add Stirling's approximation of log(t!) where t > 1.

    Its t log(t) - t nearly cancels the plain loss, so adding the two would lose digits. The caller
    computes their sum directly, and passes it as `deviance`.
    """
    full = deviance + (0.5 * log(t) + HALF_LOG_TWO_PI)
    by_target = terms.grads["target"] + where(t > 1, log(t) + 0.5 / t, 0)
    loss = where((t > 1) & (terms.loss != math.inf), full, terms.loss)
    return Terms(loss, {**terms.grads, "target": by_target}, terms.hessian)


@Formula
def full_poisson_of_log(input: Traced, target: Traced) -> Terms:
    deviance = count_deviance(target, input - log(target), exp(input) - target)
    return _with_stirling(poisson_of_log(input, target), target, deviance)


@Formula
def full_poisson_of_rate(input: Traced, target: Traced, *, eps: Traced) -> Terms:
    rate = input + eps
    deviance = count_deviance(target, log(rate) - log(target), rate - target)
    return _with_stirling(poisson_of_rate(input, target, eps=eps), target, deviance - eps)


@define_loss(
    Declaration(INPUT_AND_TARGET, {"log_input": flag, "full": flag, "eps": finite_non_negative})
)
def poisson_nll_loss(
    input: Array,
    target: Array,
    *,
    log_input: bool = True,
    full: bool = False,
    eps: float = 1e-8,
    **common: Unpack[Common],
) -> Selection:
    """Poisson negative log-likelihood.

    ``exp(x) - t x``, or ``x - t log(x + eps)`` for x >= 0 without `log_input`. `full` adds
    Stirling's approximation of log(t!) where t > 1.

    Parameters
    ----------
    input, target : array_like
        Log-rates x and counts t, of one shape.
    log_input : bool
        If false, `input` holds non-negative rates.
    full : bool
        Adds t log(t) - t + log(2 pi t) / 2 where t > 1.
    eps : float
        Keeps a rate of 0 from an infinite loss.

    References
    ----------
    PyTorch, `torch.nn.PoissonNLLLoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> cylos.poisson_nll_loss.value_and_grad([0.0], [3])
    (np.float64(1.0), array([-2.]))
    """
    if log_input:
        return Selection(full_poisson_of_log if full else poisson_of_log)
    of_rates = Settings(bounds=(("input", NON_NEGATIVE),))
    return Selection(full_poisson_of_rate if full else poisson_of_rate, {"eps": eps}, of_rates)


@Formula
def half_poisson_deviance(input: Traced, target: Traced) -> Terms:
    mean, log_ratio = exp(input), input - log(target)
    loss = _unless_infinite(mean, target, count_deviance(target, log_ratio, mean - target))
    grads = {"input": mean - target, "target": _minus_inf_where(target == 0, input, 0 - log_ratio)}
    return Terms(loss, grads, mean)


@Formula
def half_gamma_deviance(input: Traced, target: Traced) -> Terms:
    ratio = target * exp(-input)
    loss = _unless_infinite(ratio, target, count_deviance(1, log(target) - input, ratio - 1))
    return Terms(loss, {"input": 1 - ratio, "target": exp(-input) - 1 / target}, ratio)


def _box_cox(c: Traced, u: Traced, start: Traced, end: Traced) -> Traced:
    """(end - start) / c, where end = start exp(c u).

    Where c u is small the difference would cancel, so it is taken as start expm1(c u).
    """
    is_small = abs(c * u) < math.log(2) / 2
    return where(is_small, start * expm1_near_zero(c * u), end - start) * (1 / c)


@Formula
def half_tweedie_deviance(input: Traced, target: Traced, *, a: Traced, b: Traced) -> Terms:
    """t^a (expm1(a u) / a - expm1(b u) / b), for u = x - log(t).

    The usual three terms are divided by a or b, so they grow and cancel as the power nears 1 or 2.
    The two terms of this form stay finite.
    """
    x, t = input, target
    upper, lower = exp(a * x), times(t, exp(b * x))
    # A negative target has no logarithm. At a power of 0 (b = 1), t^a is a square, so use |t|.
    # At lower powers, the deviance is defined with max(t, 0)^a.
    log_base = log(at_least(t, where(b == 1, -t, 0)))
    saturated, u = exp(a * log_base), where(t < 0, math.inf, x - log_base)
    # If both exponentials overflowed, their difference would be NaN. So where the faster-growing
    # one overflows, set the other to 0.
    overflows = abs(where(x > 0, upper, lower)) == math.inf
    upper, lower = where(overflows & (x < 0), 0, upper), where(overflows & (x > 0), 0, lower)
    loss = _box_cox(a, u, saturated, upper) - _box_cox(b, u, saturated, lower)
    by_target = 0 - _box_cox(b, u, where(b == 1, t, exp(b * log_base)), exp(b * x))
    by_target = _minus_inf_where((t == 0) & (b < 0), x, by_target)
    grads = {"input": nan_if_nan(t, upper - lower), "target": by_target}
    loss = _unless_infinite(saturated, t, at_least(loss, 0))  # rounding could leave it negative
    return Terms(nan_if_nan(x, loss), grads, a * upper - b * lower)


@Formula
def tweedie_at_three_halves(input: Traced, target: Traced) -> Terms:
    """The default power, at which the two exponentials are each other's inverses."""
    # lower is t / exp(x / 2). Far below 0, that divisor would underflow while the quotient is still
    # in range. So there, scale the divisor up by exp(64), and undo that afterwards.
    is_far = input < -128
    scaled = exp(0.5 * input + where(is_far, 64, 0))
    upper = scaled * where(is_far, math.exp(-64), 1)
    lower = where(target == 0, 0, target / scaled * where(is_far, math.exp(64), 1))
    # Near the minimum, upper + lower - 2 sqrt(t) would cancel. There, use the square that those
    # terms form: (upper - sqrt(t))^2 / upper.
    root = sqrt(target)
    residual = upper - root
    loss = 2 * where(
        abs(residual) < root, residual * over_moderate(residual, upper), (upper + lower) - 2 * root
    )
    by_target = _minus_inf_where(target == 0, input, 2 * (exp(-0.5 * input) - 1 / root))
    return Terms(loss, {"input": upper - lower, "target": by_target}, 0.5 * (upper + lower))


_TWEEDIE_AT = {1: half_poisson_deviance, 1.5: tweedie_at_three_halves, 2: half_gamma_deviance}


@define_loss(Declaration(INPUT_AND_TARGET, {"power": finite}))
def tweedie_loss(
    input: Array, target: Array, *, power: float = 1.5, **common: Unpack[Common]
) -> Selection:
    """Half the Tweedie deviance.

    ``t^a / (a b) - t exp(b x) / b + exp(a x) / a`` for a = 2 - power and b = 1 - power, or its
    limit where one of them is 0. Targets are non-negative from a power of 1, and positive from 2.

    Parameters
    ----------
    input, target : array_like
        Log-means x and targets t, of one shape.
    power : float
        1 is the Poisson distribution, 2 the gamma and 0 the normal. None lies between 0 and 1.

    References
    ----------
    scikit-learn, `HalfTweedieLoss`, which leaves out the term that does not depend on x.
    https://github.com/scikit-learn/scikit-learn/blob/00328b29/sklearn/_loss/loss.py

    Examples
    --------
    >>> cylos.tweedie_loss([0.0, 0.0, 0.0], [0, 1, 4], reduction="none")
    array([2., 0., 2.])
    """
    if 0 < power < 1:
        raise ValueError(f"power is {power}, expected at most 0 or at least 1")
    bounds = (("target", NON_NEGATIVE if power < 2 else POSITIVE),) if power > 0 else ()
    formula = _TWEEDIE_AT.get(power, half_tweedie_deviance)
    return Selection(formula, {"a": 2 - power, "b": 1 - power}, Settings(bounds=bounds))


@rough_on_halves
@Formula
def gaussian(input: Traced, target: Traced, var: Traced, *, eps: Traced, constant: Traced) -> Terms:
    d, variance = input - target, at_least(var, eps)
    slope = where((d == 0) & (variance == 0), 0, d / variance)
    # d * d could overflow where the loss does not, so divide by the variance first.
    misfit = 0.5 * d * slope
    loss = _unless_infinite(misfit, variance, (0.5 * log(variance) + constant) + misfit)
    grads = {"input": slope, "target": 0 - slope, "var": (0.5 - misfit) / variance}
    return Terms(loss, grads, 1 / variance)


@define_loss(
    Declaration(
        INPUT_AND_TARGET | {"var": Argument(Extent.PER_ROW_OR_BROADCAST, NON_NEGATIVE)},
        {"full": flag, "eps": finite_non_negative},
        wrt=("input", "var"),
    )
)
def gaussian_nll_loss(
    input: Array,
    target: Array,
    var: Array,
    *,
    full: bool = False,
    eps: float = 1e-6,
    **common: Unpack[Common],
) -> Selection:
    """Gaussian negative log-likelihood.

    ``(log(v) + (input - target)^2 / v) / 2`` for v = max(var, eps) and var >= 0.

    Parameters
    ----------
    input, target : array_like
        Means and observations, of one shape.
    var : array_like
        Non-negative variances. With one axis fewer than `input` they are each row's, and otherwise
        they broadcast to it. As in PyTorch, those below `eps` get the gradient at `eps`.
    full : bool
        Adds the constant log(2 pi) / 2.
    eps : float
        The least variance.

    References
    ----------
    PyTorch, `torch.nn.GaussianNLLLoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> cylos.gaussian_nll_loss.value_and_grad([1.0, 3.0], [1.0, 1.0], 1.0)
    (np.float64(1.0), (array([0., 1.]), array(-0.5)))
    """
    return Selection(gaussian, {"eps": eps, "constant": HALF_LOG_TWO_PI * full})
