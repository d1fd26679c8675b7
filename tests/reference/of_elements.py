"""The elementwise losses, in plain NumPy and extended precision, with the errors allowed."""

import numpy as np

from tests.reference.entry import Kink, case
from tests.reference.samplers import (
    amounts,
    coin_flips,
    counts,
    huge_amounts,
    log_amounts,
    probabilities,
    scores,
    signs,
)
from tests.reference.terms import Array, Real, Terms, elementwise, nan_if_nan, times, with_limit

ROUGH_EPS = 128  # more, for the formulas that a GPU approximates for half inputs


def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def of_difference(loss: Array, slope: Array, bend: Real, weight: Array | None = None) -> Terms:
    """A function of input - target, with its first and second derivatives."""
    return elementwise([loss], [slope], [bend], weight, target=[-slope])


@case(input=scores, target=scores)
def mse_loss(x: Array, t: Array, weight: Array | None = None) -> Terms:
    terms = of_difference((x - t) ** 2, 2 * (x - t), 2, weight)
    return terms if weight is None else terms._replace(share=weight)


@case(input=scores, target=scores, kinks=[Kink([[2], [2]], [0])])
def l1_loss(x: Array, t: Array, weight: Array | None = None) -> Terms:
    terms = of_difference(abs(x - t), np.sign(x - t), 0, weight)
    return terms if weight is None else terms._replace(share=weight)


@case(
    input=scores,
    target=scores,
    options={"delta": [0.25, 3.0]},
    kinks=[Kink([[4, 0], [2, 2]], [2, -2], {"delta": 2.0})],
)
def huber_loss(x: Array, t: Array, delta: float = 1.0, weight: Array | None = None) -> Terms:
    d = x - t
    loss = np.where(abs(d) <= delta, d**2 / 2, delta * (abs(d) - delta / 2))
    return of_difference(loss, np.clip(d, -delta, delta), abs(d) < delta, weight)


@case(
    input=scores,
    target=scores,
    options={"beta": [0.0, 0.3, 4.0]},
    kinks=[Kink([[2], [2]], [0], {"beta": 0.0}), Kink([[4, 0], [2, 2]], [1, -1], {"beta": 2.0})],
)
def smooth_l1_loss(x: Array, t: Array, beta: float = 1.0) -> Terms:
    d = x - t
    loss = np.where(abs(d) < beta, d**2 / (2 * beta), abs(d) - beta / 2)
    grad = np.where(abs(d) < beta, d / beta, np.sign(d))
    return of_difference(loss, grad, times(abs(d) < beta, 1 / x.dtype.type(beta)))


@case(input=scores, target=scores, kinks=[Kink([[2], [2]], [0])])
def log_cosh_loss(x: Array, t: Array, rough: bool = False) -> Terms:
    d = x - t
    loss = np.where(abs(d) < 99, np.log1p(2 * np.sinh(d / 2) ** 2), abs(d) - np.log(2 + 0 * t))
    terms = of_difference(loss, np.tanh(d), np.cosh(d) ** -2)
    terms = terms._replace(loss_slack=terms.loss_slack + times(rough * ROUGH_EPS, loss))
    return terms._replace(hessian_slack=terms.hessian_slack + times(terms.hessian, abs(d)))


@case(
    input=scores,
    target=scores,
    options={"quantile": [0.0, 0.9]},
    unrounded=["quantile"],
    kinks=[Kink([[2], [2]], [0], {"quantile": 0.9})],
)
def pinball_loss(x: Array, t: Array, quantile: float = 0.5) -> Terms:
    slope = np.where(x > t, 1 - x.dtype.type(quantile), quantile) * np.sign(x - t)
    return of_difference(times(slope, x - t), slope, 0)


