# Requesting memory before it is needed.

from libc.stdint cimport uintptr_t

cdef extern from "platform.h" nogil:
    void prefetch(uintptr_t address)
    void prefetch_to_l2(uintptr_t address)

# Memory that a later step will need, to be requested a vector at a time during this one.
ctypedef struct Lookahead:
    uintptr_t address
    index pitch  # bytes from vector to vector


cdef inline Lookahead lookahead_at(const void* address, index pitch) noexcept nogil:
    # An unaligned vector starts in the cache line where the one before it ends.
    return Lookahead(<uintptr_t>address + CACHE_LINE - 1, pitch)


cdef inline Lookahead no_lookahead(const void* cached) noexcept nogil:
    return lookahead_at(cached, 0)


cdef inline void request_vector(Lookahead* ahead, size_t itemsize) noexcept nogil:
    """Prefetch a vector of items of that size, and move on to the next."""
    cdef size_t i
    for i in range(LANES * itemsize // CACHE_LINE):
        prefetch(ahead.address + i * CACHE_LINE)
    ahead.address += ahead.pitch


cdef inline void request_registers(Lookahead ahead, index at) noexcept nogil:
    """Prefetch what goes with INTERLEAVED registers, from the at-th on. The pitch is one's."""
    cdef index i
    for i in range(ceil_div(INTERLEAVED * REGISTER_BYTES, CACHE_LINE)):
        prefetch(ahead.address + at * ahead.pitch + i * CACHE_LINE)


cdef inline void request_distant(Lookahead* ahead, index size) noexcept nogil:
    """For memory that would crowd the L1 cache long before it is needed."""
    cdef index i
    for i in range(ceil_div(size, CACHE_LINE)):
        prefetch_to_l2(ahead.address + i * CACHE_LINE)
    ahead.address += ahead.pitch
