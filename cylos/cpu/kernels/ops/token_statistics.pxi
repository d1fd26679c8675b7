# The statistics of a token. With gap = (row_max - x) / temperature and e = exp(-gap),
#
#     log_prob = -gap[id] - log1p(other_exps),    for each id in the row's list
#     entropy  = mean_gap + log1p(other_exps),    where mean_gap = sum(e * gap) / total
#
# In each, both terms have one sign, so nothing cancels. The backward pass has an incoming gradient
# for each result, of_log_prob and so on, and computes
#
#     grad[j] = p[j] * (of_lse - sum(of_log_prob) + of_entropy * (gap[j] - mean_gap))
#
# plus each of_log_prob at its id, all over the temperature. A single label is a list of one.
#
# Both passes take measure_tokens, and merge_tokens for split rows. Then the backward pass takes
# write_tokens, and the forward pass conclude_tokens.

from libc.math cimport INFINITY, fabs

ctypedef struct TokenState:
    Softmax softmax
    Column weighted_gaps  # sum(e * gap), upscaled
    # A float cannot hold every class id, so the argmax is a segment and a place in that segment.
    Column argmax_segment, argmax_place


cdef inline TokenState* token_state(const Visit* visit) noexcept nogil:
    return <TokenState*>visit.state


cdef inline void find_first(
    const Tile* tile, const simd* logits, TokenState* state, bint seeks_nan
) noexcept nogil:
    """Set argmax_place to each row's first max. Or else move it to the first NaN, if any."""
    cdef Strips strips = strips_of(tile, logits)
    cdef simd* argmax_place = <simd*>&state.argmax_place
    cdef simd nowhere = like(logits[0], INFINITY), lanes = like(nowhere, 0), shift, here, found, x
    cdef index width = 1 if tile.across else width_of(lanes_of(logits)), strip, k
    for k in range(width):
        lanes_of(&lanes)[k] = k
    for strip in range(strips.count):
        shift, found = shift_of_strip(tile, &state.softmax, strip, logits), nowhere
        here = lanes + like(lanes, strips.length * width)
        for k in range(strips.length - 1, -1, -1):  # backward, so that the first match stays
            x, here = logits[strip * strips.pitch + k * strips.stride], here - like(here, width)
            if seeks_nan:
                found = where(not_equal(x, x), here, found)
            else:
                found = where(equal(x, shift), here, found)
        if not tile.across:
            found = splat(-max_of_lanes(-found))
        if seeks_nan:
            found = where(less(found, nowhere), found, of_strip(tile, argmax_place, strip))
        if tile.across:
            argmax_place[strip] = found
        else:
            lanes_of(argmax_place)[strip] = first_lane(found)


cdef void find_argmax(const Tile* tile, const simd* logits, TokenState* state) noexcept nogil:
    """As in NumPy, a NaN counts as the max. It shows in other_exps, which spares a search."""
    cdef const simd* other_exps = <simd*>&state.softmax.other_exps
    cdef bint has_nan = False
    cdef index r
    find_first(tile, logits, state, False)
    for r in range(tile.rows):
        has_nan |= lanes_of(other_exps)[r] != lanes_of(other_exps)[r]
    if has_nan:
        find_first(tile, logits, state, True)


cdef void pick_listed(const Job* job, const Visit* visit, const real* logits) noexcept nogil:
    """Leave the logit of each id in the tile where find_log_probs will put its result."""
    cdef const Tile* tile = &visit.tile
    cdef const Operand* log_probs = operand_in(job, LOG_PROB)
    cdef int64_t* labels = scratch_lists(job, visit.task)
    cdef Patch of_ids = no_rows(), of_results = no_rows()
    cdef index stride = log_probs.layout.dim_stride, r, k
    cdef char* results
    for r in range(tile.rows):
        read_id_list(job, &of_ids, tile.row + r, labels)
        results = next_row(log_probs, &of_results, tile.row + r)
        for k in range(list_length(job)):
            if has_class(tile, labels[k]):
                (<real*>(results + k * stride))[0] = logits[place_of_label(tile, labels[k], r)]