@case(
    input=probabilities,
    target=[coin_flips, probabilities],
    kinks=[Kink([[0, 1, 0, 1], [0, 1, 1, 0]], [0, 0, -1e12, 1e12])],  # both clamps
)
def binary_cross_entropy(
    p: Array, t: Array, weight: Array | None = None, rough: bool = False
) -> Terms:
    log_p, log_q = np.maximum(np.log(p), -100), np.maximum(np.log1p(-p), -100)
    grad = (p - t) / np.maximum(p * (1 - p), 1e-12)
    hessian = np.where(p * (1 - p) < 1e-12, 1e12, t / p**2 + (1 - t) / (1 - p) ** 2)
    loss = -t * log_p - (1 - t) * log_q
    return elementwise(
        [loss], [grad], [hessian], weight, 4 + rough * ROUGH_EPS, target=[-log_p, log_q]
    )


def binary_softplus(
    x: Array,
    positive: Array,
    negative: Array,
    rates: tuple[Real, Real] = (1, -1),
    weight: Array | None = None,
    eps: Real = 4,
) -> Terms:
    """`rates` are the two coefficients' derivatives with respect to the target."""
    variance = sigmoid(x) * sigmoid(-x)
    return elementwise(
        [times(positive, softplus(-x)), times(negative, softplus(x)), nan_if_nan(x)],
        [-positive * sigmoid(-x), negative * sigmoid(x)],
        [positive * variance, negative * variance],
        weight,
        eps,
        target=[times(rates[0], softplus(-x)), times(rates[1], softplus(x))],
    )


@case(
    input=scores,
    target=[coin_flips, probabilities],
    options={"label_smoothing": [0.1, 1.0]},
    unrounded=["label_smoothing"],
    kinks=[Kink([[0, -0.0, 0], [0, 1, 0.5]], [0.5, -0.5, 0])],  # where softplus changes sides
)
def binary_cross_entropy_with_logits(
    x: Array,
    t: Array,
    weight: Array | None = None,
    pos_weight: Array | None = None,
    label_smoothing: float = 0.0,
) -> Terms:
    smoothing, boost = x.dtype.type(label_smoothing), 1 if pos_weight is None else pos_weight
    positive, negative = (q * (1 - smoothing) + smoothing / 2 for q in (t, 1 - t))
    rates = times(1 - smoothing, boost), smoothing - 1
    eps = 4 + (pos_weight is not None) + (smoothing > 0)
    return binary_softplus(x, times(positive, boost), negative, rates, weight, eps)


@case(
    input=scores,
    target=[coin_flips, probabilities],
    options={"alpha": [None, 0.9], "gamma": [0.0, 0.5, 3.0]},
    unrounded=["alpha", "gamma"],
    kinks=[  # where the focus is a power of 0
        Kink([[np.inf, -np.inf], [1, 0]], [0, 0], {"gamma": gamma}) for gamma in (0.0, 0.5, 2.0)
    ],
)
def sigmoid_focal_loss(
    x: Array, t: Array, alpha: float | None = 0.25, gamma: float = 2.0, rough: bool = False
) -> Terms:
    p, q = sigmoid(x), sigmoid(-x)
    miss, entropy = t * q + (1 - t) * p, binary_softplus(x, t, 1 - t).loss
    ends = (1, 1) if alpha is None else (alpha, 1 - x.dtype.type(alpha))
    alpha = 1 if alpha is None else ends[0] * t + ends[1] * (1 - t)
    focus = alpha * miss**gamma
    rate = times((1 - 2 * t) * p * q, 1 / miss)  # the derivative of log(miss)
    slopes, grad_term = [(1 - t) * p, -t * q], times(gamma * rate, entropy)
    bends = [p * q, *(2 * gamma * rate * slope for slope in slopes)]
    bends += [grad_term * gamma * rate, -grad_term * rate, grad_term * q, -grad_term * p]

    # The target's terms grow alike, with either sign. A huge logit gives their sum's limit.
    reach = np.finfo(x.dtype).max / 1000
    up, down = softplus(-np.clip(x, -reach, reach)), softplus(np.clip(x, -reach, reach))
    bounded = t * up + (1 - t) * down
    push = times(gamma * focus, bounded / miss)
    of_target = [focus * up, -focus * down, push * q, -push * p]
    if ends != (1, 1):
        of_target += [ends[0] * miss**gamma * bounded, -ends[1] * miss**gamma * bounded]

    terms = elementwise(
        [times(alpha, miss**gamma * entropy), nan_if_nan(x)],
        [focus * term for term in (*slopes, grad_term)],
        [focus * term for term in bends],
        eps=8 + rough * ROUGH_EPS + times(gamma, 2 + times(gamma != 2, 2 * abs(np.log(miss)))),
        target=of_target,
    )
    gain = 1 + gamma * np.minimum(abs(x), 1000)
    return terms._replace(hessian_gain=gain).with_other("target", gain=gain)


