# The softmax of a tile along rows, measured from each label's logit rather than from the max.
#
# That needs no pass for the max. A row is read once, where it lies, by the loop that finds
#
#     e[j] = exp(x[j]) / 2^k,    for the whole k that makes the label's e[y] about 2^32.
#
# That 2^32 keeps small terms from underflowing, as statistics.pxi explains.
# Subtracting x[y] would round the logits near the max by as many eps as the label lies below them.
# Dividing by 2^k only changes the result's exponent, and rounds nothing.
#
# The max is at least x[y], so nothing underflows that would have counted when measured from there.
# But float32 then has room only for classes that are up to about e^50 times as likely as the label,
# with the gradient's scale. The general case redoes any other row.

from libc.math cimport NAN

cdef enum:
    # exp subtracts a multiple of log(2) from each logit. For larger ones, that product is rounded.
    MODERATE_LOGIT = 200
    SHIFTED_LEAD = 4096  # bytes, by which prefetches run ahead along a row


cdef inline simd bias_at(simd label_logit) noexcept nogil:
    """The exponent's bias that divides by 2^k."""
    cdef simd shift = rounding_shift(label_logit)
    cdef simd k = (label_logit * like(shift, M_LOG2E) + shift) - shift
    return bias_for(k, UPSCALE_BITS) - k


cdef inline simd shifted_exp(simd x, simd bias) noexcept nogil:
    """What would overflow comes out as the largest power of 2, which makes the total too large."""
    cdef simd ceiling = (2 * exponent_bias(x) - bias) * like(x, M_LN2)
    return quick_exp(simd_at_most(x, ceiling), bias)


cdef inline void exponentiate_vectors(
    const Layout* layout, const char* array, simd label_logit, simd* exps, simd* margins
) noexcept nogil:
    """Take INTERLEAVED vectors. Unless `margins` is NULL, it gets x[y] - x."""
    cdef simd[INTERLEAVED] x, e
    cdef index i
    read_vectors(layout, array, INTERLEAVED, &x[0])
    for i in range(INTERLEAVED if margins != NULL else 0):
        margins[i] = label_logit - x[i]
    for i in range(INTERLEAVED):
        e[i] = shifted_exp(x[i], bias_at(label_logit))
    for i in range(INTERLEAVED):
        exps[i] = e[i]


cdef inline simd sum_of_run(const simd* values, index count) noexcept nogil:
    """Add up `count` numbers lane by lane. It may read a few vectors beyond them.

    That spares it the scalar tail of add_all, which would slow rows of 100 classes by a fifth.
    """
    cdef index width = width_of(lanes_of(values)), _turn, i
    cdef simd zero = like(values[0], 0), total = zero, carry = zero, recent, lane
    cdef simd[INTERLEAVED] last
    while count >= PLAIN_ADDS * INTERLEAVED * width:
        recent = zero
        for _turn in range(PLAIN_ADDS):
            add_interleaved(&recent, values, False)
            values += INTERLEAVED
        simd_add_compensated(&total, &carry, recent)
        count -= PLAIN_ADDS * INTERLEAVED * width
    recent = zero
    while count >= INTERLEAVED * width:
        add_interleaved(&recent, values, False)
        values, count = values + INTERLEAVED, count - INTERLEAVED * width
    if count:
        for i in range(INTERLEAVED):
            lane = lane_numbers(zero) + like(zero, i * width)
            last[i] = where(less(lane, like(zero, count)), values[i], 0)
        add_interleaved(&recent, &last[0], False)
    return total + (carry + recent)


