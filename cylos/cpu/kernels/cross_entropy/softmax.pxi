# The statistics of a softmax over a tile.
#
# With e = exp(x - peak), a row's total is 1 + other_exps. Keeping the peak's own 1 out of
# the sum preserves others of 1e-30, and so the loss and gradient of a sure prediction.
# Plain cross-entropy needs that only if the peak is the label, so it hides the label instead,
# which costs the loop nothing.
#
# Exponentials and their sums are stored upscaled. An e that would underflow then still counts
# where thousands like it add up, or z_loss multiplies it.

from libc.math cimport INFINITY, NAN

cdef enum:
    PLAIN_VECTORS = 8  # vectors added plainly before a compensated addition takes their sum


cdef inline void raise_to_upper_half(real* vector, int half) noexcept nogil:
    cdef int i
    for i in range(half):
        vector[i] = at_least(vector[i], vector[half + i])
    keep_stores(vector)


cdef inline real fold_max(const real* lanes) noexcept nogil:
    cdef real[32] vector
    cdef int i
    if real is float and FOLDS_IN_REGISTERS:
        return fold_floats(<const float*>lanes, True)
    for i in range(32):
        vector[i] = at_least(lanes[i], lanes[32 + i])
    keep_stores(vector)
    raise_to_upper_half(&vector[0], 16)
    raise_to_upper_half(&vector[0], 8)
    raise_to_upper_half(&vector[0], 4)
    return at_least(at_least(vector[0], vector[2]), at_least(vector[1], vector[3]))


cdef inline void raise_peaks(
    const real* vectors, index count, index pitch, real* highest, Unaliased copy, bint copies
) noexcept nogil:
    cdef index vector, i
    for vector in range(count):
        for i in range(LANES):
            highest[i] = at_least(highest[i], vectors[vector * pitch + i])
            if copies:
                (<real*>copy)[vector * LANES + i] = vectors[vector * pitch + i]


cdef void find_peaks(const Tile* tile, const real* logits, real* peaks) noexcept nogil:
    """NaN is passed over here, and spoils the sum."""
    cdef real[LANES] highest
    cdef index run
    for run in range(runs_in(tile)):
        fill(&highest[0], LANES, <real>-INFINITY)
        raise_peaks(logits, tile.vectors, LANES, &highest[0], NULL, False)
        logits += tile.vectors * LANES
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
    cdef const real* vectors = NULL
    if tile.across:
        vectors = vectors_in_place(input, tile, &pitch, logits)
    if vectors != NULL:
        fill(&highest[0], LANES, <real>-INFINITY)
        raise_peaks(vectors, tile.vectors, pitch, &highest[0], logits, True)
        to_lanes(tile, &highest[0], peaks)
    elif not tile.across and has_rows_in_place(input, tile, logits):
        for r in range(tile.rows):
            vectors = <const real*>row_after(input, &rows, tile.row + r) + tile.first_class
            fill(&highest[0], LANES, <real>-INFINITY)
            pad_run(tile, logits, <real>-INFINITY)
            raise_peaks(vectors, tile.vectors - 1, LANES, &highest[0], logits, True)
            raise_peaks(vectors + last, 1, 0, &highest[0], logits + last, True)
            peaks[r] = fold_max(&highest[0])
            logits += tile.vectors * LANES
    else:
        load_tile(input, tile, logits, <real>-INFINITY)
        find_peaks(tile, logits, peaks)


cdef inline real origin_for(real peak) noexcept nogil:
    """What a row's logits are measured from, once shift_infinite_rows has seen them."""
    return <real>0 if magnitude(peak) == <real>INFINITY else peak


cdef inline void origins_to_lanes(const Tile* tile, const real* peaks, real* vector) noexcept nogil:
    cdef index i
    if tile.across:
        for i in range(LANES):
            vector[i] = origin_for(peaks[i])
    else:
        fill(vector, LANES, origin_for(peaks[0]))


cdef void shift_infinite_rows(const Tile* tile, real* logits, const real* peaks) noexcept nogil:
    """Move an infinite peak to 0, so that the other loops can subtract without a second look."""
    cdef real[LANES] peak
    cdef real x, shifted
    cdef index run, _vector, i
    cdef int infinite = 0
    for i in range(tile.rows):
        infinite |= magnitude(peaks[i]) == <real>INFINITY
    if not infinite:
        return
    for run in range(runs_in(tile)):
        to_lanes(tile, peaks + run, &peak[0])
        for _vector in range(tile.vectors):
            for i in range(LANES):
                x = logits[i]
                shifted = -gap_below(peak[i], x)
                logits[i] = x if origin_for(peak[i]) == peak[i] else shifted
            logits += LANES