@case(input=scores, target=[signs, probabilities], kinks=[Kink([[0, 0], [1, -1]], [-0.5, 0.5])])
def soft_margin_loss(x: Array, t: Array) -> Terms:
    margin = times(t, x) + nan_if_nan(x)
    return elementwise(
        [softplus(-margin)],
        [-t * sigmoid(-margin)],
        [t**2 * sigmoid(margin) * sigmoid(-margin)],
        eps=4 + times(abs(t) != 1, 1 + np.minimum(abs(margin), 1000)),
        target=[times(sigmoid(-margin), -x)],
    ).with_other("target", gain=1 + np.minimum(abs(x), 1000))


@case(
    input=scores,
    target=[signs, probabilities],
    options={"margin": [-0.5, 2.0]},
    kinks=[
        Kink([[1, 1, 1], [-1, 1, 0.5]], [-1, 1, 0]),
        Kink([[0, -0.0], [-1, -1]], [-1, -1], {"margin": 0.0}),
    ],
)
def hinge_embedding_loss(x: Array, t: Array, margin: float = 1.0) -> Terms:
    push = np.where(x <= margin, -1, nan_if_nan(x))
    return elementwise(
        [times(t != -1, x), times(t != 1, np.maximum(margin - x, 0)), nan_if_nan(t)],
        [1.0 * (t != -1), times(t != 1, push), nan_if_nan(t)],
        [],
        target=[],
    )


@case(
    input1=scores,
    input2=scores,
    target=[signs, coin_flips],
    options={"margin": [-0.5, 2.0]},
    kinks=[
        Kink([[2, 2], [2, 2], [1, -1]], [-1, 1]),
        Kink([[3, 1], [1, 3], [1, -1]], [-1, 1], {"margin": 2.0}),
    ],
)
def margin_ranking_loss(x1: Array, x2: Array, t: Array, margin: float = 0.0) -> Terms:
    lead = times(t, x1 - x2) + nan_if_nan(x1 - x2)
    on = (lead <= margin) + nan_if_nan(lead)
    loss = [times(on, margin), times(on, -lead)]
    return elementwise(loss, [-on * t], [], input2=[on * t], target=[times(on, x2 - x1)])


@case(
    input=scores,
    target=[probabilities, coin_flips],
    options={"log_target": [True]},
    kinks=[Kink([[-2, -np.inf], [0, 0]], [0, 0])],
)
def kl_div(x: Array, t: Array, log_target: bool = False) -> Terms:
    probability, log = (np.exp(t), t) if log_target else (t, np.log(t))
    loss = [times(probability, log), times(probability, -x), nan_if_nan(x)]
    of_target = [*loss, probability] if log_target else with_limit([1, -x], log)
    return elementwise(loss, [-probability], [], target=of_target)


def _deviance(t: Array, log_ratio: Array, a: Real = 1, b: Real = 0) -> Array:
    """Half of Tweedie's, and by default Poisson's, in a form that is stable near its minimum."""
    upper, lower = (np.expm1(c * log_ratio) / c if c else log_ratio for c in (a, b))
    return t**a * (upper - lower)


def _drift(log_mean: Array, t: Array, slope: Array, curvature: Array) -> Array:
    """How far a loss moves, in eps, when the logarithms of its mean and its target are rounded."""
    reach = np.maximum(np.maximum(abs(log_mean), times(t != 0, abs(np.log(t)))), 1)
    return times(abs(slope) + times(abs(curvature), reach * 2.0**-21), reach)


def _near_minimum(terms: Terms, is_near: Array, loss: Array, slack: Array) -> Terms:
    """There the terms cancel, and so their sizes would allow a result with no right digit."""
    return terms._replace(
        loss=np.where(is_near, loss, terms.loss),
        loss_slack=np.where(is_near, np.fmin(slack, terms.loss_slack), terms.loss_slack),
    )


