# mypy: allow-untyped-calls
"""Where a function that is given a stand-in goes: to a rule, to a loss, or to the real logits."""

from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from cylos.torch import _private
from cylos.torch._fusion.following import IN_PLACE, RULES, usable, written
from cylos.torch._fusion.losses import OF_CYLOS, OF_PYTORCH, can_serve
from cylos.torch._fusion.stand_ins import (
    StandIn,
    is_adopted,
    link,
    replaced,
    stand_in_for,
    stand_ins_in,
    values_of,
)
from cylos.torch._fusion.values import Operation
from cylos.torch._routing import evaluate

# A stand-in has the layout of its logits, so it answers these methods, and all other attributes.
_OWN_METHODS = {
    *("size", "dim", "ndimension", "numel", "nelement", "__len__", "stride", "storage_offset"),
    *("element_size", "is_floating_point", "is_complex", "is_contiguous", "get_device"),
    *("is_conj", "is_neg", "is_inference", "_is_view", "__hash__", "requires_grad_"),
}
_ATTRIBUTES_OF_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_PYTORCHS_MODULES = {"torch", "torch._tensor", "torch.nn.functional", "torch.autograd"}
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
    found = None if is_attribute else _without_values(function, name, args, kwargs)
    return _with_values(function, name, args, kwargs) if found is None else found


def _plain_if_row(stand_in: StandIn) -> Tensor:
    """The compiler gives this class to the rows that a loop takes, though they are real."""
    with _private.without_subclasses():
        return stand_in.as_subclass(Tensor) if stand_in.logits is None else stand_in


def _is_own(name: str, is_attribute: bool, stand_in: StandIn) -> bool:
    if name in ("grad", "retains_grad"):  # `retain_grad` is passed on to the values.
        return is_adopted(stand_in) or not stand_in.logits.values.tensor
    if name in ("register_hook", "retain_grad"):
        return is_adopted(stand_in)
    if is_attribute:
        return name not in _ATTRIBUTES_OF_VALUES
    return name in _OWN_METHODS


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
    name = args[0] if function is evaluate else name
    cause, is_traced = f"{name} needs the whole logits", torch.compiler.is_dynamo_compiling()
    if not is_traced:
        for stand_in in stand_ins_in(_differentiated(name, args, kwargs)):
            _require_whole_gradient(stand_in)
    used: list[tuple[StandIn, Tensor, Any]] = []

    def values(stand_in: StandIn) -> Tensor:
        exposed = values_of(stand_in, cause)
        if not is_traced:
            used.append((stand_in, exposed, exposed.grad_fn))
        return exposed

    result = function(*replaced(args, values), **replaced(kwargs, values))
    for stand_in, exposed, node in used:
        if exposed.grad_fn is not node or name in ("register_hook", "retain_grad"):
            link(stand_in, exposed)
    return result


def _differentiated(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the arguments whose own gradients a function asks for."""
    if name in ("register_hook", "retain_grad"):
        return args[0]
    return args[1:2] if name == "grad" else kwargs.get("inputs") if name == "backward" else None


def _require_whole_gradient(stand_in: StandIn) -> None:
    if stand_in.logits.outcome.is_bypassed:
        raise RuntimeError(
            "a fused head's logits have no gradient of their own once they have been used: "
            "call their retain_grad() or register_hook() first, or remove fuse_head's handle"
        )


StandIn.handle = staticmethod(_handle)
