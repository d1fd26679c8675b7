# exp and log of vectors, and the other primitives of formulas.

from libc.float cimport DBL_MAX, DBL_MIN, FLT_MAX, FLT_MIN
from libc.math cimport INFINITY, M_LN2, M_LOG2E, M_SQRT1_2, M_SQRT2, NAN


cdef inline simd by_type(simd model, double of_floats, double of_doubles) noexcept nogil:
    return like(model, of_floats if simd is floats else of_doubles)


cdef inline simd nearest_normal(simd model, double x) noexcept nogil:
    """A positive x, clamped so that it is a normal number of the model's type."""
    return by_type(model, min(max(x, FLT_MIN), FLT_MAX), min(max(x, DBL_MIN), DBL_MAX))


cdef inline int mantissa_bits(simd model) noexcept nogil:
    return 23 if simd is floats else 52


cdef inline simd exponent_bias(simd model) noexcept nogil:
    return by_type(model, 127, 1023)


cdef inline simd expm1_near_zero(simd x) noexcept nogil:
    """exp(x) - 1 for |x| <= log(2) / 2."""
    return exp_remainder(x) * (x * x) + x


cdef inline simd less_logs_of_2(simd x, simd n) noexcept nogil:
    """x - n log(2), for a whole n. The high part of log(2) is short, so n times it is exact."""
    x -= n * by_type(x, 0.693145751953125, 0.6931471805598903)
    return x - n * by_type(x, 1.4286068203094173e-06, 5.497923018708371e-14)


cdef inline simd rounding_shift(simd model) noexcept nogil:
    """Adding this rounds to a whole number, and leaves that in the low bits."""
    return by_type(model, 1.5 * 2**23, 1.5 * 2.0**52)


cdef inline simd two_to(simd n) noexcept nogil:
    """2^n for a whole n, or 0 where that would not be a normal number."""
    cdef simd shifted = simd_at_least(n, -exponent_bias(n)) + (rounding_shift(n) + exponent_bias(n))
    return from_bits(bits_of(shifted) << mantissa_bits(n))


cdef inline simd reduce_exp(simd x, simd* power, simd bias, bint is_rough) noexcept nogil:
    """The r, at most log(2) / 2 in size, for which exp(x) = exp(r) 2^n.

    It stores 2^n in `power`, but with `bias` in place of the type's own exponent bias, which scales
    it. What would be subnormal is 0. A rough r may take log(2) as a single number rather than as
    two, and so err by 0.2 |x| eps.
    """
    cdef simd ln2 = like(x, M_LN2)
    x = simd_at_least(x, -bias * ln2)
    cdef simd shift = rounding_shift(x) + bias
    cdef simd shifted = x * like(x, M_LOG2E) + shift
    cdef simd n = shifted - shift
    power[0] = from_bits(bits_of(shifted) << mantissa_bits(x))
    if is_rough and FUSES_MULTIPLY_ADD:
        return multiply_add(n, -ln2, x)
    return less_logs_of_2(x, n)


cdef inline simd bias_for(simd model, int scale_bits) noexcept nogil:
    """The exponent's bias that multiplies a result by 2^scale_bits."""
    return exponent_bias(model) + like(model, scale_bits)


cdef inline simd split_exp(simd x, simd* power, int scale_bits) noexcept nogil:
    """The m, between -0.3 and 0.42, for which exp(x) = (1 + m) 2^n. Stores 2^(n + scale_bits)."""
    return expm1_near_zero(reduce_exp(x, power, bias_for(x, scale_bits), scale_bits != 0))


cdef inline simd join_exp(simd m, simd power) noexcept nogil:
    # On its own, m * power would be flushed to 0 while it still counted.
    if FUSES_MULTIPLY_ADD:
        return multiply_add(m, power, power)
    return (m + 1) * power


cdef inline simd scaled_exp(simd x, int scale_bits) noexcept nogil:
    cdef simd power
    cdef simd m = split_exp(x, &power, scale_bits)
    return join_exp(m, power)


cdef inline simd quick_exp(simd x, simd bias) noexcept nogil:
    """A rough exp(x) with that bias in its exponent, which must not overflow.

    In float32 it errs by 1 eps more than upscaled_exp, and makes a loop a tenth faster.
    """
    cdef simd power
    cdef simd r = reduce_exp(x, &power, bias, True)
    if simd is floats:
        return join_exp((short_exp_remainder(r) * r + 1) * r, power)
    else:
        return join_exp(expm1_near_zero(r), power)