cdef inline bint ends_plain_run(const Tile* tile, index vector) noexcept nogil:
    """The tile's last vector does not: its sums are about to be settled anyway."""
    return vector % PLAIN_VECTORS == PLAIN_VECTORS - 1 and vector != tile.vectors - 1


cdef inline void sum_exponentials(
    const Tile* tile,
    real* logits,
    const real* table,
    const Lookahead* ahead,
    bint counts_ties,
    bint stores,
    real* sums,
) noexcept nogil:
    """This is where the time goes, so it is also where the two `ahead` are prefetched."""
    cdef real[LANES] origin, recent, total, carry, ties
    cdef Lookahead first_ahead = ahead[0], second_ahead = ahead[1]
    cdef real e, lesser, one = upscaled(<real>1)
    cdef index run, vector, i
    for run in range(runs_in(tile)):
        origins_to_lanes(tile, table + PEAK + run, &origin[0])
        for i in range(LANES):
            recent[i] = total[i] = carry[i] = ties[i] = 0
        for vector in range(tile.vectors):
            request_distant_vector(&first_ahead, sizeof(real))
            request_distant_vector(&second_ahead, sizeof(real))
            for i in range(LANES):
                e = upscaled_exp(logits[i] - origin[i])
                if counts_ties:
                    lesser = e if e < one else <real>0
                    recent[i] += lesser
                    ties[i] += e - lesser
                else:
                    recent[i] += e
                if stores:
                    logits[i] = e
            if ends_plain_run(tile, vector):
                add_vector(&total[0], &carry[0], &recent[0])
            logits += LANES
        for i in range(LANES):
            total[i] += carry[i] + recent[i]
        if tile.across:
            for i in range(LANES):
                sums[i] = total[i] + ((ties[i] if counts_ties else table[HIDDEN + i]) - one)
        else:
            e = fold_sum(&ties[0]) if counts_ties else table[HIDDEN + run]
            sums[run] = fold_sum(&total[0]) + (e - one)


cdef void exponentiate(
    const Tile* tile,
    real* logits,
    const real* table,
    const Lookahead* ahead,
    bint counts_ties,
    bint stores,
    real* sums,
) noexcept nogil:
    """Find each row's other_exps and, if it `stores`, replace each x by its e on the way."""
    if counts_ties and stores:
        sum_exponentials(tile, logits, table, ahead, True, True, sums)
    elif counts_ties:
        sum_exponentials(tile, logits, table, ahead, True, False, sums)
    else:
        sum_exponentials(tile, logits, table, ahead, False, True, sums)


cdef inline real defined_other_exps(const real* table) noexcept nogil:
    """Of the table's first row, downscaled. Infinite logits that tie have no softmax: give NaN."""
    cdef real peak = table[PEAK], others = table[OTHER_EXPS]
    return <real>NAN if (magnitude(peak) == INFINITY) & (others != 0) else downscaled(others)


cdef void undo_upscaling(const Tile* tile, real* exps, real* factors) noexcept nogil:
    """Downscale each row's factor, which is free, or else the exponentials that it multiplies."""
    cdef real[LANES] of_rows
    cdef index i
    cdef int any_small = 0
    cdef bint is_small
    fill(&of_rows[0], LANES, <real>1)
    for i in range(tile.rows):
        is_small = (factors[i] != 0) & (magnitude(factors[i]) < downscaled(downscaled(<real>1)))
        any_small |= is_small
        of_rows[i] = downscaled(<real>1) if is_small else <real>1
        factors[i] *= <real>1 if is_small else downscaled(<real>1)
    if any_small:
        multiply_rows(tile, exps, &of_rows[0])


cdef inline real log_sum_exp(const real* table) noexcept nogil:
    """Of the row in the table's first place."""
    return table[PEAK] + log1p_finite(downscaled(table[OTHER_EXPS]))


cdef void store_log_probabilities(
    const Operand* operand, const Tile* tile, const real* logits, const real* table
) noexcept nogil:
    cdef real[LANES] origins, log_totals
    cdef index r
    for r in range(LANES):
        origins[r] = log_totals[r] = 0
    for r in range(tile.rows):
        origins[r] = origin_for(table[PEAK + r])
        log_totals[r] = log1p_finite(defined_other_exps(table + r))
    store_less(operand, tile, logits, &origins[0], &log_totals[0])
