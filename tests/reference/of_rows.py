"""The losses of rows, in plain NumPy and extended precision, with the errors allowed."""

from typing import Any

import numpy as np

from tests.reference.entry import Kink, case
from tests.reference.of_elements import binary_softplus
from tests.reference.samplers import (
    class_ids,
    coin_flips,
    label_lists,
    probabilities,
    row_signs,
    scores,
)
from tests.reference.terms import Array, Gradient, Real, Terms, times


def softmax_parts(x: Array) -> tuple[Array, Array, Array]:
    """Return each logit's gap below the max, its probability, and the log of their total."""
    row_max = x.max(axis=-1, keepdims=True)
    gap = np.where(x == row_max, 0, row_max - x)
    e = np.exp(-gap)
    is_top = np.arange(x.shape[-1]) == x.argmax(axis=-1)[..., None]
    excess = times(~is_top, e).sum(axis=-1, keepdims=True) + 0 * np.minimum(abs(row_max), 1)
    excess = np.where(np.isinf(row_max) & (excess > 0), np.nan, excess)
    return gap, e / (1 + excess), np.log1p(excess)


def capped(x: Array, softcap: float | None, rough: bool) -> tuple[Array, Any, Any, Any]:
    """Return the logits, their gaps' error in eps, their slopes, and the slopes' error."""
    if not softcap:
        return x, 0, 1, 0
    slope, slope_eps = np.cosh(x / softcap) ** -2, 6 + 2 * np.minimum(abs(x) / softcap, 1000)
    bounded = softcap * np.tanh(x / softcap)
    blur = 6 * abs(bounded).max(axis=-1, keepdims=True)
    if rough and 1 <= softcap <= 128:
        blur, slope_eps = 12 * softcap, 2 * slope_eps
    return np.where(x == -np.inf, x, bounded), blur, slope, slope_eps


@case(
    input=scores,
    target=[class_ids, probabilities, coin_flips],
    options={
        "label_smoothing": [0.1, 1.0],
        "ignore_index": [0, 1, None],
        "z_loss": [1e-4, 0.5],
        "softcap": [1.5, 30.0],
    },
    unrounded=["label_smoothing", "z_loss", "softcap"],
    kinks=[  # ties for the max
        Kink([[3, 3], 0], [-0.5, 0.5]),
        Kink([[3] * 128, 127], [1 / 128] * 127 + [-127 / 128]),
        Kink([[3, 3], [0.25, 0.75]], [0.25, -0.25]),
    ],
)
def cross_entropy(
    x: Array,
    target: Array,
    axis: int = -1,
    weight: Array | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    rough: bool = False,
) -> Terms:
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
    mass, size = row_sum(c), row_sum(abs(c))

    bend = -2 * np.tanh(x / softcap) / softcap if softcap else 0
    x, blur, slope, slope_eps = capped(x, softcap, rough)
    gap, p, log_total = softmax_parts(x)
    p_slack = times(p, eps + gap + blur)
    others, others_slack = sum_of_others(p), sum_of_others(p_slack)
    loss = row_sum(c * log_total + times(c, gap))
    shared_slack = row_sum(times(p, gap)) + blur * others
    loss_slack = row_sum(abs(c) * shared_slack + eps * times(abs(c), log_total + gap))
    rate = times(1 - smoothing, weight)  # the derivative of c with respect to the target
    of_target = times(rate, log_total + gap)
    of_target = of_target, times(abs(rate), shared_slack) + eps * abs(of_target)
    if has_ids and not smoothing:  # nothing is subtracted, so the bound is fully relative
        grad, grad_slack = mass * np.where(q, -others, p), size * np.where(q, others_slack, p_slack)
    else:
        grad, grad_slack = mass * p - c, size * p_slack + eps * abs(c)
    hessian, hessian_slack = mass * p * others, size * (p_slack * others + p * others_slack)

    if z_loss:
        row_max = x.max(axis=-1, keepdims=True)
        grad_term = 2 * z_loss * (row_max + log_total)
        pull_slack = 2 * z_loss * (eps * (abs(row_max) + log_total) + row_sum(times(p, gap)) + blur)
        loss, loss_slack = (
            loss + grad_term**2 / (4 * z_loss),
            loss_slack + abs(grad_term) * pull_slack / z_loss,
        )
        grad = grad + grad_term * p
        grad_slack = grad_slack + (pull_slack + size) * p + abs(grad_term) * p_slack
        hessian = hessian + grad_term * p * others + 2 * z_loss * p**2
        hessian_slack += (pull_slack * p + abs(grad_term) * p_slack) * others
        hessian_slack += abs(grad_term) * p * others_slack + 4 * z_loss * p * p_slack
    if softcap:
        terms = hessian * slope**2, grad * bend * slope
        hessian_slack = hessian_slack * slope**2 + grad_slack * abs(bend) * slope
        hessian, hessian_slack = sum(terms), hessian_slack + 2 * slope_eps * sum(map(abs, terms))
        grad, grad_slack = grad * slope, (grad_slack + slope_eps * abs(grad)) * slope
    parts = [np.moveaxis(part, -1, axis) for part in (grad, grad_slack, hessian, hessian_slack)]
    losses = loss[..., 0], loss_slack[..., 0]
    more = {} if has_ids else {"target": Gradient(*(np.moveaxis(a, -1, axis) for a in of_target))}
    return Terms(*losses, *parts[:2], share, mask, axis % x.ndim, *parts[2:], others=more)


