"""Divergences, and the likelihoods of counts and amounts."""

from typing import Literal, Unpack

from cylos._arrays import Array
from cylos._evaluate import REDUCTIONS, Request
from cylos._families import NON_NEGATIVE, POSITIVE, Elementwise
from cylos._loss import Common, Weighing, define_loss
from cylos._options import choice, finite, flag

_KL = {
    (log_target, by_batch): Elementwise(formula, counted_axes=1 if by_batch else None)
    for log_target, formula in [(False, "kl_divergence"), (True, "kl_divergence_of_logs")]
    for by_batch in (False, True)
}
_POISSON = {  # by log_input and full
    (True, False): Elementwise("poisson_of_log"),
    (True, True): Elementwise("full_poisson_of_log"),
    (False, False): Elementwise("poisson_of_rate", {"input": NON_NEGATIVE}),
    (False, True): Elementwise("full_poisson_of_rate", {"input": NON_NEGATIVE}),
}
_TWEEDIE_AT = {  # the powers that have formulas of their own
    1.0: Elementwise("half_poisson_deviance", {"target": NON_NEGATIVE}),
    1.5: Elementwise("tweedie_at_three_halves", {"target": NON_NEGATIVE}),
    2.0: Elementwise("half_gamma_deviance", {"target": POSITIVE}),
}
_TWEEDIE_OF_ANY = Elementwise("half_tweedie_deviance")
_TWEEDIE_OF_NON_NEGATIVE = Elementwise("half_tweedie_deviance", {"target": NON_NEGATIVE})
_TWEEDIE_OF_POSITIVE = Elementwise("half_tweedie_deviance", {"target": POSITIVE})


class _CommonWithBatchMean(Weighing, total=False):
    reduction: Literal["mean", "sum", "none", "batchmean"]
    out: Array | None


@define_loss
def kl_div(
    input: Array, target: Array, *, log_target: bool = False, **common: Unpack[_CommonWithBatchMean]
) -> Request:
    """Kullback-Leibler divergence of log-probabilities x from probabilities t: t (log(t) - x).

    The divergence proper is reduction="batchmean": a mean that counts only the first axis.
    `denominator`, both the keyword and the method, work with it as with "mean".

    log_target
        `target` holds log-probabilities too.

    >>> cylos.kl_div([[-np.inf, -0.5]], [[0.0, 1.0]], reduction="batchmean")
    np.float64(0.5)
    """
    reduction = choice("reduction", common.get("reduction", "mean"), (*REDUCTIONS, "batchmean"))
    by_batch = reduction == "batchmean"
    family = _KL[flag("log_target", log_target), by_batch]
    return Request(family, input, target, {**common, "reduction": "mean"} if by_batch else common)


@define_loss
def poisson_nll_loss(
    input: Array,
    target: Array,
    *,
    log_input: bool = True,
    full: bool = False,
    eps: float = 1e-8,
    **common: Unpack[Common],
) -> Request:
    """Poisson negative log-likelihood of the counts t at the log-rates x: exp(x) - t x.

    log_input
        If false, `input` holds non-negative rates, and the loss is x - t log(x + eps).
    full
        Adds Stirling's approximation of log(t!), t log(t) - t + log(2 pi t) / 2, where t > 1.
    eps
        Keeps a rate of 0 from an infinite loss.

    >>> cylos.poisson_nll_loss.value_and_grad([0.0], [3])
    (np.float64(1.0), array([-2.]))
    """
    family = _POISSON[flag("log_input", log_input), flag("full", full)]
    return Request(family, input, target, common, {}, (finite("eps", eps, least=0),))


@define_loss
def tweedie_loss(
    input: Array, target: Array, *, power: float = 1.5, **common: Unpack[Common]
) -> Request:
    """Half the Tweedie deviance of the targets t from the means exp(x).

    With a = 2 - power and b = 1 - power, that is t^a / (a b) - t exp(b x) / b + exp(a x) / a,
    or its limit where one of them is 0.

    power
        1 is the Poisson distribution, 2 the gamma and 0 the normal. None lies between 0 and 1.
        Targets are non-negative from a power of 1, and positive from 2.

    >>> cylos.tweedie_loss([0.0, 0.0, 0.0], [0, 1, 4], reduction="none")
    array([2., 0., 2.])
    """
    power = finite("power", power)
    if 0 < power < 1:
        raise ValueError(f"power is {power}, expected at most 0 or at least 1")
    if power < 2:
        family = _TWEEDIE_OF_ANY if power <= 0 else _TWEEDIE_OF_NON_NEGATIVE
    else:
        family = _TWEEDIE_OF_POSITIVE
    options = 2 - power, 1 - power
    return Request(_TWEEDIE_AT.get(power, family), input, target, common, {}, options)
