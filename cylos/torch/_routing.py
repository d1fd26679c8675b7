# mypy: allow-untyped-calls, no-warn-return-any
"""Sending a call to the kernels or to PyTorch's own function, with the same result dtype."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import guard_or_true
from torch.jit._trace import is_tracing

import cylos.torch._autograd  # noqa: F401 (it registers the operators' derivatives)
from cylos.torch._arguments import Common, arguments_of
from cylos.torch._catalogue import CATALOGUE, Entry, Sample
from cylos.torch._memory import is_wrapper
from cylos.torch._operators import VALUE

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_REALS = (*_FLOATS, *_SIGNED, torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
# AMD's GPUs go by "cuda" too.
_DEVICES = ("cpu", "meta") if torch.version.hip else ("cpu", "meta", "cuda")
# The last two stand in for plain tensors in a trace.
_PLAIN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def evaluate(name: str, input: Tensor, target: Tensor, common: Common, **own: Any) -> Tensor:
    entry = CATALOGUE[name]
    arguments = arguments_of(entry, {"input": input, "target": target, **own}, common)
    tensors = {key: arguments[key] for key in entry.tensors if arguments[key] is not None}
    obstacle = _obstacle(entry, tensors)
    subclass = None if obstacle else _overriding_subclass(tensors)
    # What torch.jit.trace records is meant to run without Python.
    if not (obstacle or subclass or is_tracing()) and _has_usual_shapes(entry, tensors):
        return _run_operator(entry, arguments, tensors)

    extra = _missing_from_pytorch(entry, arguments)
    if not extra:
        shared = {key: value for key, value in own.items() if key not in entry.extras}
        return entry.counterpart(input=input, target=target, **shared)
    if obstacle:
        raise _unsupported(obstacle, extra)
    try:
        return _run_operator(entry, arguments, tensors)
    except (RuntimeError, TypeError) as error:
        if subclass:  # some pass any operator on to the tensors inside, and others know a few
            raise _unsupported(subclass, extra) from error
        raise


def _run_operator(entry: Entry, arguments: dict[str, Any], tensors: dict[str, Tensor]) -> Tensor:
    input, dtype = tensors["input"], _result_dtype(entry, tensors)
    if dtype == torch.float64:  # input alone sets the kernels' precision
        arguments["input"] = input.to(dtype)
    if "axis" in arguments and arguments["axis"] is None:
        arguments["axis"] = _class_axis(input)
    return VALUE[entry.name].op(0, *arguments.values()).to(dtype)


def _unsupported(obstacle: str, extra: str) -> NotImplementedError:
    return NotImplementedError(
        f"{obstacle}, which cylos's kernels do not support, and PyTorch has no {extra}"
    )


def _missing_from_pytorch(entry: Entry, arguments: dict[str, Any]) -> str | None:
    """Name the loss or an option in use, if PyTorch lacks it."""
    if entry.counterpart is None:
        return entry.name
    for name in entry.extras:
        value, default = arguments[name], entry.defaults[name]
        if name != "check" and (value is not None if default is None else value != default):
            return name
    if "ignore_index" in arguments and arguments["ignore_index"] is None:
        return "ignore_index of None"
    input = arguments["input"]
    if entry.sample is Sample.FEATURES and isinstance(input, Tensor) and input.ndim > 2:
        return f"{entry.name} of an input with more than two axes"
    is_weighted_l1 = entry.name == "l1_loss" and arguments["weight"] is not None
    if is_weighted_l1 and torch.overrides.has_torch_function((input, arguments["target"])):
        return "l1_loss that keeps its weight under __torch_function__"
    return None


def _obstacle(entry: Entry, tensors: dict[str, Any]) -> str | None:
    """Describe what keeps the kernels from taking these tensors, if anything does."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            return f"{name} is a {type(tensor).__name__}"
        # One meta tensor would make the operator return the others' results unwritten.
        if tensor.device.type not in _DEVICES or (tensor.is_meta and not tensors["input"].is_meta):
            return f"{name} is on {tensor.device}"
        if tensor.layout != torch.strided or tensor.is_nested:
            return f"{name} is sparse or nested"
        if tensor.dtype not in (_FLOATS if name in entry.differentiable else _REALS):
            return f"{name} has dtype {tensor.dtype}"
        if tensor.requires_grad and torch.is_grad_enabled() and name not in entry.differentiable:
            return f"{name} requires grad"
    return None


def _overriding_subclass(tensors: dict[str, Tensor]) -> str | None:
    """Describe a tensor whose class may have its own rules for PyTorch's loss, if there is one."""
    for name, tensor in tensors.items():
        if type(tensor) not in _PLAIN_TYPES and _has_own_rules(tensor):
            return f"{name} is a {type(tensor).__name__}"
    return None


def _has_own_rules(tensor: Tensor) -> bool:
    subclasses = [kind for kind in type(tensor).__mro__ if kind not in _PLAIN_TYPES]
    return is_wrapper(tensor) or any("__torch_function__" in vars(kind) for kind in subclasses)


def _class_axis(input: Tensor) -> int:
    return 1 if input.ndim > 1 else 0


def _has_usual_shapes(entry: Entry, tensors: dict[str, Tensor]) -> bool:
    """Whether the shapes are the kernels'. PyTorch also broadcasts, and allows no classes.

    A length that a trace cannot know counts as usual. The kernels check it when they run.
    """
    shape, target, axis = tensors["input"].shape, tensors["target"], _class_axis(tensors["input"])
    if entry.sample is Sample.FEATURES:
        weight = tensors["linear_weight"]
        return weight.ndim == 2 and guard_or_true(weight.shape[0] > 0)
    if entry.sample is Sample.ELEMENT:
        return _has_shape(target, shape)
    if entry.sample is Sample.ROW:
        return _has_shape(target, shape) and (len(shape) == 0 or guard_or_true(shape[-1] > 0))
    if len(shape) == 0 or not guard_or_true(shape[axis] > 0):
        return False
    holds_probabilities = target.is_floating_point() and _has_shape(target, shape)
    return holds_probabilities or _has_shape(target, shape[:axis] + shape[axis + 1 :])


def _has_shape(tensor: Tensor, shape: Sequence[int]) -> bool:
    return tensor.ndim == len(shape) and all(
        guard_or_true(a == b) for a, b in zip(tensor.shape, shape, strict=True)
    )


def _result_dtype(entry: Entry, tensors: dict[str, Tensor]) -> torch.dtype:
    input = tensors["input"]
    sources = [tensors[name] for name in entry.dtype_from if name in tensors]
    dtypes = [tensor.dtype for tensor in sources if tensor.is_floating_point()] or [input.dtype]
    if not input.is_meta and torch.is_autocast_enabled(input.device.type):
        dtypes.append(torch.float32)  # which the kernels compute in, so there is nothing to cast
    return functools.reduce(torch.promote_types, dtypes)