cdef void measure_tokens(const Job* job, Visit* visit, simd* logits) noexcept nogil:
    cdef const Tile* tile = &visit.tile
    cdef TokenState* state = token_state(visit)
    cdef Softmax* softmax = &state.softmax
    cdef simd inv_temp = inverse_temperature(job, (<simd*>&softmax.row_max)[0])
    read_logits(job, visit, logits, <simd*>&softmax.row_max)
    if has(job, LOG_PROB):
        pick_listed(job, visit, lanes_of(logits))
    shift_infinite_rows(tile, softmax, logits)
    walk_exponentials(
        tile,
        logits,
        softmax,
        inv_temp,
        &visit.traffic,
        COUNTS_TIES + TEMPERS + WEIGHS_GAPS,
        <simd*>&softmax.other_exps,
        <simd*>&state.weighted_gaps,
    )
    if has(job, ARGMAX):
        find_argmax(tile, logits, state)


cdef void merge_tokens(const Job* job, Visit* visit, const real* model) noexcept nogil:
    cdef const Tiling* tiling = &row_job(job).tiling
    cdef TokenState* state = token_state(visit)
    cdef real* weighted_gaps = <real*>&state.weighted_gaps
    cdef real* argmax_place = <real*>&state.argmax_place
    cdef real inv_temp = first_lane(inverse_temperature(job, splat(<real>0))), gap, others, term
    cdef index top = merge_softmax(job, visit, &state.softmax, inv_temp), s
    cdef Sum running = Sum(0, 0)
    for s in range(tiling.segments - 1, -1, -1):
        gap = gap_of_segment(job, visit, s, <real*>&state.softmax.row_max) * inv_temp
        others = downscaled(in_segment(job, visit, s, <real*>&state.softmax.other_exps))
        term = in_segment(job, visit, s, weighted_gaps)
        if gap != 0:  # measured from the row's max, each of the segment's gaps is this much larger
            term = times(exp_of(-gap, UPSCALE_BITS), downscaled(term) + gap * (1 + others))
        add(&running, term)
        if others != others:  # the first segment with a NaN has the argmax
            top = s
    weighted_gaps[0] = <real>total_of(&running)
    (<real*>&state.argmax_segment)[0] = top
    argmax_place[0] = in_segment(job, visit, top, argmax_place)


cdef inline simd mean_gap_of(const TokenState* state, index k, const simd* model) noexcept nogil:
    cdef simd weighted_gaps = simd_downscaled((<simd*>&state.weighted_gaps)[k])
    return weighted_gaps / (1 + other_exps_of(&state.softmax, k, model))


cdef inline void read_incoming(
    const Job* job, Role role, const Tile* tile, simd* into
) noexcept nogil:
    """Read an incoming gradient for each row. One that was not given is 0."""
    cdef index k
    for k in range(row_vectors(tile, into)):
        into[k] = like(into[k], 0)
    if has(job, role):
        gather(operand_in(job, role), tile.row, tile.rows, lanes_of(into))


cdef inline simd numerator_at(simd gap, simd level, simd slope, simd mean_gap) noexcept nogil:
    """e * (level + slope * (gap - mean_gap)). A masked class's infinite gap gives 0, not NaN."""
    gap = simd_at_most(gap, like(gap, HUGE_GAP))
    return exp_nonpositive(-gap) * (level + slope * (gap - mean_gap))


cdef void sum_listed(
    const Job* job,
    const Visit* visit,
    const real* logits,
    int64_t* tops,
    real* of_top,
    real* of_rest,
    real* sizes,
) noexcept nogil:
    """Sum each row's of_log_prob: that of its top id, that of the rest, and all their sizes.

    The *top* id is the first in the tile whose logit is the row's max, if there is one.
    """
    cdef const Tile* tile = &visit.tile
    cdef const real* row_max = <real*>&token_state(visit).softmax.row_max
    cdef int64_t* labels = scratch_lists(job, visit.task)
    cdef real* incoming = <real*>(labels + list_length(job))
    cdef Patch of_ids = no_rows(), of_incoming = no_rows()
    cdef double own, rest, size
    cdef real shift
    cdef int64_t top
    cdef index r, k
    for r in range(tile.rows):
        read_id_list(job, &of_ids, tile.row + r, labels)
        read_for_each_id(job, GRAD_LOG_PROB, &of_incoming, tile.row + r, incoming)
        shift, top, own, rest, size = first_lane(shift_for(splat(row_max[r]))), NO_LABEL, 0, 0, 0
        for k in range(list_length(job)):
            if labels[k] == NO_LABEL:
                continue
            if top == NO_LABEL and has_class(tile, labels[k]):
                top = labels[k] if logits[place_of_label(tile, labels[k], r)] == shift else top
            if labels[k] == top:
                own += incoming[k]
            else:
                rest += incoming[k]
            size += fabs(incoming[k])
        tops[r], of_top[r], of_rest[r], sizes[r] = top, <real>own, <real>rest, <real>size