@case(
    input=scores,
    target=scores,
    options={
        "temperature": [0.7, 3.0],
        "beta": [0.1, 0.5, 0.75, 1.0],
        "softcap": [1.5, 30.0],
        "teacher_softcap": [4.0],
    },
    unrounded=["temperature", "beta", "softcap", "teacher_softcap"],
    kinks=[Kink([[3, 3], [1, 1]], [0, 0])],  # ties for the max
)
def distillation_loss(
    x: Array,
    t: Array,
    axis: int = -1,
    temperature: float = 1.0,
    beta: float = 0.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    rough: bool = False,
) -> Terms:
    tau, beta = np.longdouble(temperature), np.longdouble(beta)
    s, s_blur, *s_slope = capped(np.moveaxis(x, axis, -1), softcap, rough)
    t, t_blur, *t_slope = capped(np.moveaxis(t, axis, -1), teacher_softcap, rough)
    (s_gap, s, s_log_total), (t_gap, t, t_log_total) = (softmax_parts(a / tau) for a in (s, t))
    log_s, log_t = -s_gap - s_log_total, -t_gap - t_log_total
    # A gradient term is a probability times the loss's derivative by it. `swing` is that term's
    # own derivative by a log-ratio.
    if beta == 0:
        s_grad_term, t_grad_term, swing = s - t, times(t, log_t - log_s), t
    elif beta == 1:
        s_grad_term, t_grad_term, swing = times(s, log_s - log_t), t - s, s
    else:
        log_m = np.logaddexp(np.log(beta) + log_t, np.log1p(-beta) + log_s)
        s_grad_term, t_grad_term = (
            times((1 - beta) * s, log_s - log_m),
            times(beta * t, log_t - log_m),
        )
        swing = times(beta * (1 - beta) * s, np.exp(log_t - log_m))
    loss = row_sum(s_grad_term + t_grad_term)

    def gap_slack(p: Array, gap: Array) -> Array:
        return 3 * (np.where(np.isinf(gap), 0, gap) + row_sum(times(p, gap)))

    eps = 12 + gap_slack(s, s_gap) + gap_slack(t, t_gap) + (s_blur + t_blur) / tau
    loss_slack = row_sum(eps * (abs(s_grad_term) + abs(t_grad_term) + 2.0**-10 * swing))
    if rough:
        # The logarithms are terms of their own, since their difference is taken as it stands.
        weight = t if beta == 0 else s if beta == 1 else beta * t + (1 - beta) * s
        log_s_size, log_t_size = (np.nan_to_num(-log, posinf=0) for log in (log_s, log_t))
        if 0 < beta < 1:
            sizes = beta * t * log_t_size + (1 - beta) * s * log_s_size - times(weight, log_m)
        else:
            sizes = weight * (log_s_size + log_t_size)
        loss_slack = loss_slack + row_sum((eps + 256 * (0 < beta < 1)) * sizes)
        swing = swing + sizes + (s + t)

    def gradient(grad_term: Array, p: Array, slope: Any, slope_eps: Any) -> tuple[Array, Array]:
        total, slack = row_sum(grad_term), eps * (abs(grad_term) + swing)
        grad = grad_term - p * np.where(np.isinf(total), np.nan, total)
        slack = slack + p * (row_sum(slack) + eps * abs(total))
        if np.ndim(slope):
            grad, slack = grad * slope, (slack + slope_eps * abs(grad)) * slope
        return np.moveaxis(grad / tau, -1, axis), np.moveaxis(slack / tau, -1, axis)

    # A probability that underflows counts as 0, and so does its product with a log-ratio.
    gain = np.moveaxis(np.fmax(np.nan_to_num(abs(log_s - log_t), posinf=0) / tau, 1), -1, axis)
    others = {"target": Gradient(*gradient(t_grad_term, t, *t_slope), gain)}
    losses = loss[..., 0], loss_slack[..., 0]
    return Terms(
        *losses,
        *gradient(s_grad_term, s, *s_slope),
        axis=axis % x.ndim,
        grad_gain=gain,
        others=others,
    )


