# mypy: allow-untyped-calls, allow-untyped-decorators, allow-subclassing-any
"""Differentiating the operators.

`torch.func` rejects the formulas that `torch.library` registers, and forward mode passes over
them in silence, so calls go through `torch.autograd.Function`s. Each takes the name of a loss
and then its operator's arguments.
"""

import math
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function

from cylos.torch._catalogue import CATALOGUE
from cylos.torch._operators import GRAD, VALUE, VALUE_AND_GRAD, Results, with_batch_axis

Gradients = tuple[Tensor | None, ...]


@torch.compiler.allow_in_graph
def differentiable_loss(name: str, *arguments: Any) -> Tensor:
    """Return a loss in the kernels' precision, given its arguments in the catalogue's order."""
    function = _ValueAndGrad if _gains_from_fusing(name, arguments) else _Value
    value: Tensor = function.apply(name, 0, *arguments)
    return value


def _gains_from_fusing(name: str, arguments: tuple[Any, ...]) -> bool:
    """Whether to find the gradient with the value, on the guess that the incoming one is 1.

    Another scalar then costs a pass, so the guess must be checked, which would stall a GPU or a
    trace. A half type would be rounded before it is scaled.
    """
    named = dict(zip(CATALOGUE[name].types, arguments, strict=True))
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    return (
        torch.is_grad_enabled()
        and named["reduction"] != "none"
        and any(tensor.requires_grad for tensor in tensors)
        and all(tensor.itemsize >= 4 for tensor in tensors if tensor.requires_grad)
        and all(map(_is_plain_host_tensor, tensors))
    )


def _is_plain_host_tensor(tensor: Tensor) -> bool:
    """Whether its values can be read: it is not being traced, batched or transformed."""
    return tensor.is_cpu and not (
        torch._C._are_functorch_transforms_active()
        or torch._C._dispatch_isTensorSubclassLike(tensor)
    )


def _save(ctx: Any, name: str, arguments: tuple[Any, ...], *grads: Tensor) -> None:
    ctx.loss_name = name
    ctx.options = {i: a for i, a in enumerate(arguments) if not isinstance(a, Tensor)}
    ctx.save_for_backward(*(a if isinstance(a, Tensor) else None for a in arguments), *grads)


def _backward(ctx: Any, grad_output: Tensor) -> Gradients:
    """Return a gradient or None for each of the operator's arguments."""
    entry = CATALOGUE[ctx.loss_name]
    names = ["batch_dims", *entry.types]
    needed = list(compress(names, ctx.needs_input_grad[-len(names) :]))
    for name in needed:
        if name not in entry.differentiable:  # vmap hid this from the forward pass
            raise NotImplementedError(
                f"{name} requires grad, which cylos.torch.{entry.name} does not compute: "
                f"pass {name}.detach(), or use PyTorch's own loss"
            )
    saved = [ctx.options.get(i, tensor) for i, tensor in enumerate(ctx.saved_tensors)]
    arguments = dict(zip(names, saved, strict=False)) | {"check": False}  # done on the way forward
    grads = _spend(ctx, saved[len(names) :], grad_output) or _Grad.apply(
        entry.name, *arguments.values(), grad_output
    )
    by_name = dict(zip(entry.differentiable, grads, strict=True))
    return tuple(by_name[name] if name in needed else None for name in names)


def _spend(ctx: Any, grads: list[Tensor], grad_output: Tensor) -> Results:
    """Scale and give up the forward pass's gradients, if there are any and they will do."""
    if not grads or torch.is_grad_enabled() or not _is_plain_host_tensor(grad_output):
        return ()
    scale = grad_output.item()
    # The kernels take 0 times infinity as 0. Only one backward pass can own the memory.
    if scale == 0 or not math.isfinite(scale) or not vars(ctx).pop("unspent", False):
        return ()
    # Writes to `.data` leave the saved tensor's version alone, so a retained graph stays usable.
    return tuple(grad.data if scale == 1 else grad.data.mul_(scale) for grad in grads)


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"cylos.torch has no {what}: use PyTorch's own loss for them")


class _ReverseOnly(Function):
    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse("forward-mode derivatives")

    @classmethod
    def vmap(cls, info: Any, in_dims: Any, name: str, *arguments: Any) -> tuple[Any, int]:
        return cls.apply(name, *with_batch_axis(info.batch_size, in_dims[1:], *arguments)), 0


class _Value(_ReverseOnly):
    @staticmethod
    def forward(name: str, *arguments: Any) -> Tensor:
        return VALUE[name](*arguments)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _save(ctx, inputs[0], inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        return None, *_backward(ctx, grad_output)


class _ValueAndGrad(_ReverseOnly):
    @staticmethod
    def forward(ctx: Any, name: str, *arguments: Any) -> Tensor:
        value, *grads = VALUE_AND_GRAD[name](*arguments)
        _save(ctx, name, arguments, *grads)  # not as attributes, which checkpointing cannot free
        ctx.unspent = True
        return value

    backward = staticmethod(_Value.backward)


class _Grad(_ReverseOnly):
    @staticmethod
    def forward(name: str, *arguments: Any) -> Results:
        return GRAD[name](*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        """Save nothing."""

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> NoReturn:
        _refuse("second derivatives")


def _register(name: str) -> None:
    """Let an exported graph, which holds the bare operator, be trained."""
    VALUE[name].op.register_autograd(
        _backward, setup_context=lambda ctx, inputs, output: _save(ctx, name, inputs)
    )


for _name in CATALOGUE:
    _register(_name)
