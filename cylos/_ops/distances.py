"""Losses of the angles and distances between embeddings.

The kernels take three sums over each row. The functions here turn those into the loss, and into the
factors of its gradients. If a row's sums would overflow or underflow, the kernel first rescales the
row, and passes the scale here: a `unit` has multiplied the row, and a `size` has divided it.
"""

import math
from functools import partial
from typing import Unpack

from cylos._core.arrays.conversion import Array
from cylos._core.declarations.arguments import SIGNS, Argument, CoreAxis, Extent
from cylos._core.declarations.formula import inlined, numbered_roles
from cylos._core.declarations.kernel import Kernel, grad_of
from cylos._core.declarations.operator import Declaration, Selection
from cylos._core.declarations.options import finite, finite_positive, flag, positive
from cylos._core.interface import Common
from cylos._core.loss import define_first_order_loss
from cylos._core.plan import Plan
from cylos._core.tracing.primitives import at_least, nan_if_nan, power, sqrt, times, where
from cylos._core.tracing.program import Real, Traced
from cylos._ops.ranking import hinge
from cylos.gpu._drivers import row_kernel, share_rows
from cylos.gpu._grid import Launch, Limits

_EPSILON = 1e-12  # PyTorch adds this to each squared norm


def _on_gpu(measure: str, plan: Plan, limits: Limits) -> list[Launch]:
    call = f"distances<{measure}>(job)"
    kernel = row_kernel(plan, ("ops/distances",), call)._replace(
        bounds=(max(limits.wide_block, Limits.block), 1), inlined=("cosine_terms", "triplet_terms")
    )
    return share_rows(plan, limits, kernel, arrays=3)


def _kernel(name: str, measure: str, declaration: Declaration, options: list[str]) -> Kernel:
    roles = numbered_roles(declaration.arrays)
    writes = [roles[grad_of(name)] for name in declaration.differentiable]
    reads = [roles[name] for name in declaration.arrays]
    return Kernel(
        name,
        cpu=f"distances.run_{name}",
        gpu=partial(_on_gpu, measure),
        reads=reads,
        writes=writes,
        options=options,
        aliases=roles,
    )


@inlined
def cosine_terms(
    xx: Traced, yy: Traced, xy: Traced, x_unit: Traced, y_unit: Traced, t: Traced, margin: Traced
) -> tuple[Real, ...]:
    """Return the loss and four factors a, b, c, d, given the rows' dot products.

    The gradients by the rescaled rows x and y are a x + b y and c x + d y.
    """
    xx, yy = xx + _EPSILON * x_unit * x_unit, yy + _EPSILON * y_unit * y_unit
    inverse = 1 / (sqrt(xx) * sqrt(yy))
    cosine = xy * inverse
    hinged, hinge_slope = hinge(cosine - margin)
    otherwise = nan_if_nan(t, nan_if_nan(cosine, 0))
    loss = where(t == 1, where(cosine > 1, 0, 1 - cosine), where(t == -1, hinged, otherwise))
    slope = where(t == 1, -1, where(t == -1, hinge_slope, otherwise))
    return loss, -slope * cosine / xx, slope * inverse, slope * inverse, -slope * cosine / yy


_COSINE = Declaration(
    {
        "input1": Argument(),
        "input2": Argument(),
        "target": Argument(Extent.PER_SAMPLE, SIGNS, differentiable=False),
    },
    {"margin": finite},
    core_axis=CoreAxis.LAST,
    wrt=("input1", "input2"),
)
_COSINE_KERNEL = _kernel("cosine_embedding", "COSINE", _COSINE, ["margin"])


@define_first_order_loss(_COSINE)
def cosine_embedding_loss(
    input1: Array, input2: Array, target: Array, *, margin: float = 0.0, **common: Unpack[Common]
) -> Selection:
    """A loss of the cosine between similar and dissimilar pairs of vectors.

    ``1 - cos`` where t is 1, and ``max(0, cos - margin)`` where it is -1. A t of 0 raises. As in
    PyTorch, any other gives 0, and 1e-12 is added to each squared norm.

    Parameters
    ----------
    input1, input2 : array_like
        Of one shape, with each vector along the last axis.
    target : array_like
        Signs t, which broadcast to the other axes.
    margin : float
        The cosine below which a dissimilar pair costs nothing.

    References
    ----------
    PyTorch, `torch.nn.CosineEmbeddingLoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> cylos.cosine_embedding_loss([[3.0, 4.0]], [[1.0, 0.0]], [1]).round(4)
    np.float64(0.4)
    """
    return Selection(_COSINE_KERNEL, {"margin": margin})


