# mypy: allow-untyped-calls
"""A stand-in's own place in autograd's graph.

Most uses of a stand-in go on with its form or its values, which have graphs of their own. But a
custom `autograd.Function`, or code in C++, sends its gradient to the stand-in itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from cylos.torch import _private
from cylos.torch._fusion.forms import Form
from cylos.torch._fusion.reports import Outcome


@contextmanager
def recording() -> Iterator[None]:
    """Record a graph, whatever the modes. A checkpoint would not find the same one in its rerun."""
    keeping: Any = nullcontext()
    if not _private.are_transforms_active():  # which allow no such hooks, and so no checkpoint
        keeping = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), keeping:
        yield


class _Node(Function):
    """Becomes the node of a stand-in, as that of an operation in place does."""

    @staticmethod
    def start(ctx: Any, stand_in: Tensor) -> Tensor:
        ctx.mark_dirty(stand_in)
        ctx.set_materialize_grads(False)
        ctx.is_outdated = False
        return stand_in

    @staticmethod
    def require_current(ctx: Any) -> None:
        if ctx.is_outdated:
            raise RuntimeError(
                "a fused head's logits were changed in place through a view, and then given to a "
                "custom autograd.Function: give it logits.clone(), or change them out of place"
            )


class OfForm(_Node):
    """It takes the gradient by the logits to the form's tensors, at the cost of a product."""

    @staticmethod
    def forward(
        ctx: Any, stand_in: Tensor, outcome: Outcome, options: Any, *tensors: Any
    ) -> Tensor:
        ctx.outcome, ctx.options = outcome, options
        ctx.save_for_backward(*tensors)
        return _Node.start(ctx, stand_in)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        _Node.require_current(ctx)
        ctx.outcome.report("a custom autograd.Function or compiled extension took the logits")
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            # Aliases keep `grad` from following one of these tensors into another's graph.
            tensors = [None if each is None else each.view_as(each) for each in ctx.saved_tensors]
            form = Form(*tensors, *ctx.options)  # type: ignore[arg-type]
            logits = form.computed()
        found = iter(
            torch.autograd.grad(
                logits, form.learned(), grad.to(logits.dtype), create_graph=torch.is_grad_enabled()
            )
        )
        grads = [next(found) if t is not None and t.requires_grad else None for t in tensors]
        return None, None, None, *grads


class OfValues(_Node):
    """It passes the gradient on to the real logits, where those have a history of their own."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, exposed: Tensor) -> Tensor:
        return _Node.start(ctx, stand_in)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        if grad is not None:
            _Node.require_current(ctx)
        return None, grad


class Through(Function):
    """The values of an adopted stand-in, whose gradient has to go through its node."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, exposed: list[Tensor]) -> Tensor:
        return exposed[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
