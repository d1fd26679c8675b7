"""Each loss in plain NumPy and extended precision, with the error that it is allowed."""

from typing import NamedTuple

import numpy as np


class Terms(NamedTuple):
    """Unreduced results. A slack is the allowed error, in units of the computing type's eps."""

    loss: np.ndarray
    loss_slack: np.ndarray
    grad: np.ndarray
    grad_slack: np.ndarray
    share: np.ndarray | float = 1.0  # of the mean's denominator
    mask: np.ndarray | bool = False
    axis: int | None = None  # the input's axis that the loss lacks


def times(coefficient, x):
    return np.where(coefficient == 0, 0, coefficient * x)


def softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def elementwise(loss_terms, grad_terms, weight=None, eps=4):
    """Results that are sums of terms, accurate relative to those terms' sizes."""
    eps += weight is not None
    weight = 1 if weight is None else weight
    return Terms(
        times(weight, sum(loss_terms)),
        times(abs(weight), eps * sum(map(abs, loss_terms))),
        times(weight, sum(grad_terms)),
        times(abs(weight), eps * sum(map(abs, grad_terms))),
        mask=weight == 0,
    )


def mse_loss(x, t, weight=None):
    terms = elementwise([(x - t) ** 2], [2 * (x - t)], weight)
    return terms if weight is None else terms._replace(share=weight)


def huber_loss(x, t, delta=1.0, weight=None):
    d = x - t
    loss = np.where(abs(d) <= delta, d**2 / 2, delta * (abs(d) - delta / 2))
    return elementwise([loss], [np.clip(d, -delta, delta)], weight)


def smooth_l1_loss(x, t, beta=1.0):
    d = x - t
    loss = np.where(abs(d) < beta, d**2 / (2 * beta), abs(d) - beta / 2)
    return elementwise([loss], [np.where(abs(d) < beta, d / beta, np.sign(d))])


def binary_cross_entropy(p, t, weight=None):
    loss = -t * np.maximum(np.log(p), -100) - (1 - t) * np.maximum(np.log1p(-p), -100)
    return elementwise([loss], [(p - t) / np.maximum(p * (1 - p), 1e-12)], weight)


def binary_softplus(x, positive, negative, weight, eps=4):
    nan_if_nan = 0 * np.minimum(abs(x), 1)
    return elementwise(
        [times(positive, softplus(-x)), times(negative, softplus(x)), nan_if_nan],
        [-positive * sigmoid(-x), negative * sigmoid(x)],
        weight,
        eps,
    )


def binary_cross_entropy_with_logits(x, t, weight=None, pos_weight=None):
    if pos_weight is None:
        return binary_softplus(x, t, 1 - t, weight)
    return binary_softplus(x, times(t, pos_weight), 1 - t, weight, eps=5)


def softmax_parts(x):
    """Return each logit's gap below the peak, its probability, and the log of their total."""
    peak = x.max(axis=-1, keepdims=True)
    gap = np.where(x == peak, 0, peak - x)
    e = np.exp(-gap)
    is_top = np.arange(x.shape[-1]) == x.argmax(axis=-1)[..., None]
    excess = times(~is_top, e).sum(axis=-1, keepdims=True) + 0 * np.minimum(abs(peak), 1)
    excess = np.where(np.isinf(peak) & (excess > 0), np.nan, excess)
    return gap, e / (1 + excess), np.log1p(excess)


def cross_entropy(x, target, axis=-1, weight=None, ignore_index=-100, label_smoothing=0.0):
    has_ids = target.ndim < x.ndim
    x = np.moveaxis(x, axis, -1)
    classes = x.shape[-1]
    eps = 8 + (weight is not None)
    weight = np.ones(classes) if weight is None else weight
    if has_ids:
        mask, q = target == ignore_index, target[..., None] == np.arange(classes)
        share = times(~mask, times(q, weight).sum(axis=-1))
    else:
        mask, q, share = False, np.moveaxis(target, axis, -1), 1.0
    smoothing = np.longdouble(label_smoothing)
    c = times(weight, (1 - smoothing) * q + smoothing / classes)
    mass, size = c.sum(axis=-1, keepdims=True), abs(c).sum(axis=-1, keepdims=True)

    gap, p, log_total = softmax_parts(x)
    p_slack = times(p, eps + gap)
    loss = (c * log_total + times(c, gap)).sum(axis=-1)
    loss_slack = abs(c) * times(p, gap).sum(axis=-1, keepdims=True)
    loss_slack = (loss_slack + eps * times(abs(c), log_total + gap)).sum(axis=-1)
    if has_ids and not smoothing:  # nothing is subtracted, so the bound is fully relative
        grad = mass * np.where(q, -times(~q, p).sum(axis=-1, keepdims=True), p)
        grad_slack = size * np.where(q, times(~q, p_slack).sum(axis=-1, keepdims=True), p_slack)
    else:
        grad, grad_slack = mass * p - c, size * p_slack + eps * abs(c)
    grad, grad_slack = np.moveaxis(grad, -1, axis), np.moveaxis(grad_slack, -1, axis)
    return Terms(loss, loss_slack, grad, grad_slack, share, mask, axis % x.ndim)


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
    return Terms(loss.sum(axis=-1), loss_slack.sum(axis=-1), grad, grad_slack, axis=x.ndim - 1)


def multilabel_margin_loss(x, target):
    rows, lists = np.atleast_2d(x), np.atleast_2d(target).astype(int)
    loss, grad, kinks = np.zeros(len(rows), x.dtype), np.zeros_like(rows), np.zeros_like(rows)
    size = np.zeros_like(loss)
    for r, (row, ids) in enumerate(zip(rows, lists, strict=True)):
        listed = ids[: np.r_[ids, -1].argmin()]
        others = np.setdiff1d(np.arange(len(row)), listed)
        difference = row[others] - row[listed, None]
        hinges = 1 + difference
        loss[r] = np.maximum(hinges, 0).sum()
        size[r] = times(hinges > -1e-6, 1 + abs(difference)).sum()
        near_kink = (abs(hinges) < 1e-7) & (hinges != 0)
        for into, hits, sign in (grad, hinges > 0, -1), (kinks, near_kink, 1):
            into[r, others] = hits.sum(axis=0)
            np.add.at(into[r], listed, sign * hits.sum(axis=1))
        grad[r] += np.where(np.isnan(loss[r]), np.nan, 0)
    classes = rows.shape[1]
    # At a kink, either side's gradient will do.
    grad_slack = (abs(grad) + 1.01 * kinks / np.finfo(np.float32).eps) / classes
    return Terms(
        (loss / classes).reshape(x.shape[:-1]),
        ((size + 8 * loss) / classes).reshape(x.shape[:-1]),
        (grad / classes).reshape(x.shape),
        grad_slack.reshape(x.shape),
        axis=x.ndim - 1 if x.ndim else None,
    )
