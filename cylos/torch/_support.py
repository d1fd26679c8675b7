# mypy: allow-untyped-calls, no-warn-return-any
"""Which tensors the kernels take, and the dtype that PyTorch's own function would give."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_or_true

from cylos._core.declarations.arguments import CoreAxis, Extent
from cylos._core.declarations.operator import Head
from cylos.torch import _private
from cylos.torch._arguments import FLOATS, PLAIN_TYPES
from cylos.torch._catalogue import Arguments, Entry
from cylos.torch._options import Boxed

_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
REALS = (*FLOATS, *_SIGNED, torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
# AMD's GPUs go by "cuda" too.
_DEVICES = ("cpu", "meta") if torch.version.hip else ("cpu", "meta", "cuda")
# A loss has the promoted dtype of its arrays, but for class ids, the arrays that only the operator
# knows how to read, and these, as in PyTorch.
_UNPROMOTED = {
    "huber_loss": ("target",),
    "binary_cross_entropy": ("target", "weight"),
    "binary_cross_entropy_with_logits": ("input", "weight", "pos_weight"),
    "soft_margin_loss": ("target",),
    "hinge_embedding_loss": ("target",),
    "multi_margin_loss": ("weight",),
    "cosine_embedding_loss": ("target",),
    "nll_loss": ("weight",),
}
_UNPROMOTED_EXTENTS = (Extent.IDS, Extent.ID_LISTS, Extent.OWN)


class Deferred(Tensor):
    """Logits that are not computed yet. Their `__torch_function__` also takes `evaluate`."""


def is_distributed(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"  # by name, since importing the class is slow


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its class runs the operators, so that its own memory may hold nothing."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def obstacle_among(entry: Entry, tensors: dict[str, Any]) -> str | None:
    """Describe what keeps the kernels from taking these tensors, if anything does."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            return f"{name} is a {type(tensor).__name__}"
        if found := obstacle_in(name, tensor, tensors[entry.first], name in entry.predictions):
            return found
        if (
            tensor.requires_grad
            and torch.is_grad_enabled()
            and not entry.has_gradient(name, tensors)
        ):
            return f"{name} requires grad"
        # torch.library's autograd would drop a tangent in silence.
        if not _private.HAS_AUTOGRAD_KERNELS and forward_ad.unpack_dual(tensor).tangent is not None:
            return f"{name} has a tangent"
    return None


def obstacle_in(name: str, tensor: Tensor, first: Tensor, must_be_float: bool) -> str | None:
    # One meta tensor would make the operator return the others' results unwritten.
    if (tensor.is_meta and not first.is_meta) or tensor.device.type not in _DEVICES:
        return f"{name} is on {tensor.device}"
    if tensor.layout != torch.strided or tensor.is_nested:
        return f"{name} is sparse or nested"
    if tensor.dtype not in (FLOATS if must_be_float else REALS):
        return f"{name} has dtype {tensor.dtype}"
    return None


def overriding_subclass(tensors: dict[str, Tensor]) -> str | None:
    """Describe a tensor whose class may have its own rules for PyTorch's loss, if there is one."""
    for name, tensor in tensors.items():
        if not is_plain(tensor):
            return f"{name} is a {type(tensor).__name__}"
    return None


def is_plain(tensor: Any) -> bool:
    """Whether it is a tensor that PyTorch's functions treat as they do any."""
    if type(tensor) in PLAIN_TYPES:
        return True
    return isinstance(tensor, Tensor) and not _has_own_rules(tensor)


def _has_own_rules(tensor: Tensor) -> bool:
    subclasses = [kind for kind in type(tensor).__mro__ if kind not in PLAIN_TYPES]
    return is_wrapper(tensor) or any("__torch_function__" in vars(kind) for kind in subclasses)


def _pytorchs_axis(entry: Entry, first: Tensor) -> int:
    """Where it can be chosen, PyTorch's is axis 1."""
    return (
        1 if entry.declaration.core_axis is CoreAxis.CHOSEN and first.ndim > 1 else first.ndim - 1
    )


def chosen_axis(entry: Entry, first: Tensor) -> int:
    """For a call that gives none."""
    is_of_images = entry.counterpart or entry.name == "dice_loss"
    return _pytorchs_axis(entry, first) if is_of_images else _default_axis(first)


