"""Divergences between two softmaxes.

Of the two distributions, the *minor* is the one with the lesser share of the mixture, and the
*major* is the other. As that share tends to 0, the loss divided by it tends to KL(minor || major).
The kernels find each class's two probabilities and `log_ratio`, log(minor / major). These functions
turn them into four terms, which the kernels sum over the classes:

- The class's part of the loss. The usual p log(p / q) has either sign, so its sum cancels when the
  distributions are close. Here it is p log(p / q) - p + q, which has the same sum and is never
  negative.
- A *gradient term* for the minor, and one for the major. The gradient by a distribution's logits
  is term - probability * sum(term).
- The *excess*, minor - major. It would sum to 0 if the two softmaxes' totals were not rounded.
  That error adds a multiple of the sum's square to the loss, which the kernels subtract. It adds
  nothing to the gradients.
"""

from collections.abc import Mapping
from functools import partial
from typing import Unpack

from cylos._core.arrays.conversion import Array
from cylos._core.declarations.arguments import INPUT_AND_TARGET, CoreAxis
from cylos._core.declarations.formula import inlined
from cylos._core.declarations.kernel import Kernel
from cylos._core.declarations.operator import Declaration, Selection, Settings
from cylos._core.declarations.options import finite_positive, fraction, optional, optional_integer
from cylos._core.interface import Common
from cylos._core.loss import define_first_order_loss
from cylos._core.plan import Plan
from cylos._core.tracing.primitives import exp_remainder, times, where
from cylos._core.tracing.program import Real, Traced
from cylos._ops.softmax import adjustment
from cylos.gpu._grid import Launch, Limits, c_type_of
from cylos.gpu._softmax import RowOperator, has_like_target, over_softmax


def _near_term(p: Traced, log_ratio: Traced) -> Traced:
    """p log(p / q) - p + q, for |log(p / q)| <= 1, from a series, since those terms cancel."""
    return p * log_ratio * log_ratio * exp_remainder(-log_ratio)


@inlined
def kl_terms(minor: Traced, major: Traced, log_ratio: Traced) -> tuple[Real, ...]:
    is_near, near = abs(log_ratio) < 1, _near_term(minor, log_ratio)
    grad_term = times(minor, log_ratio)
    excess = where(is_near, grad_term - near, minor - major)
    return where(is_near, near, grad_term - excess), grad_term, -excess, excess


# As one function, the Jensen-Shannon terms would be a chain of dependent operations too long for a
# CPU to overlap with the next class's. So they come in three steps, which the CPU's kernel runs as
# separate loops: mixture_terms, then log1p_delta = log1p(delta), and then jsd_terms.


@inlined
def mixture_terms(
    minor: Traced, major: Traced, log_ratio: Traced, share: Traced, log_share: Traced
) -> tuple[Real, ...]:
    kl, _, _, excess = kl_terms(minor, major, log_ratio)
    # The log of mixture / major would lose its digits when the two are close. So write the mixture
    # as base * (1 + delta), for log1p. The base is the major probability, except where the minor
    # one's part of the mixture dominates: delta could overflow there, so that part is the base.
    dominates = log_ratio > 1 - log_share
    base = where(dominates, share * minor, major)
    delta = where(dominates, (1 - share) * major, share * excess) / where(base == 0, 1, base)
    return kl, excess, delta


@inlined
def jsd_terms(
    minor: Traced,
    major: Traced,
    log_ratio: Traced,
    share: Traced,
    log_share: Traced,
    kl: Traced,
    excess: Traced,
    log1p_delta: Traced,
) -> tuple[Real, ...]:
    dominates = log_ratio > 1 - log_share
    # These are log(minor / mixture) and log(major / mixture).
    log_minor = where(dominates, -log_share, log_ratio) - log1p_delta
    log_major = where(dominates, log_minor - log_ratio, -log1p_delta)
    grad_terms = times(share * minor, log_minor), times((1 - share) * major, log_major)
    near = share * kl - _near_term(major + share * excess, log1p_delta)
    return where(abs(log_ratio) < 1, near, grad_terms[0] + grad_terms[1]), *grad_terms, excess


