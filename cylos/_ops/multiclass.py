"""Losses of rows of scores that each choose one class of many."""

from collections.abc import Mapping
from functools import partial
from typing import Unpack

from cylos._core.arrays.conversion import Array
from cylos._core.declarations.arguments import (
    CLASS_WEIGHT,
    NEARLY_PROBABILITY,
    Argument,
    CoreAxis,
    Extent,
)
from cylos._core.declarations.formula import inlined
from cylos._core.declarations.kernel import Kernel
from cylos._core.declarations.operator import Check, Declaration, Selection, Settings
from cylos._core.declarations.options import (
    finite,
    finite_non_negative,
    finite_positive,
    fraction,
    optional,
    optional_integer,
    whole_number,
)
from cylos._core.interface import Common
from cylos._core.loss import define_first_order_loss, define_loss
from cylos._core.plan import Plan
from cylos._core.tracing.primitives import (
    exp_nonpositive,
    exp_remainder,
    power_to_one,
    times,
    where,
)
from cylos._core.tracing.program import Real, Traced
from cylos._ops.softmax import adjustment, entropy_on_gpu
from cylos.gpu._drivers import by_rows, row_kernel, share_rows
from cylos.gpu._grid import Launch, Limits, distribute

_OF_IDS = {
    "input": Argument(),
    "target": Argument(Extent.IDS, differentiable=False),
    "weight": CLASS_WEIGHT,
}
_CLASS_OPTIONS: dict[str, Check] = {"axis": optional_integer, "ignore_index": optional_integer}
_ADJUSTMENTS: dict[str, Check] = {
    "label_smoothing": fraction,
    "z_loss": finite_non_negative,
    "softcap": optional(finite_positive),
}

_READ = [*_OF_IDS, "vector", "linear_bias"]

# The plain loss is declared apart from the one with options, so that a GPU can run a kernel that
# has no code for those, and needs fewer registers.
_ENTROPY = Kernel(
    "cross_entropy_of_ids",
    cpu="cross_entropy.run_cross_entropy_of_ids",
    gpu=partial(entropy_on_gpu, "IDS"),
    reads=_READ,
    writes=["input_grad", "hessian", "grad_unit"],
)
# A cap has a kernel of its own, since on a GPU it needs more registers.
_ADJUSTED_ENTROPY, _CAPPED_ENTROPY = (
    Kernel(
        name,
        cpu="cross_entropy.run_cross_entropy_of_ids",
        gpu=partial(entropy_on_gpu, "ADJUSTED_IDS", is_capped=is_capped),
        reads=_READ,
        writes=["input_grad", "hessian", "grad_unit"],
        options=[*_ADJUSTMENTS, "logit_scale"],
    )
    for name, is_capped in [
        ("adjusted_cross_entropy_of_ids", False),
        ("capped_cross_entropy_of_ids", True),
    ]
)
_SOFT_ENTROPY = Kernel(
    "cross_entropy_of_probabilities",
    cpu="cross_entropy.run_cross_entropy_of_probabilities",
    gpu=partial(entropy_on_gpu, "PROBABILITIES"),
    reads=_READ,
    writes=["input_grad", "target_grad", "hessian", "grad_unit"],
    options=[*_ADJUSTMENTS, "logit_scale"],
)


@define_loss(
    Declaration(
        _OF_IDS | {"target": Argument(Extent.IDS_OR_PROBABILITIES, NEARLY_PROBABILITY)},
        _CLASS_OPTIONS | _ADJUSTMENTS,
        core_axis=CoreAxis.CHOSEN,
        mean_divides_by_weight=True,
    )
)
def cross_entropy(
    input: Array,
    target: Array,
    *,
    axis: int | None = None,
    weight: Array | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    **common: Unpack[Common],
) -> Selection:
    """Softmax cross-entropy.

    ``-sum(weight q log_softmax(x)) + z_loss logsumexp(x)^2`` over the classes, for class ids or
    probabilities q. `softcap` first replaces x by ``softcap tanh(x / softcap)``.

    Parameters
    ----------
    input : array_like
        The logits x.
    target : array_like
        Probabilities, of `input`'s shape, or class ids, which lack the class axis.
    axis : int, optional
        The class axis. It defaults to the last for up to two axes, and is required beyond.
    weight : array_like, optional
        One weight for each class. A mean over class ids divides by the labels' summed
        weights, and one over probabilities by the number of samples.
    ignore_index : int or None
        Samples with this class id are masked.
    label_smoothing : float
        Mixes this much of the uniform distribution into q.
    z_loss : float
        Keeps logsumexp(x) near 0. Class weights do not scale its term.
    softcap : float, optional
        The bound on the logits. A logit of -inf is not capped, so its class stays masked.

    References
    ----------
    PyTorch, `torch.nn.CrossEntropyLoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> value, grad = cylos.cross_entropy.value_and_grad([[0.0, 0.0], [3.0, 1.0]], [1, -100])
    >>> round(value, 4), grad.tolist()
    (np.float64(0.6931), [[0.5, -0.5], [0.0, 0.0]])
    """
    return select_entropy(axis, ignore_index, label_smoothing, z_loss, adjustment(softcap))


def select_entropy(
    axis: int | None,
    ignore_index: int | None,
    label_smoothing: float,
    z_loss: float,
    adjusted_by: Mapping[str, float],
) -> Selection:
    options = {"label_smoothing": label_smoothing, "z_loss": z_loss, **adjusted_by}
    kernel = _ADJUSTED_ENTROPY if any(options.values()) else _ENTROPY
    if options["softcap"]:
        kernel = _CAPPED_ENTROPY
    return Selection(kernel, options, Settings(axis, ignore_index, (), _SOFT_ENTROPY))


