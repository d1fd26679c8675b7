# Capped logits, cap * tanh(x / cap), and the chain rule through them.

from libc.math cimport INFINITY


cdef void cap_logits(const Job* job, Task* task, const Tile* tile, real* peaks) noexcept nogil:
    """Cap the logits in scratch, keep the cap's derivatives, and find each row's peak anew."""
    cdef real* logits = scratch_tile(job, task, LOGITS, peaks)
    cdef real* slopes = scratch_tile(job, task, CAP_SLOPES, peaks)
    cdef real* bends = scratch_tile(job, task, CAP_BENDS, peaks)
    cdef real cap = <real>objective_of(job).softcap, inverse = <real>1 / cap, slope
    cdef real[LANES] highest
    cdef index i, size = tile.lines * LANES
    for i in range(size):
        logits[i] = cap * tanh_and_slope(logits[i] * inverse, &slope)
        slopes[i] = slope
    if job.wants & WANTS_HESSIAN:
        for i in range(size):
            bends[i] = <real>-2 * (logits[i] * inverse) * inverse * slopes[i]
    if not tile.across:
        fill(logits + tile.classes, size - tile.classes, <real>-INFINITY)
    fill(&highest[0], LANES, <real>-INFINITY)
    raise_peaks(logits, tile.lines, LANES, &highest[0], NULL, False)
    peaks_to_rows(tile, &highest[0], peaks)


cdef void chain_through_cap(
    const Job* job, Task* task, index offset, index size, real* grads, real* hessians
) noexcept nogil:
    """From derivatives by the capped logits to those by the input, `offset` into the tile."""
    cdef const real* slopes = scratch_tile(job, task, CAP_SLOPES, grads) + offset
    cdef const real* bends
    cdef index i
    if job.wants & WANTS_HESSIAN:
        bends = scratch_tile(job, task, CAP_BENDS, grads) + offset
        for i in range(size):
            hessians[i] = hessians[i] * slopes[i] * slopes[i] + grads[i] * bends[i]
    for i in range(size):
        grads[i] *= slopes[i]
