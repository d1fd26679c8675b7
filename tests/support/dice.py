"""What dice_loss should return unreduced, in extended precision."""

import numpy as np

from tests.reference.expected import Bounded, computing_dtype
from tests.reference.of_rows import row_sum, softmax_parts, sum_of_others
from tests.reference.terms import times


@np.errstate(all="ignore")
def jacobian_times(gap, p, v):
    """Return p (v - sum(p v)), and its slack. A class's terms are of the other classes."""
    others, along = sum_of_others(p), sum_of_others(p * v)
    blurred = times(p, 12 + gap)
    slack = blurred * (abs(v) * others + sum_of_others(p * abs(v)))
    slack += p * (abs(v) * sum_of_others(blurred) + sum_of_others(blurred * abs(v)))
    return p * (v * others - along), slack


def _activated(x, activation):
    """Return p and 1 - p, each with its slack, and -log p and -log(1 - p)."""
    if activation == "sigmoid":
        surprises = np.logaddexp(0, -x), np.logaddexp(0, x)
        p, not_p = (np.exp(-surprise) for surprise in surprises)
        return (p, not_p), (8 * p, 8 * not_p), surprises
    gap, p, _ = softmax_parts(x)
    blurred, not_p = times(p, 12 + gap), sum_of_others(p)
    surprise = np.where(p > 0.5, -np.log1p(-not_p), gap + np.log(row_sum(np.exp(-gap))))
    return (p, not_p), (blurred, sum_of_others(blurred)), (surprise, 0 * p)


def _cross_entropy(x, q, weight, class_weight, activation, has_ids):
    """Return the mean and its gradient, each with its slack."""
    (p, not_p), (p_slack, not_p_slack), surprises = _activated(x, activation)
    if activation == "sigmoid":
        terms = class_weight * (times(q, surprises[0]) + times(1 - q, surprises[1]))
        count, pulls, pushes = np.ones_like(p), class_weight * q, class_weight * (1 - q)
    else:
        terms, pulls = times(class_weight * q, surprises[0]), class_weight * q
        count, pushes = pulls if has_ids else np.ones_like(p) / p.shape[-1], sum_of_others(pulls)
    count = times(weight, count).sum()
    slack = times(terms, 16 + np.where(not_p < 0.5, times(not_p_slack, 1 / not_p), 0))
    grad = times(weight, pushes * p - pulls * not_p) / count
    grad_slack = pushes * (p_slack + 16 * p) + pulls * (not_p_slack + 16 * not_p)
    if not has_ids and activation == "softmax":  # The targets' own sum is rounded.
        grad_slack += 4 * p * row_sum(pulls)
    value, slack = (times(weight, part).sum() / count for part in (terms, slack))
    return value, slack, grad, times(weight, grad_slack) / count


@np.errstate(all="ignore")
def dice(
    input,
    target,
    *,
    axis,
    smooth=1.0,
    ignore_index=-100,
    activation="softmax",
    per_sample=False,
    include_background=True,
    weight=1,
    alpha=0.5,
    beta=0.5,
    cross_entropy_weight=0.0,
    sample_weight=1,
    grad_output=1,
):
    """With a cross-entropy, the loss is the mean."""
    info = np.finfo(computing_dtype(input))

    def rounded(array):
        return np.asarray(array).astype(info.dtype).astype(np.longdouble)

    x = np.moveaxis(rounded(input), axis, -1)
    classes, has_ids = x.shape[-1], target.ndim < input.ndim
    class_weight, weight = rounded(weight), rounded(sample_weight)
    weight = weight.reshape(weight.shape + (1,) * (x.ndim - weight.ndim))
    if has_ids:
        q = 1.0 * (target[..., None] == np.arange(classes))
        weight = weight * (target != ignore_index)[..., None]
    else:
        q = np.moveaxis(rounded(target), axis, -1)

    def summed(terms):
        return times(weight, terms).sum(tuple(range(per_sample, x.ndim - 1)), keepdims=True)

    def sums(p, not_p):
        return summed(p * q), summed(alpha * p * (1 - q) + beta * q * not_p)

    (p, not_p), blurred, _ = _activated(x, activation)
    (overlap, mismatch), slacks = sums(p, not_p), sums(*blurred)
    drift = times(slacks[0], 1 / overlap) + times(slacks[1], 1 / mismatch) + 16
    total = overlap + mismatch + smooth / 2
    scored = slice(not include_background, None)
    shape = (*x.shape[:per_sample], classes - scored.start)
    loss, loss_slack = (
        (class_weight * part)[..., scored].reshape(shape)
        for part in (mismatch / total, drift * mismatch / total)
    )

    incoming = np.zeros_like(total)
    each = grad_output / loss.size if cross_entropy_weight else grad_output
    incoming[..., scored] = np.broadcast_to(each, shape).reshape(incoming[..., scored].shape)
    slopes = times(incoming * class_weight, np.array([-mismatch, overlap + smooth / 2]) / total**2)
    direction = q * slopes[0] + (alpha * (1 - q) - beta * q) * slopes[1]
    size = 2 * drift * (q * abs(slopes[0]) + (alpha * (1 - q) + beta * q) * abs(slopes[1]))
    if activation == "sigmoid":
        grad, slack = p * not_p * direction, p * not_p * size
    else:
        grad, slack = jacobian_times(softmax_parts(x)[0], p, direction)
        slack += p * (size * sum_of_others(p) + sum_of_others(p * size)) + 0 * row_sum(p)
    grad, slack = times(weight, grad), times(weight, slack)
    if factor := cross_entropy_weight:
        entropy = _cross_entropy(x, q, weight, class_weight, activation, has_ids)
        loss, loss_slack = (
            loss.mean() + factor * entropy[0],
            loss_slack.mean() + factor * entropy[1],
        )
        grad = grad + grad_output * factor * entropy[2]
        slack = slack + abs(grad_output) * factor * entropy[3]
    grad, slack = (np.moveaxis(part, -1, axis) for part in (grad, slack))
    return Bounded(loss, info.eps * loss_slack), Bounded(grad, info.eps * slack + info.tiny)
