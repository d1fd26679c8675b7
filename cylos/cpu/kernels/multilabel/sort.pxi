# A radix sort of floating-point numbers. Unlike libc's qsort it takes linear time, orders
# NaN, and has no call or mispredicted branch for each comparison.

from libc.string cimport memset


cdef inline uint64_t sort_key(real x) noexcept nogil:
    """An integer with the same order as x. NaN lies beyond the infinity of its sign."""
    if real is float:
        return float_bits(x) ^ (<uint32_t>(<int32_t>float_bits(x) >> 31) | 0x80000000U)
    else:
        return double_bits(x) ^ (<uint64_t>(<int64_t>double_bits(x) >> 63) | (<uint64_t>1 << 63))


cdef void sort(real* values, real* spare, index count) noexcept nogil:
    cdef index[8][256] places
    cdef index i, before, digit
    cdef int byte
    memset(places, 0, sizeof(real) * sizeof(places[0]))
    for i in range(count):
        for byte in range(<int>sizeof(real)):
            places[byte][(sort_key(values[i]) >> (8 * byte)) & 255] += 1
    for byte in range(<int>sizeof(real)):  # an even number of passes ends in `values`
        before = 0
        for digit in range(256):
            places[byte][digit], before = before, before + places[byte][digit]
        for i in range(count):
            digit = (sort_key(values[i]) >> (8 * byte)) & 255
            spare[places[byte][digit]] = values[i]
            places[byte][digit] += 1
        values, spare = spare, values
