"""Operators of a linear layer's logits."""

from typing import Unpack

from cylos._core.arrays.conversion import Array
from cylos._core.declarations.operator import Selection
from cylos._core.interface import Common
from cylos._ops.distillation import distillation_loss, select_divergence
from cylos._ops.head.layers import LAYER, TEACHER
from cylos._ops.head.wrapper import over_linear_head, within
from cylos._ops.multiclass import cross_entropy, select_entropy
from cylos._ops.softmax import adjustment
from cylos._ops.token_statistics import TokenKeywords, select_statistics, token_statistics


@over_linear_head(cross_entropy, input=LAYER)
def linear_cross_entropy(
    input: Array,
    linear_weight: Array,
    target: Array,
    *,
    linear_bias: Array | None = None,
    weight: Array | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    max_memory: int | None = None,
    **common: Unpack[Common],
) -> Selection:
    """Cross-entropy of a linear layer's logits, which are made a chunk of rows at a time.

    ``cross_entropy((input @ linear_weight.T + linear_bias) * logit_scale, target)``. The logits of
    masked samples are not computed.

    Parameters
    ----------
    input, linear_weight : array_like
        Of shapes (..., H) and (C, H).
    target : array_like
        Class ids of shape (...), or probabilities of shape (..., C).
    linear_bias : array_like, optional
        Of shape (C,). Its gradient is None if it is absent.
    weight, ignore_index, label_smoothing, z_loss, softcap
        As for `cross_entropy`.
    logit_scale : float
        A positive number, which multiplies the logits after the bias and before the cap.
    max_memory : int, optional
        The most bytes for a chunk's logits and their gradient. The default is at most 1 GiB, or
        the size of the weight's gradient in float32 if that is wanted and is larger.

    References
    ----------
    Hsu et al., "Liger-Kernel: Efficient Triton Kernels for LLM Training", 2025.
    https://openreview.net/forum?id=36SjAIT42G

    PyTorch, `torch.nn.CrossEntropyLoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> hidden, head = [[1.0, 2.0], [3.0, 4.0]], [[1.0, 0.0], [-1.0, 1.0]]
    >>> value, grads = cylos.linear_cross_entropy.value_and_grad(hidden, head, [1, -100])
    >>> round(value, 4), grads[0].tolist(), grads[1].tolist(), grads[2]
    (np.float64(0.6931), [[1.0, -0.5], [0.0, 0.0]], [[0.5, 1.0], [-0.5, -1.0]], None)
    """
    adjusted_by = adjustment(softcap, logit_scale)
    selection = select_entropy(-1, ignore_index, label_smoothing, z_loss, adjusted_by)
    return within(max_memory, selection)


@over_linear_head(distillation_loss, input=LAYER, target=TEACHER)
def linear_distillation_loss(
    input: Array,
    linear_weight: Array,
    teacher_input: Array,
    teacher_weight: Array,
    *,
    linear_bias: Array | None = None,
    teacher_bias: Array | None = None,
    temperature: float = 1.0,
    beta: float = 0.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    max_memory: int | None = None,
    **common: Unpack[Common],
) -> Selection:
    """`distillation_loss` of two linear layers' logits, which are made a chunk of rows at a time.

    ``distillation_loss((input @ linear_weight.T + linear_bias) * logit_scale, teacher_logits)``.
    The logits of masked samples are not computed.

    Parameters
    ----------
    input, linear_weight : array_like
        The student's, of shapes (..., H) and (C, H).
    teacher_input, teacher_weight : array_like
        The teacher's, of shapes (..., K) and (C, K).
    linear_bias, teacher_bias : array_like, optional
        Of shape (C,). The gradient of one that is absent is None.
    temperature, beta, softcap, teacher_softcap
        As for `distillation_loss`.
    logit_scale, teacher_logit_scale, max_memory
        As for `linear_cross_entropy`. `max_memory` is for both layers' logits together, and its
        default is the sum of each one's.

    References
    ----------
    Liger-Kernel, `LigerFusedLinearJSDLoss`.
    https://github.com/linkedin/Liger-Kernel/blob/0022e3b4/src/liger_kernel/chunked_loss/jsd_loss.py

    TRL, "Generalized Knowledge Distillation Trainer".
    https://huggingface.co/docs/trl/gkd_trainer

    Examples
    --------
    >>> student, teacher = ([[1.0, 2.0]], [[1.0, 0.0], [-1.0, 1.0]]), ([[1.0]], [[0.0], [-np.inf]])
    >>> value, grad = cylos.linear_distillation_loss.value_and_grad(*student, *teacher, wrt="input")
    >>> round(value, 4), grad.tolist()
    (np.float64(0.6931), [[-1.0, 0.5]])
    """
    adjusted_by = adjustment(softcap, logit_scale)
    adjusted_by |= adjustment(teacher_softcap, teacher_logit_scale, "teacher_")
    return within(max_memory, select_divergence(temperature, beta, -1, adjusted_by))


@over_linear_head(token_statistics, input=LAYER)
def linear_token_statistics(
    input: Array,
    linear_weight: Array,
    target: Array,
    *,
    linear_bias: Array | None = None,
    temperature: float = 1.0,
    ignore_index: int | None = -100,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    max_memory: int | None = None,
    **common: Unpack[TokenKeywords],
) -> Selection:
    """Return `token_statistics` of a linear layer's logits, made a chunk of rows at a time.

    The logits are ``(input @ linear_weight.T + linear_bias) * logit_scale``, and those of ignored
    rows are not computed. The backward pass computes them again, but for rows whose gradients are
    all 0.

    Parameters
    ----------
    input, linear_weight : array_like
        Of shapes (..., H) and (C, H).
    target : array_like
        Class ids, of shape (...), or (..., K) for several in each row.
    linear_bias : array_like, optional
        Of shape (C,).
    temperature, ignore_index, softcap
        As for `token_statistics`.
    logit_scale, max_memory
        As for `linear_cross_entropy`.

    Returns
    -------
    TokenStatistics
        As for `token_statistics`.

    References
    ----------
    verl, `FusedLinearForPPO`, which finds the log-probability and the entropy a chunk at a time.
    https://github.com/volcengine/verl/blob/0a1b97a1/verl/utils/experimental/torch_functional.py

    Examples
    --------
    >>> hidden, head = [[1.0, 2.0], [3.0, 4.0]], [[1.0, 0.0], [-1.0, 1.0]]
    >>> cylos.linear_token_statistics(hidden, head, [1, -100]).log_prob.round(4)
    array([-0.6931,  0.    ])
    >>> cylos.linear_token_statistics.grad(hidden[0], head, 1, grad_log_prob=1.0, wrt="input")
    array([-1. ,  0.5])
    """
    adjusted_by = adjustment(softcap, logit_scale)
    return within(max_memory, select_statistics(temperature, -1, ignore_index, adjusted_by))
