# mypy: allow-untyped-calls
"""Tensors that have a shape, strides and a dtype, but no memory."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from cylos.torch import _private

_COPIES = torch.ops.aten.clone.default, torch.ops.aten.detach.default


class Hollow(Tensor):
    """The compiler can hold one in a graph, but no operator takes it."""

    nothing: Tensor  # The compiler expects a tensor inside.
    __torch_function__ = _private.no_torch_function

    @classmethod
    def of(cls, nothing: Tensor, shape: Any, strides: Any, dtype: torch.dtype) -> Self:
        hollow: Self = _private.wrapper_of(cls, shape, strides, dtype, nothing.device)
        hollow.nothing = nothing
        return hollow

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        first = args[0]
        if operator in _COPIES:  # which the compiler makes for its own records
            return cls.of(first.nothing, first.shape, first.stride(), first.dtype)
        raise NotImplementedError(f"{operator} of a fused head's logits cannot be compiled here")

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["nothing"], (type(self), self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, shape: Any, strides: Any) -> Any:
        return context[0].of(inner["nothing"], shape, strides, context[1])