@case(input=scores, target=class_ids, options={"gamma": [0.0, 0.5, 3.0], "ignore_index": [0, None]})
def softmax_focal_loss(x: Array, ids: Array, gamma: float = 2.0, **options: Any) -> Terms:
    plain = cross_entropy(x, ids, **options)
    entropy, slack, *_ = cross_entropy(x, ids, **options | {"weight": None})
    p, miss = np.exp(-entropy), -np.expm1(-entropy)
    ratio = np.where(miss == 0, 1, times(p, entropy) / miss)
    focus = miss**gamma
    factor = focus * (1 + gamma * ratio)
    drift = times(miss != 0, times(p, slack + 2 * entropy) / miss + 2 * abs(np.log(miss)))
    drift = times(gamma, 4 + 2 * drift)
    wide = np.expand_dims(factor, plain.axis), np.expand_dims(factor * drift, plain.axis)
    return plain._replace(
        loss=focus * plain.loss,
        loss_slack=focus * (plain.loss_slack + drift * abs(plain.loss)),
        grad=wide[0] * plain.grad,
        grad_slack=wide[0] * plain.grad_slack + wide[1] * abs(plain.grad),
        hessian=None,
        hessian_slack=None,
    )


def _hinged(shortfall: Array, slack: Array) -> tuple[Array, Array, Array]:
    """Return the hinge, its slope, and a slack that lets either slope do near the kink."""
    is_near = abs(shortfall) < slack * 2.0**-23 + 2.0**-80  # where tiny products underflow
    hinge = np.maximum(shortfall, 0)
    return hinge, np.where(shortfall >= 0, 1, hinge), times(is_near, np.inf)


