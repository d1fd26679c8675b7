"""The Dice loss's kernels, and the arithmetic that the backends share.

With a class's probabilities p and targets q, its sums over the samples are

    overlap = sum(p q),    mismatch = sum(alpha p (1 - q) + beta q (1 - p))

and its loss is mismatch / (overlap + mismatch + smooth / 2), in which nothing cancels. The same
pass can sum the `cross_entropy`, and the `count` that its mean divides by.

The dimension "scored" has the classes that get a loss, which are the last ones. "images" is how
many consecutive groups share one cross-entropy.
"""

from functools import partial

from cylos._core.declarations.formula import Formula, Terms, inlined
from cylos._core.declarations.kernel import Kernel, grad_of
from cylos._core.tracing.primitives import exp_nonpositive, over_moderate, where
from cylos._core.tracing.program import Real, Traced
from cylos._ops.binary import logistic
from cylos._ops.dice.launches import gradient_on_gpu, sums_on_gpu

CLASS_SUMS, ENTROPY_SUMS = ("overlap", "mismatch"), ("cross_entropy", "count")
_WITH_SLOPES = (*CLASS_SUMS, "cross_entropy")
_TARGETS = "ids", "probabilities", "masks"  # The last go with a sigmoid.

SUMS = {
    targets: Kernel(
        f"dice_sums_of_{targets}",
        cpu=f"dice_sums.run_dice_sums_of_{targets}",
        gpu=partial(sums_on_gpu, targets),
        reads=["input", "target", "weight"],
        group_sums=CLASS_SUMS + ENTROPY_SUMS,
        options=["alpha", "beta"],
        dims=["scored", "images"],
    )
    for targets in _TARGETS
}
GRADIENTS = {
    targets: Kernel(
        f"dice_grad_of_{targets}",
        cpu=f"dice_gradient.run_dice_grad_of_{targets}",
        gpu=partial(gradient_on_gpu, targets),
        reads=["input", "target", "weight", *(f"by_{name}" for name in _WITH_SLOPES)],
        aliases={grad_of(name): f"by_{name}" for name in _WITH_SLOPES},
        writes=["input_grad"],
        options=["alpha", "beta"],
        dims=["scored"],
    )
    for targets in _TARGETS
}


@inlined
def dice_terms(
    p: Traced, not_p: Traced, q: Traced, alpha: Traced, beta: Traced
) -> tuple[Real, ...]:
    """Return what an element adds to the overlap and to the mismatch."""
    return p * q, alpha * p * (1 - q) + beta * q * not_p


@inlined
def dice_direction(
    q: Traced, by_overlap: Traced, by_mismatch: Traced, alpha: Traced, beta: Traced
) -> tuple[Real, ...]:
    """Return the gradient by p, from those by its class's sums."""
    return (by_overlap * q + by_mismatch * (alpha * (1 - q) - beta * q),)


@inlined
def sigmoid_terms(x: Traced, q: Traced) -> tuple[Real, ...]:
    """Return p and 1 - p, and the binary cross-entropy and its gradient."""
    e = exp_nonpositive(-abs(x))
    greater, entropy = over_moderate(1, 1 + e), logistic(x, q)
    p, not_p = where(x > 0, greater, e * greater), where(x > 0, e * greater, greater)
    return p, not_p, entropy.loss, entropy.grads["input"]


@inlined
def softmax_entropy_slope(
    e: Traced, target: Traced, mass: Traced, other_exps: Traced
) -> tuple[Real, ...]:
    """Return the cross-entropy's gradient, p mass - target, times the softmax's total.

    `mass` is the sum of the row's targets. At a label that is the max, the first term is exactly 0.
    """
    return ((e * mass - target) - target * other_exps,)


@Formula
def dice_ratio(overlap: Traced, mismatch: Traced, *, smooth: Traced) -> Terms:
    agreement = overlap + 0.5 * smooth
    total = agreement + mismatch
    loss = mismatch / total
    return Terms(loss, {"overlap": -loss / total, "mismatch": agreement / total / total})


def _plus_entropy(dice: Terms, cross_entropy: Traced, count: Traced, factor: Traced) -> Terms:
    """Add the mean cross-entropy to each class's loss, and so once to their mean.

    As in `cross_entropy`, a mean over nothing is NaN, and has a gradient of 0.
    """
    slope = where(count == 0, 0, factor / count)
    loss = dice.loss + factor * (cross_entropy / count)
    return Terms(loss, {**dice.grads, "cross_entropy": slope})


@Formula
def dice_and_entropy(
    overlap: Traced,
    mismatch: Traced,
    cross_entropy: Traced,
    count: Traced,
    *,
    smooth: Traced,
    cross_entropy_weight: Traced,
) -> Terms:
    dice = dice_ratio(overlap, mismatch, smooth=smooth)
    return _plus_entropy(dice, cross_entropy, count, cross_entropy_weight)


@Formula
def weighted_dice_and_entropy(
    overlap: Traced,
    mismatch: Traced,
    cross_entropy: Traced,
    count: Traced,
    weight: Traced,
    *,
    smooth: Traced,
    cross_entropy_weight: Traced,
) -> Terms:
    """The driver's own weight would multiply the cross-entropy too, which is weighted already."""
    loss, grads, _ = dice_ratio(overlap, mismatch, smooth=smooth)
    dice = Terms(_weighted(weight, loss), {n: _weighted(weight, grad) for n, grad in grads.items()})
    return _plus_entropy(dice, cross_entropy, count, cross_entropy_weight)


def _weighted(weight: Traced, term: Real) -> Real:
    """A weight of 0 masks even a NaN."""
    return where(weight == 0, 0, weight * term)
