// What a group's value is divided by, and its derivatives are multiplied by.

INLINE double denominator_of(const Job& job, Index group) {
    return job.divisor * item_of<double>(job, DENOMINATOR, group);
}

template <class number> INLINE Scale scale_for(number numerator, number denominator) {
    constexpr number limit = sizeof(real) == 8 ? 0x1p768 : 0x1p96;
    if (denominator == 0) return {0, 1};
    number size = fabs(numerator), by = fabs(denominator);
    bool is_huge = size > by * limit && size < infinity();
    bool is_tiny = size < by * (1 / limit) && size > 0 && by < infinity();
    real quotient = real(numerator * (is_huge ? 1 / limit : is_tiny ? limit : 1) / denominator);
    if (is_huge || is_tiny) return {real(is_huge ? limit : 1 / limit), quotient};
    return {quotient, 1};
}

// The scale of a group's derivatives, before any weights.
INLINE Scale grad_scale(const Job& job, Index group) {
    double numerator = item_of<double>(job, GRAD_OUTPUT, group) * job.scale;
    return scale_for(numerator, denominator_of(job, group));
}