@case(
    input1=scores,
    input2=scores,
    target=row_signs,
    options={"margin": [-0.2, 0.1]},
    kinks=[Kink([[2**9, 0], [0, 2**9], -1], [0, 2**-9])],
)
def cosine_embedding_loss(x: Array, y: Array, t: Array, margin: float = 0.0) -> Terms:
    shape, x, y = x.shape, np.atleast_1d(x), np.atleast_1d(y)
    xx, yy, t = row_sum(x * x) + 1e-12, row_sum(y * y) + 1e-12, t[..., None]
    inverse = 1 / np.sqrt(xx * yy)
    cosine, size = row_sum(x * y) * inverse, row_sum(abs(x * y)) * inverse
    slack = 8 * size + abs(margin)
    hinge, slope, either = _hinged(cosine - margin, slack)
    loss = np.where(t == 1, 1 - cosine, np.where(t == -1, hinge, 0 * t * cosine))
    slope = np.where(t == 1, -1, np.where(t == -1, slope, loss))

    def gradient(own: Array, other: Array, squares: Array) -> tuple[Array, Array]:
        bound = 12 * (abs(other) * inverse + size * abs(own) / squares) + either
        grad = slope * (other * inverse - cosine * own / squares)
        return grad.reshape(shape), bound.reshape(shape)

    others = {"input2": Gradient(*gradient(y, x, yy))}
    losses = loss[..., 0], (1 + slack)[..., 0]
    return Terms(*losses, *gradient(x, y, xx), axis=-1 if shape else None, others=others)


@case(
    anchor=scores,
    positive=scores,
    negative=scores,
    options={"margin": [0.2, 9.0], "p": [0.5, 1.0, 3.0, 40.0], "eps": [0.0, 0.25], "swap": [True]},
    kinks=[Kink([[0, 0], [2, 0], [0, 3]], [-1, 1], {"eps": 0.0})],
)
def triplet_margin_loss(
    a: Array,
    b: Array,
    c: Array,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
) -> Terms:
    shape, (a, b, c) = a.shape, np.atleast_1d(a, b, c)

    def distance(x: Array, y: Array) -> tuple[Array, Array, Array, Array]:
        """With its slack, its gradient and that one's slack."""
        d, blur = (x - y) + eps, abs(x - y) + abs(eps)
        norm = row_sum(abs(d) ** p) ** (1 / p) + 0 * row_sum(d)
        slope = times(np.sign(d), (abs(d) / norm) ** (p - 1))
        slack = 8 * max(1, 1 / p) * norm + 2 * row_sum(abs(slope) * blur)
        drift = times(d != 0, 2 * blur / abs(d) + slack / norm + 2 * abs(np.log(abs(d) / norm)))
        return norm, slack, slope, abs(slope) * (12 + times(abs(p - 1), drift))

    near, far, other = distance(a, b), distance(a, c), distance(b, c)
    share = swap * np.where(other[0] < far[0], 1, (other[0] == far[0]) / 2)
    least = np.where(share == 0, far[0], other[0])
    slack = near[1] + np.where(share == 0, far[1], other[1]) + margin
    loss, slope, either = _hinged(near[0] - least + margin, slack)
    either = either + times(swap, _hinged(far[0] - other[0], far[1] + other[1])[2])

    def gradient(*parts: tuple[Real, tuple[Array, ...]]) -> tuple[Array, Array]:
        grad = slope * sum(times(factor, part[2]) for factor, part in parts)
        bound = either + sum(times(abs(factor), part[3]) for factor, part in parts)
        return grad.reshape(shape), bound.reshape(shape)

    others = {
        "positive": Gradient(*gradient((-1, near), (-share, other))),
        "negative": Gradient(*gradient((1 - share, far), (share, other))),
    }
    of_anchor = gradient((1, near), (share - 1, far))
    return Terms(loss[..., 0], slack[..., 0], *of_anchor, axis=-1 if shape else None, others=others)


def row_sum(x: Array) -> Array:
    return x.sum(axis=-1, keepdims=True)


def sum_of_others(x: Array) -> Array:
    """Each row's sum less each of its elements, without subtracting."""
    zeros = np.zeros_like(x[..., :1])
    before = np.concatenate([zeros, x[..., :-1]], axis=-1).cumsum(axis=-1)
    after = np.concatenate([zeros, x[..., :0:-1]], axis=-1).cumsum(axis=-1)
    return before + after[..., ::-1] + 0 * x


