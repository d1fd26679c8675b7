"""All that a stand-in knows of its logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from cylos.torch._fusion.forms import Form
from cylos.torch._fusion.reports import Outcome
from cylos.torch._fusion.values import Values


class Layout(NamedTuple):
    """That of the real logits."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def blank(self) -> Tensor:
        """PyTorch's functions take it as they would the logits, and compute nothing."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


class Logits(NamedTuple):
    form: Form
    layout: Layout
    values: Values
    outcome: Outcome

    def but(self, form: Form, values: Values | None = None) -> "Logits":
        return Logits(form, self.layout, self.values if values is None else values, self.outcome)
