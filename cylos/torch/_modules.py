# mypy: allow-subclassing-any
"""The losses as modules. Each extends its namesake in `torch.nn`, and inherits its options."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Unpack

from torch import Tensor, nn

from cylos.torch import _functional
from cylos.torch._routing import Common


class _Loss(nn.Module):
    """Calls a function with those of the module's attributes that are named as its options."""

    _function: ClassVar[Callable[..., Tensor]]
    _options: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None, **rest: Any) -> None:
        super().__init_subclass__(**rest)
        if function is not None:
            cls._function = staticmethod(function)
            cls._options = tuple(inspect.signature(function).parameters)[2:-1]
            cls.__doc__ = function.__doc__

    def forward(self, input: Tensor, target: Tensor, **common: Unpack[Common]) -> Tensor:
        options = {name: getattr(self, name) for name in self._options if hasattr(self, name)}
        return type(self)._function(input, target, **options, **common)


class MSELoss(_Loss, nn.MSELoss, function=_functional.mse_loss):
    pass


class HuberLoss(_Loss, nn.HuberLoss, function=_functional.huber_loss):
    pass


class SmoothL1Loss(_Loss, nn.SmoothL1Loss, function=_functional.smooth_l1_loss):
    pass


class BCELoss(_Loss, nn.BCELoss, function=_functional.binary_cross_entropy):
    pass


class BCEWithLogitsLoss(
    _Loss, nn.BCEWithLogitsLoss, function=_functional.binary_cross_entropy_with_logits
):
    pass


class MultiLabelMarginLoss(
    _Loss, nn.MultiLabelMarginLoss, function=_functional.multilabel_margin_loss
):
    pass


class CrossEntropyLoss(_Loss, nn.CrossEntropyLoss, function=_functional.cross_entropy):
    def __init__(self, *args: Any, axis: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.axis = axis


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
