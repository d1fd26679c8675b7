// Formulas of divergences, and of the likelihoods of counts and amounts.

FORMULA kl_divergence(Arguments<real> a) {
    return {nan_if_nan(a.x, times(a.t, log(a.t) - a.x)), 0 - a.t, 0};
}

FORMULA kl_divergence_of_logs(Arguments<real> a) {
    real probability = exp(a.t);
    return {nan_if_nan(a.x, times(probability, a.t - a.x)), 0 - probability, 0};
}

// The limit of a loss whose other terms cannot make up for an infinite `dominant`.
template <class real> INLINE real unless_infinite(real dominant, real t, real loss) {
    return nan_if_nan(t, fabs(dominant) == infinity() ? real(infinity()) : loss);
}

// Adds Stirling's approximation of log(t!) above 1.
FORMULA with_stirling(Terms<real> terms, real t) {
    if (t > 1) terms.loss += ((t + real(0.5)) * log(t) - t) + real(0.9189385332046728);
    return terms;
}

FORMULA poisson_of_log(Arguments<real> a) {
    real rate = exp(a.x);
    return {unless_infinite(rate, a.t, rate - times(a.t, a.x)), rate - a.t, rate};
}

FORMULA poisson_of_rate(Arguments<real> a) {
    real rate = a.x + a.options[0], ratio = a.t / rate;
    real loss = unless_infinite(a.x, a.t, a.x - times(a.t, log(rate)));
    return {loss, a.t == 0 ? nan_if_nan(a.x, real(1)) : 1 - ratio, a.t == 0 ? 0 : ratio / rate};
}

FORMULA full_poisson_of_log(Arguments<real> a) { return with_stirling(poisson_of_log(a), a.t); }

FORMULA full_poisson_of_rate(Arguments<real> a) { return with_stirling(poisson_of_rate(a), a.t); }

// Near its minimum of 0, rounding could leave a deviance negative.
template <class real> INLINE real as_deviance(real dominant, real t, real loss) {
    return unless_infinite(dominant, t, at_least(loss, real(0)));
}

FORMULA half_poisson_deviance(Arguments<real> a) {
    real mean = exp(a.x), loss = times(a.t, log(a.t) - a.x) + (mean - a.t);
    return {as_deviance(mean, a.t, loss), mean - a.t, mean};
}

FORMULA half_gamma_deviance(Arguments<real> a) {
    real ratio = a.t * exp(-a.x);
    return {as_deviance(ratio, a.t, (a.x - log(a.t)) + (ratio - 1)), 1 - ratio, ratio};
}

// (end - start) / c, where end = start exp(c u). It does not cancel where c u is small.
template <class real> INLINE real box_cox(real c, real u, real start, real end) {
    return (fabs(c * u) < 1 ? start * expm1(c * u) : end - start) * (1 / c);
}

// t^a (expm1(a u) / a - expm1(b u) / b) for u = x - log(t): finite as a or b nears 0.
FORMULA half_tweedie_deviance(Arguments<real> arguments) {
    real x = arguments.x, t = arguments.t;
    real a = arguments.options[0], b = arguments.options[1];  // 2 and 1, each less the power
    real upper = exp(a * x), lower = times(t, exp(b * x));
    // A negative target is squared at a power of 0, and counts as 0 below that.
    real log_base = log(at_least(t, b == 1 ? -t : real(0)));
    real saturated = exp(a * log_base), u = t < 0 ? real(infinity()) : x - log_base;
    // Where both exponentials overflow, only the faster one counts.
    if (x > 0 && upper == infinity()) lower = 0;
    if (x < 0 && lower == infinity()) upper = 0;
    real loss = box_cox(a, u, saturated, upper) - box_cox(b, u, saturated, lower);
    return {nan_if_nan(x, as_deviance(saturated, t, loss)), nan_if_nan(t, upper - lower),
            a * upper - b * lower};
}

// The default power, at which the two exponentials are each other's inverses.
FORMULA tweedie_at_three_halves(Arguments<real> a) {
    // Far below 0 the divisor is lifted by exp(64), or it would underflow before lower overflows.
    bool is_far = a.x < -128;
    real lifted = exp(a.x / 2 + (is_far ? 64 : 0));
    real upper = lifted * real(is_far ? 1.603810890548638e-28 : 1);
    real lower = a.t == 0 ? 0 : a.t / lifted * real(is_far ? 6.235149080811617e27 : 1);
    real loss = at_least(2 * (upper + lower) - 4 * sqrt(a.t), real(0));
    return {loss, upper - lower, (upper + lower) / 2};
}
