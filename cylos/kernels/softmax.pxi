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


cdef inline void peaks_to_rows(const Tile* tile, real* line, real* peaks) noexcept nogil:
    if tile.across:
        to_lanes(tile, line, peaks)
    else:
        peaks[0] = fold_max(line)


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
    peaks_to_rows(tile, &highest[0], peaks)


cdef inline real origin_for(real peak) noexcept nogil:
    """What a row's logits are measured from, once shift_infinite_rows has seen them."""
    return <real>0 if magnitude(peak) == <real>INFINITY else peak


cdef inline void origins_to_lanes(const Tile* tile, const real* peaks, real* line) noexcept nogil:
    cdef index i
    to_lanes(tile, peaks, line)
    for i in range(LANES):
        line[i] = origin_for(line[i])


cdef void shift_infinite_rows(const Tile* tile, real* logits, const real* peaks) noexcept nogil:
    """Move an infinite peak to 0, so that the other loops can subtract without a second look."""
    cdef real[LANES] peak
    cdef real x, shifted
    cdef index line, i
    cdef int infinite = 0
    for i in range(tile.rows):
        infinite |= magnitude(peaks[i]) == <real>INFINITY
    if not infinite:
        return
    to_lanes(tile, peaks, &peak[0])
    for line in range(tile.lines):
        for i in range(LANES):
            x = logits[line * LANES + i]
            shifted = -gap_below(peak[i], x)
            logits[line * LANES + i] = x if origin_for(peak[i]) == peak[i] else shifted


cdef inline void add_line(real* totals, real* carries, real* addends) noexcept nogil:
    """Move a line into compensated sums, leaving zeros."""
    cdef index i
    for i in range(LANES):
        add_compensated(totals + i, carries + i, addends[i])
        addends[i] = 0


cdef inline void sum_exponentials(
    const Tile* tile, real* logits, real* table, const Lookahead* ahead, bint sums, bint stores
) noexcept nogil:
    """This is where the time goes, so it is also where the two `ahead` are prefetched."""
    cdef real[LANES] origin, recent, total, carry, ties
    cdef Lookahead first_ahead = ahead[0], second_ahead = ahead[1]
    cdef real e, lesser
    cdef index line, i
    origins_to_lanes(tile, table + PEAK, &origin[0])
    for i in range(LANES):
        recent[i] = total[i] = carry[i] = ties[i] = 0
    for line in range(tile.lines):
        request_line(&first_ahead, sizeof(real))
        request_line(&second_ahead, sizeof(real))
        for i in range(LANES):
            e = exp_nonpositive(logits[line * LANES + i] - origin[i])
            lesser = e if e < 1 else <real>0
            recent[i] += lesser
            ties[i] += e - lesser
            if stores:
                logits[line * LANES + i] = e
        if line % RUN_LINES == RUN_LINES - 1:
            add_line(&total[0], &carry[0], &recent[0])
    if sums and tile.across:
        for i in range(LANES):
            table[EXCESS + i] = total[i] + (carry[i] + recent[i]) + (ties[i] - <real>1)
    elif sums:
        for i in range(LANES):
            total[i] += carry[i] + recent[i]
        table[EXCESS] = fold_sum(&total[0]) + (fold_sum(&ties[0]) - <real>1)


cdef void find_excesses(
    const Tile* tile, real* logits, real* table, const Lookahead* ahead, bint exponentiates
) noexcept nogil:
    """Find each row's excess and, if asked, replace each x by exp(x - peak) on the way."""
    if exponentiates:
        sum_exponentials(tile, logits, table, ahead, True, True)
    else:
        sum_exponentials(tile, logits, table, ahead, True, False)


cdef void exponentiate(
    const Tile* tile, real* logits, real* table, const Lookahead* ahead
) noexcept nogil:
    sum_exponentials(tile, logits, table, ahead, False, True)


cdef inline real defined_excess(real peak, real excess) noexcept nogil:
    """The excess, or NaN where infinite logits tie: their softmax has no limit."""
    return <real>NAN if (magnitude(peak) == INFINITY) & (excess != 0) else excess


cdef inline real log_sum_exp(const real* table) noexcept nogil:
    """Of the row in the table's first place."""
    return table[PEAK] + log1p_finite(table[EXCESS])


cdef void subtract_log_totals(const Tile* tile, real* logits, real* table) noexcept nogil:
    """Turn logits into log-probabilities."""
    cdef real[LANES] origin, log_total
    cdef index line, i
    for i in range(tile.rows):
        table[ROW_LOSS + i] = log1p_finite(defined_excess(table[PEAK + i], table[EXCESS + i]))
    origins_to_lanes(tile, table + PEAK, &origin[0])
    to_lanes(tile, table + ROW_LOSS, &log_total[0])
    for line in range(tile.lines):
        for i in range(LANES):
            logits[line * LANES + i] = (logits[line * LANES + i] - origin[i]) - log_total[i]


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
