# Formulas of a score for one of two classes.


cdef inline real probability_log_loss(
    real p, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    # Both logarithms come from the lesser of p and 1 - p, which is exact.
    # Lifting by 2^24 makes even the smallest float a normal number.
    cdef real lift = 2**24, floor = <real>1e-12
    cdef real lifted = magnitude(p) * lift, q = <real>1 - p
    cdef bint is_low = p < <real>0.5
    cdef real lesser = p if is_low else q
    cdef real log_lesser = log_normal(magnitude(lesser) * lift, <real>-24)
    cdef real log_greater = log1p_from_minus_half(-lesser)
    cdef real on_lesser = t if is_low else <real>1 - t, on_greater = <real>1 - t if is_low else t
    cdef real curvature = (t * (q * q) + (<real>1 - t) * (p * p)) / ((p * q) * (p * q))
    grad[0] = (lifted - t * lift) / at_least(lifted * q, floor * lift)
    hessian[0] = <real>1 / floor if p * q < floor else curvature
    return <real>0 - on_greater * log_greater - on_lesser * at_least(log_lesser, <real>-100)


cdef inline real two_softplus(
    real x, real positive, real negative, real both, real* grad, real* hessian
) noexcept nogil:
    """positive * softplus(-x) + negative * softplus(x), where both is their sum."""
    # Everything is built from exp(-|x|), so nothing overflows, and no probability
    # is subtracted from 1 in the tails.
    cdef real e = exp_nonpositive(-magnitude(x))
    cdef real growing = negative if x > 0 else positive
    cdef real fading = positive if x > 0 else negative
    cdef real slope = (growing - fading * e) / (<real>1 + e)
    grad[0] = slope if x > 0 else -slope
    hessian[0] = both * e / ((e + <real>2) * e + <real>1)
    return both * log1p_to_one(e) + times(growing, magnitude(x))


cdef inline real logistic(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    return two_softplus(x, t, <real>1 - t, <real>1, grad, hessian)


cdef inline real pos_weighted_logistic(
    real x, real t, real pos_weight, const real* options, real* grad, real* hessian
) noexcept nogil:
    cdef real kept = options[0], shared = options[1]  # by label smoothing
    cdef real positive = times(t * kept + shared, pos_weight)
    cdef real negative = (<real>1 - t) * kept + shared
    return two_softplus(x, positive, negative, positive + negative, grad, hessian)


cdef inline real smoothed_logistic(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    return pos_weighted_logistic(x, t, <real>1, options, grad, hessian)


cdef inline real log_d_trick(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    cdef real sign = t + t - <real>1
    return two_softplus(x, sign, <real>0, sign, grad, hessian)


cdef inline real unjoined_logistic(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    # (1 - t) softplus(x) - t x, where x = softplus(x) - softplus(-x).
    return two_softplus(x, t, <real>1 - (t + t), <real>1 - t, grad, hessian)


cdef inline real soft_margin(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    cdef real slope, curvature
    cdef real margin = nan_if_nan(x, times(t, x))
    cdef real loss = two_softplus(margin, <real>1, <real>0, <real>1, &slope, &curvature)
    grad[0], hessian[0] = t * slope, t * t * curvature
    return loss


cdef inline real hinge_embedding(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    # As in PyTorch, a target that is neither 1 nor -1 takes both terms.
    cdef real shortfall = options[0] - x
    cdef real hinge = at_least(shortfall, <real>0)
    cdef real push = <real>-1 if shortfall >= 0 else hinge
    cdef real slope = (<real>0 if t == -1 else <real>1) + (<real>0 if t == 1 else push)
    grad[0], hessian[0] = nan_if_nan(t, slope), 0
    return nan_if_nan(t, (<real>0 if t == -1 else x) + (<real>0 if t == 1 else hinge))


cdef inline real focused_logistic(
    real x, real t, const real* options, bint squares, real* grad, real* hessian
) noexcept nogil:
    """alpha_t * miss^gamma * the logistic loss, where miss is the probability of being wrong."""
    cdef real alpha = options[0] * t + options[1] * (<real>1 - t), gamma = options[2]
    cdef real unused
    cdef real loss = logistic(x, t, <real>1, options, &unused, &unused)
    cdef real e = exp_nonpositive(-magnitude(x))
    cdef real greater = <real>1 / (<real>1 + e)
    cdef real lesser = e * greater
    cdef real p = greater if x > 0 else lesser, q = lesser if x > 0 else greater
    cdef real miss = t * q + (<real>1 - t) * p, slope = (<real>1 - t) * p - t * q
    cdef real focus = miss * miss
    if not squares:
        focus = exp_nonpositive(gamma * log_normal(miss, <real>0))
    # The derivative of log(miss) lies in [-1, 1], while that of miss^gamma can be infinite.
    cdef real rate = (<real>1 - (t + t)) * (p * q) / miss
    rate = <real>0 if miss == 0 else rate
    cdef real pull = times(gamma * rate, loss)
    cdef real bend = <real>2 * gamma * rate * slope + pull * ((gamma - <real>1) * rate + (q - p))
    grad[0] = alpha * focus * (slope + pull)
    hessian[0] = alpha * focus * (p * q + bend)
    return nan_if_nan(x, times(alpha, focus * loss))


cdef inline real focal(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    return focused_logistic(x, t, options, False, grad, hessian)


cdef inline real squared_focal(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    return focused_logistic(x, t, options, True, grad, hessian)
