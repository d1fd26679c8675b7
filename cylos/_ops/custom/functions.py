"""NumPy's and SciPy's functions by their names, as operations that have derivatives.

A condition is a choice between the numbers 1 and 0, so arithmetic on it needs nothing more.
"""

import math
from collections.abc import Callable
from functools import partial

from cylos._core.tracing.program import Real, Traced
from cylos._ops.custom.algebra import choice, guarded_product, is_constant, negative, power

Function = Callable[..., Real]


def where(condition: Real, a: Real, b: Real) -> Real:
    if isinstance(condition, Traced) and condition.operation == "where":
        test, if_true, if_false = condition.operands
        if not (isinstance(if_true, Traced) or isinstance(if_false, Traced)):
            return choice(test, a if if_true else b, a if if_false else b)
    return choice(condition != 0, a, b)


def nan_if_nan(x: Real, result: Real) -> Real:
    return choice(x == x, result, x)


def _extreme(is_first: Real, is_second: Real, a: Real, b: Real) -> Real:
    """The last case keeps a NaN, and gives each of two equals half of the gradient."""
    return choice(is_first, a, choice(is_second, b, 0.5 * a + 0.5 * b))


def clip(x: Real, low: "Real | None", high: "Real | None") -> Real:
    if low is not None:
        x = choice(x < low, low, nan_if_nan(low, x))
    if high is not None:
        x = choice(x > high, high, nan_if_nan(high, x))
    return x


def _logaddexp(a: Real, b: Real) -> Real:
    return Traced("logaddexp", a, b)


def _comparison(operator: str) -> Function:
    return lambda a, b: choice(Traced(operator, a, b), 1.0, 0.0)


def _operation(name: str) -> Function:
    return partial(Traced, name)


COMPARISONS = {
    "less": _comparison("<"),
    "less_equal": _comparison("<="),
    "greater": _comparison(">"),
    "greater_equal": _comparison(">="),
    "equal": _comparison("=="),
    "not_equal": _comparison("!="),
}
LOGIC: dict[str, Function] = {
    "logical_and": lambda a, b: where(a, where(b, 1.0, 0.0), 0.0),
    "logical_or": lambda a, b: where(a, 1.0, where(b, 1.0, 0.0)),
    "logical_not": lambda a: where(a, 0.0, 1.0),
}
# What NumPy makes of these when all of their arguments are conditions.
OF_CONDITIONS = {
    **dict.fromkeys(["bitwise_and", "multiply", "minimum"], "logical_and"),
    **dict.fromkeys(["bitwise_or", "add", "maximum"], "logical_or"),
    "invert": "logical_not",
}
FUNCTIONS: dict[str, Function] = {
    "add": _operation("+"),
    "subtract": _operation("-"),
    "multiply": _operation("*"),
    "divide": _operation("/"),
    "negative": negative,
    "positive": lambda x: x,
    "power": power,
    "square": lambda x: power(x, 2.0),
    "absolute": _operation("magnitude"),
    "minimum": lambda a, b: _extreme(a < b, a > b, a, b),
    "maximum": lambda a, b: _extreme(a > b, a < b, a, b),
    "logaddexp": _logaddexp,
    "log_expit": lambda x: negative(_logaddexp(0.0, negative(x))),
    "xlogy": lambda a, b: nan_if_nan(b, guarded_product(a, Traced("log", b))),
    **{name: _operation(name) for name in ("sign", "sqrt", "exp", "expm1", "log", "log1p")},
    **{name: _operation(name) for name in ("tanh", "expit", "gammaln")},
    **{name: _operation(name) for name in ("erf", "erfc", "ndtr", "log_ndtr")},
    **COMPARISONS,
    **LOGIC,
}


def gap(a: Real, b: Real) -> Real:
    """a - b, which is 0 for two equal infinities too."""
    if is_constant(a, 0) or is_constant(b, 0):
        return a if is_constant(b, 0) else negative(b)
    is_finite = any(not isinstance(x, Traced) and math.isfinite(x) for x in (a, b))
    return Traced("-" if is_finite else "gap", a, b)
