# mypy: allow-untyped-calls, no-warn-return-any
"""Sending a call straight to the kernels, to their operator, or to PyTorch's own function."""

from typing import Any

import torch
from torch import Tensor

from cylos._core.declarations.arguments import CoreAxis
from cylos.torch import _autograd, _eager, _private
from cylos.torch._arguments import Common, arguments_of, requested_dtype
from cylos.torch._catalogue import CATALOGUE, Arguments, Entry
from cylos.torch._options import with_symbols_boxed
from cylos.torch._support import (
    Deferred,
    autocast_factors,
    chosen_axis,
    has_usual_shapes,
    is_distributed,
    missing_from_pytorch,
    obstacle_among,
    overriding_subclass,
    result_dtype,
)

_SHARDABLE = (
    "cross_entropy",
    "linear_cross_entropy",
    "token_statistics",
    "linear_token_statistics",
)

for _entry in CATALOGUE.values():
    _autograd.register(_entry)


def evaluate(name: str, common: Common, /, *positional: Any, **options: Any) -> Tensor:
    """An operator of several results returns a named tuple of tensors instead."""
    entry = CATALOGUE[name]
    value = _eager.evaluate(entry, positional, options, common)
    if value is not None:
        return value
    for given in (*positional, *options.values(), *common.values()):
        if isinstance(given, Deferred):
            return given.__torch_function__(evaluate, (), (name, common, *positional), options)
    own = {**dict(zip(entry.positional, positional, strict=True)), **options}
    arguments, dtype = arguments_of(entry, own, common), requested_dtype(common)
    tensors = {key: arguments[key] for key in entry.tensors if arguments[key] is not None}
    if name in _SHARDABLE and any(map(is_distributed, tensors.values())):
        # It is imported late, since PyTorch takes a while to import DTensor.
        from cylos.torch._sharded.calls import evaluate_distributed

        if (value := evaluate_distributed(entry, arguments, dtype)) is not None:
            return value
    obstacle = obstacle_among(entry, tensors)
    subclass = None if obstacle else overriding_subclass(tensors)
    # What torch.jit.trace records is meant to run without Python.
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined]
    if not (obstacle or subclass or is_traced) and has_usual_shapes(entry, tensors):
        return _run_operator(entry, own, arguments, dtype)

    extra = missing_from_pytorch(entry, arguments)
    if not extra:
        shared = {key: value for key, value in own.items() if key not in entry.extras}
        value = entry.counterpart(**shared)
        return value if dtype is None else value.to(dtype)
    if obstacle:
        raise _unsupported(obstacle, extra)
    try:
        return _run_operator(entry, own, arguments, dtype)
    except (RuntimeError, TypeError) as error:
        if subclass:  # some pass any operator on to the tensors inside, and others know a few
            raise _unsupported(subclass, extra) from error
        raise


def _run_operator(
    entry: Entry, own: Arguments, arguments: Arguments, requested: torch.dtype | None
) -> Any:
    declaration, first = entry.declaration, arguments[entry.first]
    autocasts = not first.is_meta and torch.is_autocast_enabled(first.device.type)
    dtype = result_dtype(entry, own, autocasts)
    if dtype == torch.float64:  # the first array alone sets the kernels' precision
        arguments[entry.first] = first.to(dtype)
    elif autocasts and declaration.head:
        arguments |= autocast_factors(declaration.head, arguments)
    if declaration.core_axis is CoreAxis.CHOSEN and arguments["axis"] is None:
        arguments["axis"] = chosen_axis(entry, first)
    if not _may_need_pytorchs_curvature(entry, arguments):
        arguments = with_symbols_boxed(arguments)
    results = entry.ops["__call__"](arguments | {"batch_dims": 0})
    if declaration.returns:
        return declaration.returns(*results)
    return results[0].to(requested or dtype) if declaration.is_loss else results[0]


def _may_need_pytorchs_curvature(entry: Entry, arguments: Arguments) -> bool:
    """Second derivatives by a target run PyTorch's function, whose options must be numbers.

    A trace has second derivatives only under a transform, which hides the arrays that they are by.
    """
    return (
        _private.are_transforms_active()
        and entry.has_hessian
        and entry.counterpart is not None
        and sum(entry.has_gradient(name, arguments) for name in entry.differentiable) > 1
    )


def _unsupported(obstacle: str, extra: str) -> NotImplementedError:
    return NotImplementedError(
        f"{obstacle}, which cylos's kernels do not support, and PyTorch has no {extra}"
    )
