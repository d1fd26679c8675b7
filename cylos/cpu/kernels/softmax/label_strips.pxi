# The softmax of a tile across rows, as cross-entropy with class ids needs it.
#
# With few classes, a pass over the tile costs more to start than to run. So these loops take
# INTERLEAVED strips from their logits to their losses at once, and have rare rows done again.

from libc.math cimport INFINITY

# What this file and label_shift.pxi find for each row, with e = exp(x) times any common factor.
ctypedef struct LabelSums:
    Column label_logit, label_exp  # x[y] and e[y], which only label_shift.pxi stores
    Column other_exps  # the sum of e without e[y], which could round the others away
    Column total  # the sum of e over all
    Column mean_margin  # mean(x[y] - x), which only label smoothing needs
    Column grad_offset  # what smoothing subtracts from the gradient by each class
    Column needs_redo  # 1 if the general case must do the row again, or else 0


cdef inline void scan_strips(
    const Tile* tile, const simd* labels, const simd* logits, simd* maxima, simd* picked
) noexcept nogil:
    """Find each row's max, and its label's logit."""
    cdef index pitch = vectors_for(CHUNK, lanes_of(logits)), _class, i
    cdef simd here = like(logits[0], 0), x
    for i in range(INTERLEAVED):
        maxima[i], picked[i] = like(here, -INFINITY), here
    for _class in range(tile.classes):
        for i in range(INTERLEAVED):
            x = load_once(logits + i)
            maxima[i] = simd_at_least(maxima[i], x)
            picked[i] = where(equal(labels[i], here), x, picked[i])
        logits, here = logits + pitch, here + 1


cdef inline void exponentiate_strips(
    index classes,
    const simd* labels,
    const simd* maxima,
    const simd* picked,
    Lookahead* ahead,
    bint sums_margins,
    simd* x,
    simd* sums,
) noexcept nogil:
    """Replace each logit by its exponential, or by 0 at the label.

    `sums` gets each strip's other_exps, and after those its mean_margin.
    """
    cdef index pitch = vectors_for(CHUNK, lanes_of(x)), left = classes, _class, i
    cdef index count = 2 * INTERLEAVED if sums_margins else INTERLEAVED
    cdef simd zero = like(x[0], 0), here = zero, share = like(zero, 1.0 / classes)
    cdef simd bias = bias_for(zero, UPSCALE_BITS)
    cdef simd[INTERLEAVED] e
    cdef simd[2 * INTERLEAVED] recent, carry
    for i in range(count):
        sums[i] = carry[i] = zero
    while left > 0:
        for i in range(count):
            recent[i] = zero
        for _class in range(min(left, <index>PLAIN_ADDS)):
            for i in range(2):
                request_distant(&ahead[i], INTERLEAVED * VECTOR_BYTES)
            for i in range(INTERLEAVED):
                e[i] = where(equal(labels[i], here), 0, quick_exp(x[i] - maxima[i], bias))
            for i in range(INTERLEAVED):
                if sums_margins:
                    recent[INTERLEAVED + i] += share * (picked[i] - x[i])
                recent[i] += e[i]
                x[i] = e[i]
            x, here = x + pitch, here + 1
        if classes <= 2 * PLAIN_ADDS:  # A single addition is not worth compensating.
            for i in range(count):
                sums[i] += recent[i]
        else:
            for i in range(count):
                simd_add_compensated(&sums[i], &carry[i], recent[i])
        left -= PLAIN_ADDS
    for i in range(count if classes > 2 * PLAIN_ADDS else 0):
        sums[i] = simd_settle(sums[i], carry[i])


cdef inline void measure_strips(
    const Visit* visit, bint sums_margins, simd* logits, LabelSums* sums, simd* losses
) noexcept nogil:
    cdef const Tile* tile = &visit.tile
    cdef index pitch = vectors_for(CHUNK, lanes_of(logits)), strip = 0, i
    cdef simd one = like(logits[0], upscaled(1.0)), infinity = like(one, INFINITY), size
    cdef simd bias = bias_for(one, UPSCALE_BITS)
    cdef simd[INTERLEAVED] maxima, picked, label_exps, found_losses
    cdef simd[2 * INTERLEAVED] found
    cdef Lookahead[2] ahead
    cdef const simd* labels
    cdef simd* x
    while strip < row_vectors(tile, logits):
        labels, x = <simd*>&visit.rows.label_as_real + strip, logits + strip
        for i in range(2):
            ahead[i] = from_vector(visit.traffic.ahead[i], strip, pitch, lanes_of(logits))
        scan_strips(tile, labels, x, &maxima[0], &picked[0])
        for i in range(INTERLEAVED):
            label_exps[i] = quick_exp(picked[i] - maxima[i], bias)
        exponentiate_strips(
            tile.classes, labels, &maxima[0], &picked[0], ahead, sums_margins, x, &found[0]
        )
        # Where the label has the max, its exponential is exactly 1, and no digit is lost.
        for i in range(INTERLEAVED):
            found_losses[i] = log1p_finite(simd_downscaled(found[i] + (label_exps[i] - one)))
        for i in range(INTERLEAVED):
            losses[strip + i] = found_losses[i] + (maxima[i] - picked[i])
            (<simd*>&sums.other_exps)[strip + i] = found[i]
            (<simd*>&sums.total)[strip + i] = found[i] + label_exps[i]
            # A row is redone if its max is infinite, or if an infinite loss is to be smoothed.
            size = simd_magnitude(maxima[i])
            if sums_margins:
                (<simd*>&sums.mean_margin)[strip + i] = found[INTERLEAVED + i]
                size = simd_at_least(size, maxima[i] - picked[i])
            (<simd*>&sums.needs_redo)[strip + i] = where(equal(size, infinity), like(one, 1), 0)
        strip += INTERLEAVED


cdef void measure_across(
    const Job* job, const Visit* visit, bint sums_margins, simd* exps, LabelSums* sums, simd* losses
) noexcept nogil:
    """Put the tile's exponentials in `exps`, and each row's -log(p[y]) in `losses`."""
    load_tile(operand_in(job, INPUT), &visit.tile, lanes_of(exps), 0)
    if sums_margins:
        measure_strips(visit, True, exps, sums, losses)
    else:
        measure_strips(visit, False, exps, sums, losses)


cdef void store_strips(
    const Job* job, const Visit* visit, const LabelSums* sums, Epilogue epilogue, simd* exps
) noexcept nogil:
    """Put -other_exps at each label and apply the epilogue, in one pass. Then store the tile."""
    cdef index pitch = vectors_for(CHUNK, lanes_of(exps)), strip = 0, _class, i
    cdef simd[INTERLEAVED] labels, factors, subtracted, at_label
    cdef simd here, e
    cdef simd* x
    while strip < row_vectors(&visit.tile, exps):
        for i in range(INTERLEAVED):
            labels[i] = (<simd*>&visit.rows.label_as_real)[strip + i]
            factors[i] = (<const simd*>epilogue.first)[strip + i]
            subtracted[i] = (<const simd*>epilogue.second)[strip + i]
            at_label[i] = -(<simd*>&sums.other_exps)[strip + i]
        x, here = exps + strip, like(exps[0], 0)
        for _class in range(visit.tile.classes):
            for i in range(INTERLEAVED):
                e = where(equal(labels[i], here), at_label[i], x[i])
                x[i] = apply_epilogue(e, factors[i], subtracted[i], False)
            x, here = x + pitch, here + 1
        strip += INTERLEAVED
    store_unchanged(output_of(job), &visit.tile, lanes_of(exps))