cdef void add_listed(
    const Job* job,
    const Visit* visit,
    const int64_t* tops,
    const real* at_tops,
    const real* totals,
    real* numerators,
) noexcept nogil:
    """Add of_log_prob * total at each id in the tile. Then overwrite the top id's numerator."""
    cdef const Tile* tile = &visit.tile
    cdef int64_t* labels = scratch_lists(job, visit.task)
    cdef real* incoming = <real*>(labels + list_length(job))
    cdef Patch of_ids = no_rows(), of_incoming = no_rows()
    cdef index r, k
    for r in range(tile.rows):
        read_id_list(job, &of_ids, tile.row + r, labels)
        read_for_each_id(job, GRAD_LOG_PROB, &of_incoming, tile.row + r, incoming)
        for k in range(list_length(job)):
            if has_class(tile, labels[k]):
                numerators[place_of_label(tile, labels[k], r)] += incoming[k] * totals[r]
        if tops[r] != NO_LABEL:
            numerators[place_of_label(tile, tops[r], r)] = at_tops[r]


cdef void write_tokens(const Job* job, Visit* visit, simd* logits) noexcept nogil:
    """Overwrite the logits with the gradient times the total, and store that over the total."""
    cdef const Tile* tile = &visit.tile
    cdef TokenState* state = token_state(visit)
    cdef Strips strips = strips_of(tile, logits)
    cdef simd inv_temp = inverse_temperature(job, (<simd*>&state.softmax.row_max)[0])
    cdef simd[CHUNK] of_top, of_rest, sizes, of_entropy, of_lse, levels, mean_gaps, at_tops, totals
    cdef int64_t[CHUNK] tops
    cdef simd others, shift, level, slope, mean_gap, size, factor
    cdef index strip, k, at
    if visit.is_split:
        reread_logits(job, visit, &state.softmax, logits)
    read_incoming(job, GRAD_ENTROPY, tile, &of_entropy[0])
    read_incoming(job, GRAD_LOGSUMEXP, tile, &of_lse[0])
    for k in range(row_vectors(tile, logits)):
        of_top[k] = of_rest[k] = sizes[k] = like(inv_temp, 0)
    if has(job, GRAD_LOG_PROB):
        sum_listed(
            job,
            visit,
            lanes_of(logits),
            tops,
            lanes_of(&of_top[0]),
            lanes_of(&of_rest[0]),
            lanes_of(&sizes[0]),
        )
    for k in range(row_vectors(tile, logits)):
        others = other_exps_of(&state.softmax, k, logits)
        totals[k], mean_gaps[k] = 1 + others, mean_gap_of(state, k, logits)
        # At an id, of_log_prob - p * of_log_prob would cancel where p is near 1. Only the top id's
        # p can be, and its e is 1. So its numerator is found apart, with total - e as other_exps.
        level = of_lse[k] - of_rest[k]
        at_tops[k] = (level - of_entropy[k] * mean_gaps[k]) + of_top[k] * others
        levels[k] = level - of_top[k]
        # A row with no incoming gradient gets zeros, even if its logits are NaN.
        size = sizes[k] + simd_magnitude(of_entropy[k]) + simd_magnitude(of_lse[k])
        factor = where(equal(size, 0), 0, inv_temp / totals[k])
        (<simd*>&visit.rows.grad_factor)[k] = weighted(visit.rows, k, factor)
    for strip in range(strips.count):
        shift = shift_of_strip(tile, &state.softmax, strip, logits)
        level, slope = of_strip(tile, &levels[0], strip), of_strip(tile, &of_entropy[0], strip)
        mean_gap = of_strip(tile, &mean_gaps[0], strip)
        for k in range(strips.length):
            at = strip * strips.pitch + k * strips.stride
            logits[at] = numerator_at((shift - logits[at]) * inv_temp, level, slope, mean_gap)
    if has(job, GRAD_LOG_PROB):
        add_listed(job, visit, tops, lanes_of(&at_tops[0]), lanes_of(&totals[0]), lanes_of(logits))
    store_input_grad(job, visit, logits)


