# mypy: allow-untyped-calls
"""Where a function that is given a stand-in goes: to a rule, to a loss, or to the real logits."""

from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from cylos.torch import _private
from cylos.torch._fusion.exposure import is_adopted, link, values_of
from cylos.torch._fusion.following import IN_PLACE, RULES, usable, written
from cylos.torch._fusion.logits import Layout
from cylos.torch._fusion.losses import OF_CYLOS, OF_PYTORCH, can_serve
from cylos.torch._fusion.stand_ins import (
    StandIn,
    replaced,
    stand_in_for,
    stand_ins_in,
)
from cylos.torch._fusion.values import Operation
from cylos.torch._routing import evaluate

# A stand-in has the layout of its logits, until a method such as `squeeze_` changes theirs.
_OF_LAYOUT = {
    *("shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__", "stride"),
    *("dtype", "element_size", "is_floating_point", "is_complex", "is_contiguous"),
}
_OWN_METHODS = {
    *("storage_offset", "get_device", "is_conj", "is_neg", "is_inference", "_is_view"),
    *("__hash__", "requires_grad_"),
}
_ATTRIBUTES_OF_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_PYTORCHS_MODULES = {"torch", Tensor.backward.__module__, "torch.nn.functional", "torch.autograd"}
_HOOKING = {"register_hook", "retain_grad"}
_COMMUTING = {"mul", "add"}
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}  # which PyTorch takes too


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _identify(function: Any) -> tuple[str, str]:
    """Return its name and kind. Another library's name includes its module."""
    name = getattr(function, "__name__", repr(function))
    if name in ("__get__", "__set__"):
        owner = function.__self__
        kind = "method" if isinstance(owner, FunctionType) else "attribute"
        return getattr(owner, "fget", owner).__name__, kind
    module = getattr(function, "__module__", None) or "torch"
    return name if module in _PYTORCHS_MODULES else f"{module}.{name}", "call"


