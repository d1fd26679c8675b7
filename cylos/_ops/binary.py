"""Losses of scores that each decide between two classes."""

import math
from typing import Unpack

from cylos._core.arrays.conversion import Array
from cylos._core.declarations.arguments import (
    ELEMENT_WEIGHT,
    INPUT_AND_SIGNS,
    INPUT_AND_TARGET,
    NEARLY_PROBABILITY,
    PROBABILITY,
    Argument,
    CoreAxis,
)
from cylos._core.declarations.formula import Formula, Terms, rough_on_halves
from cylos._core.declarations.operator import Declaration, Selection
from cylos._core.declarations.options import finite_non_negative, flag, fraction, optional
from cylos._core.interface import Common
from cylos._core.loss import define_loss
from cylos._core.tracing.primitives import (
    at_least,
    exp_nonpositive,
    log,
    log1p_from_minus_half,
    log1p_to_one,
    log_to_one,
    nan_if_nan,
    over_moderate,
    power_to_one,
    times,
    times_2_to_24,
    where,
)
from cylos._core.tracing.program import Real, Traced

_PROBABILITIES = Argument(bounds=PROBABILITY)


@rough_on_halves
@Formula
def probability_log_loss(input: Traced, target: Traced) -> Terms:
    p, q, t, floor = input, 1 - input, target, 1e-12
    # 1 - p rounds away the digits of a small p, so log(1 - p) would be inaccurate. The lesser of
    # p and 1 - p is always exact, so take both logarithms from it, the other one by log1p.
    is_low = p < 0.5
    lesser = where(is_low, p, q)
    log_lesser, log_greater = at_least(log_to_one(lesser), -100), log1p_from_minus_half(-lesser)
    loss = 0 - where(is_low, 1 - t, t) * log_greater - where(is_low, t, 1 - t) * log_lesser
    # A GPU would read a subnormal float32 p as 0. Times 2^24, even the smallest is a normal number.
    scaled = times_2_to_24(p)
    slope = (scaled - t * 2**24) / at_least(scaled * q, floor * 2**24)
    by_target = where(is_low, log_greater - log_lesser, log_lesser - log_greater)
    curvature = (t * (q * q) + (1 - t) * (p * p)) / ((p * q) * (p * q))
    grads = {"input": slope, "target": nan_if_nan(t, by_target)}
    return Terms(loss, grads, where(p * q < floor, 1 / floor, curvature))


@define_loss(
    Declaration({"input": _PROBABILITIES, "target": _PROBABILITIES, "weight": ELEMENT_WEIGHT})
)
def binary_cross_entropy(
    input: Array, target: Array, *, weight: Array | None = None, **common: Unpack[Common]
) -> Selection:
    """Binary cross-entropy of probabilities.

    ``-t log(p) - (1 - t) log(1 - p)`` for p and t in [0, 1]. As in PyTorch, each log is at
    least -100, and the p (1 - p) that divides the gradient is at least 1e-12.

    Parameters
    ----------
    input, target : array_like
        The probabilities p and t, of one shape.
    weight : array_like, optional
        Multiplies each element's loss, and broadcasts to `input`.
        A mean divides by the number of elements.

    References
    ----------
    PyTorch, `torch.nn.BCELoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> cylos.binary_cross_entropy([0.5, 0.0], [1, 1], reduction="none").round(4)
    array([  0.6931, 100.    ])
    """
    return Selection(probability_log_loss)


def _two_softplus(x: Traced, positive: Real, negative: Real, both: Real) -> Terms:
    """positive * softplus(-x) + negative * softplus(x), where `both` is their sum."""
    # For a large |x|, exp(x) would overflow and 1 - sigmoid(x) would lose all its digits.
    # So build everything from exp(-|x|).
    e = exp_nonpositive(-abs(x))
    # These are the weights of the softplus that grows with |x|, and of the one that tends to 0.
    growing, fading = where(x > 0, negative, positive), where(x > 0, positive, negative)
    slope = over_moderate(growing - fading * e, 1 + e)
    loss = both * log1p_to_one(e) + times(growing, abs(x))
    curvature = over_moderate(both * e, (e + 2) * e + 1)
    return Terms(loss, {"input": where(x > 0, slope, -slope)}, curvature)