cdef inline void store_argmax(const Job* job, const Visit* visit, const real* model) noexcept nogil:
    """A masked row gets -1."""
    cdef const TokenState* state = token_state(visit)
    cdef int64_t[CHUNK] ids
    cdef index r
    for r in range(visit.tile.rows):
        ids[r] = -1
        if (<real*>&visit.rows.weight)[r] != 0:
            ids[r] = <index>(<real*>&state.argmax_segment)[r] * row_job(job).tiling.segment_size
            ids[r] += <index>(<real*>&state.argmax_place)[r]
    scatter(operand_in(job, ARGMAX), visit.tile.row, visit.tile.rows, &ids[0])


cdef void find_log_probs(
    const Job* job, const Visit* visit, const real* log_totals, real inv_temp
) noexcept nogil:
    """Turn what pick_listed has left into log-probabilities. An ignored id gets 0."""
    cdef const Operand* log_probs = operand_in(job, LOG_PROB)
    cdef const real* row_max = <real*>&token_state(visit).softmax.row_max
    cdef const real* weights = <real*>&visit.rows.weight
    cdef int64_t* labels = scratch_lists(job, visit.task)
    cdef Patch of_ids = no_rows(), of_results = no_rows()
    cdef index stride = log_probs.layout.dim_stride, r, k
    cdef char* results
    cdef real* result
    cdef real gap
    for r in range(visit.tile.rows):
        read_id_list(job, &of_ids, visit.tile.row + r, labels)
        results = next_row(log_probs, &of_results, visit.tile.row + r)
        for k in range(list_length(job)):
            result = <real*>(results + k * stride)
            gap = gap_below(row_max[r], result[0]) * inv_temp
            result[0] = 0 if labels[k] == NO_LABEL else weights[r] * (-gap - log_totals[r])


cdef void conclude_tokens(const Job* job, Visit* visit, simd* model) noexcept nogil:
    """Store the four results of each row. There is no value to sum."""
    cdef const Tile* batch = &visit.tile
    cdef const TokenState* state = token_state(visit)
    cdef const simd* row_max = <simd*>&state.softmax.row_max
    cdef simd[CHUNK] log_totals, entropies, lses
    cdef simd inv_temp = inverse_temperature(job, row_max[0]), others
    cdef index k
    if not has(job, ARGMAX):
        return
    for k in range(row_vectors(batch, model)):
        log_totals[k] = log_total_of(&state.softmax, k, model)
        others = simd_downscaled((<simd*>&state.softmax.other_exps)[k])
        entropies[k] = weighted(visit.rows, k, mean_gap_of(state, k, model) + log_totals[k])
        lses[k] = weighted(visit.rows, k, row_max[k] * inv_temp + log1p_finite(others))
    find_log_probs(job, visit, lanes_of(&log_totals[0]), first_lane(inv_temp))
    scatter(operand_in(job, ENTROPY), batch.row, batch.rows, lanes_of(&entropies[0]))
    scatter(operand_in(job, LSE), batch.row, batch.rows, lanes_of(&lses[0]))
    store_argmax(job, visit, lanes_of(model))


cdef int run_token_statistics(Job* job) except -1 nogil:
    cdef RowOperator op = RowOperator(
        measure=Step(measure_tokens[floats], measure_tokens[doubles]),
        merge=ScalarStep(merge_tokens[float], merge_tokens[double]),
        write=Step(write_tokens[floats], write_tokens[doubles]),
        conclude=Step(conclude_tokens[floats], conclude_tokens[doubles]),
        shortcut=NO_SHORTCUT,
        stages=1,
        state_size=sizeof(TokenState),
        tiles=OWN_TILES,
        has_labels=True,
        has_id_lists=True,
        writes_early=False,
    )
    return run_over_softmax(job, op)
