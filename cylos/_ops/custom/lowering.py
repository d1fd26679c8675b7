"""From operations that are easy to differentiate to the primitives that both backends have.

Related functions are built from the same parts, such as exp(-|x|), which a program computes once.
"""

import math
from collections.abc import Callable

from cylos._core.tracing import gamma, normal, primitives
from cylos._core.tracing.primitives import exp_nonpositive, log1p_to_one, sqrt, where
from cylos._core.tracing.program import Program, Real, Traced, program_for, replayed
from cylos._ops.custom.algebra import (
    choice,
    is_constant,
    is_negation,
    magnitude,
    minus,
    negative,
    plus,
)
from cylos._ops.custom.functions import gap

_MOST_MULTIPLIED = 16  # of a constant exponent


def lowered(program: Program) -> Program:
    values = replayed(program, _lower)
    return program_for(values[number] for number in program.outputs)


def _lower(operation: str, *operands: Real) -> Real:
    if operation in _FUNCTIONS:
        return _FUNCTIONS[operation](*operands)
    return Traced(operation, *operands)


def _expit(x: Real) -> Real:
    e = exp_nonpositive(-magnitude(x))
    greater = Traced("/", 1, 1 + e)
    if is_negation(x):
        return choice(negative(x) > 0, e * greater, greater)
    return choice(x > 0, greater, e * greater)


def _logaddexp(a: Real, b: Real) -> Real:
    return choice(a > b, a, b) + log1p_to_one(exp_nonpositive(-magnitude(_lower_gap(a, b))))


def _lower_gap(a: Real, b: Real) -> Real:
    found = gap(a, b)
    if isinstance(found, Traced) and found.operation == "gap":
        return where(Traced("==", a, b), 0, a - b)
    return found


def _divide(a: Real, b: Real) -> Real:
    is_power_of_2 = not isinstance(b, Traced) and math.frexp(b)[0] == 0.5 and 2**-64 < b < 2**64
    return a * (1 / b) if is_power_of_2 else Traced("/", a, b)


def _expm1(x: Traced) -> Real:
    return where(abs(x) < 1, primitives.exp_remainder(x) * (x * x) + x, primitives.exp(x) - 1)


def _power(base: Real, exponent: Real) -> Real:
    if isinstance(exponent, Traced) or abs(exponent) > _MOST_MULTIPLIED or exponent % 0.5 != 0:
        return primitives.power(base, exponent)
    if exponent < 0:
        # The root of -0 is -0, but no power of it with a fraction in the exponent is negative.
        return Traced("/", 1, _power(base + 0.0 if exponent % 1 else base, -exponent))
    if exponent == 0:
        return 1.0
    if exponent <= 1:
        return base if exponent == 1 else sqrt(base)
    if exponent % 2:
        return _power(base, exponent - 1) * base
    half = _power(base, exponent / 2)
    return half * half


def _of_symbol(function: Callable[[Traced], Real]) -> Callable[[Real], Real]:
    """A `where` whose sides are one constant leaves a plain number."""
    return lambda x: function(x if isinstance(x, Traced) else Traced("+", x, 0))


_FUNCTIONS: dict[str, Callable[..., Real]] = {
    "+": plus,
    "-": lambda a, b: Traced("-", a, b) if is_constant(a, 0) else minus(a, b),  # 0 - 0 is not -0
    "/": _divide,
    "negative": negative,
    "magnitude": magnitude,
    "times": lambda coefficient, x: choice(coefficient == 0, 0.0, coefficient * x),
    "where": choice,
    "mask": lambda x: x,
    "sign": lambda x: choice(x > 0, 1.0, choice(x < 0, -1.0, x)),
    "gap": _lower_gap,
    "power": _power,
    "sqrt": sqrt,
    "exp": primitives.exp,
    "expm1": _of_symbol(_expm1),
    "log": primitives.log,
    "log1p": primitives.log1p,
    "tanh": primitives.tanh,
    "logaddexp": _logaddexp,
    "expit": _expit,
    "gammaln": _of_symbol(gamma.log_gamma),
    "digamma": _of_symbol(gamma.digamma),
    "trigamma": _of_symbol(gamma.trigamma),
    "erf": _of_symbol(normal.erf),
    "erfc": _of_symbol(normal.erfc),
    "gaussian": _of_symbol(normal.gaussian),
    "ndtr": _of_symbol(normal.ndtr),
    "normal_density": _of_symbol(normal.density),
    "log_ndtr": _of_symbol(normal.log_ndtr),
    "log_ndtr_slope": _of_symbol(normal.log_ndtr_slope),
    "log_ndtr_curvature": _of_symbol(normal.log_ndtr_curvature),
}
