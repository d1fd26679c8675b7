"""What formulas may call. Each backend writes these by hand, in its math/functions file.

A function of a narrower domain is faster on the CPU, and is undefined outside it. All keep NaN,
unless they say otherwise.
"""

from functools import partial

from cylos._core.tracing.program import Traced

where = partial(Traced, "where")  # (condition, a, b). Both sides are computed.
at_least = partial(Traced, "at_least")  # (x, floor): their maximum, with a NaN x kept
times = partial(Traced, "times")  # (coefficient, x): a zero coefficient cancels even inf or NaN
nan_if_nan = partial(Traced, "nan_if_nan")  # (x, result): result, unless x is NaN
times_2_to_24 = partial(Traced, "times_2_to_24")  # of x >= 0. A GPU would read a subnormal as 0.
over_moderate = partial(Traced, "over_moderate")  # (a, b): a / b, for b from 2^-100 to 2^100
nearest_whole = partial(Traced, "nearest_whole")
two_to = partial(Traced, "two_to")  # of a whole number below 100, or -inf. It does not keep NaN.

sqrt = partial(Traced, "square_root")
exp = partial(Traced, "exp_any")
exp_nonpositive = partial(Traced, "exp_nonpositive")
expm1_near_zero = partial(Traced, "expm1_near_zero")  # within log(2) / 2 of it
exp_remainder = partial(Traced, "exp_remainder_to_one")  # (exp(x) - 1 - x) / x^2, on [-1, 1]
tanh = partial(Traced, "tanh_any")
sinh_squared = partial(Traced, "sinh_squared")  # on (-40, 40)
sech_squared = partial(Traced, "sech_squared")  # 1 - tanh^2, without subtracting

log = partial(Traced, "log_any")
log1p = partial(Traced, "log1p_any")
log_to_one = partial(Traced, "log_to_one")  # on [0, 1]. Of 0 it is some number below -100.
log1p_to_one = partial(Traced, "log1p_to_one")  # on [0, 1]
log1p_from_minus_half = partial(Traced, "log1p_from_minus_half")  # on [-1/2, 0]
log1p_finite = partial(Traced, "log1p_finite")  # on (-1, 2^126)
log_gamma_near_two = partial(Traced, "log_gamma_near_two")  # lgamma(2 + x) / x, on [-1/2, 1/2]
# (y + 3) E[Z - y | Z > y] for a standard normal Z, of (y - 3) / (y + 3), on [-1, 1]
normal_excess_fit = partial(Traced, "normal_excess_fit")
power = partial(Traced, "power_any")  # (base, exponent), as C's pow
# (base in [0, 1], exponent >= 0). A base of 0 may count as the least normal number.
power_to_one = partial(Traced, "power_to_one")