def _distance(total: Traced, size: Traced, p: Traced, common: Traced) -> tuple[Traced, Traced]:
    """Return the p-norm of d, given total = sum(|d / size|^p), and a factor of its gradient.

    The gradient is that factor times sign(d) |d / size|^(p - 1). Both results are divided by
    common^(1 / p), so that they stay in range.
    """
    part = total / common
    root = where((total == 0) | (p == 1), part, where(p == 2, sqrt(part), power(part, 1 / p)))
    return where(total == math.inf, math.nan, size * root), where(total == 0, 0, root / total)


@inlined
def triplet_terms(
    to_positive: Traced,
    to_negative: Traced,
    between: Traced,
    positive_size: Traced,
    negative_size: Traced,
    between_size: Traced,
    margin: Traced,
    p: Traced,
    swap: Traced,
) -> tuple[Real, ...]:
    """The loss, and the factor of each of the three differences in the gradients."""
    # For a small p, the norm of 1000 ordinary numbers overflows, and two norms could not be
    # compared. So divide the sums by the greater one, and multiply the results by its p-th root
    # at the end. That root may overflow where the results do not, so apply its square root twice.
    common = where(p < 1, at_least(at_least(to_positive, to_negative), 1), 1)
    half = where(p < 1, power(common, 0.5 / p), 1)

    def restored(x: Traced) -> Traced:
        return times(times(x, half), half)

    near, by_near = _distance(to_positive, positive_size, p, common)
    far, by_far = _distance(to_negative, negative_size, p, common)
    other, by_other = _distance(between, between_size, p, common)
    swapped = swap * where(other < far, 1, where(other == far, 0.5, 0))
    loss, slope = hinge(restored(near - where(swapped == 0, far, other)) + margin)
    by_other = where(swapped == 0, 0, swapped * by_other)
    factors = slope * by_near, slope * (swapped - 1) * by_far, -slope * by_other
    return loss, *map(restored, factors)


_TRIPLET = Declaration(
    {name: Argument() for name in ("anchor", "positive", "negative")},
    {"margin": finite_positive, "p": positive, "eps": finite, "swap": flag},
    core_axis=CoreAxis.LAST,
    wrt=("anchor", "positive", "negative"),
)
_TRIPLET_OPTIONS = ["margin", "power", "eps", "swap"]
_EUCLIDEAN = _kernel("euclidean_triplet", "EUCLIDEAN", _TRIPLET, _TRIPLET_OPTIONS)
_ANY_NORM = _kernel("triplet", "ANY_NORM", _TRIPLET, _TRIPLET_OPTIONS)


@define_first_order_loss(_TRIPLET)
def triplet_margin_loss(
    anchor: Array,
    positive: Array,
    negative: Array,
    *,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    **common: Unpack[Common],
) -> Selection:
    """A hinge on how much nearer an anchor is to a positive example than to a negative one.

    ``max(0, d(anchor, positive) - d(anchor, negative) + margin)``, where ``d(x, y)`` is the p-norm
    of ``x - y + eps``. A distance of 0 has no gradient.

    Parameters
    ----------
    anchor, positive, negative : array_like
        Of one shape, with each vector along the last axis.
    margin : float
        Positive.
    p : float
        Positive, and may be infinite.
    eps : float
        Is added to each difference.
    swap : bool
        Takes d(positive, negative) in place of d(anchor, negative) where it is smaller.

    References
    ----------
    PyTorch, `torch.nn.TripletMarginLoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> cylos.triplet_margin_loss([0.0, 0.0], [3.0, 4.0], [0.0, 5.5], eps=0.0)
    np.float64(0.5)
    """
    options = {"margin": margin, "power": p, "eps": eps, "swap": swap}
    return Selection(_EUCLIDEAN if p == 2 else _ANY_NORM, options)
