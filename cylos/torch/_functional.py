"""The losses, with the signatures of `torch.nn.functional` and then cylos's own keywords."""

import warnings
from typing import Unpack

from torch import Tensor

from cylos.torch._routing import Common, evaluate


def _resolved(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """Return the reduction, which either of PyTorch's two deprecated flags overrides."""
    if size_average is None and reduce is None:
        return reduction
    reduction = "mean" if size_average is None or size_average else "sum"
    reduction = reduction if reduce is None or reduce else "none"
    warnings.warn(f"size_average and reduce are deprecated: pass {reduction=}", stacklevel=3)
    return reduction


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """Squared error."""
    reduction = _resolved(size_average, reduce, reduction)
    return evaluate("mse_loss", input, target, common, reduction=reduction, weight=weight)


def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """Squared error within `delta` of the target, and linear beyond."""
    return evaluate(
        "huber_loss", input, target, common, reduction=reduction, delta=delta, weight=weight
    )


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
    **common: Unpack[Common],
) -> Tensor:
    """Huber loss with a delta of `beta`, divided by `beta`."""
    reduction = _resolved(size_average, reduce, reduction)
    return evaluate("smooth_l1_loss", input, target, common, reduction=reduction, beta=beta)


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    **common: Unpack[Common],
) -> Tensor:
    """Binary cross-entropy of probabilities."""
    reduction = _resolved(size_average, reduce, reduction)
    return evaluate(
        "binary_cross_entropy", input, target, common, weight=weight, reduction=reduction
    )


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """Binary cross-entropy of logits."""
    reduction = _resolved(size_average, reduce, reduction)
    return evaluate(
        "binary_cross_entropy_with_logits",
        input,
        target,
        common,
        weight=weight,
        reduction=reduction,
        pos_weight=pos_weight,
    )


def sigmoid_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    *,
    log_D_trick: bool = False,
    unjoined_lr_loss: bool = False,
    weight: Tensor | None = None,
    reduction: str = "none",
    **common: Unpack[Common],
) -> Tensor:
    """Caffe2's sigmoid cross-entropy, averaged over the last axis."""
    return evaluate(
        "sigmoid_cross_entropy_with_logits",
        input,
        target,
        common,
        log_D_trick=log_D_trick,
        unjoined_lr_loss=unjoined_lr_loss,
        weight=weight,
        reduction=reduction,
    )


def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    **common: Unpack[Common],
) -> Tensor:
    """Hinge loss of each listed class against each unlisted one."""
    reduction = _resolved(size_average, reduce, reduction)
    return evaluate("multilabel_margin_loss", input, target, common, reduction=reduction)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int | None = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    axis: int | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """Softmax cross-entropy of logits, whose classes are on axis 1 unless `axis` is given."""
    reduction = _resolved(size_average, reduce, reduction)
    return evaluate(
        "cross_entropy",
        input,
        target,
        common,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        axis=axis,
    )
