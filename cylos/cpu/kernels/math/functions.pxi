# Inline exp and log, and the other primitives of formulas. A call into libm would stop a loop
# from vectorising.
#
# A bare literal is a double and would widen float arithmetic, hence the casts to real.

from libc.math cimport INFINITY, M_LN2, M_LOG2E, M_SQRT1_2, NAN, fabs, fabsf, fma, fmaf, sqrt, sqrtf

cdef extern from "platform.h":
    const bint FUSES_MULTIPLY_ADD

cdef enum:
    UPSCALE_BITS = 32  # an upscaled number is kept 2^32 times too large, further from underflow


cdef inline real magnitude(real x) noexcept nogil:
    if real is float:
        return fabsf(x)
    else:
        return fabs(x)


cdef inline real square_root(real x) noexcept nogil:
    if real is float:
        return sqrtf(x)
    else:
        return sqrt(x)


cdef inline real multiply_add(real a, real b, real c) noexcept nogil:
    """a * b + c, rounded once. It is a call into libm unless FUSES_MULTIPLY_ADD."""
    if real is float:
        return fmaf(a, b, c)
    else:
        return fma(a, b, c)


cdef inline real at_least(real x, real floor) noexcept nogil:
    """max(x, floor), with a NaN x kept."""
    return floor if x < floor else x


cdef inline real times(real coefficient, real x) noexcept nogil:
    """The product, where a zero coefficient cancels even an infinity or a NaN."""
    cdef real product = coefficient * x
    return <real>0 if coefficient == 0 else product


cdef inline real nan_if_nan(real x, real result) noexcept nogil:
    return result if x == x else x


cdef inline real gap_below(real peak, real x) noexcept nogil:
    """peak - x, which is 0 for the peak itself even if that is infinite."""
    cdef real gap = peak - x
    return <real>0 if x == peak else gap


cdef inline real upscaled(real x) noexcept nogil:
    return x * <real>(<uint64_t>1 << UPSCALE_BITS)


cdef inline real downscaled(real x) noexcept nogil:
    return x * (<real>1 / upscaled(<real>1))


cdef inline real times_upscaled(real factor, real x) noexcept nogil:
    """factor * downscaled(x), in an order that underflows only if the result does."""
    cdef bint is_large = magnitude(factor) > 1
    return (downscaled(factor if is_large else <real>1) * x) * (<real>1 if is_large else factor)


cdef inline real expm1_near_zero(real x) noexcept nogil:
    """exp(x) - 1 for |x| <= log(2) / 2."""
    return exp_remainder(x) * (x * x) + x


cdef inline real split_exp(real x, real* power, bint is_upscaled) noexcept nogil:
    """The m, between -0.3 and 0.42, for which exp(x) = (1 + m) 2^n. Also stores 2^n."""
    # Adding `shift` rounds x / log(2) to a whole n, and leaves n plus the exponent
    # bias in the low bits. The high part of log(2) is short, so n times it is exact.
    cdef real shift, ln2_high, ln2_low
    if real is float:
        shift, ln2_high, ln2_low = 1.5 * 2**23 + 127, 0.693145751953125, 1.4286068203094173e-06
    else:
        shift, ln2_high, ln2_low = 1.5 * 2.0**52 + 1023, 0.6931471805598903, 5.497923018708371e-14
    if is_upscaled:
        shift += <real><int>UPSCALE_BITS
    cdef real shifted = x * <real>M_LOG2E + shift
    cdef real n = shifted - shift
    cdef real r = (x - n * ln2_high) - n * ln2_low
    if is_upscaled and FUSES_MULTIPLY_ADD:
        r = multiply_add(n, <real>-M_LN2, x)
    if real is float:
        power[0] = float_from(float_bits(shifted) << 23)
    else:
        power[0] = double_from(double_bits(shifted) << 52)
    return expm1_near_zero(r)


cdef inline bint exp_underflows(real x, bint is_upscaled) noexcept nogil:
    """Whether exp(x) is below the smallest normal number."""
    cdef real reach = <int>UPSCALE_BITS * M_LN2 if is_upscaled else 0
    if real is float:
        return x < <float>-87.33654 - reach
    else:
        return x < -708.3964185322641 - reach


cdef inline real exp_up_to_zero(real x, bint is_upscaled) noexcept nogil:
    cdef real power
    cdef real m = split_exp(x, &power, is_upscaled)
    # On its own, m * power would be flushed to 0 while it still counted.
    cdef real result = (m + <real>1) * power
    if FUSES_MULTIPLY_ADD:
        result = multiply_add(m, power, power)
    return <real>0 if exp_underflows(x, is_upscaled) else result


cdef inline real exp_nonpositive(real x) noexcept nogil:
    """exp(x) for x <= 0."""
    return exp_up_to_zero(x, False)


cdef inline real upscaled_exp(real x) noexcept nogil:
    """upscaled(exp(x)) for x <= 0. It may err by 0.2 |x| eps, less than rounding x has cost."""
    return exp_up_to_zero(x, True)


cdef inline real expm1_nonpositive(real x) noexcept nogil:
    """exp(x) - 1 for x <= 0. Beside exp_nonpositive(x), it costs three operations."""
    cdef real power
    cdef real m = split_exp(x, &power, False)
    cdef real result = m * power + (power - <real>1)
    return <real>-1 if exp_underflows(x, False) else result


