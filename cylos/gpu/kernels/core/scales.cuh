// What a group's value is divided by, and its derivatives are multiplied by.

INLINE double denominator_of(const Job& job, Index group) {
    return job.divisor * item_of<double>(job, DENOMINATOR, group);
}

// A scale comes in two factors. scales.pxi says why.
template <class real> struct Scale {
    real first, rest;

    INLINE Scale weighed(real weight) const { return {times(weight, first), rest}; }
    INLINE Scale and_then(real factor) const { return {times(first, factor), rest}; }
    INLINE real of(real x) const { return times(first, x) * rest; }
};

// A group's, apart from weights.
template <class real> INLINE Scale<real> grad_scale(const Job& job, Index group) {
    constexpr double limit = sizeof(real) == 8 ? 0x1p768 : 0x1p96;
    double denominator = denominator_of(job, group);
    if (denominator == 0) return {0, 1};
    double numerator = item_of<double>(job, GRAD_OUTPUT, group) * job.scale;
    double size = fabs(numerator), by = fabs(denominator), first = 1;
    if (size > by * limit && size < infinity()) first = limit;
    if (size < by * (1 / limit) && size > 0 && by < infinity()) first = 1 / limit;
    real quotient = real(numerator / (denominator * first));
    return first == 1 ? Scale<real>{quotient, 1} : Scale<real>{real(first), quotient};
}
