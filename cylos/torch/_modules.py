# mypy: allow-subclassing-any
"""The losses as modules. Those with a namesake in `torch.nn` extend it, and take its options."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Unpack

from torch import Tensor, fx, nn

from cylos.torch import _backports, _functional
from cylos.torch._arguments import Common

_FOLDED_INTO_REDUCTION = ("size_average", "reduce")


def _call(
    name: str, tensors: tuple[Tensor, ...], options: dict[str, Any], common: Common
) -> Tensor:
    loss: Tensor = getattr(_functional, name)(*tensors, **options, **common)
    return loss


fx.wrap("_call")  # a symbolic trace of the module itself cannot unpack its keywords


class _Loss(nn.Module):
    """Calls a function with the options that the constructor keeps, and no other attributes."""

    _function: ClassVar[Callable[..., Tensor]]
    _options: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None, **rest: Any) -> None:
        super().__init_subclass__(**rest)
        if function is not None:
            cls._function = staticmethod(function)
            constructors = [vars(c)["__init__"] for c in cls.__mro__ if "__init__" in vars(c)]
            taken = {p for init in constructors for p in inspect.signature(init).parameters}
            kept = taken.difference(_FOLDED_INTO_REDUCTION)
            cls._options = tuple(p for p in inspect.signature(function).parameters if p in kept)
            cls.__doc__ = function.__doc__

    def forward(self, input: Tensor, target: Tensor, **common: Unpack[Common]) -> Tensor:
        return self._evaluate((input, target), common)

    def _evaluate(self, tensors: tuple[Tensor, ...], common: Common, **options: Any) -> Tensor:
        options |= {name: getattr(self, name) for name in type(self)._options}
        return _call(type(self)._function.__name__, tensors, options, common)


class MSELoss(_Loss, nn.MSELoss, function=_functional.mse_loss):
    pass


class L1Loss(_Loss, nn.L1Loss, function=_functional.l1_loss):
    pass


class HuberLoss(_Loss, nn.HuberLoss, function=_functional.huber_loss):
    pass


class SmoothL1Loss(_Loss, nn.SmoothL1Loss, function=_functional.smooth_l1_loss):
    pass


class PoissonNLLLoss(_Loss, nn.PoissonNLLLoss, function=_functional.poisson_nll_loss):
    pass


class KLDivLoss(_Loss, nn.KLDivLoss, function=_functional.kl_div):
    pass


class BCELoss(_Loss, nn.BCELoss, function=_functional.binary_cross_entropy):
    pass


class SoftMarginLoss(_Loss, nn.SoftMarginLoss, function=_functional.soft_margin_loss):
    pass


class HingeEmbeddingLoss(_Loss, nn.HingeEmbeddingLoss, function=_functional.hinge_embedding_loss):
    pass


class MultiLabelSoftMarginLoss(
    _Loss, nn.MultiLabelSoftMarginLoss, function=_functional.multilabel_soft_margin_loss
):
    pass


class MultiLabelMarginLoss(
    _Loss, nn.MultiLabelMarginLoss, function=_functional.multilabel_margin_loss
):
    pass


class MultiMarginLoss(_Loss, nn.MultiMarginLoss, function=_functional.multi_margin_loss):
    pass


class BCEWithLogitsLoss(
    _Loss, nn.BCEWithLogitsLoss, function=_functional.binary_cross_entropy_with_logits
):
    def __init__(self, *args: Any, label_smoothing: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.label_smoothing = label_smoothing


class NLLLoss(_Loss, nn.NLLLoss, function=_functional.nll_loss):
    def __init__(self, *args: Any, axis: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.axis = axis


class CrossEntropyLoss(_Loss, nn.CrossEntropyLoss, function=_functional.cross_entropy):
    def __init__(
        self,
        *args: Any,
        axis: int | None = None,
        z_loss: float = 0.0,
        softcap: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.axis, self.z_loss, self.softcap = axis, z_loss, softcap


class LinearCrossEntropyLoss(
    _Loss, _backports.LinearCrossEntropyLoss, function=_functional.linear_cross_entropy
):
    def __init__(
        self, *args: Any, z_loss: float = 0.0, softcap: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.z_loss, self.softcap = z_loss, softcap

    def forward(self, input: Tensor, target: Tensor, **common: Unpack[Common]) -> Tensor:
        layer, logits = self.linear, (self.num_classes, *self.out_features)
        weight = layer.weight.reshape(*logits, layer.in_features)
        bias = None if layer.bias is None else layer.bias.reshape(logits)
        return self._evaluate((input, weight, target), common, linear_bias=bias)


class LogCoshLoss(_Loss, function=_functional.log_cosh_loss):
    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction


class PinballLoss(_Loss, function=_functional.pinball_loss):
    def __init__(self, *, quantile: float = 0.5, reduction: str = "mean") -> None:
        super().__init__()
        self.quantile, self.reduction = quantile, reduction


class TweedieLoss(_Loss, function=_functional.tweedie_loss):
    def __init__(self, *, power: float = 1.5, reduction: str = "mean") -> None:
        super().__init__()
        self.power, self.reduction = power, reduction


class SigmoidFocalLoss(_Loss, function=_functional.sigmoid_focal_loss):
    def __init__(
        self, *, alpha: float | None = 0.25, gamma: float = 2.0, reduction: str = "mean"
    ) -> None:
        super().__init__()
        self.alpha, self.gamma, self.reduction = alpha, gamma, reduction


class SigmoidCrossEntropyWithLogitsLoss(
    _Loss, function=_functional.sigmoid_cross_entropy_with_logits
):
    def __init__(
        self,
        *,
        log_D_trick: bool = False,
        unjoined_lr_loss: bool = False,
        weight: Tensor | None = None,
        reduction: str = "none",
    ) -> None:
        super().__init__()
        self.log_D_trick, self.unjoined_lr_loss = log_D_trick, unjoined_lr_loss
        self.register_buffer("weight", weight)
        self.reduction = reduction
