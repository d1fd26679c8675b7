# Sums and softmaxes over a band's chunks. Each result is a chunk, with a number for each lane.

from libc.math cimport INFINITY, NAN

cdef enum:
    MOST_PLAIN_CHUNKS = 32  # A longer band's sums are compensated.
    CARRIES = CHUNK // 2  # where those of a sum's vectors start, in an array of CHUNK vectors


cdef inline bint is_long(const Tile* tile) noexcept nogil:
    return tile.chunks > MOST_PLAIN_CHUNKS


cdef inline void clear_lanes(simd* sums) noexcept nogil:
    cdef index i
    for i in range(chunk_vectors(sums)):
        sums[i] = sums[CARRIES + i] = like(sums[0], 0)


cdef inline void add_to_lanes(simd* sums, index i, simd x, bint compensates) noexcept nogil:
    if compensates:
        simd_add_compensated(sums + i, sums + CARRIES + i, x)
    else:
        sums[i] += x


cdef inline void settle_lanes(simd* sums, bint compensates) noexcept nogil:
    cdef index i
    for i in range(chunk_vectors(sums) if compensates else 0):
        sums[i] = simd_settle(sums[i], sums[CARRIES + i])


cdef inline void share_sums(const Tile* tile, simd* sums, bint compensates) noexcept nogil:
    """Finish a sum, and give each lane that of its whole row."""
    cdef simd total
    cdef index i
    settle_lanes(sums, compensates)
    if not tile.across:
        total = splat(sum_of_lanes(sum_of_vectors(sums)))
        for i in range(chunk_vectors(sums)):
            sums[i] = total


cdef inline void find_lane_maxima(
    const Tile* tile, const simd* logits, simd* maxima
) noexcept nogil:
    cdef index width = chunk_vectors(logits), chunk, i
    cdef simd highest
    for i in range(width):
        maxima[i] = like(logits[0], -INFINITY)
    for chunk in range(tile.chunks):
        for i in range(width):
            maxima[i] = simd_at_least(maxima[i], logits[chunk * width + i])
    if not tile.across:
        highest = maxima[0]
        for i in range(width):
            highest = simd_at_least(highest, maxima[i])
        for i in range(width):
            maxima[i] = splat(max_of_lanes(highest))


cdef inline simd lane_gap(simd row_max, simd x) noexcept nogil:
    """As gap_below."""
    return where(equal(x, row_max), 0, row_max - x)


cdef inline void request_chunks(Lookahead* ahead, const simd* model) noexcept nogil:
    """In a loop over a band's chunks, prefetch those of the next band's input and target."""
    request_chunk(ahead, lane_size(model))
    if ahead[1].pitch:
        request_chunk(ahead + 1, lane_size(model))


cdef inline void exponentiate_band(
    const Band* band, const simd* maxima, simd* logits, simd* other_exps, bint compensates
) noexcept nogil:
    """Replace each logit by exp(-gap). softmax/statistics.pxi explains other_exps."""
    cdef index width = chunk_vectors(logits), _chunk, i
    cdef Lookahead[2] ahead = [band.ahead[0], band.ahead[1]]
    cdef simd[CHUNK] ties
    cdef simd x, e, if_infinite, one = like(logits[0], 1)
    clear_lanes(other_exps)
    clear_lanes(&ties[0])
    for _chunk in range(band.tile.chunks):
        request_chunks(ahead, logits)
        for i in range(width):
            x = logits[i]
            logits[i] = e = exp_nonpositive(where(equal(x, maxima[i]), 0, x - maxima[i]))
            ties[i] += where(equal(x, maxima[i]), one, 0)
            add_to_lanes(other_exps, i, where(equal(x, maxima[i]), 0, e), compensates)
        logits += width
    share_sums(&band.tile, other_exps, compensates)
    share_sums(&band.tile, &ties[0], False)
    for i in range(width):
        e = other_exps[i] + (ties[i] - 1)
        # Logits that tie at an infinite max have no softmax.
        if_infinite = where(equal(e, 0), 0, like(e, NAN))
        other_exps[i] = unless_infinite(maxima[i], e, if_infinite)
