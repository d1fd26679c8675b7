// Scalar functions. They include the formulas' primitives, whose domains are given in
// _core/tracing/primitives.py.

constexpr float LOG2_E = 1.4426950408889634f;

INLINE float infinity() { return __uint_as_float(0x7f800000u); }
INLINE float not_a_number() { return __uint_as_float(0x7fc00000u); }

// Clamp a positive x to the normal numbers, so that an option which underflowed or overflowed on
// conversion does not act as 0 or as infinity.
INLINE float nearest_normal(float x) { return fmin(fmax(x, 0x1p-126f), 0x1.fffffep127f); }
INLINE double nearest_normal(double x) { return fmax(x, 0x1p-1022); }

INLINE float at_most_finite(float x) { return fmin(x, 0x1.fffffep127f); }
INLINE double at_most_finite(double x) { return fmin(x, 0x1.fffffffffffffp1023); }

// max(x, floor), with a NaN x kept.
template <class real> INLINE real at_least(real x, real floor) { return x < floor ? floor : x; }

// The product, where a zero coefficient cancels even an infinity or a NaN.
template <class real> INLINE real times(real coefficient, real x) {
    return coefficient == 0 ? real(0) : coefficient * x;
}

template <class real> INLINE real nan_if_nan(real x, real result) { return x == x ? result : x; }

// upper - x, which is usually a logit's *gap* below its row's max. Plain subtraction would give NaN
// for an infinite max's own gap, so equal numbers give 0.
template <class real> INLINE real gap_below(real upper, real x) {
    return x == upper ? real(0) : upper - x;
}

template <class real> INLINE real magnitude(real x) { return fabs(x); }
template <class real> INLINE real square_root(real x) { return sqrt(x); }
template <class real> INLINE real tanh_any(real x) { return tanh(x); }

// a / b, for b from 2^-100 to 2^100. A full division branches to handle an extreme b. Here the
// hardware's approximate reciprocal, refined by one Newton step, is enough.
INLINE float over_moderate(float a, float b) {
    float inverse = __fdividef(1, b);
    return a * fma(fma(-b, inverse, 1.0f), inverse, inverse);
}
INLINE double over_moderate(double a, double b) { return a / b; }

// 2^n for a whole n. The hardware's exp2 is not promised to be exact, so set the exponent's bits.
INLINE float two_to(float n) {
    return __uint_as_float(unsigned(int(fmax(n, -127.0f)) + 127) << 23);
}
INLINE double two_to(double n) {
    return __longlong_as_double((long long)(int(fmax(n, -1023.0)) + 1023) << 52);
}

// The greatest power of 2 that is at most x, which must be positive and normal.
INLINE float power_of_two_below(float x) { return __uint_as_float(__float_as_uint(x) >> 23 << 23); }
INLINE double power_of_two_below(double x) {
    return __longlong_as_double(bit_cast<long long>(x) >> 52 << 52);
}

// x clamped to [0, 1], and 0 for NaN. In float32 that is one instruction.
INLINE float saturated(float x) { return __saturatef(x); }
INLINE double saturated(double x) { return fmin(fmax(x, 0.0), 1.0); }

// The CPU has faster versions of these for narrow domains. Here CUDA's own functions serve for all.
template <class real> INLINE real exp_any(real x) { return exp(x); }
template <class real> INLINE real exp_nonpositive(real x) { return exp(x); }
template <class real> INLINE real log_any(real x) { return log(x); }
template <class real> INLINE real log1p_finite(real x) { return log1p(x); }
template <class real> INLINE real log1p_any(real x) { return log1p(x); }
template <class real> INLINE real nearest_whole(real x) { return rint(x); }
INLINE double expm1_near_zero(double x) { return expm1(x); }
INLINE double log1p_to_one(double x) { return log1p(x); }
INLINE double log1p_from_minus_half(double x) { return log1p(x); }

// On these domains no range reduction is needed, so in float32 a bare polynomial takes a third of
// the instructions of CUDA's functions.
INLINE float expm1_near_zero(float x) { return fma(exp_remainder(x) * x, x, x); }
INLINE float log1p_to_one(float x) { return fma(log1p_remainder_to_one(x) * x, x, x); }
INLINE float log1p_from_minus_half(float x) {
    return fma(log1p_remainder_from_minus_half(x) * x, x, x);
}

INLINE double sinh_squared(double x) {
    double u = expm1(-2 * fabs(x));
    return u * u / (4 * exp(-2 * fabs(x)));
}

// The error that CUDA allows its own exp and expm1 would take log_cosh_loss past its error bound.
// So in float32, compute both from one range reduction and our own polynomial.
INLINE float sinh_squared(float x) {
    constexpr float rounder = 0x1.8p23f, log_2 = 0.693145752f, rest_of_log_2 = 1.42860677e-6f;
    x = at_least(-2 * fabs(x), -80.0f);
    float shifted = fma(x, LOG2_E, rounder), n = shifted - rounder;
    float two_to_n = __uint_as_float((__float_as_uint(shifted) + 127) << 23);
    float rest = expm1_near_zero(fma(-n, rest_of_log_2, fma(-n, log_2, x)));
    float u = fma(rest, two_to_n, two_to_n - 1);
    return u * u / (4 * fma(rest, two_to_n, two_to_n));
}

template <class real> INLINE real sech_squared(real x) {
    real e = exp(-2 * fabs(x)), inverse = over_moderate(real(1), 1 + e);
    return 4 * e * inverse * inverse;
}

// CuPy's kernels read a subnormal float as 0, so its digits are taken from its bits.
INLINE float times_2_to_24(float x) {
    unsigned bits = __float_as_uint(x) & 0x7fffffffu;
    return bits < 0x00800000u ? float(bits) * 0x1p-125f : x * 0x1p24f;
}
INLINE double times_2_to_24(double x) { return x * 0x1p24; }

template <class real> INLINE real log_to_one(real x) {
    bool is_tiny = x < real(0x1p-100);
    return log(is_tiny ? times_2_to_24(x) : x) - (is_tiny ? real(24 * 0.6931471805599453) : 0);
}

template <class real> INLINE real power_to_one(real base, real exponent) {
    return exp(times(exponent, log(base)));
}

// pow takes some sixty instructions, so skip it for 2 and 1, the usual exponents of a loss and
// of its derivative.
template <class real> INLINE real power_any(real base, real exponent) {
    return exponent == 2 ? base * base : exponent == 1 ? base : pow(base, exponent);
}
