# Formulas of divergences, and of the likelihoods of counts and amounts.

from libc.math cimport INFINITY, M_LN2


cdef inline real kl_divergence(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    grad[0], hessian[0] = <real>0 - t, 0
    return nan_if_nan(x, times(t, log_any(t) - x))


cdef inline real kl_divergence_of_logs(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    cdef real probability = exp_any(t)
    grad[0], hessian[0] = <real>0 - probability, 0
    return nan_if_nan(x, times(probability, t - x))


cdef inline real unless_infinite(real dominant, real t, real loss) noexcept nogil:
    """The limit of a loss whose other terms cannot make up for an infinite `dominant`."""
    return nan_if_nan(t, <real>INFINITY if magnitude(dominant) == <real>INFINITY else loss)


cdef inline real stirling(real t) noexcept nogil:
    """Stirling's approximation of log(t!) above 1, and 0 up to there."""
    cdef real half_log_two_pi = 0.9189385332046728
    cdef real term = ((t + <real>0.5) * log_any(t) - t) + half_log_two_pi
    return term if t > 1 else <real>0


cdef inline real poisson_of_log(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    cdef real rate = exp_any(x)
    grad[0], hessian[0] = rate - t, rate
    return unless_infinite(rate, t, rate - times(t, x))


cdef inline real poisson_of_rate(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    cdef real rate = x + options[0]
    cdef real ratio = t / rate
    cdef real curvature = ratio / rate
    grad[0] = nan_if_nan(x, <real>1) if t == 0 else <real>1 - ratio
    hessian[0] = <real>0 if t == 0 else curvature
    return unless_infinite(x, t, x - times(t, log_any(rate)))


cdef inline real full_poisson_of_log(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    return poisson_of_log(x, t, extra, options, grad, hessian) + stirling(t)


cdef inline real full_poisson_of_rate(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    return poisson_of_rate(x, t, extra, options, grad, hessian) + stirling(t)


cdef inline real as_deviance(real dominant, real t, real loss) noexcept nogil:
    """Near its minimum of 0, rounding could leave a deviance negative."""
    return unless_infinite(dominant, t, at_least(loss, <real>0))


cdef inline real half_poisson_deviance(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    cdef real mean = exp_any(x)
    grad[0], hessian[0] = mean - t, mean
    return as_deviance(mean, t, times(t, log_any(t) - x) + (mean - t))


cdef inline real half_gamma_deviance(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    cdef real ratio = t * exp_any(-x)
    grad[0], hessian[0] = <real>1 - ratio, ratio
    return as_deviance(ratio, t, (x - log_any(t)) + (ratio - <real>1))


cdef inline real box_cox(real c, real u, real start, real end) noexcept nogil:
    """(end - start) / c, where end = start exp(c u). It does not cancel where c u is small."""
    cdef real z = c * u
    cdef real near = start * (u + u * z * exp_remainder(z)), far = (end - start) * (<real>1 / c)
    return near if magnitude(z) < <real>(M_LN2 / 2) else far


cdef inline real half_tweedie_deviance(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    """t^a (expm1(a u) / a - expm1(b u) / b) for u = x - log(t): finite as a or b nears 0."""
    cdef real a = options[0], b = options[1]  # 2 and 1, each less the power
    cdef real upper = exp_any(a * x), lower = times(t, exp_any(b * x))
    # A negative target is squared at a power of 0, and counts as 0 below that.
    cdef real log_base = log_any(at_least(t, -t if b == 1 else <real>0))
    cdef real saturated = exp_any(a * log_base), u = <real>INFINITY if t < 0 else x - log_base
    # Where both exponentials overflow, only the faster one counts.
    cdef real dominant = upper if x > 0 else lower
    cdef bint overflows = magnitude(dominant) == <real>INFINITY
    upper = <real>0 if overflows & (x < 0) else upper
    lower = <real>0 if overflows & (x > 0) else lower
    grad[0], hessian[0] = nan_if_nan(t, upper - lower), a * upper - b * lower
    cdef real loss = box_cox(a, u, saturated, upper) - box_cox(b, u, saturated, lower)
    return nan_if_nan(x, as_deviance(saturated, t, loss))


cdef inline real tweedie_at_three_halves(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    """The default power, at which the two exponentials are each other's inverses."""
    # Far below 0 the divisor is lifted by exp(64), or it would underflow before lower overflows.
    cdef bint is_far = x < <real>-128
    cdef real drop = <real>1.603810890548638e-28 if is_far else <real>1
    cdef real lifted = exp_any(<real>0.5 * x + (<real>64 if is_far else <real>0))
    cdef real upper = lifted * drop
    cdef real lower = t / lifted * (<real>6.235149080811617e27 if is_far else <real>1)
    lower = <real>0 if t == 0 else lower
    grad[0], hessian[0] = upper - lower, <real>0.5 * (upper + lower)
    return at_least(<real>2 * (upper + lower) - <real>4 * square_root(t), <real>0)
