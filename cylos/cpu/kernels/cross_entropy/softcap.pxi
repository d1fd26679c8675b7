# Capped logits, cap * tanh(x / cap), and the chain rule through them.

from libc.float cimport DBL_MIN, FLT_MAX, FLT_MIN
from libc.math cimport INFINITY


cdef inline real cap_of(const Job* job, real* _) noexcept nogil:
    """The nearest normal number to `softcap`."""
    if real is float:
        return <float>min(max(objective_of(job).softcap, FLT_MIN), FLT_MAX)
    else:
        return max(objective_of(job).softcap, DBL_MIN)


cdef void cap_logits(const Job* job, Task* task, const Tile* tile, real* peaks) noexcept nogil:
    """Cap the logits in scratch, keep the cap's derivatives, and find each row's peak anew."""
    cdef real* logits = scratch_tile(job, task, LOGITS, peaks)
    cdef real* slopes = scratch_tile(job, task, CAP_SLOPES, peaks)
    cdef real* bends
    cdef real cap = cap_of(job, peaks), ratio, capped, slope
    cdef index i, size = size_of(tile), pitch = tile.vectors * LANES
    for i in range(size):
        ratio = logits[i] / cap
        capped, slope = cap * tanh_any(ratio), sech_squared(ratio)
        # There tanh changes no digit, and the ratio may have underflowed.
        logits[i] = logits[i] if magnitude(ratio) < <real>1e-9 else capped
        slopes[i] = slope
    if has(job, HESSIAN):
        bends = scratch_tile(job, task, CAP_BENDS, peaks)
        for i in range(size):
            bends[i] = (logits[i] / cap) * (<real>-2 / cap) * slopes[i]
    for i in range(0 if tile.across else tile.rows):
        fill(logits + i * pitch + tile.classes, pitch - tile.classes, <real>-INFINITY)
    find_peaks(tile, logits, peaks)


cdef void chain_through_cap(const Job* job, Task* task, index size, real* grads) noexcept nogil:
    """From derivatives by the capped logits to those by the input."""
    cdef const real* slopes = scratch_tile(job, task, CAP_SLOPES, grads)
    cdef const real* bends
    cdef real* hessians
    cdef index i
    if has(job, HESSIAN):
        hessians = scratch_tile(job, task, CURVATURES, grads)
        bends = scratch_tile(job, task, CAP_BENDS, grads)
        for i in range(size):
            hessians[i] = hessians[i] * slopes[i] * slopes[i] + grads[i] * bends[i]
    for i in range(size):
        grads[i] *= slopes[i]