@case(
    input=amounts,
    target=[counts, amounts],
    options={"log_input": [False], "full": [True], "eps": [0.01]},
    kinks=[
        Kink([[0, 0], [1, 0]], [0, 1], {"full": True}),  # Stirling's term starts above 1
        Kink([[0], [0]], [1], {"log_input": False, "eps": 0.0}),
    ],
)
def poisson_nll_loss(
    x: Array, t: Array, log_input: bool = True, full: bool = False, eps: float = 1e-8
) -> Terms:
    stirling = [times(full & (t > 1), term) for term in (t * np.log(t), -t)]
    spread = np.log(2 * np.arccos(x.dtype.type(-1)) * t) / 2
    stirling += [times(full & (t > 1), spread), nan_if_nan(t)]
    of_stirling = [times(full & (t > 1), term) for term in (np.log(t), 1 / (2 * t))]
    if log_input:
        rate, log_rate, added = np.exp(x), x, 0
        loss = with_limit([times(t, -x)], rate)
        terms = elementwise(loss + stirling, [rate, -t], [rate], target=[-x, *of_stirling])
    else:
        rate, log_rate, added = x + eps, np.log(x + eps), eps
        loss = [*with_limit([times(t, -log_rate)], x), t, -t]  # the rate is rounded
        grad, of_target = [1, times(t, -1 / rate), nan_if_nan(x)], [1, -1, -log_rate, *of_stirling]
        terms = elementwise(loss + stirling, grad, [times(t, rate**-2)], target=of_target)
    log_ratio = log_rate - np.log(t)
    whole = _deviance(t, log_ratio) + spread
    slack = 4 * (whole + added + _drift(log_rate, t, rate - t, rate))
    return _near_minimum(terms, full & (t > 1) & (abs(log_ratio) < 1), whole - added, slack)


@case(
    input=log_amounts,
    target=amounts,
    options={"power": [-1.0, 0.0, 1.0, 1.1, 2.0, 3.0]},
    unrounded=["power"],
    kinks=[Kink([[0, 0], [0, 1]], [1, 0], {"power": p}) for p in (-1.0, 0.0, 1.0, 1.1, 1.5)],
)
def tweedie_loss(x: Array, t: Array, power: float = 1.5) -> Terms:
    a, b = 2 - x.dtype.type(power), 1 - x.dtype.type(power)
    upper, lower = np.exp(times(a, x)), times(t, np.exp(times(b, x)))
    upper, lower = (
        times(~np.isinf(lower) | (x > 0), upper),
        times(~np.isinf(upper) | (x < 0), lower),
    )
    upper = upper + nan_if_nan(t) + (0 if a == 0 else nan_if_nan(x))
    base = t if power == 0 else np.maximum(t, 0)
    if power == 1:
        loss = with_limit([times(t, np.log(t)), times(t, -x), -t], upper)
    elif power == 2:
        loss = with_limit([x, -np.log(t), -1], lower)
    else:
        loss = [abs(base) ** a / (a * b), upper / a, -lower / b]
    if power == 1:
        of_target = with_limit([-x], np.log(t))
    else:
        of_target = with_limit([-np.exp(b * x) / b], base**b / b)
    exponents = np.maximum(abs(x), times(t != 0, abs(np.log(abs(t))))) * max(abs(a), abs(b))
    eps = 4 + times(power not in (1, 2), 2 + 2 * np.minimum(exponents, 1000))
    terms = elementwise(loss, [upper, -lower], [a * upper, -b * lower], eps=eps, target=of_target)
    log_ratio = x - np.log(t)
    stable = _deviance(t, log_ratio, a, b)
    slack = eps * stable + 12 * _drift(x, t, terms.grad, terms.hessian)
    return _near_minimum(terms, (abs(log_ratio) < 1) & np.isfinite(terms.loss), stable, slack)


