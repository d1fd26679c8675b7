"""The symbols that a user's function runs on. NumPy hands them its functions' calls."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from cylos._core.arrays import dtypes
from cylos._core.declarations.options import is_scalar
from cylos._core.tracing.program import Program, Real, Traced, program_for
from cylos._ops.custom import functions
from cylos._ops.custom.functions import COMPARISONS, FUNCTIONS, LOGIC, OF_CONDITIONS

MOST_OPERATIONS = 1000
# How many operations these count as, since each becomes many.
_COSTS = {"gammaln": 50} | dict.fromkeys(["erf", "erfc", "ndtr", "log_ndtr"], 20)

_SUPPORTED = (
    "write one element's loss with numbers, + - * / **, comparisons, & | ~, NumPy's where, clip, "
    "minimum, maximum, abs, sign, square, sqrt, exp, expm1, log, log1p, logaddexp and tanh, "
    "and SciPy's expit, log_expit, xlogy, gammaln, erf, erfc, ndtr and log_ndtr"
)
_USE_WHERE = "compute both sides, and choose with np.where"
_REDUCING = "return one element's loss, and let the call's `reduction` sum or average it"
_ARITHMETIC_OF_BOOLS = ("add", "multiply", "absolute")
_BITWISE = ("bitwise_and", "bitwise_or", "invert")
_REDUCTIONS = ("sum", "mean", "average", "max", "min", "amax", "amin", "dot", "matmul", "norm")


def trace(function: Callable[..., Any], arrays: int, options: tuple[str, ...]) -> Program:
    """Return a program whose one output is the loss."""
    counter = count(1)
    loss = function(
        *(Element(Traced("argument", i), counter) for i in range(arrays)),
        **{n: Element(Traced("option", i), counter, varies=False) for i, n in enumerate(options)},
    )
    if not (isinstance(loss, Element) or _is_number(loss)):
        raise TypeError(f"the function returns a {type(loss).__name__}, expected an element's loss")
    return program_for([_value_of(loss)])


def _refuse(what: str, remedy: str = _SUPPORTED) -> NoReturn:
    raise TypeError(f"a custom loss cannot use {what}: {remedy}")


def _refusing(what: str, remedy: str = _SUPPORTED) -> Callable[..., NoReturn]:
    return lambda *args, **kwargs: _refuse(what, remedy)


def _remedy_for(name: str) -> str:
    return _REDUCING if name in _REDUCTIONS else _SUPPORTED


class Element(NDArrayOperatorsMixin):
    """It `varies` if it stands for an array, and not for a number that the options give."""

    def __init__(
        self, value: Real, counter: Iterator[int], varies: bool = True, is_condition: bool = False
    ) -> None:
        self._value, self._counter = value, counter
        self._varies, self._is_condition = varies, is_condition

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> "Element":
        name, [out] = ufunc.__name__, keywords.pop("out", [None])[:1]
        if method != "__call__":
            _refuse(f"{name}.{method}", _REDUCING)
        if keywords or not (out is None or isinstance(out, Element)):
            _refuse(f"{name} with {next(iter(keywords), 'out')}=", "leave that keyword out")
        if name in _BITWISE:
            inputs = tuple(map(_as_mask, inputs))
        are_conditions = all(map(_is_condition, inputs))
        # Comparisons of options are Python's own bools, whose arithmetic gives numbers.
        gives_number = name in _ARITHMETIC_OF_BOOLS and not any(map(_varies, inputs))
        if are_conditions and not (gives_number and name == "add"):
            name = OF_CONDITIONS.get(name, name)
        if name.startswith("bitwise_") or name == "invert":
            _refuse(name, "& | and ~ join bool arrays and comparisons, each in its own parentheses")
        if name not in FUNCTIONS:
            _refuse(name, _remedy_for(name))
        result = self._applying(FUNCTIONS[name], inputs, _COSTS.get(name, 1))
        is_logic = name in COMPARISONS or name in LOGIC or (are_conditions and name == "absolute")
        result._is_condition = is_logic and not gives_number
        if out is None or not out._varies:
            return result
        out._value = result._value  # as in `d *= 2`, which other names for d see too
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> "Element":
        if function is np.where and len(args) == 3:
            result = self._applying(functions.where, args)
            result._is_condition = all(map(_is_condition, args[1:]))
            return result
        if function is np.clip:
            return _clip(*args, **keywords)
        _refuse(function.__name__, _remedy_for(function.__name__))

    def astype(self, dtype: Any) -> "Element":
        kind = np.dtype(dtype).kind
        if kind == "b":
            truth = self._value if self._is_condition else functions.where(self._value, 1.0, 0.0)
            return Element(truth, self._counter, self._varies, is_condition=True)
        if kind == "u":
            _refuse(f"astype({np.dtype(dtype)})", "its differences wrap around, so use float")
        if kind != "f" and not (kind == "i" and self._is_condition):
            _refuse(f"astype({np.dtype(dtype)})", "the first array sets the precision")
        return self._applying(FUNCTIONS["positive"], [self])

    def _applying(self, function: functions.Function, inputs: Any, cost: int = 1) -> "Element":
        if max(next(self._counter) for _ in range(cost)) > MOST_OPERATIONS:
            raise ValueError(
                f"the function has over {MOST_OPERATIONS} operations, expected at most that many, "
                f"with gammaln counting as {_COSTS['gammaln']}, "
                f"and erf, erfc, ndtr and log_ndtr as {_COSTS['erf']}"
            )
        value = function(*(x if x is None else _value_of(x) for x in inputs))
        return Element(value, self._counter, any(map(_varies, inputs)))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a custom loss cannot use .{name}: {_remedy_for(name)}")

    __bool__ = _refusing(
        "an element or an option in `if`, `and`, `or`, `not`, `min`, `max` or `a < b < c`",
        f"{_USE_WHERE}, or use & | ~, np.minimum and np.maximum",
    )
    __float__ = __int__ = __index__ = __round__ = _refusing(
        "float(), int(), round() or the math module", "use NumPy's functions, such as np.log"
    )
    __getitem__ = __setitem__ = _refusing("indexing", _USE_WHERE)
    __len__ = __iter__ = _refusing("len() or a loop over an array", _REDUCING)
    __array__ = _refusing("a function that needs a real array, as np.asarray does")


def _clip(a: Any, a_min: Any = None, a_max: Any = None, **keywords: Any) -> Element:
    inputs = a, keywords.pop("min", a_min), keywords.pop("max", a_max)
    if keywords:
        _refuse(f"clip with {next(iter(keywords))}=", "leave that keyword out")
    return next(x for x in inputs if isinstance(x, Element))._applying(functions.clip, inputs)


def _is_number(x: object) -> bool:
    return isinstance(x, int) or is_scalar(x, dtypes.is_real)


def _is_condition(x: object) -> bool:
    return x._is_condition if isinstance(x, Element) else isinstance(x, bool | np.bool_)


def _varies(x: object) -> bool:
    return isinstance(x, Element) and x._varies


def _as_mask(x: Any) -> Any:
    """An array that meets & | or ~ holds bools, unless it is the first, which has the gradient."""
    value = x._value if isinstance(x, Element) else None
    if isinstance(value, Traced) and value.operation == "argument" and value.operands != (0,):
        return Element(Traced("mask", value), x._counter, is_condition=True)
    return x


def _value_of(x: Any) -> Real:
    if isinstance(x, Element):
        return x._value
    if not _is_number(x):
        _refuse(
            f"a {type(x).__name__} as a constant",
            "constants are real numbers, and an array needs a positional parameter of its own",
        )
    return float(x)
