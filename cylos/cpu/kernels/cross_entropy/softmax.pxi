# The statistics of a softmax over a tile.
#
# With e = exp(x - peak), a row's e sum to 1 + excess. Keeping the peak's own 1 out of
# the sum preserves an excess of 1e-30, and so the loss and gradient of a sure prediction.
# Plain cross-entropy needs that only if the peak is the label, so it hides the label instead,
# which costs the loop nothing.
#
# Exponentials and the excess are stored lifted. An e that would underflow then still counts where
# thousands like it add up, or z_loss multiplies it.

from libc.math cimport INFINITY, NAN

cdef enum:
    PLAIN_LINES = 8  # lines added plainly before a compensated addition takes their sum


cdef inline void raise_to_upper_half(real* line, int half) noexcept nogil:
    cdef int i
    for i in range(half):
        line[i] = at_least(line[i], line[half + i])
    keep_stores(line)


cdef inline real fold_max(const real* lanes) noexcept nogil:
    cdef real[32] line
    cdef int i
    if real is float and FOLDS_IN_REGISTERS:
        return fold_floats(<const float*>lanes, True)
    for i in range(32):
        line[i] = at_least(lanes[i], lanes[32 + i])
    keep_stores(line)
    raise_to_upper_half(&line[0], 16)
    raise_to_upper_half(&line[0], 8)
    raise_to_upper_half(&line[0], 4)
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


cdef void find_peaks(const Tile* tile, const real* logits, real* peaks) noexcept nogil:
    """NaN is passed over here, and spoils the excess."""
    cdef real[LANES] highest
    cdef index run
    for run in range(runs_in(tile)):
        fill(&highest[0], LANES, <real>-INFINITY)
        raise_peaks(logits + run * tile.lines * LANES, tile.lines, LANES, &highest[0], NULL, False)
        if tile.across:
            to_lanes(tile, &highest[0], peaks)
        else:
            peaks[run] = fold_max(&highest[0])


cdef void load_logits(
    const Operand* input, const Tile* tile, real* logits, real* peaks
) noexcept nogil:
    """Read the tile and find each row's peak: in one pass, where nothing needs converting."""
    cdef real[LANES] highest
    cdef Patch rows = no_rows()
    cdef index r, pitch, last = tile.classes - LANES
    cdef const real* lines = lines_in_place(input, tile, &pitch, logits) if tile.across else NULL
    if lines != NULL:
        fill(&highest[0], LANES, <real>-INFINITY)
        raise_peaks(lines, tile.lines, pitch, &highest[0], logits, True)
        to_lanes(tile, &highest[0], peaks)
    elif not tile.across and has_rows_in_place(input, tile, logits):
        for r in range(tile.rows):
            lines = <const real*>row_after(input, &rows, tile.row + r) + tile.first_class
            fill(&highest[0], LANES, <real>-INFINITY)
            pad_run(tile, logits, <real>-INFINITY)
            raise_peaks(lines, tile.lines - 1, LANES, &highest[0], logits, True)
            raise_peaks(lines + last, 1, 0, &highest[0], logits + last, True)
            peaks[r] = fold_max(&highest[0])
            logits += tile.lines * LANES
    else:
        load_tile(input, tile, logits, <real>-INFINITY)
        find_peaks(tile, logits, peaks)


cdef inline real origin_for(real peak) noexcept nogil:
    """What a row's logits are measured from, once shift_infinite_rows has seen them."""
    return <real>0 if magnitude(peak) == <real>INFINITY else peak


cdef inline void origins_to_lanes(const Tile* tile, const real* peaks, real* line) noexcept nogil:
    cdef index i
    if tile.across:
        for i in range(LANES):
            line[i] = origin_for(peaks[i])
    else:
        fill(line, LANES, origin_for(peaks[0]))


cdef void shift_infinite_rows(const Tile* tile, real* logits, const real* peaks) noexcept nogil:
    """Move an infinite peak to 0, so that the other loops can subtract without a second look."""
    cdef real[LANES] peak
    cdef real x, shifted
    cdef index run, _line, i
    cdef int infinite = 0
    for i in range(tile.rows):
        infinite |= magnitude(peaks[i]) == <real>INFINITY
    if not infinite:
        return
    for run in range(runs_in(tile)):
        to_lanes(tile, peaks + run, &peak[0])
        for _line in range(tile.lines):
            for i in range(LANES):
                x = logits[i]
                shifted = -gap_below(peak[i], x)
                logits[i] = x if origin_for(peak[i]) == peak[i] else shifted
            logits += LANES