@case(
    input=scores,
    target=class_ids,
    options={"ignore_index": [0, 1, None]},
)
def nll_loss(
    x: Array,
    target: Array,
    axis: int = -1,
    weight: Array | None = None,
    ignore_index: int | None = -100,
) -> Terms:
    x = np.moveaxis(x, axis, -1)
    mask, q = target == ignore_index, target[..., None] == np.arange(x.shape[-1])
    c = times(q & ~mask[..., None], 1 if weight is None else weight) + np.zeros_like(x)
    loss, grad = -times(c, x).sum(axis=-1), np.moveaxis(-c, -1, axis)
    return Terms(loss, abs(loss), grad, abs(grad), c.sum(axis=-1), mask, axis % x.ndim)


@case(
    input=scores,
    target=class_ids,
    options={"p": [2], "margin": [0.25, 3.0]},
    kinks=[
        Kink([[2, 1], 0], [0, 0]),
        Kink([[2, 1], 0], [0, 0], {"p": 2}),
        Kink([[1] * 127 + [4], 127], [0] * 128, {"margin": 3.0}),
        Kink([[2, 2, 3, 1], 0], [-0.25, 0, 0.25, 0], {"margin": 0.0}),
    ],
)
def multi_margin_loss(
    x: Array, target: Array, p: int = 1, margin: float = 1.0, weight: Array | None = None
) -> Terms:
    classes = x.shape[-1]
    q = target[..., None] == np.arange(classes)
    factor = row_sum(times(q, 1 if weight is None else weight)) / np.longdouble(classes)
    difference = x - row_sum(times(q, x))
    hinges = times(~q, np.maximum(margin + difference, 0))
    near_kink = ~q & (abs(margin + difference) < 1e-6) & (margin + difference != 0)
    size = times((hinges > 0) | near_kink, abs(margin) + abs(difference))
    if p == 2:
        slopes, slope_slack, loss_slack = 2 * hinges, 2 * size, 2 * size * (hinges + 1e-6)
    else:  # at a kink, either side's gradient will do
        slopes, slope_slack, loss_slack = np.sign(hinges), near_kink / np.finfo("f4").eps, size
    grad = np.where(q, -row_sum(slopes), slopes)
    grad_slack = np.where(q, row_sum(slope_slack + 8 * slopes), slope_slack) + 2 * abs(grad)
    loss, loss_slack = row_sum(hinges**p), row_sum(loss_slack + 10 * hinges**p)
    parts = [times(factor, part) for part in (loss, loss_slack, grad, grad_slack)]
    return Terms(parts[0][..., 0], parts[1][..., 0], *parts[2:], axis=x.ndim - 1)


@case(
    input=scores,
    target=class_ids,
    options={"ignore_index": [0, 1, None]},
    kinks=[
        Kink([[2, 1], 0], [0, 0]),  # a lead of exactly 1
        Kink([[1, 2**-40], 0], [-(2**-41), 2**-41]),  # a lead that would round to 1
        Kink([[1, 1, 0.5], 2], [0.5, 0.5, -1]),  # the label at the threshold
        Kink([[3] * 128, 127], [1 / 128] * 127 + [-127 / 128]),  # ties for the max
        # Many classes so near the threshold that an iteration could come to rest on them:
        Kink([[-1, 1, 1] + [0.5 - 2**-18] * 1100, 0], [-1, 0.5, 0.5] + [0] * 1100),
    ],
)
def sparsemax_loss(
    x: Array, target: Array, axis: int = -1, ignore_index: int | None = -100
) -> Terms:
    x = np.moveaxis(x, axis, -1)
    mask, q = target == ignore_index, target[..., None] == np.arange(x.shape[-1])
    # Even extended precision would lose a tiny loss to the usual formula. So this measures from the
    # label's best rival, in the words of sparsemax.pxi, but it sorts where the kernels iterate.
    rivals = np.where(q, -np.inf, x)
    rival_max = rivals.max(axis=-1, keepdims=True)
    gap = np.where(rivals == rival_max, 0, rival_max - rivals)
    own = row_sum(times(q, x)) if x.shape[-1] > 1 else np.inf
    shortfall = np.select(  # The smallest term comes last, lest it be rounded away.
        [abs(own) < 0.5, abs(rival_max) < 0.5],
        [(1 + rival_max) - own, (1 - own) + rival_max],
        (rival_max - own) + 1,
    )
    shortfall = np.maximum(shortfall, 0) + 0 * softmax_parts(x)[2]  # NaN where a softmax is
    sums, counts = np.sort(gap).cumsum(axis=-1), np.arange(1, x.shape[-1] + 1)
    depths = np.minimum((sums + 1) / counts, (sums + shortfall) / (counts + 1))
    depth = depths.min(axis=-1, keepdims=True)
    p, miss = np.maximum(depth - gap, 0), np.minimum(shortfall - depth, 1)
    loss = ((miss**2 + row_sum(p**2)) / 2 + np.maximum(shortfall - depth - 1, 0))[..., 0]
    may_have_p = gap <= depth * (1 + 10 * 2.0**-23)
    grad, grad_slack = np.where(q, -miss, p), 10 * np.where(q, miss, may_have_p * depth)
    grads = (np.moveaxis(part, -1, axis) for part in (grad, grad_slack))
    return Terms(loss, 4 * loss, *grads, 1.0 * ~mask, mask, axis % x.ndim)


