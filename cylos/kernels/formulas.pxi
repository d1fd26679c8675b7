# The mathematics of each elementwise loss, and the list of them.
#
# A formula returns the loss of input x and target t, and stores its first and second
# derivatives. The compiler drops whichever is not wanted. `extra` is a further per-element
# argument, and `options` holds the scalar ones. Compute both sides of a choice and then
# select: a real branch would stop the loop from vectorising.

include "formulas/regression.pxi"
include "formulas/binary.pxi"
include "formulas/likelihood.pxi"


cdef inline real one(
    real x, real t, real extra, const real* options, real* grad, real* hessian
) noexcept nogil:
    """Sums to the total weight: the denominator of a weighted mean."""
    grad[0], hessian[0] = 0, 0
    return 1


# A way down the list, which either sweeps a block with its formula or collects the names.
ctypedef struct Search:
    int position
    const Block* block
    const char** names


cdef inline void offer(
    Search* search,
    const char* name,
    real (*formula)(real, real, real, const real*, real*, real*) noexcept nogil,
    const real* options,
) noexcept nogil:
    if search.block == NULL:
        search.names[search.position] = name
    elif search.block.formula == search.position:
        specialise(formula, search.block, options)
    search.position += 1


cdef inline int offer_formulas(Search search, const real* options) noexcept nogil:
    offer(&search, "one", one[real], options)
    offer(&search, "squared_error", squared_error[real], options)
    offer(&search, "absolute_error", absolute_error[real], options)
    offer(&search, "huber", huber[real], options)
    offer(&search, "smooth_l1", smooth_l1[real], options)
    offer(&search, "pinball", pinball[real], options)
    offer(&search, "log_cosh", log_cosh[real], options)
    offer(&search, "probability_log_loss", probability_log_loss[real], options)
    offer(&search, "logistic", logistic[real], options)
    offer(&search, "pos_weighted_logistic", pos_weighted_logistic[real], options)
    offer(&search, "smoothed_logistic", smoothed_logistic[real], options)
    offer(&search, "log_d_trick", log_d_trick[real], options)
    offer(&search, "unjoined_logistic", unjoined_logistic[real], options)
    offer(&search, "soft_margin", soft_margin[real], options)
    offer(&search, "hinge_embedding", hinge_embedding[real], options)
    offer(&search, "focal", focal[real], options)
    offer(&search, "squared_focal", squared_focal[real], options)
    offer(&search, "kl_divergence", kl_divergence[real], options)
    offer(&search, "kl_divergence_of_logs", kl_divergence_of_logs[real], options)
    offer(&search, "poisson_of_log", poisson_of_log[real], options)
    offer(&search, "poisson_of_rate", poisson_of_rate[real], options)
    offer(&search, "full_poisson_of_log", full_poisson_of_log[real], options)
    offer(&search, "full_poisson_of_rate", full_poisson_of_rate[real], options)
    offer(&search, "half_poisson_deviance", half_poisson_deviance[real], options)
    offer(&search, "half_gamma_deviance", half_gamma_deviance[real], options)
    offer(&search, "half_tweedie_deviance", half_tweedie_deviance[real], options)
    offer(&search, "tweedie_at_three_halves", tweedie_at_three_halves[real], options)
    return search.position


cdef void apply_formula(const Block* block, const real* options) noexcept nogil:
    if block != NULL:  # which lets the compiler drop the names, and make a jump table
        offer_formulas(Search(0, block, NULL), options)


def formula_names():
    """A formula's position in this list is its number in a job."""
    cdef const char* names[256]
    cdef int count = offer_formulas(Search(0, NULL, &names[0]), <const float*>NULL)
    return [names[i].decode() for i in range(count)]
