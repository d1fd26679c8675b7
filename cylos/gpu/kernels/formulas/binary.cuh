// Formulas of a score for one of two classes.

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
    real q = 1 - p, floor = real(1e-12);
    real curvature = (a.t * (q * q) + (1 - a.t) * (p * p)) / ((p * q) * (p * q));
    real grad = (lifted - a.t * lift) / at_least(lifted * q, floor * lift);
    return {loss, grad, p * q < floor ? 1 / floor : curvature};
}

// positive * softplus(-x) + negative * softplus(x), where `both` is their sum. It is built from
// exp(-|x|), so nothing overflows, and no probability is subtracted from 1 in the tails.
FORMULA two_softplus(real x, real positive, real negative, real both) {
    real e = exp(-fabs(x));
    real growing = x > 0 ? negative : positive, fading = x > 0 ? positive : negative;
    real slope = (growing - fading * e) / (1 + e);
    real hessian = both * e / ((e + 2) * e + 1);
    return {both * log1p(e) + times(growing, fabs(x)), x > 0 ? slope : -slope, hessian};
}

FORMULA logistic(Arguments<real> a) { return two_softplus<real>(a.x, a.t, 1 - a.t, 1); }

FORMULA pos_weighted_logistic(Arguments<real> a) {
    real kept = a.options[0], shared = a.options[1];  // by label smoothing
    real positive = times(a.t * kept + shared, a.extra), negative = (1 - a.t) * kept + shared;
    return two_softplus<real>(a.x, positive, negative, positive + negative);
}

// An absent `extra` is 1.
FORMULA smoothed_logistic(Arguments<real> a) { return pos_weighted_logistic(a); }

FORMULA log_d_trick(Arguments<real> a) {
    return two_softplus<real>(a.x, 2 * a.t - 1, 0, 2 * a.t - 1);
}

// (1 - t) softplus(x) - t x, where x = softplus(x) - softplus(-x).
FORMULA unjoined_logistic(Arguments<real> a) {
    return two_softplus<real>(a.x, a.t, 1 - 2 * a.t, 1 - a.t);
}

FORMULA soft_margin(Arguments<real> a) {
    Terms<real> of_margin = two_softplus<real>(nan_if_nan(a.x, times(a.t, a.x)), 1, 0, 1);
    return {of_margin.loss, a.t * of_margin.grad, a.t * a.t * of_margin.hessian};
}

// As in PyTorch, a target that is neither 1 nor -1 takes both terms.
FORMULA hinge_embedding(Arguments<real> a) {
    real shortfall = a.options[0] - a.x, hinge = at_least(shortfall, real(0));
    real loss = (a.t == -1 ? 0 : a.x) + (a.t == 1 ? 0 : hinge);
    real slope = real(a.t != -1) + (a.t == 1 ? 0 : shortfall >= 0 ? -1 : hinge);
    return {nan_if_nan(a.t, loss), nan_if_nan(a.t, slope), 0};
}

// alpha_t * miss^gamma * the logistic loss, where miss is the probability of being wrong.
FORMULA focused_logistic(Arguments<real> a, bool squares) {
    real alpha = a.options[0] * a.t + a.options[1] * (1 - a.t), gamma = a.options[2];
    Terms<real> plain = logistic(a);
    real e = exp(-fabs(a.x)), greater = 1 / (1 + e), lesser = e * greater;
    real p = a.x > 0 ? greater : lesser, q = a.x > 0 ? lesser : greater;
    real miss = a.t * q + (1 - a.t) * p;
    real focus = squares ? miss * miss : exp(times(gamma, log(miss)));
    // The derivative of log(miss) lies in [-1, 1], while that of miss^gamma can be infinite.
    real rate = miss == 0 ? 0 : (1 - 2 * a.t) * (p * q) / miss;
    real pull = times(gamma * rate, plain.loss);
    real bend = 2 * gamma * rate * plain.grad + pull * ((gamma - 1) * rate + (q - p));
    return {nan_if_nan(a.x, times(alpha, focus * plain.loss)), alpha * focus * (plain.grad + pull),
            alpha * focus * (p * q + bend)};
}

FORMULA focal(Arguments<real> a) { return focused_logistic(a, false); }

FORMULA squared_focal(Arguments<real> a) { return focused_logistic(a, true); }