@inlined
def focal_factors(log_loss: Traced, gamma: Traced) -> tuple[Real, ...]:
    """Return what the focal loss multiplies `log_loss`, -log(p), and its gradient by.

    The first is the modulating factor, (1 - p)^gamma. The product rule adds a term to the second.
    """
    p = exp_nonpositive(-log_loss)
    # 1 - p would cancel where p is near 1, so there it comes from the series of 1 - exp(-log_loss).
    miss = where(log_loss < 1, log_loss - log_loss * log_loss * exp_remainder(-log_loss), 1 - p)
    modulator = where(gamma == 2, miss * miss, power_to_one(miss, gamma))
    return modulator, modulator + gamma * modulator * where(miss == 0, 1, times(p, log_loss) / miss)


_FOCAL = Kernel(
    "focal_cross_entropy",
    cpu="cross_entropy.run_cross_entropy_of_ids",
    gpu=partial(entropy_on_gpu, "FOCAL"),
    reads=_OF_IDS,
    writes=["input_grad"],
    options=["gamma"],
)


@define_first_order_loss(
    Declaration(
        _OF_IDS,
        {"gamma": finite_non_negative} | _CLASS_OPTIONS,
        core_axis=CoreAxis.CHOSEN,
        mean_divides_by_weight=True,
    )
)
def softmax_focal_loss(
    input: Array,
    target: Array,
    *,
    gamma: float = 2.0,
    axis: int | None = None,
    weight: Array | None = None,
    ignore_index: int | None = -100,
    **common: Unpack[Common],
) -> Selection:
    """The focal loss of a softmax, which discounts easy samples.

    ``-weight[t] (1 - p[t])^gamma log(p[t])`` for p = softmax(x).

    Parameters
    ----------
    input, target : array_like
        The logits x, and class ids t, which lack the class axis.
    gamma : float
        How strongly easy samples are discounted. 0 gives `cross_entropy`.
    axis : int, optional
        The class axis. It defaults to the last for up to two axes, and is required beyond.
    weight : array_like, optional
        One weight for each class. A mean divides by the labels' summed weights.
    ignore_index : int or None
        Samples with this class id are masked.

    References
    ----------
    Lin, Goyal, Girshick, He and Dollár, "Focal Loss for Dense Object Detection", 2017.
    https://ar5iv.labs.arxiv.org/html/1708.02002

    Examples
    --------
    >>> cylos.softmax_focal_loss([[0.0, 0.0], [0.0, 2.0]], [1, 1], reduction="none").round(4)
    array([0.1733, 0.0018])
    """
    return Selection(_FOCAL if gamma else _ENTROPY, {"gamma": gamma}, Settings(axis, ignore_index))


def _nll_on_gpu(plan: Plan, limits: Limits) -> list[Launch]:
    kernel = row_kernel(plan, ("ops/nll",), "nll(job)")
    if plan.has_derivatives:
        return share_rows(plan, limits, kernel, reads_input=False)
    # The value needs only the label's score, which one thread can read.
    return [distribute(plan, kernel, 1, limits.block, limits)]


_NLL = Kernel("nll", cpu="nll.run_nll", gpu=_nll_on_gpu, reads=_OF_IDS, writes=["input_grad"])


@define_first_order_loss(
    Declaration(_OF_IDS, _CLASS_OPTIONS, core_axis=CoreAxis.CHOSEN, mean_divides_by_weight=True)
)
def nll_loss(
    input: Array,
    target: Array,
    *,
    axis: int | None = None,
    weight: Array | None = None,
    ignore_index: int | None = -100,
    **common: Unpack[Common],
) -> Selection:
    """Negative log-likelihood of log-probabilities.

    ``-weight[t] x[t]``

    Parameters
    ----------
    input, target : array_like
        Log-probabilities x, and class ids t, which lack the class axis.
    axis : int, optional
        The class axis. It defaults to the last for up to two axes, and is required beyond.
    weight : array_like, optional
        One weight for each class. A mean divides by the labels' summed weights.
    ignore_index : int or None
        Samples with this class id are masked.

    References
    ----------
    PyTorch, `torch.nn.NLLLoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> cylos.nll_loss([[-0.5, -1.0], [-2.0, -0.25]], [0, 1])
    np.float64(0.375)
    """
    return Selection(_NLL, {}, Settings(axis, ignore_index))


_MARGIN = Kernel(
    "multi_margin",
    cpu="multi_margin.run_multi_margin",
    gpu=by_rows("multi_margin"),
    reads=_OF_IDS,
    writes=["input_grad"],
    options=["margin", "power"],
)


@define_first_order_loss(
    Declaration(
        _OF_IDS,
        {"p": whole_number, "margin": finite},
        core_axis=CoreAxis.LAST,
        is_at_most_2d=True,
        averages_core_axis=True,
    )
)
def multi_margin_loss(
    input: Array,
    target: Array,
    *,
    p: int = 1,
    margin: float = 1.0,
    weight: Array | None = None,
    **common: Unpack[Common],
) -> Selection:
    """Multi-class hinge loss.

    ``weight[t] sum(max(0, margin - x[t] + x[i])^p) / C`` over i != t, for x of shape (), (C,)
    or (N, C).

    Parameters
    ----------
    input, target : array_like
        Scores x, and each row's class id t.
    p : int
        1 or 2.
    margin : float
        Another class costs nothing once its score is this far below the label's.
    weight : array_like, optional
        One weight for each class. A mean divides by the number of samples.

    References
    ----------
    PyTorch, `torch.nn.MultiMarginLoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> cylos.multi_margin_loss([[0.5, 2.0, 0.0, 1.0]], [3])
    np.float64(0.625)
    """
    if p not in (1, 2):
        raise ValueError(f"p is {p}, expected 1 or 2")
    return Selection(_MARGIN, {"margin": margin, "power": p})
