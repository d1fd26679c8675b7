// What a formula that is `rough_on_halves` calls in place of the primitives. For a half type, these
// use the hardware's approximations. numerics.md has their errors, which a half's rounding dwarfs.

INLINE real rough_over_moderate(real a, real b) {
    return IS_HALF ? a * __fdividef(1, b) : over_moderate(a, b);
}

// For b >= 0. The reciprocal of a huge b would underflow, but that of its root does not.
INLINE real rough_quotient(real a, real b) { return IS_HALF ? a * rsqrtf(b) * rsqrtf(b) : a / b; }

INLINE real rough_exp_nonpositive(real x) { return IS_HALF ? exp2(x * LOG2_E) : exp(x); }

// Between 1/2 and 2, its error is absolute.
INLINE real rough_log_any(real x) { return IS_HALF ? __log2f(x) * (1 / LOG2_E) : log(x); }

INLINE real rough_log_to_one(real x) {
    return IS_HALF ? rough_log_any(times_2_to_24(x)) - 24 / LOG2_E : log_to_one(x);
}

// For x >= 0.
INLINE real rough_log1p_finite(real x) {
    real series = ((1 / 3.0f * x - 0.5f) * x + 1) * x;
    return !IS_HALF ? log1p(x) : x < 0x1p-5f ? series : rough_log_any(1 + x);
}
INLINE real rough_log1p_to_one(real x) { return IS_HALF ? rough_log1p_finite(x) : log1p_to_one(x); }

INLINE real rough_sinh_squared(real x) {
    real y = x * x, series = (2 / 45.0f * y + 1 / 3.0f) * y * y + y;
    real e = rough_exp_nonpositive(-2 * fabs(x));
    real far = rough_over_moderate((1 - e) * (1 - e), 4 * e);
    return !IS_HALF ? sinh_squared(x) : y < 0x1p-4f ? series : far;
}
