"""log|Gamma(x)| and its first two derivatives, for formulas to call.

Each is found at |x|, and reflected for a negative x by Gamma(x) Gamma(-x) = -pi / (x sin(pi x)).
"""

import math
from collections.abc import Iterable

from cylos._core.tracing.primitives import log, log_gamma_near_two, nearest_whole, times, where
from cylos._core.tracing.program import Real, Traced

HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2

# From here on, the asymptotic series are exact to float64 with B(2) to B(14).
ASYMPTOTIC = 10
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}


def polynomial(x: Traced, coefficients: Iterable[float]) -> Real:
    """The lowest comes first."""
    *lower, highest = coefficients
    total: Real = highest
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def _sin_over_pi(r: Traced) -> Traced:
    """sin(pi r) / pi, for |r| <= 1/2."""
    taylor = ((-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(11))
    return r * polynomial(r * r, taylor)


def stirling_remainder(inverse: Traced) -> Traced:
    """log Gamma(x) - (x - 1/2) log x + x - log(2 pi) / 2, from 1 / x for an ASYMPTOTIC x."""
    series = (b / (n * (n - 1)) for n, b in _BERNOULLI.items())
    return inverse * polynomial(inverse * inverse, series)


def digamma_remainder(inverse: Traced) -> Traced:
    """log x - 1 / (2 x) - digamma(x), likewise."""
    series = (b / n for n, b in _BERNOULLI.items())
    return inverse * inverse * polynomial(inverse * inverse, series)


def log_gamma_of_positive(x: Traced) -> Traced:
    # A small x moves to 2 + r by the recurrence, so the zeros at 1 and 2 keep their digits.
    n = nearest_whole(x)
    r = x - n
    factors = where(n < 1, x * (1 + x), where(n < 2, x, 1))
    for k in range(2, ASYMPTOTIC):
        factors = where(n > k, factors * (r + k), factors)
    logarithm = log(where(n > ASYMPTOTIC, x, factors))
    small = r * log_gamma_near_two(r) + where(n < 2, -logarithm, logarithm)
    large = (x - 0.5) * (logarithm - 1) + (math.log(2 * math.pi) - 1) / 2
    return where(n > ASYMPTOTIC, large + stirling_remainder(1 / x), small)


def log_factorial_excess(x: Traced) -> Traced:
    """log(x!) - (x log x - x), for x >= 0. It grows only as log(2 pi x) / 2."""
    small = log_gamma_of_positive(x + 1) - times(x, log(x) - 1)
    large = 0.5 * log(x) + (HALF_LOG_TWO_PI + stirling_remainder(1 / x))
    return where(x < ASYMPTOTIC, small, large)


def digamma_of_positive(x: Traced) -> Traced:
    steps = sum((1 / (x + k) for k in range(ASYMPTOTIC - 1, 0, -1)), 0.0) + 1 / x
    inverse = 1 / (x + ASYMPTOTIC)
    return log(x + ASYMPTOTIC) - (0.5 * inverse + digamma_remainder(inverse)) - steps


def log_gamma(x: Traced) -> Traced:
    y = abs(x)
    direct, sine = log_gamma_of_positive(y), _sin_over_pi(y - nearest_whole(y))
    return where(x < 0, -(log(y) + direct) - log(abs(sine)), direct)


def digamma(x: Traced) -> Traced:
    y = abs(x)
    direct, r = digamma_of_positive(y), y - nearest_whole(y)
    cotangent = _sin_over_pi(0.5 - abs(r)) / _sin_over_pi(r)
    return where(x < 0, (direct + 1 / y) + math.pi * cotangent, direct)


def trigamma(x: Traced) -> Traced:
    y = abs(x)
    inverse, nearest = 1 / (y + ASYMPTOTIC), 1 / y
    series = polynomial(inverse * inverse, _BERNOULLI.values())
    rest = inverse * (1 + inverse * (0.5 + inverse * series))  # trigamma(y + 1), in the end
    for k in range(ASYMPTOTIC - 1, 0, -1):
        step = 1 / (y + k)
        rest = step * step + rest
    sine = _sin_over_pi(y - nearest_whole(y))
    return where(x < 0, 1 / (sine * sine) - rest, nearest * nearest + rest)