def _with_target(terms: Terms, target: Traced, grad: Real) -> Terms:
    return terms._replace(grads={**terms.grads, "target": nan_if_nan(target, grad)})


@Formula
def logistic(input: Traced, target: Traced) -> Terms:
    return _with_target(_two_softplus(input, target, 1 - target, 1), target, 0 - input)


@Formula
def pos_weighted_logistic(
    input: Traced, target: Traced, pos_weight: Real, *, kept: Traced, uniform: Traced
) -> Terms:
    """Label smoothing makes each class's probability q into q * kept + uniform."""
    positive, negative = times(target * kept + uniform, pos_weight), (1 - target) * kept + uniform
    by_target = times(kept, _two_softplus(input, pos_weight, -1, pos_weight - 1).loss)
    terms = _two_softplus(input, positive, negative, positive + negative)
    return _with_target(terms, target, nan_if_nan(input, by_target))


@Formula
def smoothed_logistic(input: Traced, target: Traced, *, kept: Traced, uniform: Traced) -> Terms:
    terms = _two_softplus(input, target * kept + uniform, (1 - target) * kept + uniform, 1)
    return _with_target(terms, target, nan_if_nan(input, times(kept, 0 - input)))


@define_loss(
    Declaration(
        {
            "input": Argument(),
            "target": Argument(bounds=NEARLY_PROBABILITY),
            "weight": ELEMENT_WEIGHT,
            "pos_weight": ELEMENT_WEIGHT,
        },
        {"label_smoothing": fraction},
    )
)
def binary_cross_entropy_with_logits(
    input: Array,
    target: Array,
    *,
    weight: Array | None = None,
    pos_weight: Array | None = None,
    label_smoothing: float = 0.0,
    **common: Unpack[Common],
) -> Selection:
    """Binary cross-entropy of logits.

    ``pos_weight t softplus(-x) + (1 - t) softplus(x)`` for t in [0, 1], give or take 0.01.

    Parameters
    ----------
    input, target : array_like
        Logits x and probabilities t, of one shape.
    weight : array_like, optional
        Multiplies each element's loss, and broadcasts to `input`.
        A mean divides by the number of elements.
    pos_weight : array_like, optional
        Multiplies the positive class's term, and broadcasts to `input`.
    label_smoothing : float
        First moves each target this fraction of the way to 1/2.

    References
    ----------
    PyTorch, `torch.nn.BCEWithLogitsLoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> print(f"{cylos.binary_cross_entropy_with_logits([50.0], [1]):.6e}")
    1.928750e-22
    """
    if pos_weight is None and label_smoothing == 0:
        return Selection(logistic)
    formula = smoothed_logistic if pos_weight is None else pos_weighted_logistic
    return Selection(formula, {"kept": 1 - label_smoothing, "uniform": label_smoothing / 2})


