"""Logits as a formula of a linear layer's tensors, in the terms of cylos's linear losses."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Form(NamedTuple):
    """``(input @ weight.T + bias) * scale``, capped as by `softcap` if there is a `cap`.

    A `sign` of 1 stands for the log-softmax of that, and -1 for its negative. `axis` is where the
    classes are, counted from the end. `input` has its features last wherever that is.
    """

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    cap: float | None = None
    sign: int = 0
    axis: int = -1

    def but(self, **changes: Any) -> "Form":
        """This is `_replace`, whose results PyTorch 2.11's compiler rebuilds wrongly."""
        return Form(**{**dict(zip(self._fields, self, strict=True)), **changes})

    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.input, self.weight, self.bias

    def learned(self) -> list[Tensor]:
        return [each for each in self.tensors() if each is not None and each.requires_grad]

    def options(self) -> tuple[float, float | None, int, int]:
        return self.scale, self.cap, self.sign, self.axis

    def keywords(self) -> dict[str, Any]:
        return {"linear_bias": self.bias, "logit_scale": self.scale, "softcap": self.cap}

    def is_linear(self) -> bool:
        return self.cap is None and self.sign == 0

    def detached(self) -> "Form":
        bias = None if self.bias is None else self.bias.detach()
        return self.but(input=self.input.detach(), weight=self.weight.detach(), bias=bias)

    def emptied(self) -> "Form":
        """Return one of the same shapes that holds no memory, for logits that exist."""
        input, weight = (each.detach().new_zeros(()).expand(each.shape) for each in self[:2])
        return self.but(input=input, weight=weight, bias=None)

    def of_classes(self, classes: slice) -> "Form":
        bias = None if self.bias is None else self.bias[classes]
        return self.but(weight=self.weight[classes], bias=bias)

    def times(self, factor: float | Tensor) -> "Form | None":
        if not isinstance(factor, Tensor) and 0 < factor < torch.inf and self.sign == 0:
            cap = None if self.cap is None else self.cap * factor
            return self.but(scale=self.scale * factor, cap=cap)
        if not self.is_linear():
            return None
        # The kernels take only a positive number, so a sign or a tensor goes into the tensors.
        if not isinstance(factor, Tensor):
            return self._folded(-1.0).times(-factor) if factor < 0 else None
        return (
            None if self.input.dtype == torch.float16 else self._folded(factor)
        )  # lest it overflow

    def _folded(self, factor: float | Tensor) -> "Form":
        bias = None if self.bias is None else _wide(self.bias) * factor
        return self.but(input=self.input * factor, bias=bias)

    def tanh(self) -> "Form":
        """The kernels' cap keeps a logit of -inf masked, whereas its tanh is -1."""
        bias = None if self.bias is None else _wide(self.bias).clamp(min=-1e30)
        return self.but(bias=bias, cap=1.0)

    def plus_bias(self, bias: Tensor) -> "Form":
        bias = _wide(bias) / self.scale
        return self.but(bias=bias if self.bias is None else self.bias + bias)

    def plus(self, other: "Form") -> "Form":
        """The sum of two layers is a wider input against a wider weight, of the wider's type."""
        if other.weight.shape[1] > self.weight.shape[1]:
            return other.plus(self)
        dtype, rescaled = self.weight.dtype, _wide(other.input) * (other.scale / self.scale)
        both = self.but(
            input=torch.cat([self.input, rescaled.to(dtype)], -1),
            weight=torch.cat([self.weight, other.weight.to(dtype)], -1),
        )
        return both if other.bias is None else both.plus_bias(_wide(other.bias) * other.scale)

    def computed(self) -> Tensor:
        logits = functional.linear(self.input, self.weight)
        logits = (logits if self.bias is None else logits + self.bias) * self.scale
        if self.cap is not None:
            logits = self.cap * torch.tanh(logits / self.cap)
        if self.sign:
            logits = self.sign * logits.log_softmax(-1)
        return logits.movedim(-1, self.axis)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
