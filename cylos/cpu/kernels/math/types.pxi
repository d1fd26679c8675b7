# The types and sizes that all loops are written in.

cdef extern from *:
    # Memory that a function reaches through this pointer alone.
    ctypedef void* Unaliased "void* __restrict__"

ctypedef Py_ssize_t index

ctypedef fused real:
    float
    double

cdef enum:
    # A vector has this many elements: several registers' worth, so that
    # independent polynomials hide each other's latency.
    LANES = 64
    BLOCK = 1024  # elements handled at a time, few enough to stay in the L1 cache
    BLOCK_VECTORS = BLOCK // LANES
    LONG_BLOCK = 2048  # the same, for work that needs few buffers
    CACHE_LINE = 64


cdef inline index ceil_div(index a, index b) noexcept nogil:
    return (a + b - 1) // b


cdef inline index quotient(index a, index b) noexcept nogil:
    """a // b, sparing the cost of a 64-bit division, near 100 cycles on older processors."""
    if a < b:
        return 0
    return a // b if (a | b) >> 32 else <index>(<unsigned>a // <unsigned>b)


cdef inline index whole_vectors(index count) noexcept nogil:
    """count, rounded up to a multiple of LANES."""
    return ceil_div(count, LANES) * LANES
