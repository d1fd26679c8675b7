// Formulas of the difference between a prediction and its target.

FORMULA squared_error(Arguments<real> a) {
    real d = a.x - a.t;
    return {d * d, d + d, 2};
}

FORMULA absolute_error(Arguments<real> a) {
    real d = a.x - a.t;
    return {fabs(d), a.x > a.t ? 1 : a.x < a.t ? -1 : d, 0};
}

FORMULA huber(Arguments<real> a) {
    real d = a.x - a.t, delta = a.options[0];
    real slope = d > delta ? delta : at_least(d, -delta);
    return {slope * (d - real(0.5) * slope), slope, real(fabs(d) < delta)};
}

FORMULA smooth_l1(Arguments<real> a) {
    real d = a.x - a.t, beta = a.options[0];
    if (fabs(d) < beta) return {real(0.5) * (d / beta) * d, d / beta, 1 / beta};
    return {fabs(d) - real(0.5) * beta, absolute_error(a).grad, 0};
}

FORMULA pinball(Arguments<real> a) {
    real d = a.x - a.t, slope = a.x > a.t ? a.options[1] : a.x < a.t ? -a.options[0] : d;
    return {times(slope, d), slope, 0};
}

// cosh^2 = 1 + sinh^2 keeps the digits of a small d, and a large one needs no logarithm.
FORMULA log_cosh(Arguments<real> a) {
    real size = fabs(a.x - a.t), u = expm1(-2 * size), hessian;
    real far = size - real(0.6931471805599453);
    real loss = size < 20 ? log1p(u * u / (4 * exp(-2 * size))) / 2 : far;
    real grad = tanh_and_slope(a.x - a.t, hessian);
    return {loss, grad, hessian};
}
