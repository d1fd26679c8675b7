# Sums whose error does not grow with their length, in an order fixed by that length alone.

from libc.math cimport isfinite

cdef extern from "platform.h" nogil:
    void keep_stores(const void* address)

cdef extern from "shuffles.h" nogil:
    const bint FOLDS_IN_REGISTERS
    float fold_floats(const float* vector, bint is_max)

# A compensated sum: `carry` collects what each addition rounds away.
ctypedef struct Sum:
    double total, carry


cdef inline void add_compensated(real* total, real* carry, real x) noexcept nogil:
    cdef real rounded = total[0] + x
    cdef real taken = rounded - total[0]
    carry[0] += (total[0] - (rounded - taken)) + (x - taken)
    total[0] = rounded


cdef inline void add_vector(real* totals, real* carries, real* addends) noexcept nogil:
    """Move a vector into compensated sums, leaving zeros."""
    cdef index i
    for i in range(LANES):
        add_compensated(totals + i, carries + i, addends[i])
        addends[i] = 0


cdef inline real settle(real total, real carry) noexcept nogil:
    # The carry of an infinite total is NaN.
    cdef real corrected = total + carry
    return corrected if carry == carry else total


cdef inline void add(Sum* running, double x) noexcept nogil:
    add_compensated(&running.total, &running.carry, x)


cdef inline double total_of(const Sum* running) noexcept nogil:
    return settle(running.total, running.carry)


cdef inline void add_upper_half(real* vector, int half) noexcept nogil:
    cdef int i
    for i in range(half):
        vector[i] += vector[half + i]
    keep_stores(vector)


cdef inline real fold_sum(const real* lanes) noexcept nogil:
    """The pairwise sum of a vector."""
    cdef real[16] vector
    cdef int i
    if real is float and FOLDS_IN_REGISTERS:
        return fold_floats(<const float*>lanes, False)
    for i in range(16):
        vector[i] = (lanes[i] + lanes[32 + i]) + (lanes[16 + i] + lanes[48 + i])
    keep_stores(vector)
    add_upper_half(&vector[0], 8)
    add_upper_half(&vector[0], 4)
    return (vector[0] + vector[2]) + (vector[1] + vector[3])


cdef inline real sum_in_lanes(const real* values, index count) noexcept nogil:
    cdef real[LANES] lanes
    cdef index i
    for i in range(LANES):
        lanes[i] = 0
    while count >= 4 * LANES:
        for i in range(LANES):
            lanes[i] += (
                (values[i] + values[LANES + i]) + (values[2 * LANES + i] + values[3 * LANES + i])
            )
        values, count = values + 4 * LANES, count - 4 * LANES
    while count >= LANES:
        for i in range(LANES):
            lanes[i] += values[i]
        values, count = values + LANES, count - LANES
    for i in range(count):
        lanes[i] += values[i]
    return fold_sum(lanes)


cdef void add_all(Sum* running, const real* values, index count) noexcept nogil:
    """Add up to LONG_BLOCK values."""
    cdef real subtotal
    cdef index i
    if count > 16:
        subtotal = sum_in_lanes(values, count)
        if isfinite(subtotal):  # what overflows a float may still fit a double
            add(running, subtotal)
            return
    for i in range(count):
        add(running, values[i])
