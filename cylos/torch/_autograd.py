# mypy: allow-untyped-calls, allow-untyped-decorators, allow-subclassing-any
"""The operators' autograd kernels.

They belong to the operators, so an exported graph differentiates as a direct call does.
`torch.library.register_autograd` will not do: `torch.func` rejects its formulas, and forward mode
passes over them in silence.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import compress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._C import DispatchKeySet
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import Function, forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from cylos.torch._catalogue import CATALOGUE, Arguments, Entry, tensors_among
from cylos.torch._curvature import gradients, hessian_times, slopes_along
from cylos.torch._memory import is_wrapper
from cylos.torch._operators import GRAD, PRODUCT, VALUE, VALUE_AND_GRAD, Operator
from cylos.torch._registry import Registered, Results, unpacked

Gradients = tuple[Tensor | None, ...]


class _Forward(NamedTuple):
    """What a forward pass has found."""

    entry: Entry
    arguments: Arguments
    value: Tensor
    holder: Tensor | None  # of the gradients, if it found them too


def _record_value(operator: Operator, keys: DispatchKeySet, arguments: Arguments) -> Any:
    entry, tensors = operator.entry, tensors_among(arguments)
    needed = [name for name, tensor in tensors.items() if tensor.requires_grad]
    if needed and _gains_from_fusing(entry, arguments, needed):
        masked = arguments | {"output_mask": [name in needed for name in entry.differentiable]}
        value, *grads = VALUE_AND_GRAD[entry.name].below_autograd(keys, masked)
        holder = _Holder.record(grads, *tensors.values())
    else:
        (value,), holder = operator.below_autograd(keys, arguments), None
    return _Value.record(_Forward(entry, arguments, value, holder), *tensors.values())


def record_grad(operator: Registered, keys: DispatchKeySet, arguments: Arguments) -> Any:
    results = operator.below_autograd(keys, arguments)
    return _Last.record(results, *tensors_among(arguments).values())


def _gains_from_fusing(entry: Entry, arguments: Arguments, needed: list[str]) -> bool:
    """Whether to find the gradients with the value, on the guess that the incoming one is 1.

    Another scalar then costs a pass, so the guess must be checked, which would stall a GPU or a
    trace. A half type would be rounded before it is scaled, which is worth it only to spare a
    layer's product, and only in bfloat16, where nothing underflows.
    """
    half = torch.bfloat16 if entry.has_layer else None
    return (
        torch.is_grad_enabled()
        and forward_ad._current_level < 0
        and arguments["reduction"] != "none"
        and arguments["reduce_axes"] is None
        and not arguments["batch_dims"]
        and all(entry.has_gradient(name, arguments) for name in needed)
        and all(arguments[name].itemsize >= 4 or arguments[name].dtype == half for name in needed)
        and are_readable(*tensors_among(arguments).values())
    )


def are_readable(*tensors: Tensor) -> bool:
    """Whether their values are on the host, and are not being traced, batched or transformed.

    Modes that only watch must not count: a checkpoint may run under one and rerun without it.
    """
    for tensor in tensors:
        if not tensor.is_cpu or is_wrapper(tensor) or not torch._C._has_storage(tensor):
            return False
    return get_proxy_mode() is None


def saveable(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"cylos.torch has no {what}: use PyTorch's own loss for them")


class ReverseOnly(_SingleLevelFunction):
    """A node of the graph, for results that an operator has already computed.

    Each level of torch.func calls the autograd kernel, and a `Function` would visit them all again.
    """

    _compiled_autograd_key = staticmethod(Function._compiled_autograd_key)

    @classmethod
    def record(cls, *arguments: Any) -> Any:
        with enable_single_level_autograd_function():
            return cls.apply(*arguments)  # type: ignore[attr-defined]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        _refuse("forward-mode derivatives of this loss, and no third ones of any")


class _Holder(ReverseOnly):
    """Saves gradients where checkpointing can free them. No backward pass visits it.

    A node unpacks all that it saved at once, and refuses if any of it has changed. Held apart
    from the arguments, the gradients stay usable whatever becomes of those.
    """

    @staticmethod
    def forward(ctx: Any, grads: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return grads[0].new_empty(0)


def _remember(ctx: Any, entry: Entry, arguments: Arguments) -> None:
    tensors = tensors_among(arguments)
    ctx.loss_name, ctx.names = entry.name, list(tensors)
    ctx.options = {name: a for name, a in arguments.items() if name not in tensors}
    ctx.needed = list(compress(ctx.names, ctx.needs_input_grad[1:]))
    ctx.set_materialize_grads(False)
    ctx.save_for_forward(*tensors.values())  # which PyTorch lets go of as the call returns
    if ctx.needed:
        ctx.save_for_backward(*map(saveable, tensors.values()))


def _recalled(ctx: Any) -> tuple[Entry, Arguments]:
    tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    return CATALOGUE[ctx.loss_name], ctx.options | tensors


@contextmanager
def _at_outer_levels(
    ctx: Any, tangents: Gradients
) -> Iterator[tuple[Entry, Arguments, dict[str, Tensor]]]:
    """Yield a call and its tangents. PyTorch would hide what follows from an outer forward mode."""
    entry, arguments = _recalled(ctx)
    with forward_ad._set_fwd_grad_enabled(True):
        for name in ctx.names:  # compiled code does not keep the current level
            arguments[name] = forward_ad.unpack_dual(arguments[name], level=0).primal
        yield entry, arguments, tensors_among(dict(zip(ctx.names, tangents, strict=True)))


def _require_gradients(entry: Entry, arguments: Arguments, names: Iterable[str]) -> None:
    """vmap, forward mode or an export may have hidden these from the routing."""
    for name in names:
        if not entry.has_gradient(name, arguments):
            raise NotImplementedError(_refusal(entry, name))


def _refusal(entry: Entry, name: str) -> str:
    return (
        f"{name} requires grad, which cylos.torch.{entry.loss.__name__} does not compute: "
        f"pass {name}.detach(), or use PyTorch's own loss"
    )


class _Value(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, found: _Forward, *tensors: Tensor) -> Tensor:
        entry, arguments, value, ctx.holder = found
        _remember(ctx, entry, arguments)
        ctx.refused = [name for name in ctx.needed if not entry.has_gradient(name, arguments)]
        return value

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> Gradients:
        entry = CATALOGUE[ctx.loss_name]
        for name in ctx.refused:
            raise NotImplementedError(_refusal(entry, name))
        if grad_output is None:
            return (None,) * (1 + len(ctx.names))
        grads = _take_held(ctx, grad_output) or gradients(*_recalled(ctx), ctx.needed, grad_output)
        by_name = dict(zip(entry.differentiable, grads, strict=True))
        return None, *(by_name[name] if name in ctx.needed else None for name in ctx.names)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        with _at_outer_levels(ctx, tangents) as (entry, arguments, moving):
            if not entry.has_hessian:
                ReverseOnly.jvp(ctx)
            _require_gradients(entry, arguments, moving)
            return slopes_along(entry, arguments, moving)


def _take_held(ctx: Any, grad_output: Tensor) -> Results:
    """Scale and give up the forward pass's gradients, if there are any and they will do."""
    holder = vars(ctx).pop("holder", None)  # only one backward pass can own the memory
    if holder is None or torch.is_grad_enabled() or not are_readable(grad_output):
        return ()
    return tuple(scale(grad, grad_output.item()) for grad in holder.grad_fn.saved_tensors)


