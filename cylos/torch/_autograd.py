# mypy: allow-untyped-calls, allow-untyped-decorators, allow-subclassing-any
"""The operators' autograd kernels.

They belong to the operators, so an exported graph differentiates as a direct call does.
`torch.library.register_autograd` is only the second choice: `torch.func` rejects its formulas, and
forward mode passes over them in silence.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import compress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cylos._core.declarations.options import require_constant
from cylos.torch import _private
from cylos.torch._catalogue import CATALOGUE, Arguments, Entry, tensors_among
from cylos.torch._curvature import gradients, hessian_times, slopes_along
from cylos.torch._early import allow_early_gradients, finds_gradients_early, finished
from cylos.torch._operators import LIBRARY, Results, TorchOp, define_for, packed, unpacked

Gradients = tuple[Tensor | None, ...]


def register(entry: Entry) -> None:
    """Define the operator's ops, with their derivatives."""
    define_for(entry)
    records = {"__call__": _record_values} | ({"grad": _record_grads} if entry.has_hessian else {})
    for method, op in entry.ops.items():
        for overload in op.overloads:
            if _private.HAS_AUTOGRAD_KERNELS:
                kernel = _autograd_kernel(op, records.get(method, _record_last))
                LIBRARY.impl(overload, kernel, "Autograd", with_keyset=True)
            elif method == "__call__":
                _register_reverse_mode(op, overload)
            else:
                torch.library.register_autograd(overload, _Last.backward, lib=LIBRARY)


def _autograd_kernel(op: TorchOp, record: Callable[[TorchOp, Any, Arguments], Any]) -> Any:
    def kernel(keys: Any, *given: Any) -> Any:
        # An exported program, or an inner transform, has hidden these from the function.
        for name, tensor in op.boxes_among(given):
            require_constant(name, tensor)
        return record(op, keys, op.named(given))

    return torch.compiler.disable(kernel)


def _register_reverse_mode(op: TorchOp, overload: Any) -> None:
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        arguments = op.named(inputs)
        needs_grad = [tensor.requires_grad for tensor in tensors_among(arguments).values()]
        _remember(ctx, op.entry, arguments, needs_grad)

    def backward(ctx: Any, *incoming: Tensor | None) -> Gradients:
        grads = dict(zip(ctx.names, _Values.backward(ctx, *incoming)[1:], strict=True))
        padding = [None] * len(ctx.needs_input_grad)  # for the options that come in tensors
        return (*map(grads.get, op.types), *padding)[: len(padding)]

    torch.library.register_autograd(overload, backward, setup_context=setup_context, lib=LIBRARY)


class _Forward(NamedTuple):
    """What a forward pass has found."""

    entry: Entry
    arguments: Arguments
    results: Results
    holder: Tensor | None = None  # of the gradients, if it found them too


def _below_autograd(op: TorchOp, keys: Any, arguments: Arguments) -> Results:
    given = op.in_order(arguments)
    return packed(_private.redispatch_below_autograd(op.op_for(given), keys, *given))


def _record_values(op: TorchOp, keys: Any, arguments: Arguments) -> Any:
    entry, tensors, holder = op.entry, tensors_among(arguments), None
    needed = [name for name, tensor in tensors.items() if tensor.requires_grad]
    if (
        torch.is_grad_enabled()
        and not (arguments["batch_dims"] or _private.is_in_forward_mode())
        and finds_gradients_early(entry, arguments, needed)
        and allow_early_gradients(entry, *tensors.values())
    ):
        masked = arguments | {"output_mask": [name in needed for name in entry.differentiable]}
        value, *grads = _below_autograd(entry.ops["value_and_grad"], keys, masked)
        results: Results = (value,)
        holder = _Holder.record(grads, *tensors.values())
    else:
        results = _below_autograd(op, keys, arguments)
    return _Values.record(_Forward(entry, arguments, results, holder), *tensors.values())


def _record_grads(op: TorchOp, keys: Any, arguments: Arguments) -> Any:
    found = _Forward(op.entry, arguments, _below_autograd(op, keys, arguments))
    return _Grads.record(found, *tensors_among(arguments).values())


def _record_last(op: TorchOp, keys: Any, arguments: Arguments) -> Any:
    return _Last.record(_below_autograd(op, keys, arguments), *tensors_among(arguments).values())


def saveable(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"cylos.torch has no {what}: use PyTorch's own loss for them, without fuse_head"
    )


class _ReverseOnly(_private.Node):
    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        _refuse("forward-mode derivatives of this loss, and no third ones of any")


