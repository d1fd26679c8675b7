# Range checks. A value out of range is replaced by NaN, which the formulas then propagate.

from libc.math cimport NAN


cdef inline bint is_outside(real x, real low, real high, bint of_magnitude) noexcept nogil:
    x = -x if of_magnitude & (x < 0) else x
    return (x < low) | (x > high)


cdef inline bint all_plainly_inside(
    const float* values, index count, float low, float high
) noexcept nogil:
    """A quick test for 0 <= low, from which on floats are ordered as their bits are."""
    cdef uint32_t first = float_bits(low), farthest = 0
    cdef index vector, i
    for vector in range(count // LANES):
        for i in range(LANES):
            farthest = max(farthest, float_bits(values[vector * LANES + i]) - first)
    return farthest <= float_bits(high) - first


cdef inline bint any_outside(const Layout* layout, const real* values, index count) noexcept nogil:
    """`count` is a multiple of LANES."""
    cdef real low = <real>layout.low, high = <real>layout.high, x
    cdef bint of_magnitude = layout.bounds_magnitude
    cdef real[LANES] found  # of the values' own width, which spares a repacking
    cdef index vector, i
    if real is float:
        if all_plainly_inside(values, count, at_least(low, <float>0), high):
            return False
    for i in range(LANES):
        found[i] = 0
    for vector in range(count // LANES):
        for i in range(LANES):
            x = values[vector * LANES + i]
            found[i] = <real>1 if is_outside(x, low, high, of_magnitude) else found[i]
    return fold_sum(found) != 0


cdef inline void start_range(const Layout* layout, simd* extremes) noexcept nogil:
    """For a loop that finds each lane's lowest and highest value on its way."""
    extremes[0], extremes[1] = like(extremes[0], layout.low), like(extremes[0], layout.high)


cdef inline bint has_widened(const Layout* layout, const simd* extremes) noexcept nogil:
    cdef simd low = like(extremes[0], layout.low), high = like(low, layout.high)
    return any_lane(where(less(extremes[0], low) | greater(extremes[1], high), like(low, 1), 0))


cdef index poison_outside(
    const Layout* layout, const real* values, const real* weights, index count, real* poisoned
) noexcept nogil:
    """Copy values to `poisoned`. Return the index of the first bad one that has weight, or -1."""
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
        poisoned[i] = <real>NAN if is_outside(x, low, high, of_magnitude) else x
    return first