cdef inline real exp_any(real x) noexcept nogil:
    cdef real power, result, largest
    cdef real mantissa = split_exp(x, &power, False) + <real>1
    # The exponents are added, since 2^n by itself overflows a little before exp(x) does.
    if real is float:
        result = float_from(float_bits(mantissa) + (float_bits(power) - float_bits(1)))
        largest = 88.72283
    else:
        result = double_from(double_bits(mantissa) + (double_bits(power) - double_bits(1)))
        largest = 709.782712893384
    cdef real beyond = x + <real>INFINITY  # which keeps a NaN
    result = result if x <= largest else beyond
    return <real>0 if exp_underflows(x, False) else result


cdef inline real tanh_any(real x) noexcept nogil:
    cdef real twice = <real>-2 * magnitude(x)
    cdef real negated = expm1_nonpositive(twice) * (<real>1 / (<real>1 + exp_nonpositive(twice)))
    return negated if x < 0 else -negated


cdef inline real sech_squared(real x) noexcept nogil:
    """1 - tanh(x)^2, without subtracting. Beside tanh_any(x), it costs three operations."""
    cdef real e = exp_nonpositive(<real>-2 * magnitude(x))
    cdef real inverse = <real>1 / (<real>1 + e)
    return <real>4 * e * inverse * inverse


cdef inline double log1p_by_atanh(double x, double s, double remainder) noexcept nogil:
    # log1p(x) = 2 atanh(s) for s = x / (2 + x). Writing 2 s as x - s x keeps the
    # leading term free of the division's rounding.
    return x - s * (x - s * s * remainder)


cdef inline real log1p_near_zero(real x) noexcept nogil:
    """log(1 + x) for 1 + x in [sqrt(1/2), sqrt(2)]."""
    cdef double s
    if real is float:
        return x + x * x * log1p_remainder_near_zero(x)
    else:
        s = x / (2 + x)
        return log1p_by_atanh(x, s, atanh_remainder_near_zero(s * s))


cdef inline real log1p_to_one(real x) noexcept nogil:
    """log(1 + x) for x in [0, 1]."""
    cdef double s
    if real is float:
        return x + x * x * log1p_remainder_to_one(x)
    else:
        s = x / (2 + x)
        return log1p_by_atanh(x, s, atanh_remainder_to_third(s * s))


cdef inline real log1p_from_minus_half(real x) noexcept nogil:
    """log(1 + x) for x in [-1/2, 0]."""
    if real is float:
        return x + x * x * log1p_remainder_from_minus_half(x)
    else:
        return log1p_to_one(x)  # whose atanh is odd


cdef inline real nearest_log2(real x, real* inverse_power) noexcept nogil:
    """The whole k that puts x / 2^k in [sqrt(1/2), sqrt(2)). Also stores 2^-k."""
    cdef uint32_t field
    cdef uint64_t wide_field
    if real is float:
        field = (float_bits(x) + (float_bits(1) - float_bits(M_SQRT1_2))) >> 23
        inverse_power[0] = float_from((254U - field) << 23)
        return <float>(<int32_t>field - 127)
    else:
        wide_field = (double_bits(x) + (double_bits(1) - double_bits(M_SQRT1_2))) >> 52
        inverse_power[0] = double_from((2046U - wide_field) << 52)
        # Only AVX-512 converts 64-bit integers, so the field goes into 2^52's low bits.
        return double_from(double_bits(2.0**52) | wide_field) - (2.0**52 + 1023)


cdef inline real log_normal(real x, real log2_offset) noexcept nogil:
    """log(x * 2^log2_offset) for a normal x in (0, 2^126). A zero x counts as 2^-bias."""
    cdef real inverse_power
    cdef real k = nearest_log2(x, &inverse_power) + log2_offset
    return k * <real>M_LN2 + log1p_near_zero(x * inverse_power - <real>1)


cdef inline real log1p_finite(real x) noexcept nogil:
    """log(1 + x) for -1 < x < 2^126."""
    cdef real inverse_power
    cdef real k = nearest_log2(<real>1 + x, &inverse_power)
    # The reduced argument comes from x itself, not from the rounded 1 + x.
    return k * <real>M_LN2 + log1p_near_zero(x * inverse_power + (inverse_power - <real>1))


cdef inline real log_any(real x) noexcept nogil:
    # Scaling toward 1 brings subnormal and huge numbers into log_normal's range.
    cdef real scale = <real>(2.0**60) if x < 1 else <real>(2.0**-60)
    cdef real result = log_normal(x * scale, <real>-60 if x < 1 else <real>60)
    result = x if x == <real>INFINITY else result
    result = result if x > 0 else <real>NAN
    return <real>-INFINITY if x == 0 else result


cdef inline real times_2_to_24(real x) noexcept nogil:
    """Of x >= 0. The result is normal, or +0."""
    return magnitude(x) * <real>(2**24)


cdef inline real log_to_one(real x) noexcept nogil:
    """log(x) for x in [0, 1]. Of 0 it is below -100."""
    return log_normal(times_2_to_24(x), <real>-24)


cdef inline real power_to_one(real base, real exponent) noexcept nogil:
    """For a base in [0, 1], and an exponent that is not negative."""
    return exp_nonpositive(exponent * log_normal(base, <real>0))