@case(
    input=scores, target=[coin_flips, probabilities], kinks=[Kink([[0, 0], [0, 1]], [0.25, -0.25])]
)
def multilabel_soft_margin_loss(x: Array, t: Array, weight: Array | None = None) -> Terms:
    return sigmoid_cross_entropy_with_logits(x, t, weight=weight)


@case(
    input=scores,
    target=label_lists,
    kinks=[
        Kink([[2, 1], [0, -1]], [0, 0]),
        Kink([[2, 1, 2, 2], [0, 3, -1, 0]], [-0.25, 0, 0.5, -0.25]),
        Kink([[2] * 99 + [1], [*range(99), -1]], [0] * 100),  # a list long enough to be sorted
    ],
)
def multilabel_margin_loss(x: Array, target: Array) -> Terms:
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


@case(
    input=scores,
    target=[coin_flips, probabilities, scores],
    options={"log_D_trick": [True], "unjoined_lr_loss": [True]},
    kinks=[
        Kink([[0, 0], [0, 1]], [0.25, -0.25]),
        Kink([[0, 0], [0, 1]], [0.25, -0.25], {"log_D_trick": True}),
        Kink([[0, 0], [0, 1]], [0.25, -0.5], {"unjoined_lr_loss": True}),
    ],
)
def sigmoid_cross_entropy_with_logits(
    x: Array,
    t: Array,
    log_D_trick: bool = False,
    unjoined_lr_loss: bool = False,
    weight: Array | None = None,
) -> Terms:
    # x = softplus(x) - softplus(-x) puts each mode in a form that has a limit at infinity.
    positive, negative, rates = t, 1 - t, (1, -1)
    if unjoined_lr_loss:
        negative, rates = 1 - 2 * t, (1, -2)
    elif log_D_trick:
        positive, negative, rates = 2 * t - 1, 0 * t, (2, 0)
    terms = binary_softplus(x, positive, negative, rates, weight)
    if x.ndim == 0:
        return terms

    def averaged(exact: Array, slack: Array, roundings: int = 1) -> tuple[Array, Array]:
        return exact / x.shape[-1], (slack + roundings * abs(exact)) / x.shape[-1]

    hessian, hessian_slack = averaged(terms.hessian, terms.hessian_slack)
    return Terms(
        *(part.sum(axis=-1) for part in averaged(terms.loss, terms.loss_slack, 8)),
        *averaged(terms.grad, terms.grad_slack),
        axis=x.ndim - 1,
        hessian=hessian,
        hessian_slack=hessian_slack,
        others={"target": Gradient(*averaged(*terms.others["target"][:2]))},
    )
