# mypy: no-warn-return-any
"""Sending a call to the kernels or to PyTorch's own function, with the same result dtype."""

import functools
from typing import Any, TypedDict

import torch
from torch import Tensor

from cylos.torch._autograd import differentiable_loss
from cylos.torch._catalogue import CATALOGUE, Entry, Sample

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# AMD's GPUs go by "cuda" too.
_DEVICES = ("cpu", "meta") if torch.version.hip else ("cpu", "meta", "cuda")


class Common(TypedDict, total=False):
    """The keywords that cylos adds to every loss."""

    sample_weight: Tensor | None
    denominator: Tensor | float | None
    check: bool


def evaluate(name: str, input: Tensor, target: Tensor, common: Common, **own: Any) -> Tensor:
    entry = CATALOGUE[name]
    arguments = _arguments_of(entry, {"input": input, "target": target, **own}, common)
    tensors = _tensors_among(entry, arguments)
    obstacle, extra = _obstacle(entry, tensors), _missing_from_pytorch(entry, arguments)
    if not extra and (obstacle or not _has_usual_shapes(entry, tensors)):
        shared = {key: value for key, value in own.items() if key not in entry.extras}
        return entry.counterpart(input=input, target=target, **shared)
    if obstacle:
        raise NotImplementedError(
            f"{obstacle}, which cylos's kernels do not support, and PyTorch has no {extra}"
        )

    dtype = _result_dtype(entry, tensors)
    if dtype == torch.float64:  # input alone sets the kernels' precision
        arguments["input"] = input.to(dtype)
    if "axis" in arguments and arguments["axis"] is None:
        arguments["axis"] = _class_axis(input)
    return differentiable_loss(name, *arguments.values()).to(dtype)


def _arguments_of(entry: Entry, own: dict[str, Any], common: Common) -> dict[str, Any]:
    """Return all of the loss's arguments, in its operator's order."""
    for keyword in common:
        if keyword not in Common.__annotations__:
            raise TypeError(f"{entry.name}() got an unexpected keyword argument {keyword!r}")
    given = {**entry.defaults, **own, **common}
    if isinstance(given["denominator"], int | float):
        given["denominator"] = torch.tensor(given["denominator"], dtype=torch.float64, device="cpu")
    return {name: given[name] for name in entry.types}


def _tensors_among(entry: Entry, arguments: dict[str, Any]) -> dict[str, Tensor]:
    tensors = {}
    for name, value in arguments.items():
        type_ = entry.types[name]
        if type_ == "Tensor" or (type_ == "Tensor?" and value is not None):
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} is a {type(value).__name__}, expected a tensor")
            tensors[name] = value
    return tensors


def _missing_from_pytorch(entry: Entry, arguments: dict[str, Any]) -> str | None:
    """Name the loss or an option in use, if PyTorch lacks it."""
    if entry.counterpart is None:
        return entry.name
    for name in entry.extras:
        value, default = arguments[name], entry.defaults[name]
        if name != "check" and (value is not None if default is None else value != default):
            return name
    return None


def _obstacle(entry: Entry, tensors: dict[str, Tensor]) -> str | None:
    """Describe what keeps the kernels from taking these tensors, if anything does."""
    for name, tensor in tensors.items():
        # One meta tensor would make the operator return the others' results unwritten.
        if tensor.device.type not in _DEVICES or (tensor.is_meta and not tensors["input"].is_meta):
            return f"{name} is on {tensor.device}"
        if tensor.layout != torch.strided or tensor.is_nested:
            return f"{name} is sparse or nested"
        if tensor.is_complex() or (name in entry.differentiable and tensor.dtype not in _FLOATS):
            return f"{name} has dtype {tensor.dtype}"
        if tensor.requires_grad and torch.is_grad_enabled() and name not in entry.differentiable:
            return f"{name} requires grad"
    return None


def _class_axis(input: Tensor) -> int:
    return 1 if input.ndim > 1 else 0


def _has_usual_shapes(entry: Entry, tensors: dict[str, Tensor]) -> bool:
    """Whether the shapes are the kernels'. PyTorch also broadcasts, and allows no classes."""
    shape, target, axis = tensors["input"].shape, tensors["target"], _class_axis(tensors["input"])
    if entry.sample is Sample.FEATURES:
        return tensors["linear_weight"].ndim == 2 and len(tensors["linear_weight"]) > 0
    if entry.sample is Sample.ELEMENT:
        return target.shape == shape
    if entry.sample is Sample.ROW:
        return target.shape == shape and (not shape or shape[-1] > 0)
    if not shape or shape[axis] == 0:
        return False
    holds_probabilities = target.shape == shape and target.is_floating_point()
    return holds_probabilities or target.shape == shape[:axis] + shape[axis + 1 :]


def _result_dtype(entry: Entry, tensors: dict[str, Tensor]) -> torch.dtype:
    input = tensors["input"]
    sources = [tensors[name] for name in entry.dtype_from if name in tensors]
    dtypes = [tensor.dtype for tensor in sources if tensor.is_floating_point()] or [input.dtype]
    if not input.is_meta and torch.is_autocast_enabled(input.device.type):
        dtypes.append(torch.float32)  # which the kernels compute in, so there is nothing to cast
    return functools.reduce(torch.promote_types, dtypes)