def _focal(x: Traced, t: Traced, alphas: tuple[Real, Real], gamma: Real, squares: bool) -> Terms:
    """alpha_t * miss^gamma * the logistic loss, where miss is the probability of being wrong.

    miss^gamma is the modulating factor. With `squares`, gamma is 2, so a product computes it.
    """
    alpha, log_loss = alphas[0] * t + alphas[1] * (1 - t), logistic(x, t).loss
    e = exp_nonpositive(-abs(x))
    greater = over_moderate(1, 1 + e)
    p, q = where(x > 0, greater, e * greater), where(x > 0, e * greater, greater)
    miss, slope = t * q + (1 - t) * p, (1 - t) * p - t * q
    modulator = miss * miss if squares else power_to_one(miss, gamma)
    # The derivative of miss^gamma has a factor miss^(gamma - 1), which is infinite at 0 for a gamma
    # below 1. So write it as gamma * miss^gamma times that of log(miss), which lies in [-1, 1].
    # Taking half of it lets the 2 join gamma, which saves an instruction for each element.
    half_log_slope = where(miss == 0, 0, (0.5 - t) * (p * q) / miss)
    log_slope = 2 * half_log_slope
    # These are what the product rule adds to the logistic loss's first and second derivatives.
    extra_slope = times(2 * gamma * half_log_slope, log_loss)
    extra_curvature = 2 * gamma * log_slope * slope
    extra_curvature += extra_slope * ((gamma - 1) * log_slope + (q - p))
    terms = Terms(
        nan_if_nan(x, times(alpha, modulator * log_loss)),
        {"input": alpha * modulator * (slope + extra_slope)},
        alpha * modulator * (p * q + extra_curvature),
    )

    # At a large |x|, miss underflows to 0 before the target's gradient does, which would make
    # log(miss) -inf and the ratio NaN. There, miss and the logistic loss are both exp(-|x|) to
    # working precision, so use -|x| and 1.
    log_miss, ratio = where(miss == 0, -abs(x), log(miss)), where(miss == 0, 1, log_loss / miss)
    modulator = modulator if squares else exp_nonpositive(times(gamma, log_miss))
    unweighted = times(gamma * (q - p), ratio) - x
    unmodulated = times(alphas[0] - alphas[1], log_loss) + times(alpha, unweighted)
    # At an infinite x, that sum could be inf - inf. Its terms grow in proportion to |x|, so the sum
    # of their coefficients decides the limit.
    growth = (alphas[0] - alphas[1]) * miss + alpha * (gamma + 1) * (q - p)
    unmodulated = where(abs(x) == math.inf, times(growth, abs(x)), unmodulated)
    return _with_target(terms, t, nan_if_nan(x, times(modulator, unmodulated)))


@rough_on_halves
@Formula
def focal(
    input: Traced, target: Traced, *, positive: Traced, negative: Traced, gamma: Traced
) -> Terms:
    return _focal(input, target, (positive, negative), gamma, squares=False)


@rough_on_halves
@Formula
def squared_focal(
    input: Traced, target: Traced, *, positive: Traced, negative: Traced, gamma: Traced
) -> Terms:
    return _focal(input, target, (positive, negative), 2, squares=True)


@define_loss(
    Declaration(
        {"input": Argument(), "target": _PROBABILITIES},
        {"alpha": optional(fraction), "gamma": finite_non_negative},
    )
)
def sigmoid_focal_loss(
    input: Array,
    target: Array,
    *,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    **common: Unpack[Common],
) -> Selection:
    """The focal loss, which discounts easy samples.

    ``(alpha t + (1 - alpha) (1 - t)) miss^gamma`` times the binary cross-entropy, for t in [0, 1].
    ``miss = t sigmoid(-x) + (1 - t) sigmoid(x)`` is the probability of a wrong prediction.

    Parameters
    ----------
    input, target : array_like
        Logits x and probabilities t, of one shape.
    alpha : float or None
        The positive class's part of the weight, in [0, 1]. None weighs both classes by 1.
    gamma : float
        How strongly easy samples are discounted. 0 gives the logistic loss.

    References
    ----------
    Lin, Goyal, Girshick, He and Dollár, "Focal Loss for Dense Object Detection", 2017.
    https://ar5iv.labs.arxiv.org/html/1708.02002

    torchvision, `sigmoid_focal_loss`.
    https://github.com/pytorch/vision/blob/115a6121/torchvision/ops/focal_loss.py

    Examples
    --------
    >>> cylos.sigmoid_focal_loss([0.0, 2.0], [1, 1], alpha=None, reduction="none").round(4)
    array([0.1733, 0.0018])
    """
    positive, negative = (1.0, 1.0) if alpha is None else (alpha, 1 - alpha)
    options = {"positive": positive, "negative": negative, "gamma": gamma}
    return Selection(squared_focal if gamma == 2 else focal, options)


@Formula
def soft_margin(input: Traced, target: Traced) -> Terms:
    loss, grads, curvature = _two_softplus(nan_if_nan(input, times(target, input)), 1, 0, 1)
    grads = {"input": target * grads["input"], "target": times(grads["input"], input)}
    return Terms(loss, grads, target * target * curvature)