@case(
    input=scores,
    target=scores,
    var=[amounts, coin_flips],  # a variance of 0 is clamped
    options={"full": [True], "eps": [0.05]},
    kinks=[Kink([[3, 3, 3], [1, 1, 1], [0, 0.25, 0.5]], [4, 4, 4], {"eps": 0.5})],
)
def gaussian_nll_loss(
    x: Array, t: Array, var: Array, full: bool = False, eps: float = 1e-6, rough: bool = False
) -> Terms:
    if x.ndim and var.shape == x.shape[:-1]:
        var = var[..., None]
    d, v = x - t, np.maximum(var, eps)  # the gradient passes through the clamp
    constant = np.log(2 * np.arccos(x.dtype.type(-1))) / 2 if full else 0
    terms = elementwise(
        [np.log(v) / 2, d / v * d / 2, constant],
        [d / v],
        [1 / v],
        eps=6 + rough * ROUGH_EPS,
        target=[-d / v],
        var=[1 / v / 2, -((d / v) ** 2) / 2],
    ).with_other("var", shape=var.shape)
    return terms._replace(loss_slack=terms.loss_slack + rough)


BERNOULLI = [(2, 1, 6), (4, -1, 30), (6, 1, 42), (8, -1, 30), (10, 5, 66), (12, -691, 2730)]


def _digamma_rise(t: Array, r: Array) -> Array:
    """digamma(t + r) - digamma(r), with no term of r's size."""
    z, steps = r + 30, r[..., None] + np.arange(30)
    series = sum(a * (z**-n - (z + t) ** -n) / (b * n) for n, a, b in BERNOULLI)
    return (
        np.log1p(t / z)
        + t / (2 * z * (z + t))
        + series
        + t * (1 / steps / (steps + t[..., None])).sum(-1)
    )


def _shifted_gamma(x: Array) -> tuple[Array, Array]:
    """log(x!) - (x log x - x) and digamma(x + 1), by the recurrence and then Stirling's series."""
    z, steps = x + 30, x[..., None] + np.arange(1, 31)
    terms = {n: a / (b * z**n) for n, a, b in BERNOULLI}
    excess = np.log(2 * np.arccos(x.dtype.type(-1)) * z) / 2
    excess += z * sum(term / (n * (n - 1)) for n, term in terms.items())
    excess += times(x, np.log1p(30 / x)) - 30 - np.log(steps / z[..., None]).sum(-1)
    digamma = np.log(z) + 0.5 / z - sum(term / n for n, term in terms.items())
    return excess, digamma - (1 / steps).sum(-1)


@case(input=scores, target=[counts, amounts], total_count=[amounts, huge_amounts])
def negative_binomial_nll_loss(x: Array, t: Array, r: Array) -> Terms:
    """In the saddle-point form, which tests/conformance holds against the textbook one."""
    shape, (x, t, r) = r.shape, np.broadcast_arrays(x, t, r)
    (of_sum, sum_slope), (of_r, _), (of_t, t_slope) = map(_shifted_gamma, (t + r, r, t))
    p, q = 1 / (1 + r / np.exp(x)), 1 / (1 + np.exp(x) / r)
    lift, lesser = np.log1p(np.exp(-abs(x - np.log(r)))), np.minimum(x, np.log(r))
    slope, rise, surprise = r * p - t * q, np.log1p(t / r), softplus(x - np.log(r))

    def deviance(count: Array, log_ratio: Array, excess: Array) -> Array:
        far = excess - times(count, log_ratio)
        return np.where(abs(log_ratio) < 1, _deviance(count, log_ratio), far)

    loss = deviance(t, np.log1p(r / t) - softplus(np.log(r) - x), slope)
    loss += deviance(r, rise - surprise, -slope) + times(t != 0, of_t + of_r - of_sum + rise)
    terms = elementwise(
        [loss],
        [r * p, -t * q],
        [(r + t) * p * q],
        eps=8,
        target=[t_slope, -sum_slope, 1 / (t + r), np.log(r), lift, -lesser, 2, -2],
        total_count=[surprise, -times(t != 0, _digamma_rise(t, r)), t * q / r, -p],
    ).with_other("total_count", shape=shape)
    slack = 8 * (abs(loss) + times(t != 0, 6) + _drift(x, t, slope, terms.hessian))
    return terms._replace(loss_slack=slack)