cdef inline void exponentiate_row(
    const Layout* input,
    const char* row,
    index label,
    Traffic* traffic,
    bint is_simple,
    bint sums_margins,
    real* exps,
    LabelSums* sums,
) noexcept nogil:
    """Put a row's exponentials in `exps`, and find its label_exp, other_exps and mean_margin.

    A simple row has the computing type and no exchange, which spares the loop its branches.
    Otherwise the exchange stores the previous row from `exps`, just ahead of what overwrites it.
    """
    cdef Exchange exchange = traffic.exchange  # copies, which the loop's stores cannot alias
    cdef Layout layout
    layout.dtype, layout.itemsize = input.dtype, sizeof(real) if is_simple else input.itemsize
    cdef index step = INTERLEAVED * width_of(exps), classes = exchange.classes
    cdef Lookahead[2] ahead = [
        lookahead_at(row + SHIFTED_LEAD, step * layout.itemsize), traffic.ahead[1]
    ]
    cdef real logit = (<real*>&sums.label_logit)[0]
    cdef real[CHUNK + LONG_BLOCK] room
    cdef real* margins = &room[CHUNK]  # The last vectors of a row may start before their block.
    cdef Sum other_exps = Sum(0, 0), margin_sum = Sum(0, 0)
    cdef index block, start, stop, first, at
    for block in range(ceil_div(classes, LONG_BLOCK)):
        first = start = block * LONG_BLOCK
        stop = min(start + LONG_BLOCK, classes)
        while first < stop:
            request_distant(&ahead[0], INTERLEAVED * VECTOR_BYTES)
            request_distant(&ahead[1], INTERLEAVED * VECTOR_BYTES)
            if not is_simple and exchange.outgoing.bursts and first % (BURST * width_of(exps)) == 0:
                store_burst(&exchange, splat(<real>exchange.first), splat(<real>exchange.second))
            # The last vectors end where the row does, and so overlap those before them. A row has
            # at least WIDE_ROW classes, which is more than a step.
            at = min(first, classes - step)
            exponentiate_vectors(
                &layout,
                row + at * layout.itemsize,
                splat(logit),
                vectors_of(exps + at),
                vectors_of(margins + (at - start) if sums_margins else <real*>NULL),
            )
            first += step
        if start <= label < stop:
            (<real*>&sums.label_exp)[0], exps[label] = exps[label], 0
        add(&other_exps, sum_of_lanes(sum_of_run(vectors_of(exps + start), stop - start)))
        if sums_margins:
            add(&margin_sum, sum_of_lanes(sum_of_run(vectors_of(margins), stop - start)))
    traffic.exchange.outgoing.bursts = 0
    (<real*>&sums.other_exps)[0] = <real>total_of(&other_exps)
    if sums_margins:
        (<real*>&sums.mean_margin)[0] = <real>(total_of(&margin_sum) / classes)


cdef void exponentiate_rows(
    const Job* job, Visit* visit, bint sums_margins, simd* exps, LabelSums* sums
) noexcept nogil:
    cdef const Operand* input = operand_in(job, INPUT)
    cdef const Tile* tile = &visit.tile
    cdef Traffic* traffic = &visit.traffic
    cdef Lookahead output = lookahead_at_tile(output_of(job), tile)
    cdef index per_chunk = vectors_for(CHUNK, lanes_of(exps)), label, r
    cdef bint is_simple = holds(input, lanes_of(exps)) and traffic.exchange.output == NULL
    cdef Patch rows = no_rows()
    cdef const char* row
    if traffic.exchange.outgoing.bursts and output.pitch:
        output.address = <uintptr_t>traffic.exchange.outgoing.array + SHIFTED_LEAD
    traffic.ahead[1] = Lookahead(output.address, output.pitch * INTERLEAVED // per_chunk)
    for r in range(tile.rows):
        row, label = next_row(input, &rows, tile.row + r), visit.labels[r]
        if label < 0:  # The NaN has the row redone if its label is bad, but not if it is masked.
            finish_storing(&traffic.exchange, exps)
            lanes_of(<simd*>&sums.other_exps)[0] = NAN
        elif is_simple and not sums_margins:
            exponentiate_row(input.layout, row, label, traffic, True, False, lanes_of(exps), sums)
        elif is_simple:
            exponentiate_row(input.layout, row, label, traffic, True, True, lanes_of(exps), sums)
        elif not sums_margins:
            exponentiate_row(input.layout, row, label, traffic, False, False, lanes_of(exps), sums)
        else:
            exponentiate_row(input.layout, row, label, traffic, False, True, lanes_of(exps), sums)
        exps, sums = exps + tile.chunks * per_chunk, <LabelSums*>from_row(sums, 1, lanes_of(exps))
        traffic.ahead[1].address += output.pitch * tile.classes // CHUNK


cdef inline void measure_along(
    const Job* job, Visit* visit, bint sums_margins, simd* exps, LabelSums* sums, simd* losses
) noexcept nogil:
    """As measure_across, for rows that have their label_logit already.

    Their classes must be contiguous, and of the computing type or a half type.
    """
    # A sum that is less than this has no term that overflowed.
    cdef simd most = by_type(losses[0], 2.0**120, 2.0**1000), logit, label_exp, others, redo
    cdef index k
    exponentiate_rows(job, visit, sums_margins, exps, sums)
    for k in range(row_vectors(&visit.tile, exps)):
        logit, others = (<simd*>&sums.label_logit)[k], (<simd*>&sums.other_exps)[k]
        label_exp = (<simd*>&sums.label_exp)[k]
        losses[k] = log1p_finite(others / label_exp)
        (<simd*>&sums.total)[k] = others + label_exp
        # A NaN fails these tests too. A masked class makes mean_margin infinite or NaN.
        redo = where(less(others, most), 0, like(most, 1))
        if sums_margins:
            redo = where(less(simd_magnitude((<simd*>&sums.mean_margin)[k]), most), redo, 1)
        redo = where(less(simd_magnitude(logit), like(most, MODERATE_LOGIT)), redo, 1)
        (<simd*>&sums.needs_redo)[k] = redo
