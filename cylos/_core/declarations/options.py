"""Checks on scalar options."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from cylos._core.arrays import dtypes
from cylos._core.arrays.conversion import is_dask_array, is_masked

# Python may refuse to print a longer integer, and errors print their options.
_MOST_BITS = 2048


def shown(value: object) -> str:
    try:
        return repr(value)
    except ValueError:
        return f"a huge {type(value).__name__}"


def real_number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if not (isinstance(value, int) or is_scalar(value, dtypes.is_real, name)):
        raise TypeError(f"{name} is {shown(value)}, expected a real number")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is {shown(value)}, expected a value that float64 holds") from None


def require_constant(name: str, value: Any) -> None:
    """Refuse a PyTorch tensor whose derivatives would be lost if it were read as a number."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return
    if value.requires_grad and torch.is_grad_enabled():
        found = "requires grad"
    elif torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
        found = "has a tangent"
    else:
        return
    raise TypeError(
        f"{name} {found}, but cylos reads it as a plain number. To learn it, scale the input "
        "with it, or make it an array argument of a custom loss. Otherwise pass its .detach()."
    )


def is_scalar(
    value: object, accepts: Callable[[dtypes.Dtype], bool], name: str = "a constant"
) -> bool:
    # Converting a Dask array would compute it, and converting a ragged list raises.
    if is_dask_array(value) or is_masked(value) or isinstance(value, list | tuple | range):
        return False
    require_constant(name, value)
    array = np.asarray(value)
    return array.ndim == 0 and accepts(array.dtype)


def positive(name: str, value: object) -> float:
    number = real_number(name, value)
    if not number > 0:
        raise ValueError(f"{name} is {number}, expected a positive number")
    return number


def non_negative(name: str, value: object) -> float:
    number = real_number(name, value)
    if not number >= 0:
        raise ValueError(f"{name} is {number}, expected a non-negative number")
    return number


def finite(name: str, value: object, least: float = -math.inf) -> float:
    number = real_number(name, value)
    if not (math.isfinite(number) and number >= least):
        kind = "number" if least == -math.inf else f"number of at least {least:g}"
        raise ValueError(f"{name} is {number}, expected a finite {kind}")
    return number


finite_non_negative = partial(finite, least=0)


def finite_positive(name: str, value: object) -> float:
    return finite(name, positive(name, value))


def fraction(name: str, value: object) -> float:
    number = real_number(name, value)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} is {number}, expected a number in [0, 1]")
    return number


def optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return partial(_unless_none, check)


def _unless_none(check: Callable[[str, Any], Any], name: str, value: object) -> Any:
    return None if value is None else check(name, value)


def optional_axes(name: str, value: object) -> tuple[int, ...] | None:
    if value is None:
        return None
    with suppress(TypeError):
        given = value if isinstance(value, tuple | list) else [value]
        axes = [optional_integer(name, axis) for axis in given]
        if None not in axes:
            return tuple(axis for axis in axes if axis is not None)
    raise TypeError(f"{name} is {shown(value)}, expected an integer, a tuple of them or None")


def optional_integer(name: str, value: Any) -> int | None:
    if value is None or (type(value) is int and value.bit_length() <= _MOST_BITS):
        return value
    if not (isinstance(value, bool) or is_masked(value)):
        with suppress(TypeError):  # every array has __index__, but few are integers
            return _printable(name, operator.index(value))
    raise TypeError(f"{name} is {shown(value)}, expected an integer or None")


def _printable(name: str, integer: int) -> int:
    if integer.bit_length() > _MOST_BITS:
        raise ValueError(f"{name} has {integer.bit_length()} bits, expected at most {_MOST_BITS}")
    return integer


def whole_number(name: str, value: object) -> int:
    if isinstance(value, int | np.integer) and not isinstance(value, np.timedelta64):
        return _printable(name, int(value))
    number = real_number(name, value)
    if not number.is_integer():
        raise ValueError(f"{name} is {number}, expected a whole number")
    return int(number)


def byte_count(name: str, value: object) -> int:
    count = whole_number(name, value)
    if not 0 < count < 2**63:
        raise ValueError(f"{name} is {count}, expected a positive number of bytes that int64 holds")
    return count


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {shown(value)}, expected True or False")
    return bool(value)


def choice(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{name} is {shown(value)}, expected one of {', '.join(map(repr, choices))}"
        )
    return value


def checked_wrt(wrt: object, differentiable: tuple[str, ...]) -> str | tuple[str, ...]:
    names = tuple(wrt) if isinstance(wrt, tuple | list) else (wrt,)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"wrt is {shown(wrt)}, expected an argument's name or a tuple of them")
        if name not in differentiable:
            raise ValueError(f"wrt names {name!r}, expected one of {', '.join(differentiable)}")
    if not names or len(set(names)) < len(names):
        raise ValueError(f"wrt is {wrt}, expected at least one name, and none twice")
    return wrt if isinstance(wrt, str) else names
