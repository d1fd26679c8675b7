# mypy: allow-untyped-calls, allow-untyped-decorators, allow-subclassing-any
"""The operators' autograd kernels.

They belong to the operators, so an exported graph differentiates as a direct call does.
`torch.library.register_autograd` will not do: `torch.func` rejects its formulas, and forward mode
passes over them in silence.
"""

import math
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._C import DispatchKeySet
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import Function
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from cylos.torch._catalogue import CATALOGUE, Entry
from cylos.torch._memory import is_wrapper
from cylos.torch._operators import GRAD, VALUE, VALUE_AND_GRAD, Operator, Results, unpacked

Gradients = tuple[Tensor | None, ...]


class _Forward(NamedTuple):
    """What a forward pass has found."""

    loss_name: str
    value: Tensor
    holder: Tensor | None  # of the gradients, if it found them too


def _record_value(entry: Entry, keys: DispatchKeySet, *arguments: Any) -> Any:
    operator = (VALUE_AND_GRAD if _gains_from_fusing(entry, *arguments) else VALUE)[entry.name]
    value, *grads = operator.below_autograd(keys, *arguments)
    holder = _Holder.record(grads, *arguments) if grads else None
    return _Value.record(_Forward(entry.name, value, holder), *arguments)


def _record_grad(operator: Operator, keys: DispatchKeySet, *arguments: Any) -> Any:
    return _Grad.record(operator.below_autograd(keys, *arguments), *arguments)


def _gains_from_fusing(entry: Entry, batch_dims: int, *arguments: Any) -> bool:
    """Whether to find the gradient with the value, on the guess that the incoming one is 1.

    Another scalar then costs a pass, so the guess must be checked, which would stall a GPU or a
    trace. A half type would be rounded before it is scaled.
    """
    named = dict(zip(entry.types, arguments, strict=True))
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    return (
        torch.is_grad_enabled()
        and named["reduction"] != "none"
        and not batch_dims
        and any(tensor.requires_grad for tensor in tensors)
        and all(tensor.itemsize >= 4 for tensor in tensors if tensor.requires_grad)
        and _are_readable(*tensors)
    )


def _are_readable(*tensors: Tensor) -> bool:
    """Whether their values are on the host, and are not being traced, batched or transformed.

    Modes that only watch must not count: a checkpoint may run under one and rerun without it.
    """
    return get_proxy_mode() is None and all(
        tensor.is_cpu and not is_wrapper(tensor) and torch._C._has_storage(tensor)
        for tensor in tensors
    )


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"cylos.torch has no {what}: use PyTorch's own loss for them")


class _ReverseOnly(Function):
    """A node of the graph, for results that an operator has already computed."""

    @classmethod
    def record(cls, *arguments: Any) -> Any:
        # Each level of torch.func calls the autograd kernel, so `apply` must not visit them again.
        with enable_single_level_autograd_function():
            return super(Function, cls).apply(*arguments)  # type: ignore[misc]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse("forward-mode derivatives")


class _Holder(_ReverseOnly):
    """Saves gradients where checkpointing can free them. No backward pass visits it.

    A node unpacks all that it saved at once, and refuses if any of it has changed. Held apart
    from the arguments, the gradients stay usable whatever becomes of those.
    """

    @staticmethod
    def forward(ctx: Any, grads: list[Tensor], *arguments: Any) -> Tensor:
        ctx.save_for_backward(*grads)
        return grads[0].new_empty(0)


class _Value(_ReverseOnly):
    @staticmethod
    def forward(ctx: Any, found: _Forward, *arguments: Any) -> Tensor:
        if any(ctx.needs_input_grad):
            ctx.loss_name, ctx.holder = found.loss_name, found.holder
            ctx.options = {i: a for i, a in enumerate(arguments) if not isinstance(a, Tensor)}
            ctx.save_for_backward(*map(_savable, arguments))
        return found.value

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        entry = CATALOGUE[ctx.loss_name]
        names = ["batch_dims", *entry.types]
        needed = list(compress(names, ctx.needs_input_grad[1:]))
        for name in needed:
            if name not in entry.differentiable:  # vmap or an export hid this from the routing
                raise NotImplementedError(
                    f"{name} requires grad, which cylos.torch.{entry.name} does not compute: "
                    f"pass {name}.detach(), or use PyTorch's own loss"
                )
        grads = _take_held(ctx, grad_output) or _recompute(ctx, names, grad_output)
        by_name = dict(zip(entry.differentiable, grads, strict=True))
        return None, *(by_name[name] if name in needed else None for name in names)


def _savable(argument: Any) -> Tensor | None:
    if not isinstance(argument, Tensor):
        return None
    return argument.clone() if argument.is_inference() else argument


def _take_held(ctx: Any, grad_output: Tensor) -> Results:
    """Scale and give up the forward pass's gradients, if there are any and they will do."""
    holder = vars(ctx).pop("holder", None)  # only one backward pass can own the memory
    if holder is None or torch.is_grad_enabled() or not _are_readable(grad_output):
        return ()
    return tuple(_scale(grad, grad_output.item()) for grad in holder.grad_fn.saved_tensors)


def _scale(grad: Tensor, factor: float) -> Tensor:
    """Multiply in place. As in the kernels, a zero stays zero whatever it is multiplied by."""
    if factor == 0:
        return grad.zero_()
    if not math.isfinite(factor):
        is_zero = grad == 0
        return grad.mul_(factor).masked_fill_(is_zero, 0)
    return grad if factor == 1 else grad.mul_(factor)


def _recompute(ctx: Any, names: list[str], grad_output: Tensor) -> Results:
    saved = [ctx.options.get(i, tensor) for i, tensor in enumerate(ctx.saved_tensors)]
    arguments = dict(zip(names, saved, strict=True)) | {"check": False}  # done on the way forward
    return GRAD[ctx.loss_name](*arguments.values(), grad_output)


class _Grad(_ReverseOnly):
    @staticmethod
    def forward(ctx: Any, results: Results, *arguments: Any) -> Tensor | Results:
        return unpacked(results)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> NoReturn:
        _refuse("second derivatives")


def _register(entry: Entry) -> None:
    VALUE[entry.name].register_autograd(partial(_record_value, entry))
    for operator in GRAD[entry.name], VALUE_AND_GRAD[entry.name]:
        operator.register_autograd(partial(_record_grad, operator))


for _entry in CATALOGUE.values():
    _register(_entry)
