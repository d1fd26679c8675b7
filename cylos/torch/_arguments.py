# mypy: allow-untyped-calls, no-warn-return-any
"""Turning a call's arguments into those that its operator's schema takes."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, TypedDict

import numpy as np
import torch
from torch import SymFloat, SymInt, Tensor
from torch.overrides import is_tensor_like

from cylos._core.declarations import options
from cylos._core.declarations.operator import REDUCTIONS
from cylos.torch._catalogue import Arguments, Entry
from cylos.torch._options import FLOAT_TYPES, Boxed, tensor_of
from cylos.torch._private import TRACED_TYPES

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Only the compiler gives a buffer a type of its own.
PLAIN_TYPES = (Tensor, torch.nn.Parameter, torch.nn.Buffer, *TRACED_TYPES)


class Common(TypedDict, total=False):
    """The keywords that cylos adds to every loss."""

    sample_weight: Tensor | None
    denominator: Tensor | float | np.number[Any] | np.ndarray[Any, Any] | None
    check: bool
    reduce_axes: int | tuple[int, ...] | None
    dtype: torch.dtype | None


def arguments_of(entry: Entry, own: Arguments, common: Common) -> Arguments:
    """Return all of the operator's arguments, in its schema's order."""
    for keyword in common:
        if keyword not in (Common.__annotations__ if entry.declaration.is_loss else entry.types):
            raise TypeError(f"{entry.public_name}() got an unexpected keyword argument {keyword!r}")
    given = {**entry.defaults, **own, **common}
    for name in entry.scalars:
        value = given[name]
        # To the compiler, NumPy's arrays are tensor-like.
        if isinstance(value, np.ndarray) or not (value is None or is_tensor_like(value)):
            given[name] = _scalar_tensor(name, value)
    return {name: converted(name, type_, given[name]) for name, type_ in entry.types.items()}


def requested_dtype(common: Common) -> torch.dtype | None:
    dtype = common.get("dtype")
    if dtype is None or dtype in FLOATS:
        return dtype
    raise TypeError(f"dtype is {dtype!r}, expected one of {', '.join(map(str, FLOATS))}")


def _scalar_tensor(name: str, value: Any) -> Tensor:
    if not torch.compiler.is_dynamo_compiling():
        value = _real(name, value)
    elif isinstance(value, np.ndarray):  # as the compiler sees NumPy's scalars too
        return torch.as_tensor(value)
    return tensor_of(value)


def converted(name: str, type_: str, value: Any) -> Any:
    if type(value) in _READY[type_]:
        return value
    if type_.startswith("Tensor"):
        if not is_tensor_like(value):
            raise TypeError(f"{name} is a {type(value).__name__}, expected a tensor")
        return value
    is_float = type_ in FLOAT_TYPES
    if is_float and isinstance(value, np.ndarray) and torch.compiler.is_dynamo_compiling():
        value = torch.as_tensor(value)
    if isinstance(value, Tensor) and value.numel() == 1:
        options.require_constant(name, value)
        if is_float and type(value) in PLAIN_TYPES and not value.is_complex():
            # A copy, since a schedule may change the tensor before the backward pass.
            return Boxed(value.cpu().to(torch.float64, copy=True).reshape(()))
        value = value.item()
    return _CONVERSIONS[type_.removesuffix("?")](name, value)


def _real(name: str, value: Any) -> Any:
    if isinstance(value, SymFloat | SymInt):
        return torch.sym_float(value)
    return float(value) if isinstance(value, Fraction) else options.real_number(name, value)


def _integer(name: str, value: Any) -> Any:
    if isinstance(value, SymInt):
        return value
    integer = value if type(value) is int else options.whole_number(name, value)
    if not -(2**63) <= integer < 2**63:
        raise ValueError(f"{name} is {options.shown(integer)}, expected a value that int64 holds")
    return integer


def _axes(name: str, value: Any) -> list[Any]:
    axes = value if isinstance(value, tuple | list) else [value]
    if any(isinstance(axis, bool) for axis in axes):
        raise TypeError(f"{name} is {value}, expected an integer or a tuple of them")
    return [_integer(name, axis) for axis in axes]


def _word(name: str, value: Any) -> str:
    """The loss checks a string itself, since only it knows its choices."""
    if isinstance(value, str):
        return value
    if name == "reduction":
        return options.choice(name, value, REDUCTIONS)
    raise ValueError(f"{name} is {options.shown(value)}, expected a string")


def _flag(name: str, value: Any) -> bool:
    return bool(value) if value is None or isinstance(value, int) else options.flag(name, value)


# For each of the schemas' types, the Python types that need no second look.
_READY: dict[str, tuple[type, ...]] = {
    "Tensor": (Tensor,),
    "Tensor?": (Tensor, type(None)),
    "float": (float,),
    "float?": (float, type(None)),
    "int": (),
    "int?": (type(None),),
    "int[]?": (type(None),),
    "bool": (bool,),
    "str": (str,),
}
_CONVERSIONS: dict[str, Callable[[str, Any], Any]] = {
    "float": _real,
    "int": _integer,
    "int[]": _axes,
    "bool": _flag,
    "str": _word,
}
