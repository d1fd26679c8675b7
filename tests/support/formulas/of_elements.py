"""The elementwise losses, and their means over rows."""

import numpy as np

from .terms import Terms, times


def softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def elementwise(loss_terms, grad_terms, hessian_terms, weight=None, eps=4):
    """Results that are sums of terms, accurate relative to those terms' sizes."""
    eps = eps + (weight is not None)
    weight = 1 if weight is None else weight

    def with_slack(terms, eps):
        return times(weight, sum(terms)), times(abs(weight), times(sum(map(abs, terms)), eps))

    hessian_terms = [*hessian_terms, nan_if_nan(sum(grad_terms))]
    hessian, hessian_slack = with_slack(hessian_terms, eps + 2)
    results = *with_slack(loss_terms, eps), *with_slack(grad_terms, eps)
    return Terms(*results, mask=weight == 0, hessian=hessian, hessian_slack=hessian_slack, eps=eps)


def nan_if_nan(x):
    return 0 * np.minimum(abs(x), 1)


def mse_loss(x, t, weight=None):
    terms = elementwise([(x - t) ** 2], [2 * (x - t)], [2], weight)
    return terms if weight is None else terms._replace(share=weight)


def l1_loss(x, t, weight=None):
    terms = elementwise([abs(x - t)], [np.sign(x - t)], [], weight)
    return terms if weight is None else terms._replace(share=weight)


def huber_loss(x, t, delta=1.0, weight=None):
    d = x - t
    loss = np.where(abs(d) <= delta, d**2 / 2, delta * (abs(d) - delta / 2))
    return elementwise([loss], [np.clip(d, -delta, delta)], [abs(d) < delta], weight)


def smooth_l1_loss(x, t, beta=1.0):
    d = x - t
    loss = np.where(abs(d) < beta, d**2 / (2 * beta), abs(d) - beta / 2)
    grad = np.where(abs(d) < beta, d / beta, np.sign(d))
    return elementwise([loss], [grad], [times(abs(d) < beta, 1 / x.dtype.type(beta))])


def log_cosh_loss(x, t):
    d = x - t
    loss = np.where(abs(d) < 99, np.log1p(2 * np.sinh(d / 2) ** 2), abs(d) - np.log(2 + 0 * t))
    terms = elementwise([loss], [np.tanh(d)], [np.cosh(d) ** -2])
    return terms._replace(hessian_slack=terms.hessian_slack + times(terms.hessian, abs(d)))


def pinball_loss(x, t, quantile=0.5):
    slope = np.where(x > t, 1 - x.dtype.type(quantile), quantile) * np.sign(x - t)
    return elementwise([times(slope, x - t)], [slope], [])


def binary_cross_entropy(p, t, weight=None):
    loss = -t * np.maximum(np.log(p), -100) - (1 - t) * np.maximum(np.log1p(-p), -100)
    hessian = np.where(p * (1 - p) < 1e-12, 1e12, t / p**2 + (1 - t) / (1 - p) ** 2)
    return elementwise([loss], [(p - t) / np.maximum(p * (1 - p), 1e-12)], [hessian], weight)


def binary_softplus(x, positive, negative, weight, eps=4):
    variance = sigmoid(x) * sigmoid(-x)
    return elementwise(
        [times(positive, softplus(-x)), times(negative, softplus(x)), nan_if_nan(x)],
        [-positive * sigmoid(-x), negative * sigmoid(x)],
        [positive * variance, negative * variance],
        weight,
        eps,
    )


def binary_cross_entropy_with_logits(x, t, weight=None, pos_weight=None, label_smoothing=0.0):
    smoothing = x.dtype.type(label_smoothing)
    positive, negative = (q * (1 - smoothing) + smoothing / 2 for q in (t, 1 - t))
    positive = positive if pos_weight is None else times(positive, pos_weight)
    eps = 4 + (pos_weight is not None) + (smoothing > 0)
    return binary_softplus(x, positive, negative, weight, eps)


def sigmoid_focal_loss(x, t, alpha=0.25, gamma=2.0):
    p, q = sigmoid(x), sigmoid(-x)
    miss, entropy = t * q + (1 - t) * p, binary_softplus(x, t, 1 - t, None).loss
    alpha = 1 if alpha is None else alpha * t + (1 - x.dtype.type(alpha)) * (1 - t)
    focus = alpha * miss**gamma
    rate = times((1 - 2 * t) * p * q, 1 / miss)  # the derivative of log(miss)
    slopes, pull = [(1 - t) * p, -t * q], times(gamma * rate, entropy)
    bends = [p * q, *(2 * gamma * rate * slope for slope in slopes)]
    bends += [pull * gamma * rate, -pull * rate, pull * q, -pull * p]
    terms = elementwise(
        [times(alpha, miss**gamma * entropy), nan_if_nan(x)],
        [focus * term for term in (*slopes, pull)],
        [focus * term for term in bends],
        eps=8 + times(gamma, 2 + times(gamma != 2, 2 * abs(np.log(miss)))),
    )
    return terms._replace(hessian_gain=1 + gamma * np.minimum(abs(x), 1000))


