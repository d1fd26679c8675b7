# softmax, log_softmax and logsumexp. With the words of softmax/statistics.pxi,
#
#     softmax = e / total,   log_softmax = (x - row_max) - log(total),   lse = row_max + log(total)
#
# The state of all three is just a Softmax. They share their measuring and merging. Then the first
# two have a write step each, and logsumexp a conclude step.


cdef inline void measure_softmax(
    const Job* job, Visit* visit, simd* logits, int flags
) noexcept nogil:
    cdef Softmax* softmax = <Softmax*>visit.state
    read_logits(job, visit, logits, <simd*>&softmax.row_max)
    shift_infinite_rows(&visit.tile, softmax, logits)
    exponentiate(&visit.tile, logits, softmax, &visit.traffic, flags, <simd*>&softmax.other_exps)


cdef void measure_probabilities(const Job* job, Visit* visit, simd* logits) noexcept nogil:
    """Leave the exponentials in scratch. Only the total is needed, so ties need no counting."""
    measure_softmax(job, visit, logits, STORES)
    if visit.is_split and row_job(job).op.writes_early:
        store_exponentials_early(job, &visit.tile, lanes_of(logits))


cdef void measure_lse(const Job* job, Visit* visit, simd* logits) noexcept nogil:
    """Leave the logits in scratch."""
    measure_softmax(job, visit, logits, COUNTS_TIES)


cdef void merge_lse(const Job* job, Visit* visit, const real* model) noexcept nogil:
    merge_softmax(job, visit, <Softmax*>visit.state, <real>1)


cdef void write_probabilities(const Job* job, Visit* visit, simd* exps) noexcept nogil:
    cdef const Tile* tile = &visit.tile
    cdef const Softmax* softmax = <Softmax*>visit.state
    cdef simd* grad_factor = <simd*>&visit.rows.grad_factor
    cdef simd[CHUNK] discarded
    cdef simd inverse
    cdef index k
    for k in range(row_vectors(tile, exps)):
        inverse = like(grad_factor[k], 1) / (1 + other_exps_of(softmax, k, exps))
        grad_factor[k] = simd_times(weighted_scale(visit.rows, k, exps), inverse)
    if visit.is_split and row_job(job).op.writes_early:
        rescale_stored_exponentials(job, visit, softmax, lanes_of(exps))
        return
    if visit.is_split:
        reread_logits(job, visit, softmax, exps)
        exponentiate(tile, exps, softmax, &visit.traffic, STORES, &discarded[0])
    undo_upscaling(tile, exps, grad_factor)
    store_scaled_output(job, visit, exps)


cdef void write_log_probabilities(const Job* job, Visit* visit, simd* logits) noexcept nogil:
    """x - lse would lose the digits of log(total) to a large max, so each is subtracted in turn."""
    cdef const Softmax* softmax = <Softmax*>visit.state
    cdef simd[CHUNK] shifts, log_totals
    cdef index k
    if visit.is_split:
        reread_logits(job, visit, softmax, logits)
    for k in range(row_vectors(&visit.tile, logits)):
        shifts[k] = shift_for((<simd*>&softmax.row_max)[k])
        log_totals[k] = log_total_of(softmax, k, logits)
    store_output(job, visit, logits, Epilogue(&shifts[0], &log_totals[0], True))


cdef void conclude_lse(const Job* job, Visit* visit, simd* values) noexcept nogil:
    cdef index k
    if has(job, VALUE):
        for k in range(row_vectors(&visit.tile, values)):
            values[k] = lse_of(<Softmax*>visit.state, k, values)


cdef RowOperator lse_operator() noexcept nogil:
    return RowOperator(
        measure=Step(measure_lse[floats], measure_lse[doubles]),
        merge=ScalarStep(merge_lse[float], merge_lse[double]),
        write=Step(write_log_probabilities[floats], write_log_probabilities[doubles]),
        conclude=Step(conclude_lse[floats], conclude_lse[doubles]),
        shortcut=NO_SHORTCUT,
        stages=1,
        state_size=sizeof(Softmax),
        tiles=OWN_TILES,
        has_labels=False,
        has_id_lists=False,
        writes_early=False,
    )


cdef int run_logsumexp(Job* job) except -1 nogil:
    return run_over_softmax(job, lse_operator())  # with no output, the driver does not write


cdef int run_log_softmax(Job* job) except -1 nogil:
    return run_over_softmax(job, lse_operator())  # with no value, there is nothing to conclude


cdef int run_softmax(Job* job) except -1 nogil:
    cdef RowOperator op = lse_operator()
    op.measure = Step(measure_probabilities[floats], measure_probabilities[doubles])
    op.write = Step(write_probabilities[floats], write_probabilities[doubles])
    op.writes_early = can_write_early(job, RESULT)
    return run_over_softmax(job, op)
