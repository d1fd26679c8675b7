// The mathematics of each elementwise loss, under the names that formulas.pxi uses.

template <class real> struct Arguments {
    real x, t, extra, option;
};
template <class real> struct Terms {
    real loss, grad;
};

#define FORMULA template <class real> INLINE Terms<real>

// Sums to the total weight: the denominator of a weighted mean.
FORMULA one(Arguments<real> a) { return {1, 0}; }

FORMULA squared_error(Arguments<real> a) {
    real d = a.x - a.t;
    return {d * d, d + d};
}

FORMULA huber(Arguments<real> a) {
    real d = a.x - a.t, delta = a.option;
    real slope = d > delta ? delta : at_least(d, -delta);
    return {slope * (d - real(0.5) * slope), slope};
}

FORMULA smooth_l1(Arguments<real> a) {
    real d = a.x - a.t, beta = a.option;
    if (fabs(d) < beta) return {real(0.5) * (d / beta) * d, d / beta};
    return {fabs(d) - real(0.5) * beta, d > 0 ? 1 : d < 0 ? -1 : d};
}

// CuPy's kernels read a subnormal float as 0, so its digits are taken from its bits.
INLINE float times_2_to_24(float p) {
    unsigned bits = __float_as_uint(p) & 0x7fffffffu;
    return bits < 0x00800000u ? float(bits) * 0x1p-125f : p * 0x1p24f;
}
INLINE double times_2_to_24(double p) { return p * 0x1p24; }

FORMULA probability_log_loss(Arguments<real> a) {
    real p = a.x, lifted = times_2_to_24(p), lift = 0x1p24;
    bool is_tiny = p < real(0x1p-100);
    real log_p = log(is_tiny ? lifted : p) - (is_tiny ? real(24 * 0.6931471805599453) : 0);
    real loss = (a.t - 1) * at_least(log1p(-p), real(-100)) - a.t * at_least(log_p, real(-100));
    return {loss, (lifted - a.t * lift) / at_least(lifted * (1 - p), real(1e-12) * lift)};
}

// positive * softplus(-x) + negative * softplus(x), where `both` is their sum. It is built from
// exp(-|x|), so nothing overflows, and no probability is subtracted from 1 in the tails.
FORMULA two_softplus(real x, real positive, real negative, real both) {
    real e = exp(-fabs(x));
    real growing = x > 0 ? negative : positive, fading = x > 0 ? positive : negative;
    real slope = (growing - fading * e) / (1 + e);
    return {both * log1p(e) + times(growing, fabs(x)), x > 0 ? slope : -slope};
}

FORMULA logistic(Arguments<real> a) { return two_softplus<real>(a.x, a.t, 1 - a.t, 1); }

FORMULA pos_weighted_logistic(Arguments<real> a) {
    real positive = times(a.t, a.extra);
    return two_softplus<real>(a.x, positive, 1 - a.t, positive + (1 - a.t));
}

FORMULA log_d_trick(Arguments<real> a) {
    return two_softplus<real>(a.x, 2 * a.t - 1, 0, 2 * a.t - 1);
}

// (1 - t) softplus(x) - t x, where x = softplus(x) - softplus(-x).
FORMULA unjoined_logistic(Arguments<real> a) {
    return two_softplus<real>(a.x, a.t, 1 - 2 * a.t, 1 - a.t);
}
