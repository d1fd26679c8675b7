# The statistics of a softmax over a tile.
#
# With e = exp(x - peak), a row's e sum to 1 + excess. Keeping the peak's own 1 out of
# the sum preserves an excess of 1e-30, and so the loss and gradient of a sure prediction.

from libc.math cimport INFINITY, NAN

cdef enum:
    RUN_LINES = 8  # lines added plainly before a compensated addition takes their sum


cdef inline void raise_to_upper_half(real* line, int half) noexcept nogil:
    cdef int i
    for i in range(half):
        line[i] = at_least(line[i], line[half + i])
    keep_stores(line)


cdef inline real fold_max(real* line) noexcept nogil:
    raise_to_upper_half(line, 32)
    raise_to_upper_half(line, 16)
    raise_to_upper_half(line, 8)
    raise_to_upper_half(line, 4)
    return at_least(at_least(line[0], line[2]), at_least(line[1], line[3]))


cdef inline real gap_below(real peak, real x) noexcept nogil:
    """peak - x, which is 0 for the peak itself even if that is infinite."""
    cdef real gap = peak - x
    return <real>0 if x == peak else gap


cdef inline void raise_peaks(
    const real* lines, index count, index pitch, real* highest, Unaliased copy, bint copies
) noexcept nogil:
    cdef index line, i
    for line in range(count):
        for i in range(LANES):
            highest[i] = at_least(highest[i], lines[line * pitch + i])
            if copies:
                (<real*>copy)[line * LANES + i] = lines[line * pitch + i]


cdef void load_logits(const Job* job, const Tile* tile, real* logits, real* peaks) noexcept nogil:
    """Read the tile and find each row's peak. NaN is passed over here, and spoils the excess."""
    cdef const Operand* input = operand_in(job, INPUT)
    cdef real[LANES] highest
    cdef const real* lines
    cdef index first = 0, pitch
    cdef Tile part
    fill(&highest[0], LANES, <real>-INFINITY)
    while first < tile.lines:
        part = part_of(tile, first)
        lines = lines_in_place(input, &part, &pitch, logits)
        if lines != NULL:
            raise_peaks(lines, part.lines, pitch, &highest[0], logits, True)
        else:
            load_tile(input, &part, logits, <real>-INFINITY)
            raise_peaks(logits, part.lines, LANES, &highest[0], NULL, False)
        first, logits = first + part.lines, logits + part.lines * LANES
    if tile.across:
        to_lanes(tile, &highest[0], peaks)
    else:
        peaks[0] = fold_max(&highest[0])


cdef inline void add_line(real* totals, real* carries, real* addends) noexcept nogil:
    """Move a line into compensated sums, leaving zeros."""
    cdef index i
    for i in range(LANES):
        add_compensated(totals + i, carries + i, addends[i])
        addends[i] = 0


cdef void exponentiate(
    const Tile* tile, real* logits, const real* peaks, real* excesses, const Lookahead* ahead
) noexcept nogil:
    """Replace each x by exp(x - peak), and find each row's excess.

    This is where the time goes, so it is also where the two `ahead` are prefetched.
    """
    cdef real[LANES] peak, recent, total, carry, ties
    cdef Lookahead first_ahead = ahead[0], second_ahead = ahead[1]
    cdef real gap, e, lesser
    cdef index line, i
    to_lanes(tile, peaks, &peak[0])
    for i in range(LANES):
        recent[i] = total[i] = carry[i] = ties[i] = 0
    for line in range(tile.lines):
        request_line(&first_ahead, sizeof(real))
        request_line(&second_ahead, sizeof(real))
        for i in range(LANES):
            gap = gap_below(peak[i], logits[line * LANES + i])
            e = exp_nonpositive(-gap)
            lesser = e if e < 1 else <real>0
            recent[i] += lesser
            ties[i] += e - lesser
            logits[line * LANES + i] = e
        if line % RUN_LINES == RUN_LINES - 1:
            add_line(&total[0], &carry[0], &recent[0])
    if not tile.across:
        for i in range(LANES):
            total[i] += carry[i] + recent[i]
        excesses[0] = fold_sum(&total[0]) + (fold_sum(&ties[0]) - <real>1)
        return
    for i in range(LANES):
        excesses[i] = total[i] + (carry[i] + recent[i]) + (ties[i] - <real>1)


cdef inline real defined_excess(real peak, real excess) noexcept nogil:
    """The excess, or NaN where infinite logits tie: their softmax has no limit."""
    return <real>NAN if (magnitude(peak) == INFINITY) & (excess != 0) else excess


cdef inline void scale_lines(
    const real* values, index count, const real* factor, Unaliased scaled, index pitch
) noexcept nogil:
    cdef index line, i
    for line in range(count):
        for i in range(LANES):
            (<real*>scaled)[line * pitch + i] = times(factor[i], values[line * LANES + i])


cdef void store_scaled(
    const Operand* operand, const Tile* tile, const real* values, const real* factors
) noexcept nogil:
    """Write the tile, each row times its factor. A zero factor gives zeros."""
    cdef real[LANES] factor
    cdef real[BLOCK] scaled
    cdef real* lines
    cdef index first = 0, pitch
    cdef Tile part
    to_lanes(tile, factors, &factor[0])
    while first < tile.lines:
        part = part_of(tile, first)
        lines = lines_in_place(operand, &part, &pitch, values)
        if lines != NULL:
            scale_lines(values, part.lines, &factor[0], lines, pitch)
        else:
            scale_lines(values, part.lines, &factor[0], &scaled[0], LANES)
            store_tile(operand, &part, &scaled[0])
        first, values = first + part.lines, values + part.lines * LANES
