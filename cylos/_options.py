"""Checks on scalar options."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cylos import _dtypes
from cylos._arrays import is_dask_array


def real_number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if not (isinstance(value, int) or _is_real_scalar(value)):
        raise TypeError(f"{name} is {value!r}, expected a real number")
    return float(value)


def _is_real_scalar(value: object) -> bool:
    if is_dask_array(value):  # converting it would compute it
        return False
    array = np.asarray(value)
    return array.ndim == 0 and _dtypes.is_real(array.dtype)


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


def fraction(name: str, value: object) -> float:
    number = real_number(name, value)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} is {number}, expected a number in [0, 1]")
    return number


def optional_integer(name: str, value: Any) -> int | None:
    if value is None or type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, expected an integer or None")
    return operator.index(value)


def whole_number(name: str, value: object) -> int:
    if isinstance(value, int | np.integer):
        return int(value)
    number = real_number(name, value)
    if not number.is_integer():
        raise ValueError(f"{name} is {number}, expected a whole number")
    return int(number)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}, expected True or False")
    return bool(value)


def choice(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}, expected one of {', '.join(map(repr, choices))}")
    return value
