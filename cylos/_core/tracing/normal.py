"""The standard normal distribution's functions, accurate in both tails, for formulas to call.

All come from the *excess* E[Z - y | Z > y] at y = |x|, which falls smoothly from 0.8 towards 1 / y.
The upper tail's probability is density(y) / (y + excess), so nothing has to cancel.
"""

import math

from cylos._core.tracing.gamma import HALF_LOG_TWO_PI, polynomial
from cylos._core.tracing.primitives import (
    exp_nonpositive,
    log,
    log1p,
    nearest_whole,
    normal_excess_fit,
    where,
)
from cylos._core.tracing.program import Traced

TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)
_DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)


def _at_most(y: Traced, ceiling: float) -> Traced:
    return where(y > ceiling, ceiling, y)


def gaussian(x: Traced, rate: float = 1.0) -> Traced:
    """exp(-rate x^2), for a rate that is a power of 2.

    Rounding the square would cost x^2 eps. So the leading bits, whose square is exact, go apart.
    """
    y = _at_most(abs(x), 40)  # where even float64 has underflowed
    leading = nearest_whole(64 * y - 0.5) * (1 / 64)
    rest = (y - leading) * (y + leading)
    return exp_nonpositive(-rate * (leading * leading)) * exp_nonpositive(-rate * rest)


def density(x: Traced) -> Traced:
    return _DENSITY_AT_ZERO * gaussian(x, 0.5)


def _excess(y: Traced) -> Traced:
    inverse = 1 / (y + 3)
    return normal_excess_fit(1 - 6 * inverse) * inverse


def _tail(x: Traced) -> Traced:
    """P(Z > |x|)"""
    return density(x) / (abs(x) + _excess(abs(x)))


def ndtr(x: Traced) -> Traced:
    return where(x > 0, 1 - _tail(x), _tail(x))


def log_ndtr(x: Traced) -> Traced:
    y = abs(x)
    below = -((0.5 * y) * y + (HALF_LOG_TWO_PI + log(y + _excess(y))))
    return where(x > 0, log1p(-_tail(x)), below)


def log_ndtr_slope(x: Traced) -> Traced:
    """density(x) / ndtr(x), which is the inverse of Mills's ratio at -x."""
    return where(x > 0, density(x) / (1 - _tail(x)), abs(x) + _excess(abs(x)))


def log_ndtr_curvature(x: Traced) -> Traced:
    """-slope (x + slope). Below 0 that sum is the excess, and the product tends to -1."""
    y, slope = abs(x), log_ndtr_slope(x)
    below = where(y > 2.0**30, 1, slope * _excess(y))
    return -where(x > 0, slope * (_at_most(y, 40) + slope), below)


def _erfc_of_size(x: Traced) -> Traced:
    # Scaling rounds the argument, which only the slowly varying factor gets.
    y = math.sqrt(2) * abs(x)
    return (2 * _DENSITY_AT_ZERO) * gaussian(x) / (y + _excess(y))


def erfc(x: Traced) -> Traced:
    return where(x < 0, 2 - _erfc_of_size(x), _erfc_of_size(x))


def erf(x: Traced) -> Traced:
    taylor = (TWO_OVER_ROOT_PI * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(13))
    size = 1 - _erfc_of_size(x)
    return where(abs(x) < 0.5, x * polynomial(x * x, taylor), where(x < 0, -size, size))