class _Holder(_ReverseOnly):
    """Saves gradients where checkpointing can free them. No backward pass visits it.

    A node unpacks all that it saved at once, and refuses if any of it has changed. Held apart
    from the arguments, the gradients stay usable whatever becomes of those.
    """

    @staticmethod
    def forward(ctx: Any, grads: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return grads[0].new_empty(0)


def _remember(ctx: Any, entry: Entry, arguments: Arguments, needs_grad: Iterable[bool]) -> None:
    tensors = tensors_among(arguments)
    ctx.operator_name, ctx.names = entry.name, list(tensors)
    ctx.options = {name: a for name, a in arguments.items() if name not in tensors}
    ctx.needed = list(compress(ctx.names, needs_grad))
    ctx.refused = [name for name in ctx.needed if not entry.has_gradient(name, arguments)]
    ctx.set_materialize_grads(False)
    ctx.save_for_forward(*tensors.values())  # which PyTorch lets go of as the call returns
    if ctx.needed:
        ctx.save_for_backward(*map(saveable, tensors.values()))


def _recalled(ctx: Any) -> tuple[Entry, Arguments]:
    tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    return CATALOGUE[ctx.operator_name], ctx.options | tensors


@contextmanager
def _at_outer_levels(
    ctx: Any, tangents: Gradients
) -> Iterator[tuple[Entry, Arguments, dict[str, Tensor]]]:
    """Yield a call and its tangents. PyTorch would hide what follows from an outer forward mode."""
    entry, arguments = _recalled(ctx)
    with _private.set_forward_mode(True):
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
        f"{name} requires grad, which cylos.torch.{entry.public_name} does not compute: "
        f"pass {name}.detach(), or use PyTorch's own loss"
    )


class _Values(_ReverseOnly):
    """An operator's declared results."""

    @staticmethod
    def forward(ctx: Any, found: _Forward, *tensors: Tensor) -> Tensor | Results:
        _remember(ctx, found.entry, found.arguments, ctx.needs_input_grad[1:])
        ctx.holder = found.holder
        ctx.dtypes = {name: found.arguments[name].dtype for name in ctx.needed}
        return unpacked(found.results)

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor | None) -> Gradients:
        entry = CATALOGUE[ctx.operator_name]
        for name in ctx.refused:
            raise NotImplementedError(_refusal(entry, name))
        pairs = zip(entry.declaration.results.values(), of_results, strict=True)
        incoming = {out.incoming: grad for out, grad in pairs if out.incoming and grad is not None}
        grads: dict[str, Tensor] = {}
        if incoming:
            grads = _take_held(ctx, entry, incoming) or gradients(
                *_recalled(ctx), ctx.needed, incoming
            )
        return None, *map(grads.get, ctx.names)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        with _at_outer_levels(ctx, tangents) as (entry, arguments, moving):
            if not entry.has_hessian:
                _ReverseOnly.jvp(ctx)
            _require_gradients(entry, arguments, moving)
            return slopes_along(entry, arguments, moving)


def _take_held(ctx: Any, entry: Entry, incoming: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give up the forward pass's gradients, if there are any and they will do."""
    holder = vars(ctx).pop("holder", None)  # only one backward pass can own the memory
    if holder is None:
        return {}
    held = zip(entry.differentiable, holder.grad_fn.saved_tensors, strict=True)
    grads = {name: grad for name, grad in held if name in ctx.needed}
    return finished(entry, grads, ctx.dtypes, incoming["grad_output"])


class _Last(_ReverseOnly):
    """Results that have no derivatives of their own."""

    @staticmethod
    def forward(ctx: Any, results: Results, *tensors: Tensor) -> Tensor | Results:
        return unpacked(results)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> NoReturn:
        _refuse("second derivatives of this loss, and no third ones of any")


class _Grads(_ReverseOnly):
    """The gradients of a loss that has a Hessian. They are linear in `grad_output`."""

    @staticmethod
    def forward(ctx: Any, found: _Forward, *tensors: Tensor) -> Tensor | Results:
        _remember(ctx, found.entry, found.arguments, ctx.needs_input_grad[1:])
        return unpacked(found.results)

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
                parts.append(gradients(entry, arguments, wanted, {"grad_output": of_output}))
            first = arguments[entry.first]
            unwanted = first.new_zeros((*first.shape[: arguments["batch_dims"]], 0))
            sums = {name: reduce(torch.add, (part[name] for part in parts)) for name in wanted}
            return unpacked(tuple(sums.get(name, unwanted) for name in entry.differentiable))
