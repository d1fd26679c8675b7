# Capped logits, cap * tanh(x / cap), and the chain rule through them.
#
# A logit of -inf stays as it is. It masks its class, which the cap would bring back as -cap.

from libc.math cimport INFINITY


cdef void cap_logits(const Job* job, Task* task, const Tile* tile, simd* peaks) noexcept nogil:
    """Cap the logits in scratch, keep the cap's derivatives, and find each row's peak anew."""
    cdef simd* logits = scratch_tile(job, task, LOGITS, peaks)
    cdef simd* slopes = scratch_tile(job, task, CAP_SLOPES, peaks)
    cdef simd* bends = scratch_tile(job, task, CAP_BENDS, peaks)
    cdef simd cap = nearest_normal(logits[0], objective_of(job).softcap), x, ratio, bounded
    cdef simd twice_inverse = like(cap, 2) / cap
    cdef bint has_hessian = has(job, HESSIAN)
    cdef index i
    for i in range(registers_for(size_of(tile), lanes_of(peaks))):
        x = logits[i]
        ratio = x / cap
        bounded, slopes[i] = tanh_any(ratio), sech_squared(ratio)
        if has_hessian:
            bends[i] = -bounded * twice_inverse * slopes[i]
        # Near 0, tanh changes no digit, and the ratio may have underflowed.
        logits[i] = where(
            less(simd_magnitude(ratio), like(cap, 1e-9)) | equal(x, like(cap, -INFINITY)),
            x,
            cap * bounded,
        )
    find_peaks(tile, logits, peaks)


cdef void chain_through_cap(
    const Job* job, Task* task, const Tile* tile, simd* grads
) noexcept nogil:
    """From derivatives by the capped logits to those by the input."""
    cdef const simd* slopes = scratch_tile(job, task, CAP_SLOPES, grads)
    cdef const simd* bends = scratch_tile(job, task, CAP_BENDS, grads)
    cdef simd* hessians = scratch_tile(job, task, CURVATURES, grads)
    cdef index i
    for i in range(registers_for(size_of(tile), lanes_of(grads))):
        if has(job, HESSIAN):
            hessians[i] = hessians[i] * slopes[i] * slopes[i] + grads[i] * bends[i]
        grads[i] *= slopes[i]
