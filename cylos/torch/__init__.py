"""cylos's losses for PyTorch: drop-ins for those of `torch.nn.functional` and `torch.nn`."""

from importlib.util import find_spec as _find_spec

if _find_spec("torch") is None:
    raise ImportError("cylos.torch needs PyTorch: install cylos[torch]")

from cylos.torch._functional import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    mse_loss,
    multilabel_margin_loss,
    sigmoid_cross_entropy_with_logits,
    smooth_l1_loss,
)
from cylos.torch._modules import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    MSELoss,
    MultiLabelMarginLoss,
    SigmoidCrossEntropyWithLogitsLoss,
    SmoothL1Loss,
)

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "HuberLoss",
    "MSELoss",
    "MultiLabelMarginLoss",
    "SigmoidCrossEntropyWithLogitsLoss",
    "SmoothL1Loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "huber_loss",
    "mse_loss",
    "multilabel_margin_loss",
    "sigmoid_cross_entropy_with_logits",
    "smooth_l1_loss",
]