cdef inline simd exp_nonpositive(simd x) noexcept nogil:
    """exp(x) for x <= 0."""
    return scaled_exp(x, 0)


cdef inline simd upscaled_exp(simd x) noexcept nogil:
    """upscaled(exp(x)) for x <= 0. It may err by 0.2 |x| eps, less than rounding x has cost."""
    return scaled_exp(x, UPSCALE_BITS)


cdef inline simd expm1_nonpositive(simd x) noexcept nogil:
    """exp(x) - 1 for x <= 0. Beside exp_nonpositive(x), it costs two operations."""
    cdef simd power
    cdef simd m = split_exp(x, &power, 0)
    return m * power + (power - 1)


cdef inline simd exp_any(simd x) noexcept nogil:
    cdef simd power, n, one = like(x, 1)
    if SPLITS_NUMBERS:
        x = simd_at_most(simd_at_least(x, like(x, -1000)), like(x, 1000))
        n = (x * like(x, M_LOG2E) + rounding_shift(x)) - rounding_shift(x)
        return times_2_to(expm1_near_zero(less_logs_of_2(x, n)) + one, n)
    cdef simd mantissa = split_exp(x, &power, 0) + one
    # The exponents are added, since 2^n by itself overflows a little before exp(x) does.
    cdef simd result = from_bits(bits_of(mantissa) + (bits_of(power) - bits_of(one)))
    cdef simd beyond = x + like(x, INFINITY)  # which keeps a NaN
    result = where(less_equal(x, by_type(x, 88.72283, 709.782712893384)), result, beyond)
    return where(less(x, by_type(x, -87.33654, -708.3964185322641)), 0, result)


cdef inline simd tanh_any(simd x) noexcept nogil:
    cdef simd twice = like(x, -2) * simd_magnitude(x)
    cdef simd negated = expm1_nonpositive(twice) * (like(x, 1) / (1 + exp_nonpositive(twice)))
    return where(less(x, 0), negated, 0 - negated)  # a negation would make -0 of 0


cdef inline simd over_moderate(simd a, simd b) noexcept nogil:
    return a / b


cdef inline simd sinh_squared(simd x) noexcept nogil:
    cdef simd exponent = like(x, -2) * simd_magnitude(x)
    cdef simd u = expm1_nonpositive(exponent)
    return u * u / (like(x, 4) * exp_nonpositive(exponent))


cdef inline simd sech_squared(simd x) noexcept nogil:
    """1 - tanh(x)^2, without subtracting. Beside tanh_any(x), it costs three operations."""
    cdef simd e = exp_nonpositive(like(x, -2) * simd_magnitude(x))
    cdef simd inverse = like(x, 1) / (1 + e)
    return 4 * e * inverse * inverse


cdef inline doubles log1p_by_atanh(doubles x, doubles s, doubles remainder) noexcept nogil:
    # log1p(x) = 2 atanh(s) for s = x / (2 + x). Writing 2 s as x - s x keeps the
    # leading term free of the division's rounding.
    return x - s * (x - s * s * remainder)


cdef inline simd log1p_near_zero(simd x) noexcept nogil:
    """log(1 + x) for 1 + x in [sqrt(1/2), sqrt(2)]."""
    cdef simd s
    if simd is floats:
        return x + x * x * log1p_remainder_near_zero(x)
    else:
        s = x / (2 + x)
        return log1p_by_atanh(x, s, atanh_remainder_near_zero(s * s))


cdef inline simd log1p_to_one(simd x) noexcept nogil:
    """log(1 + x) for x in [0, 1]."""
    cdef simd s
    if simd is floats:
        return x + x * x * log1p_remainder_to_one(x)
    else:
        s = x / (2 + x)
        return log1p_by_atanh(x, s, atanh_remainder_to_third(s * s))


cdef inline simd log1p_from_minus_half(simd x) noexcept nogil:
    """log(1 + x) for x in [-1/2, 0]."""
    if simd is floats:
        return x + x * x * log1p_remainder_from_minus_half(x)
    else:
        return log1p_to_one(x)  # whose atanh is odd