def soft_margin_loss(x, t):
    margin = times(t, x) + nan_if_nan(x)
    return elementwise(
        [softplus(-margin)],
        [-t * sigmoid(-margin)],
        [t**2 * sigmoid(margin) * sigmoid(-margin)],
        eps=4 + times(abs(t) != 1, 1 + np.minimum(abs(margin), 1000)),
    )


def hinge_embedding_loss(x, t, margin=1.0):
    push = np.where(x <= margin, -1, nan_if_nan(x))
    return elementwise(
        [times(t != -1, x), times(t != 1, np.maximum(margin - x, 0)), nan_if_nan(t)],
        [1.0 * (t != -1), times(t != 1, push), nan_if_nan(t)],
        [],
    )


def kl_div(x, t, log_target=False):
    probability, log = (np.exp(t), t) if log_target else (t, np.log(t))
    loss = [times(probability, log), times(probability, -x), nan_if_nan(x)]
    return elementwise(loss, [-probability], [])


def with_limit(terms, dominant):
    """Where the dominant term is infinite, the others do not count."""
    return [dominant, *(times(~np.isinf(dominant), term) for term in terms)]


def poisson_nll_loss(x, t, log_input=True, full=False, eps=1e-8):
    stirling = [times(full & (t > 1), term) for term in (t * np.log(t), -t)]
    stirling += [times(full & (t > 1), np.log(2 * np.pi * t) / 2), nan_if_nan(t)]
    if log_input:
        loss = with_limit([times(t, -x)], np.exp(x))
        return elementwise(loss + stirling, [np.exp(x), -t], [np.exp(x)])
    rate = x + eps
    loss = [*with_limit([times(t, -np.log(rate))], x), t, -t]  # the rate is rounded
    grad = [1, times(t, -1 / rate), nan_if_nan(x)]
    return elementwise(loss + stirling, grad, [times(t, rate**-2)])


def tweedie_loss(x, t, power=1.5):
    a, b = 2 - x.dtype.type(power), 1 - x.dtype.type(power)
    upper, lower = np.exp(times(a, x)), times(t, np.exp(times(b, x)))
    upper, lower = (
        times(~np.isinf(lower) | (x > 0), upper),
        times(~np.isinf(upper) | (x < 0), lower),
    )
    upper = upper + nan_if_nan(t) + (0 if a == 0 else nan_if_nan(x))
    if power == 1:
        loss = with_limit([times(t, np.log(t)), times(t, -x), -t], upper)
    elif power == 2:
        loss = with_limit([x, -np.log(t), -1], lower)
    else:
        loss = [(abs(t) if power == 0 else np.maximum(t, 0)) ** a / (a * b), upper / a, -lower / b]
    exponents = np.maximum(abs(x), times(t != 0, abs(np.log(abs(t))))) * max(abs(a), abs(b))
    eps = 4 + times(power not in (1, 2), 2 + 2 * np.minimum(exponents, 1000))
    return elementwise(loss, [upper, -lower], [a * upper, -b * lower], eps=eps)


def multilabel_soft_margin_loss(x, t, weight=None):
    return sigmoid_cross_entropy_with_logits(x, t, weight=weight)


def sigmoid_cross_entropy_with_logits(x, t, log_D_trick=False, unjoined_lr_loss=False, weight=None):
    # x = softplus(x) - softplus(-x) puts each mode in a form that has a limit at infinity.
    positive, negative = t, 1 - t
    if unjoined_lr_loss:
        negative = 1 - 2 * t
    elif log_D_trick:
        positive, negative = 2 * t - 1, 0 * t
    terms = binary_softplus(x, positive, negative, weight)
    if x.ndim == 0:
        return terms
    loss, loss_slack, grad, grad_slack = (part / x.shape[-1] for part in terms[:4])
    loss_slack, grad_slack = loss_slack + 8 * abs(loss), grad_slack + abs(grad)
    hessian = terms.hessian / x.shape[-1]
    second = {"hessian": hessian, "hessian_slack": terms.hessian_slack / x.shape[-1] + abs(hessian)}
    losses = loss.sum(axis=-1), loss_slack.sum(axis=-1)
    return Terms(*losses, grad, grad_slack, axis=x.ndim - 1, **second)
