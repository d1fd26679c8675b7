# Range checks. A value out of range is replaced by NaN, which the formulas then propagate.

from libc.math cimport NAN


cdef inline bint is_bounded(const Job* job, Role role) noexcept nogil:
    return has(job, role) and operand_in(job, role).layout.bounded


cdef inline bint is_outside(real x, real low, real high, bint of_magnitude) noexcept nogil:
    x = -x if of_magnitude & (x < 0) else x
    return (x < low) | (x > high)


cdef inline bint all_plainly_inside(
    const float* values, index count, float low, float high
) noexcept nogil:
    """A quick test, for low >= 0. Such floats are ordered as their bits are.

    Subtracting low's bits wraps anything smaller round to a large integer, so one max will do.
    """
    cdef uint32_t first = float_bits(low), farthest = 0
    cdef index chunk, i
    for chunk in range(count // CHUNK):
        for i in range(CHUNK):
            farthest = max(farthest, float_bits(values[chunk * CHUNK + i]) - first)
    return farthest <= float_bits(high) - first


cdef inline bint any_outside(const Layout* layout, const real* values, index count) noexcept nogil:
    """`count` is a multiple of CHUNK."""
    cdef real low = <real>layout.low, high = <real>layout.high, x
    cdef bint of_magnitude = layout.bounds_magnitude
    cdef real[CHUNK] found  # of the values' own width, which spares a repacking
    cdef index chunk, i
    if real is float:
        if all_plainly_inside(values, count, at_least(low, <float>0), high):
            return False
    for i in range(CHUNK):
        found[i] = 0
    for chunk in range(count // CHUNK):
        for i in range(CHUNK):
            x = values[chunk * CHUNK + i]
            found[i] = <real>1 if is_outside(x, low, high, of_magnitude) else found[i]
    return fold_sum(found) != 0


cdef inline void start_range(const Layout* layout, simd* extremes) noexcept nogil:
    """Start a running min and max at the bounds, so that only a value out of range moves them."""
    extremes[0], extremes[1] = like(extremes[0], layout.low), like(extremes[0], layout.high)


cdef inline bint has_widened(const Layout* layout, const simd* extremes) noexcept nogil:
    cdef simd low = like(extremes[0], layout.low), high = like(low, layout.high)
    return any_lane(where(less(extremes[0], low) | greater(extremes[1], high), like(low, 1), 0))


cdef index set_outside_to_nan(
    const Layout* layout, const real* values, const real* weights, index count, real* into
) noexcept nogil:
    """Copy values to `into`, with NaN for those out of range.

    Return the index of the first such value whose weight is not 0, or -1.
    """
    cdef real low = <real>layout.low, high = <real>layout.high, x
    cdef bint of_magnitude = layout.bounds_magnitude
    cdef int first = -1, faults = 0
    cdef index i
    for i in range(count):
        faults += is_outside(values[i], low, high, of_magnitude) & (weights[i] != 0)
    while faults:
        first += 1
        if is_outside(values[first], low, high, of_magnitude) and weights[first] != 0:
            break
    for i in range(count):
        x = values[i]
        into[i] = <real>NAN if is_outside(x, low, high, of_magnitude) else x
    return first