def _default_axis(input: Tensor) -> int:
    """cylos's own rule. PyTorch's would take a language model's tokens for its classes."""
    if input.ndim > 2:
        raise ValueError(
            f"input has {input.ndim} axes, so axis is required: "
            "axis=1 for (batch, classes, ...), or axis=-1 for (..., classes)"
        )
    return -1


def has_usual_shapes(entry: Entry, tensors: dict[str, Tensor]) -> bool:
    """Whether the shapes are the kernels'. PyTorch also broadcasts, and allows no classes.

    A length that a trace cannot know counts as usual. The kernels check it when they run.
    """
    if entry.declaration.head:
        weight = tensors["linear_weight"]
        return weight.ndim == 2 and guard_or_true(weight.shape[0] > 0)
    if entry.counterpart is None:
        return True
    shape, axis = tensors[entry.first].shape, _pytorchs_axis(entry, tensors[entry.first])
    if entry.declaration.core_axis is CoreAxis.CHOSEN and len(shape) == 0:
        return False
    if (
        entry.declaration.core_axis is not CoreAxis.NONE
        and len(shape)
        and not guard_or_true(shape[axis] > 0)
    ):
        return False
    others = entry.positional[1:]
    return all(_is_usual(tensors[name], entry.extents[name], shape, axis) for name in others)


def _is_usual(tensor: Tensor, extent: Extent, shape: torch.Size, axis: int) -> bool:
    if extent is Extent.IDS_OR_PROBABILITIES and tensor.ndim == len(shape):
        return tensor.is_floating_point() and _has_shape(tensor, shape)
    if extent in (Extent.IDS, Extent.IDS_OR_PROBABILITIES):
        return _has_shape(tensor, shape[:axis] + shape[axis + 1 :])
    return extent not in (Extent.SAME, Extent.ID_LISTS) or _has_shape(tensor, shape)


def _has_shape(tensor: Tensor, shape: Sequence[int]) -> bool:
    return tensor.ndim == len(shape) and all(
        guard_or_true(a == b) for a, b in zip(tensor.shape, shape, strict=True)
    )


def result_dtype(entry: Entry, own: Arguments, autocasts: bool) -> torch.dtype:
    first, unpromoted = own[entry.first], _UNPROMOTED.get(entry.name, ())
    given = [
        own.get(name)
        for name, extent in entry.extents.items()
        if name not in unpromoted and extent not in _UNPROMOTED_EXTENTS
    ]
    dtypes = [t.dtype for t in given if isinstance(t, Tensor) and t.is_floating_point()]
    dtypes = dtypes or [first.dtype]
    if autocasts:
        dtypes.append(torch.float32)  # which the kernels compute in, so there is nothing to cast
    return functools.reduce(torch.promote_types, dtypes)


def autocast_factors(head: Head, arguments: Arguments) -> Arguments:
    """Return the layers' inputs and weights, as autocast has them multiplied."""
    half = torch.get_autocast_dtype(arguments["input"].device.type)
    factors = {name: arguments[name] for layer in head.layers.values() for name in layer[:2]}
    return {name: t.to(half) for name, t in factors.items() if t.dtype != torch.float64}


def missing_from_pytorch(entry: Entry, arguments: Arguments) -> str | None:
    """Name the loss or an option in use, if PyTorch lacks it."""
    if entry.counterpart is None:
        return entry.public_name
    for name in entry.extras:
        value, default = arguments[name], entry.defaults[name]
        if type(value) is Boxed:
            value = value.tensor
        if name != "check" and (value is not None if default is None else value != default):
            return name
    if "ignore_index" in arguments and arguments["ignore_index"] is None:
        return "ignore_index of None"
    input = arguments[entry.first]
    if entry.declaration.head and isinstance(input, Tensor) and input.ndim > 2:
        return f"{entry.name} of an input with more than two axes"
    is_weighted_l1 = entry.name == "l1_loss" and arguments["weight"] is not None
    if is_weighted_l1 and torch.overrides.has_torch_function((input, arguments["target"])):
        return "l1_loss that keeps its weight under __torch_function__"
    return None