cdef inline bint ends_plain_run(const Tile* tile, index line) noexcept nogil:
    """The tile's last line does not: its sums are about to be settled anyway."""
    return line % PLAIN_LINES == PLAIN_LINES - 1 and line != tile.lines - 1


cdef inline void add_line(real* totals, real* carries, real* addends) noexcept nogil:
    """Move a line into compensated sums, leaving zeros."""
    cdef index i
    for i in range(LANES):
        add_compensated(totals + i, carries + i, addends[i])
        addends[i] = 0


cdef inline void sum_exponentials(
    const Tile* tile,
    real* logits,
    const real* table,
    const Lookahead* ahead,
    bint counts_ties,
    bint stores,
    real* excesses,
) noexcept nogil:
    """This is where the time goes, so it is also where the two `ahead` are prefetched."""
    cdef real[LANES] origin, recent, total, carry, ties
    cdef Lookahead first_ahead = ahead[0], second_ahead = ahead[1]
    cdef real e, lesser, one = lifted(<real>1)
    cdef index run, line, i
    for run in range(runs_in(tile)):
        origins_to_lanes(tile, table + PEAK + run, &origin[0])
        for i in range(LANES):
            recent[i] = total[i] = carry[i] = ties[i] = 0
        for line in range(tile.lines):
            request_distant_line(&first_ahead, sizeof(real))
            request_distant_line(&second_ahead, sizeof(real))
            for i in range(LANES):
                e = lifted_exp(logits[i] - origin[i])
                if counts_ties:
                    lesser = e if e < one else <real>0
                    recent[i] += lesser
                    ties[i] += e - lesser
                else:
                    recent[i] += e
                if stores:
                    logits[i] = e
            if ends_plain_run(tile, line):
                add_line(&total[0], &carry[0], &recent[0])
            logits += LANES
        for i in range(LANES):
            total[i] += carry[i] + recent[i]
        if tile.across:
            for i in range(LANES):
                excesses[i] = total[i] + ((ties[i] if counts_ties else table[HIDDEN + i]) - one)
        else:
            e = fold_sum(&ties[0]) if counts_ties else table[HIDDEN + run]
            excesses[run] = fold_sum(&total[0]) + (e - one)


cdef void exponentiate(
    const Tile* tile,
    real* logits,
    const real* table,
    const Lookahead* ahead,
    bint counts_ties,
    bint stores,
    real* excesses,
) noexcept nogil:
    """Find each row's excess and, if it `stores`, replace each x by its e on the way."""
    if counts_ties and stores:
        sum_exponentials(tile, logits, table, ahead, True, True, excesses)
    elif counts_ties:
        sum_exponentials(tile, logits, table, ahead, True, False, excesses)
    else:
        sum_exponentials(tile, logits, table, ahead, False, True, excesses)


cdef inline real defined_excess(real peak, real excess) noexcept nogil:
    """The excess, lowered, or NaN where infinite logits tie: their softmax has no limit."""
    return <real>NAN if (magnitude(peak) == INFINITY) & (excess != 0) else lowered(excess)


cdef void cancel_lift(const Tile* tile, real* exps, real* factors) noexcept nogil:
    """Lower each row's factor, which is free, or else the exponentials that it will multiply."""
    cdef real[LANES] of_rows
    cdef index i
    cdef int any_small = 0
    cdef bint is_small
    fill(&of_rows[0], LANES, <real>1)
    for i in range(tile.rows):
        is_small = (factors[i] != 0) & (magnitude(factors[i]) < lowered(lowered(<real>1)))
        any_small |= is_small
        of_rows[i] = lowered(<real>1) if is_small else <real>1
        factors[i] *= <real>1 if is_small else lowered(<real>1)
    if any_small:
        multiply_rows(tile, exps, &of_rows[0])


cdef inline real log_sum_exp(const real* table) noexcept nogil:
    """Of the row in the table's first place."""
    return table[PEAK] + log1p_finite(lowered(table[EXCESS]))


cdef void store_log_probabilities(
    const Operand* operand, const Tile* tile, const real* logits, real* table
) noexcept nogil:
    cdef index r
    for r in range(tile.rows):
        table[ROW_FACTOR + r] = origin_for(table[PEAK + r])
        table[ROW_LOSS + r] = log1p_finite(defined_excess(table[PEAK + r], table[EXCESS + r]))
    store_less(operand, tile, logits, table + ROW_FACTOR, table + ROW_LOSS)