def scale(grad: Tensor, factor: float) -> Tensor:
    """Multiply in place. As in the kernels, a zero stays zero whatever it is multiplied by."""
    if factor == 1:
        return grad
    if factor == 0:
        return grad.zero_()
    if not math.isfinite(factor):
        is_zero = grad == 0
        return grad.mul_(factor).masked_fill_(is_zero, 0)
    return grad.mul_(factor)


class _Last(ReverseOnly):
    """Results that have no derivatives of their own."""

    @staticmethod
    def forward(ctx: Any, results: Results, *tensors: Tensor) -> Tensor | Results:
        return unpacked(results)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> NoReturn:
        _refuse("second derivatives of this loss, and no third ones of any")


def _record_first_grads(operator: Operator, keys: DispatchKeySet, arguments: Arguments) -> Any:
    found = operator.entry, arguments, operator.below_autograd(keys, arguments)
    return _Grad.record(found, *tensors_among(arguments).values())


class _Grad(ReverseOnly):
    """The gradients of a loss that has a Hessian. They are linear in `grad_output`."""

    @staticmethod
    def forward(ctx: Any, found: tuple[Entry, Arguments, Results], *tensors: Tensor) -> Any:
        _remember(ctx, *found[:2])
        return unpacked(found[2])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Gradients:
        entry, arguments = _recalled(ctx)
        given = zip(entry.differentiable, incoming, arguments["output_mask"], strict=True)
        vectors = {name: vector for name, vector, is_set in given if is_set and vector is not None}
        wanted = [name for name in ctx.needed if name != "grad_output"]
        grads: dict[str, Tensor] = {}
        if vectors and wanted:
            _require_gradients(entry, arguments, wanted)
            grads.update(hessian_times(entry, arguments, vectors, wanted, is_in_jvp=False))
        if vectors and "grad_output" in ctx.needed:
            grads["grad_output"] = slopes_along(entry, arguments, vectors)
        return None, *(grads.get(name) if name in ctx.needed else None for name in ctx.names)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        with _at_outer_levels(ctx, tangents) as (entry, arguments, moving):
            wanted = [*compress(entry.differentiable, arguments["output_mask"])]
            of_output, parts = moving.pop("grad_output", None), []
            _require_gradients(entry, arguments, moving)
            if moving:
                parts.append(hessian_times(entry, arguments, moving, wanted, is_in_jvp=True))
            if of_output is not None:
                grads = gradients(entry, arguments, wanted, of_output)
                parts.append(dict(zip(entry.differentiable, grads, strict=True)))
            first = arguments[entry.first]
            unwanted = first.new_zeros((*first.shape[: arguments["batch_dims"]], 0))
            sums = {name: reduce(torch.add, (part[name] for part in parts)) for name in wanted}
            return unpacked(tuple(sums.get(name, unwanted) for name in entry.differentiable))


def register_for(entry: Entry) -> None:
    VALUE[entry.name].register_autograd(_record_value)
    GRAD[entry.name].register_autograd(_record_first_grads if entry.has_hessian else record_grad)
    VALUE_AND_GRAD[entry.name].register_autograd(record_grad)
    if entry.has_hessian:
        PRODUCT[entry.name].register_autograd(record_grad)


for _entry in CATALOGUE.values():
    register_for(_entry)
