# Formulas of the difference between a prediction and its target.

from libc.math cimport M_LN2


cdef inline real squared_error(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    cdef real d = x - t
    grad[0], hessian[0] = d + d, 2
    return d * d


cdef inline real absolute_error(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    grad[0], hessian[0] = <real>1 if x > t else (<real>-1 if x < t else x - t), 0
    return magnitude(x - t)


cdef inline real huber(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    cdef real delta = options[0]
    cdef real d = x - t
    cdef real slope = delta if d > delta else at_least(d, -delta)
    grad[0], hessian[0] = slope, <real>1 if magnitude(d) < delta else <real>0
    return slope * (d - <real>0.5 * slope)


cdef inline real smooth_l1(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    cdef real beta = options[0]
    cdef real d = x - t
    cdef real ratio = d / beta, inverse = <real>1 / beta
    cdef real quadratic = <real>0.5 * ratio * d
    cdef real linear = absolute_error(x, t, extra, options, grad, hessian) - <real>0.5 * beta
    cdef real sign = grad[0]
    grad[0] = ratio if magnitude(d) < beta else sign
    hessian[0] = inverse if magnitude(d) < beta else <real>0
    return quadratic if magnitude(d) < beta else linear


cdef inline real pinball(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    cdef real below = options[0], above = options[1]  # the quantile, and 1 less it
    cdef real d = x - t
    cdef real slope = above if x > t else (-below if x < t else d)
    grad[0], hessian[0] = slope, 0
    return times(slope, d)


cdef inline real log_cosh(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    # cosh^2 = 1 + sinh^2 keeps the digits of a small d, and a large one needs no logarithm.
    cdef real size = magnitude(x - t)
    cdef real u = expm1_nonpositive(<real>-2 * size)
    cdef real sinh_squared = u * u / (<real>4 * exp_nonpositive(<real>-2 * size))
    cdef real near = <real>0.5 * log1p_finite(sinh_squared), far = size - <real>M_LN2
    grad[0] = tanh_and_slope(x - t, hessian)
    return near if size < 20 else far
