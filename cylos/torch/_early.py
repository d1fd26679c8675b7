# mypy: allow-untyped-calls
"""Finding a loss's gradients with its value, on the guess that the incoming gradient will be 1.

That spares the backward pass a kernel call, and a linear head a product. Any other scalar costs
it a pass to rescale them.
"""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from cylos._core.arrays.tensors import has_memory
from cylos._core.calls.prepared import run
from cylos._ops.scaling import scaling_call
from cylos.torch import _private
from cylos.torch._callers import caller_of
from cylos.torch._catalogue import Arguments, Entry
from cylos.torch._memory import allocate
from cylos.torch._operators import LIBRARY, META
from cylos.torch._support import is_wrapper


def is_scalar_loss(arguments: Arguments) -> bool:
    return arguments.get("reduction", "none") != "none" and arguments["reduce_axes"] is None


def finds_gradients_early(entry: Entry, arguments: Arguments, needed: Collection[str]) -> bool:
    """Whether the guess is worth making, for tensors that `allow_early_gradients`.

    A half's gradient has to wait in float32, which is worth it only to spare a layer's product.
    """
    return (
        bool(needed)
        and is_scalar_loss(arguments)
        and all(entry.has_gradient(name, arguments) for name in needed)
        and all(arguments[name].itemsize >= 4 or entry.declaration.head for name in needed)
    )


def allow_early_gradients(entry: Entry, *tensors: Tensor) -> bool:
    """A GPU or a compiled graph cannot look at the incoming gradient, and so always rescales.

    That costs less than a layer's product, but no less than any other loss's backward pass.
    """
    if not entry.declaration.head:
        return _are_readable(*tensors)
    return _are_plain(*tensors) or all(map(_private.is_being_compiled, tensors))


def _are_plain(*tensors: Tensor) -> bool:
    """Whether they have values, and are not being traced, batched or transformed.

    Modes that only watch must not count: a checkpoint may run under one and rerun without it.
    """
    for tensor in tensors:
        if is_wrapper(tensor) or not has_memory(tensor):
            return False
    return get_proxy_mode() is None


def _are_readable(*tensors: Tensor) -> bool:
    return all(tensor.is_cpu for tensor in tensors) and _are_plain(*tensors)


def finished(
    entry: Entry, grads: dict[str, Tensor], dtypes: Mapping[str, torch.dtype], grad_output: Tensor
) -> dict[str, Tensor]:
    """Return them scaled and in those dtypes, or none if the backward pass cannot use them."""
    if torch.is_grad_enabled() or not allow_early_gradients(entry, grad_output):
        return {}
    if _are_readable(grad_output) and all(grads[name].dtype == dtypes[name] for name in grads):
        return scaled(grads, grad_output)
    return {name: _finished(grad, grad_output, dtypes[name]) for name, grad in grads.items()}


def _finished(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    if grad.dtype == dtype and _are_plain(grad):
        return _scale_into(grad, grad, factor)
    result: Tensor = torch.ops.cylos.scaled_gradient(grad, factor, dtype)
    return result


def scaled(grads: dict[str, Tensor], grad_output: Tensor) -> dict[str, Tensor]:
    """Multiply the gradients in place, or return none if the backward pass cannot use them.

    As in the kernels, a zero stays zero whatever it is multiplied by.
    """
    if torch.is_grad_enabled() or not _are_readable(grad_output):
        return {}
    factor = grad_output.item()
    for grad in grads.values():
        if factor == 0 or not math.isfinite(factor):
            _scale_into(grad, grad, grad_output)
        elif factor != 1:  # For a small gradient, this is quicker than a call of the kernel.
            grad.mul_(factor)
    return grads


def _blank(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(grad, dtype=dtype)


def _scale_and_round(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    out = allocate(torch.empty_like(grad, dtype=dtype, device=META), grad.device)
    return _scale_into(out, grad, factor)


def _scale_into(out: Tensor, grad: Tensor, factor: Tensor) -> Tensor:
    run(scaling_call(grad, factor, out), caller_of(grad))
    return out


LIBRARY.define(
    "scaled_gradient(Tensor grad, Tensor factor, ScalarType dtype) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
torch.library.register_fake("cylos::scaled_gradient", _blank, lib=LIBRARY)
for _backend in "CPU", "CUDA":
    LIBRARY.impl("scaled_gradient", torch.compiler.disable(_scale_and_round), _backend)
