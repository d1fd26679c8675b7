# The statistics of each row's softmax, and what follows from them.
#
# exp(x) would overflow, so each logit is measured by its *gap* below the row's max, and
# e = exp(-gap). The softmax is e / total, where total = sum(e).
#
# The max's own e is 1. In a confident prediction the others may add up to 1e-30, which that 1 would
# round away, although the loss and the gradient consist of nothing else. So a row keeps
#
#     other_exps = total - 1,    and then    lse = row_max + log1p(other_exps)
#
# Exponentials and their sums are stored upscaled, 2^32 times too large. An e that would underflow
# then still counts where thousands like it add up, or where z_loss multiplies it.

from libc.math cimport INFINITY, NAN

cdef enum:
    HUGE_GAP = 1000  # whose exponential is 0 in either type, even upscaled

ctypedef struct Softmax:
    Column row_max
    Column other_exps  # upscaled


cdef inline simd inverse_temperature(const Job* job, simd model) noexcept nogil:
    return nearest_normal(model, 1 / job.options[TEMPERATURE])


cdef inline simd unless_infinite(simd x, simd result, simd otherwise) noexcept nogil:
    return where(equal(simd_magnitude(x), like(x, INFINITY)), otherwise, result)


cdef inline simd shift_for(simd row_max) noexcept nogil:
    """What to subtract from a row's logits: its max, unless shift_infinite_rows has done so."""
    return unless_infinite(row_max, row_max, like(row_max, 0))


cdef inline simd shift_of_strip(
    const Tile* tile, const Softmax* softmax, index strip, const simd* model
) noexcept nogil:
    return shift_for(of_strip(tile, <simd*>&softmax.row_max, strip))


cdef inline void shift_infinite_rows(
    const Tile* tile, const Softmax* softmax, simd* logits
) noexcept nogil:
    """Subtract the max from those rows where it is infinite, taking the max itself to 0.

    There x - max would be NaN. Handling such rare rows here spares the hot loops a test.
    """
    cdef Strips strips = strips_of(tile, logits)
    cdef const simd* maxima = <simd*>&softmax.row_max
    cdef simd row_max, x, largest = like(logits[0], 0)
    cdef index strip, k, at
    for k in range(row_vectors(tile, logits)):
        largest = simd_at_least(largest, simd_magnitude(maxima[k]))
    if max_of_lanes(largest) != INFINITY:
        return
    for strip in range(strips.count):
        row_max = of_strip(tile, maxima, strip)
        for k in range(strips.length):
            at = strip * strips.pitch + k * strips.stride
            x = logits[at]
            logits[at] = unless_infinite(row_max, x, where(equal(x, row_max), 0, x - row_max))


cdef inline real exp_of(real x, int scale_bits) noexcept nogil:
    """scaled_exp, of a single number."""
    return first_lane(scaled_exp(splat(x), scale_bits))


cdef inline simd other_exps_of(const Softmax* softmax, index k, const simd* model) noexcept nogil:
    """The k-th vector of other_exps, downscaled.

    A row in which several logits tie at an infinite max has no softmax, and gets NaN.
    """
    cdef simd others = simd_downscaled((<simd*>&softmax.other_exps)[k])
    cdef simd if_infinite = where(equal(others, 0), 0, like(others, NAN))
    return unless_infinite((<simd*>&softmax.row_max)[k], others, if_infinite)


cdef inline simd log_total_of(const Softmax* softmax, index k, const simd* model) noexcept nogil:
    return log1p_finite(other_exps_of(softmax, k, model))


cdef inline simd lse_of(const Softmax* softmax, index k, const simd* model) noexcept nogil:
    """Unlike the softmax, the lse is defined where infinite logits tie."""
    cdef simd others = simd_downscaled((<simd*>&softmax.other_exps)[k])
    return (<simd*>&softmax.row_max)[k] + log1p_finite(others)


cdef inline void undo_upscaling(const Tile* tile, simd* exps, simd* factors) noexcept nogil:
    """Make each row's factor times its upscaled exponentials come out at the true size.

    Downscaling the factor saves a pass over the tile. But a tiny factor would underflow, so in such
    a row the exponentials are downscaled instead.
    """
    cdef simd[CHUNK] exp_factors
    cdef simd one = like(exps[0], 1), down = simd_downscaled(one), any_tiny = like(one, 0)
    cdef simd size, is_tiny
    cdef index k
    for k in range(row_vectors(tile, factors)):
        size = simd_magnitude(factors[k])
        is_tiny = where(greater(size, 0) & less(size, down * down), one, 0)
        exp_factors[k] = where(equal(is_tiny, 0), one, down)
        factors[k] *= where(equal(is_tiny, 0), down, one)
        any_tiny = simd_at_least(any_tiny, is_tiny)
    if any_lane(any_tiny):
        multiply_rows(tile, exps, &exp_factors[0])
