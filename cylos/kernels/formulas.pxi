# The mathematics of each elementwise loss.
#
# A formula returns the loss of input x and target t, and stores its derivative. The
# compiler drops whichever is not wanted. `extra` is a further per-element argument, and
# `options` holds the scalar ones. Compute both sides of a choice and then select: a
# real branch would stop the loop from vectorising.

cpdef enum Formula:
    ONE
    SQUARED_ERROR
    HUBER
    SMOOTH_L1
    PROBABILITY_LOG_LOSS
    LOGISTIC
    POS_WEIGHTED_LOGISTIC
    LOG_D_TRICK
    UNJOINED_LOGISTIC


cdef void apply_formula(int formula, const Block* block, const real* options) noexcept nogil:
    if formula == ONE:
        specialise(one[real], block, options)
    elif formula == SQUARED_ERROR:
        specialise(squared_error[real], block, options)
    elif formula == HUBER:
        specialise(huber[real], block, options)
    elif formula == SMOOTH_L1:
        specialise(smooth_l1[real], block, options)
    elif formula == PROBABILITY_LOG_LOSS:
        specialise(probability_log_loss[real], block, options)
    elif formula == LOGISTIC:
        specialise(logistic[real], block, options)
    elif formula == POS_WEIGHTED_LOGISTIC:
        specialise(pos_weighted_logistic[real], block, options)
    elif formula == LOG_D_TRICK:
        specialise(log_d_trick[real], block, options)
    elif formula == UNJOINED_LOGISTIC:
        specialise(unjoined_logistic[real], block, options)


cdef inline real one(real x, real t, real extra, const real* options, real* grad) noexcept nogil:
    """Sums to the total weight: the denominator of a weighted mean."""
    grad[0] = 0
    return 1


cdef inline real squared_error(
    real x, real t, real extra, const real* options, real* grad
) noexcept nogil:
    cdef real d = x - t
    grad[0] = d + d
    return d * d


cdef inline real huber(
    real x, real t, real extra, const real* options, real* grad
) noexcept nogil:
    cdef real delta = options[0]
    cdef real d = x - t
    cdef real slope = delta if d > delta else at_least(d, -delta)
    grad[0] = slope
    return slope * (d - <real>0.5 * slope)


cdef inline real smooth_l1(
    real x, real t, real extra, const real* options, real* grad
) noexcept nogil:
    cdef real beta = options[0]
    cdef real d = x - t
    cdef real ratio = d / beta
    cdef real sign = <real>1 if x > t else (<real>-1 if x < t else d)
    cdef real quadratic = <real>0.5 * ratio * d
    cdef real linear = magnitude(d) - <real>0.5 * beta
    grad[0] = ratio if magnitude(d) < beta else sign
    return quadratic if magnitude(d) < beta else linear


cdef inline real probability_log_loss(
    real p, real t, real extra, const real* options, real* grad
) noexcept nogil:
    # Lifting p by 2^24 makes even the smallest float a normal number.
    cdef real lift = 2**24
    cdef real lifted = magnitude(p) * lift
    cdef real log_p = at_least(log_normal(lifted, <real>-24), <real>-100)
    cdef real log_q = log1p_finite(-p)
    log_q = <real>-100 if p == 1 else log_q
    grad[0] = (lifted - t * lift) / at_least(lifted * (<real>1 - p), <real>1e-12 * lift)
    return (t - <real>1) * log_q - t * log_p


cdef inline real two_softplus(
    real x, real positive, real negative, real both, real* grad
) noexcept nogil:
    """positive * softplus(-x) + negative * softplus(x), where both is their sum."""
    # Everything is built from exp(-|x|), so nothing overflows, and no probability
    # is subtracted from 1 in the tails.
    cdef real e = exp_nonpositive(-magnitude(x))
    cdef real growing = negative if x > 0 else positive
    cdef real fading = positive if x > 0 else negative
    cdef real slope = (growing - fading * e) / (<real>1 + e)
    grad[0] = slope if x > 0 else -slope
    return both * log1p_to_one(e) + times(growing, magnitude(x))


cdef inline real logistic(
    real x, real t, real extra, const real* options, real* grad
) noexcept nogil:
    return two_softplus(x, t, <real>1 - t, <real>1, grad)


cdef inline real pos_weighted_logistic(
    real x, real t, real pos_weight, const real* options, real* grad
) noexcept nogil:
    cdef real positive = times(t, pos_weight)
    cdef real negative = <real>1 - t
    return two_softplus(x, positive, negative, positive + negative, grad)


cdef inline real log_d_trick(
    real x, real t, real extra, const real* options, real* grad
) noexcept nogil:
    cdef real sign = t + t - <real>1
    return two_softplus(x, sign, <real>0, sign, grad)


cdef inline real unjoined_logistic(
    real x, real t, real extra, const real* options, real* grad
) noexcept nogil:
    # (1 - t) softplus(x) - t x, where x = softplus(x) - softplus(-x).
    return two_softplus(x, t, <real>1 - (t + t), <real>1 - t, grad)