@define_loss(Declaration(INPUT_AND_SIGNS))
def soft_margin_loss(input: Array, target: Array, **common: Unpack[Common]) -> Selection:
    """The logistic loss for targets of 1 and -1.

    ``softplus(-t x)``

    Parameters
    ----------
    input, target : array_like
        Logits x and signs t, of one shape. A t of 0 raises.

    References
    ----------
    PyTorch, `torch.nn.SoftMarginLoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> cylos.soft_margin_loss([-1000.0, 0.0], [1, -1], reduction="none").round(4).tolist()
    [1000.0, 0.6931]
    """
    return Selection(soft_margin)


_OVER_ROWS = INPUT_AND_TARGET | {"weight": ELEMENT_WEIGHT}


@define_loss(Declaration(_OVER_ROWS, core_axis=CoreAxis.LAST, averages_core_axis=True))
def multilabel_soft_margin_loss(
    input: Array, target: Array, *, weight: Array | None = None, **common: Unpack[Common]
) -> Selection:
    """Binary cross-entropy of logits, where a sample is a row.

    The mean over the last axis of ``t softplus(-x) + (1 - t) softplus(x)``.

    Parameters
    ----------
    input, target : array_like
        Logits x and probabilities t, of one shape.
    weight : array_like, optional
        Multiplies each term, and broadcasts to `input`.

    References
    ----------
    PyTorch, `torch.nn.MultiLabelSoftMarginLoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> cylos.multilabel_soft_margin_loss([[0.0, 0.0], [2.0, -2.0]], [[1, 0]] * 2).round(4)
    np.float64(0.41)
    """
    return Selection(logistic)


@Formula
def log_d_trick(input: Traced, target: Traced) -> Terms:
    sign, by_target = target + target - 1, _two_softplus(input, 2, 0, 2).loss
    return _with_target(_two_softplus(input, sign, 0, sign), target, by_target)


@Formula
def unjoined_logistic(input: Traced, target: Traced) -> Terms:
    # The loss is (1 - t) softplus(x) - t x. Writing x as softplus(x) - softplus(-x) gives it the
    # form that _two_softplus computes.
    terms = _two_softplus(input, target, 1 - (target + target), 1 - target)
    return _with_target(terms, target, _two_softplus(input, 1, -2, -1).loss)


@define_loss(
    Declaration(
        _OVER_ROWS,
        {"log_D_trick": flag, "unjoined_lr_loss": flag},
        core_axis=CoreAxis.LAST,
        averages_core_axis=True,
        reduction="none",
    )
)
def sigmoid_cross_entropy_with_logits(
    input: Array,
    target: Array,
    *,
    log_D_trick: bool = False,
    unjoined_lr_loss: bool = False,
    weight: Array | None = None,
    **common: Unpack[Common],
) -> Selection:
    """Caffe2's sigmoid cross-entropy, where a sample is a row.

    The mean over the last axis of ``softplus(x) - t x``; of ``(2 t - 1) softplus(-x)`` with
    `log_D_trick`; or of ``(1 - t) softplus(x) - t x`` with `unjoined_lr_loss`, which wins.
    `reduction` defaults to "none".

    Parameters
    ----------
    input, target : array_like
        Logits x and any real numbers t, of one shape.
    log_D_trick, unjoined_lr_loss : bool
        Choose the terms.
    weight : array_like, optional
        Multiplies each term, and broadcasts to `input`.

    References
    ----------
    Caffe2, `SigmoidCrossEntropyWithLogits`.
    https://github.com/pytorch/pytorch/blob/a34680fc/caffe2/operators/cross_entropy_op.cu

    Examples
    --------
    >>> cylos.sigmoid_cross_entropy_with_logits([[0.0, 0.0], [2.0, -2.0]], [[1, 0]] * 2).round(4)
    array([0.6931, 0.1269])
    """
    if unjoined_lr_loss:
        return Selection(unjoined_logistic)
    return Selection(log_d_trick if log_D_trick else logistic)
