# mypy: allow-untyped-calls, allow-subclassing-any, no-warn-return-any
"""The short way for an eager call that reduces plain CPU tensors to a scalar.

The operator registry costs several times what a small loss does. Where nothing traces, transforms
or watches a call, it goes straight to the kernels. Whatever else there is to do, down to wording
an error, is left to the operators.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import _C, Tensor
from torch.autograd import Function, forward_ad

from cylos._declarations.operator import CoreAxis
from cylos.torch._arguments import Common, arguments_of
from cylos.torch._autograd import Gradients, are_readable, gradients, scale
from cylos.torch._catalogue import Arguments, Entry, tensors_among
from cylos.torch._memory import allocate_like
from cylos.torch._support import core_axis_of, has_usual_shapes, obstacle_among, result_dtype

Names = tuple[str, ...]

_TENSORS = {Tensor, torch.nn.Parameter}
_SCALARS = {type(None), bool, int, float, str}
_PRECISE = (torch.float32, torch.float64)


class _Route(NamedTuple):
    """What follows from a call's options, and from its tensors' dtypes and numbers of axes."""

    entry: Entry
    names: tuple[str, ...]  # of the tensors, the positional ones first
    needed: tuple[str, ...]  # gradients
    keywords: Arguments  # of the loss, but for the arrays
    options: Arguments  # of its operators
    dtype: torch.dtype


class _Exported:
    """DLPack without the Python in `Tensor.__dlpack__`. `Tensor.numpy` would forbid resizing."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return _C._to_dlpack_versioned(self._tensor)


def evaluate(entry: Entry, positional: Any, options: Arguments, common: Common) -> Tensor | None:
    """Return the loss, or None if the call must go the long way."""
    if (
        torch.compiler.is_compiling()
        or _C._dynamo.eval_frame.get_eval_frame_callback()
        or _C._len_torch_dispatch_stack()
        or _C._len_torch_function_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
        or _C._autograd._top_saved_tensors_default_hooks(True)  # which a checkpoint frees by
    ):
        return None
    denominator = common.get("denominator")
    if type(denominator) in (int, float):  # it changes too often to be part of a route
        common = {**common, "denominator": None}
    described, tensors, arrays = [], [], []
    try:
        for value in *positional, *options.values(), *common.values():
            if type(value) in _SCALARS:
                described.append(value)
            elif type(value) in _TENSORS and value.is_cpu and not value.is_neg():
                if not value.untyped_storage().data_ptr():
                    return None
                described.append((value.dtype, value.ndim, value.requires_grad))
                tensors.append(value)
                arrays.append(np.from_dlpack(_Exported(value)))
            else:
                return None
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        route = _route(entry, (*options,), (*common,), modes, *described)
        if route is None or not arrays[0].size:
            return None
        keywords, count = route.keywords.copy(), len(positional)
        if len(arrays) > count:
            keywords.update(zip(route.names[count:], arrays[count:], strict=True))
        if type(denominator) in (int, float):
            keywords["denominator"] = denominator
        if not route.needed:
            value = entry.loss._call("__call__", (*arrays[:count],), keywords)
            return torch.scalar_tensor(value, dtype=route.dtype)
        grads, outs = {}, []
        for name in route.needed:
            grads[name] = allocate_like(tensors[route.names.index(name)])
            outs.append(np.from_dlpack(_Exported(grads[name])))
        keywords["out"] = (*outs,)
        value, _ = entry.loss._call("value_and_grad", (*arrays[:count],), keywords)
        return _record([grads, route, denominator, value], *tensors)
    except (BufferError, RuntimeError, TypeError, ValueError):
        return None


@lru_cache(maxsize=256, typed=True)
def _route(
    entry: Entry, options: Names, common: Names, modes: tuple[bool, bool], *described: Any
) -> _Route | None:
    """Judge a call by stand-ins for its tensors. The kernels refuse lengths that do not match."""
    given = dict(
        zip((*entry.positional, *options, *common), map(_stand_in, described), strict=True)
    )
    added: Any = {name: given[name] for name in common}
    own = {name: given[name] for name in given if name not in common}
    arguments, tensors = arguments_of(entry, own, added), tensors_among(given)
    needed = tuple(name for name, tensor in tensors.items() if modes[0] and tensor.requires_grad)
    if (
        entry.has_layer
        or arguments["reduction"] == "none"
        or arguments["reduce_axes"] is not None
        or tensors.keys() != tensors_among(arguments).keys()
        or obstacle_among(entry, tensors)
        or not has_usual_shapes(entry, tensors)
        or any(tensors[name].dtype not in _PRECISE for name in (entry.first, *needed))
        or result_dtype(entry, own) != tensors[entry.first].dtype
    ):
        return None
    if entry.core_axis is CoreAxis.CHOSEN and arguments["axis"] is None:
        arguments["axis"] = core_axis_of(entry, tensors[entry.first])
    arguments = {name: value for name, value in arguments.items() if name not in tensors}
    keywords = {name: value for name, value in arguments.items() if value != entry.defaults[name]}
    keywords |= {"wrt": needed} if needed else {}
    return _Route(entry, (*tensors,), needed, keywords, arguments, tensors[entry.first].dtype)


def _stand_in(described: Any) -> Any:
    if not isinstance(described, tuple):
        return described
    dtype, ndim, requires_grad = described
    return torch.ones([1] * ndim, dtype=dtype, requires_grad=requires_grad)


class _Found(Function):
    """A node for a loss whose gradients were found with it, for an incoming gradient of 1."""

    @staticmethod
    def forward(ctx: Any, found: list[Any], *tensors: Tensor) -> Tensor:
        ctx.found = found
        ctx.save_for_backward(*tensors)
        return torch.scalar_tensor(found.pop(), dtype=found[1].dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        held, route, denominator = ctx.found
        ctx.found = None, route, denominator  # only one backward pass can own the memory
        if held and not torch.is_grad_enabled() and are_readable(grad_output):
            grads, factor = held, grad_output.item()
            for grad in grads.values():
                scale(grad, factor)
        else:
            given = dict(zip(route.names, ctx.saved_tensors, strict=True))
            grads = _recomputed(route, {"denominator": denominator} | given, grad_output)
        return None, *map(grads.get, route.names)


def _recomputed(route: _Route, given: Arguments, grad_output: Tensor) -> dict[str, Tensor]:
    arguments = arguments_of(route.entry, route.options | given, {}) | {"batch_dims": 0}
    found = gradients(route.entry, arguments, route.needed, grad_output)
    by_name = dict(zip(route.entry.differentiable, found, strict=True))
    return {name: by_name[name] for name in route.needed}


# `Function.apply` would first look for the transforms that `evaluate` has ruled out.
_record = super(Function, _Found).apply