def _on_gpu(
    row: str, of_halves: tuple[str, int] | None, plan: Plan, limits: Limits
) -> list[Launch]:
    """`of_halves` is the row that half logits take in place of `row`, and its number of stages."""
    student, files, stages = plan.operands["input"], ["ops/distillation"], 2
    # Shared memory holds both rows in one type. If their dtypes differ, the student's might round
    # the teacher's logits, so use the computing type.
    element = c_type_of(plan, student if has_like_target(plan) else None)
    # A linear head of halves has float32 logits, which are no more exact than their factors.
    grad = plan.operands.get("input_grad")
    is_head_of_halves = grad is not None and grad.dtype.itemsize < student.dtype.itemsize
    if of_halves and (element not in ("float", "double") or is_head_of_halves):
        row, stages = of_halves
        files.append("ops/half_distillation")
    operator = RowOperator(
        tuple(files),
        row,
        has_output=plan.has_derivatives,
        is_light=False,
        stages=stages,
        inlined=("kl_terms", "mixture_terms", "jsd_terms"),
        element=element,
        keeps_target=True,
    )
    return over_softmax(plan, limits, operator)


# A lopsided mixture's loss is as small as its lesser share. The GPU's formula for halves would
# swamp that with its absolute error, so it has a kernel of its own.
_LOPSIDED = 1 / 32
_KL, _JSD, _LOPSIDED_JSD = (
    Kernel(
        name,
        cpu="distillation.run_distillation",
        gpu=partial(_on_gpu, *rows),
        reads=[*INPUT_AND_TARGET, "linear_bias", "teacher_bias"],
        writes=["input_grad", "target_grad", "grad_unit"],
        options=["temperature", "beta", *adjustment(None), *adjustment(None, prefix="teacher_")],
    )
    for name, rows in {
        "kl_distillation": ("DistillationRow<false>", ("HalfKlRow", 1)),
        "jsd_distillation": ("DistillationRow<true>", ("HalfJsdRow", 2)),
        "lopsided_jsd_distillation": ("DistillationRow<true>", None),
    }.items()
)


@define_first_order_loss(
    Declaration(
        INPUT_AND_TARGET,
        {"temperature": finite_positive, "beta": fraction, "axis": optional_integer}
        | dict.fromkeys(["softcap", "teacher_softcap"], optional(finite_positive)),
        core_axis=CoreAxis.CHOSEN,
    )
)
def distillation_loss(
    input: Array,
    target: Array,
    *,
    temperature: float = 1.0,
    beta: float = 0.0,
    axis: int | None = None,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    **common: Unpack[Common],
) -> Selection:
    """Divergence of a student's softmax from a teacher's.

    ``beta KL(T, M) + (1 - beta) KL(S, M)`` for the softmaxes S and T at that temperature, and
    ``M = beta T + (1 - beta) S``. It is ``KL(T, S)`` at beta 0, and ``KL(S, T)`` at 1.

    Parameters
    ----------
    input, target : array_like
        The student's logits and the teacher's, of one shape. A class at -inf in both adds 0.
    temperature : float
        Divides both. The loss is not multiplied by its square.
    beta : float
        0 for the forward KL divergence, 1 for the reverse, and between them the teacher's share
        in a generalised Jensen-Shannon divergence.
    axis : int, optional
        The class axis. It defaults to the last for up to two axes, and is required beyond.
    softcap, teacher_softcap : float, optional
        The caps on the student's logits and on the teacher's, as in `cross_entropy`. They come
        before the temperature.

    References
    ----------
    Hinton, Vinyals and Dean, "Distilling the Knowledge in a Neural Network", 2014.
    http://research.google.com/pubs/pub44873.html

    TRL, "Generalized Knowledge Distillation Trainer".
    https://huggingface.co/docs/trl/gkd_trainer

    Examples
    --------
    >>> value, grad = cylos.distillation_loss.value_and_grad([0.0, 0.0], [0.0, -np.inf])
    >>> round(value, 4), grad.tolist()
    (np.float64(0.6931), [-0.5, 0.5])
    """
    adjusted_by = adjustment(softcap) | adjustment(teacher_softcap, prefix="teacher_")
    return select_divergence(temperature, beta, axis, adjusted_by)


def select_divergence(
    temperature: float, beta: float, axis: int | None, adjusted_by: Mapping[str, float]
) -> Selection:
    share = min(beta, 1 - beta)
    kernel = _KL if share == 0 else _LOPSIDED_JSD if share < _LOPSIDED else _JSD
    options = {"temperature": temperature, "beta": beta, **adjusted_by}
    return Selection(kernel, options, Settings(axis))