cdef inline simd nearest_log2(simd x, simd* inverse_power) noexcept nogil:
    """The whole k that puts x / 2^k in [sqrt(1/2), sqrt(2)). Also stores 2^-k."""
    cdef simd one = like(x, 1), unit = by_type(x, 2**23, 2.0**52)
    cdef simd raised = from_bits(bits_of(x) + (bits_of(one) - bits_of(like(x, M_SQRT1_2))))
    cdef simd power = from_bits(bits_of(raised) & bits_of(like(x, -INFINITY)))
    inverse_power[0] = from_bits(bits_of(one) + bits_of(one) - bits_of(power))
    # Only AVX-512 converts 64-bit integers, so the exponent goes into the low bits of `unit`.
    cdef simd biased = from_bits(bits_of(unit) | (bits_of(raised) >> mantissa_bits(x)))
    return biased - (unit + exponent_bias(x))


cdef inline simd log_normal(simd x, simd log2_offset) noexcept nogil:
    """log(x * 2^log2_offset) for a normal x in (0, 2^126). A zero x counts as 2^-bias."""
    cdef simd inverse_power
    cdef simd k = nearest_log2(x, &inverse_power) + log2_offset
    return k * like(x, M_LN2) + log1p_near_zero(x * inverse_power - 1)


cdef inline simd log1p_finite(simd x) noexcept nogil:
    """log(1 + x) for -1 < x < 2^126."""
    cdef simd inverse_power
    cdef simd k = nearest_log2(1 + x, &inverse_power)
    # The reduced argument comes from x itself, not from the rounded 1 + x.
    return k * like(x, M_LN2) + log1p_near_zero(x * inverse_power + (inverse_power - 1))


cdef inline simd log_by_splitting(simd x) noexcept nogil:
    cdef simd m = significand_of(x), k = exponent_of(x), root = like(x, M_SQRT2)
    k, m = where(less(m, root), k, k + 1), where(less(m, root), m, m * like(x, 0.5))
    return k * like(x, M_LN2) + log1p_near_zero(m - 1)


cdef inline simd log_any(simd x) noexcept nogil:
    if SPLITS_NUMBERS:
        return log_by_splitting(x)
    # Scaling toward 1 brings subnormal and huge numbers into log_normal's range.
    cdef simd scale = where(less(x, 1), like(x, 2.0**60), like(x, 2.0**-60))
    cdef simd result = log_normal(x * scale, where(less(x, 1), like(x, -60), 60))
    result = where(equal(x, like(x, INFINITY)), x, result)
    result = where(greater(x, 0), result, like(x, NAN))
    return where(equal(x, 0), like(x, -INFINITY), result)


cdef inline simd log1p_any(simd x) noexcept nogil:
    # Scaling brings a huge x into log1p_finite's range, and its 1 no longer counts.
    cdef simd huge = like(x, 2.0**100), result
    result = log1p_finite(where(greater(x, huge), x * like(x, 2.0**-30), x))
    result += where(greater(x, huge), like(x, 30 * M_LN2), 0)
    result = where(less(x, like(x, INFINITY)), result, x)
    result = where(greater(1 + x, 0), result, like(x, NAN))
    return where(equal(1 + x, 0), like(x, -INFINITY), result)


cdef inline simd times_2_to_24(simd x) noexcept nogil:
    """For x >= 0. The result is a normal number or +0, even if x is subnormal."""
    return simd_magnitude(x) * like(x, 2**24)


cdef inline simd log_to_one(simd x) noexcept nogil:
    """log(x) for x in [0, 1]. For x = 0 it is below -100."""
    if SPLITS_NUMBERS:
        return log_by_splitting(x)
    return log_normal(times_2_to_24(x), like(x, -24))


cdef inline simd power_to_one(simd base, simd exponent) noexcept nogil:
    """For a base in [0, 1], and an exponent that is not negative."""
    return exp_nonpositive(exponent * log_normal(base, like(base, 0)))


cdef inline simd nearest_whole(simd x) noexcept nogil:
    cdef simd unit = by_type(x, 2**23, 2.0**52)  # from which on all numbers are whole
    cdef simd shift = where(less(x, 0), -unit, unit)
    return where(less(simd_magnitude(x), unit), (x + shift) - shift, x)


cdef inline simd power_any(simd base, simd exponent) noexcept nogil:
    cdef simd logarithm = log_any(simd_magnitude(base)), half = exponent * like(base, 0.5)
    cdef simd size = exp_any(where(equal(logarithm, 0), 0, simd_times(exponent, logarithm)))
    cdef simd if_whole = where(equal(nearest_whole(half), half), size, -size)
    cdef simd if_not = where(equal(base, like(base, -INFINITY)), size, like(base, NAN))
    cdef simd if_negative = where(equal(nearest_whole(exponent), exponent), if_whole, if_not)
    return where(less(base, 0), if_negative, size)
