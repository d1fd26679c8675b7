"""The sum of each row's log-probabilities, which label smoothing needs, from a linear layer."""

from typing import Any

import torch
from torch import Tensor

from cylos.torch._routing import evaluate


def summed_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    logsumexp: Tensor,
    *,
    linear_bias: Tensor | None,
    logit_scale: float,
    softcap: float | None,
    max_memory: int | None,
) -> Tensor:
    """Without a cap, the sum of a row's logits is the logit of the summed weight."""
    classes, wide = linear_weight.shape[0], logsumexp.dtype
    if softcap is None:
        total = (input.to(wide) * linear_weight.sum(0, dtype=wide)).sum(-1)
        if linear_bias is not None:
            total = total + linear_bias.sum(dtype=wide)
        return total * logit_scale - classes * logsumexp
    # With nothing but smoothing, the loss is the mean of the negated log-probabilities.
    options: dict[str, Any] = {"label_smoothing": 1.0, "reduction": "none", "softcap": softcap}
    options |= {"linear_bias": linear_bias, "logit_scale": logit_scale, "max_memory": max_memory}
    ids = torch.zeros_like(logsumexp, dtype=torch.int64)
    common: Any = {"dtype": wide, "check": False}
    return -classes * evaluate("linear_cross_entropy", common, input, linear_weight, ids, **options)