@_private.eager_on_2_10
def _handle(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name, kind = _identify(function)
    if kind == "method":  # The compiler asks for one that is written in Python, and then calls it.
        method = partial(_call_method, name)
        return lambda *more, **named: _route(method, name, False, (args[0], *more), named)
    return _route(function, name, kind == "attribute", args, kwargs)


def _call_method(name: str, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


def _route(
    function: Any, name: str, is_attribute: bool, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    stand_ins = stand_ins_in((args, kwargs))
    if any(each.logits is None for each in stand_ins):
        if torch.compiler.is_dynamo_compiling():
            _private.break_graph("a loop takes the rows of a fused head's logits")
        return function(*replaced(args, _plain_if_row), **replaced(kwargs, _plain_if_row))
    if args and isinstance(args[0], StandIn) and _is_own(name, is_attribute, args[0]):
        with _private.without_subclasses():
            return function(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling() and (
        any(map(is_adopted, stand_ins)) or _private.is_tracing_a_custom_function()
    ):
        _private.break_graph("a custom autograd.Function takes a fused head's logits")
    if any(each.logits.outcome.is_captured for each in stand_ins):
        _require_capture()
    found = None if is_attribute else _without_values(function, name, args, kwargs)
    return _with_values(function, name, args, kwargs) if found is None else found


def _require_capture() -> None:
    if not torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a fused head's logits from a CUDA graph are read outside of it, where a replay would "
            "not update them: have the captured code return logits.data"
        )


def _plain_if_row(stand_in: StandIn) -> Tensor:
    """The compiler gives this class to the rows that a loop takes, though they are real."""
    with _private.without_subclasses():
        return stand_in.as_subclass(Tensor) if stand_in.logits is None else stand_in


def _is_own(name: str, is_attribute: bool, stand_in: StandIn) -> bool:
    """Whether the stand-in itself can answer, as it can for most attributes."""
    has_values = len(stand_in.logits.values.tensor) > 0
    if name in _OF_LAYOUT:
        return not has_values
    if name in ("grad", "retains_grad"):
        return not has_values or is_adopted(stand_in)
    if name in _HOOKING:
        return is_adopted(stand_in)
    return name not in _ATTRIBUTES_OF_VALUES if is_attribute else name in _OWN_METHODS


def _without_values(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if function is evaluate:
        name, common, first, *rest = args
        logits = usable(first) if name in OF_CYLOS else None
        if logits is None or not can_serve(logits, name):
            return None
        return OF_CYLOS[name](logits, common, *rest, **kwargs)
    if name in _COMMUTING and len(args) == 2 and not isinstance(args[0], StandIn):
        args = args[::-1]
    logits = usable(args[0]) if args and "out" not in kwargs else None
    if logits is None:
        return None
    operation = Operation(function, tuple(args[1:]), kwargs)
    if name in OF_PYTORCH and can_serve(logits, name):
        keywords = {_NUMPY_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
        return OF_PYTORCH[name](logits, *args[1:], **keywords)
    if name == "detach_":
        with _private.without_subclasses():
            args[0].detach_().logits = RULES["detach"](logits, operation)
        return args[0]
    if name in IN_PLACE and logits is args[0].logits:
        found = written(logits, IN_PLACE[name], operation)
        if found is None:
            return None
        args[0].logits = found
        return args[0]
    if name == "register_hook" and _is_fsdps(*args[1:], **kwargs):
        handles = [tensor.register_hook(*args[1:], **kwargs) for tensor in logits.form.learned()]
        return handles[0] if handles else None
    rule = RULES.get(name[2:-2] if name.startswith("__") else name)
    found = None if rule is None else rule(logits, operation)
    if found is None:
        return None
    return args[0] if found is logits else stand_in_for(found)


def _is_fsdps(hook: Any) -> bool:
    """FSDP hooks a module's results to learn that its backward pass begins, and reads no gradient.

    So its hook can go on the form's tensors, which every gradient has to pass.
    """
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return module.startswith("torch.distributed.fsdp")


def _with_values(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    cause = f"{args[0] if function is evaluate else name} needs the whole logits"
    if torch.compiler.is_dynamo_compiling():
        args, kwargs = replaced((args, kwargs), lambda stand_in: values_of(stand_in, cause))
        return function(*args, **kwargs)
    differentiated = stand_ins_in(_differentiated(name, args, kwargs))
    if differentiated and all(map(is_adopted, differentiated)):
        with _private.without_subclasses():  # Each is the very node that the gradient is by.
            return function(*args, **kwargs)
    for stand_in in differentiated:
        _require_whole_gradient(stand_in)
    used: list[tuple[StandIn, Tensor, Any]] = []

    def values(stand_in: StandIn) -> Tensor:
        exposed = values_of(stand_in, cause)
        used.append((stand_in, exposed, exposed.grad_fn))
        return exposed

    result = function(*replaced(args, values), **replaced(kwargs, values))
    for stand_in, exposed, node in used:
        outcome = stand_in.logits.outcome
        if isinstance(result, Tensor) and outcome.is_frozen and outcome.settings.changes_loss():
            outcome.watch(result, cause)  # It may have a term that learns.
        if Layout.of(exposed) != stand_in.logits.layout:
            continue
        if exposed.grad_fn is not node or name in _HOOKING:
            link(stand_in, exposed)
        if result is exposed and name.endswith("_"):  # An operation in place returns its operand.
            result = stand_in
    return result


def _differentiated(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the arguments whose own gradients a function asks for."""
    if name == "retain_grad" or (name == "register_hook" and not _is_fsdps(*args[1:], **kwargs)):
        return args[0]
    return args[1:2] if name == "grad" else kwargs.get("inputs") if name == "backward" else None


def _require_whole_gradient(stand_in: StandIn) -> None:
    if stand_in.logits.values.memory.is_bypassed:
        raise RuntimeError(
            "a fused head's logits have no gradient of their own once they have been used: "
            "call their retain_grad() or register_hook() first, or remove fuse_head's handle"
        )


StandIn.handle = staticmethod(_handle)
