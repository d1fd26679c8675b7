# Weights and scales of the elementwise losses, applied to a block's results after its formula.


cdef const real* fetch_weights(
    const Job* job, index start, index count, real* scratch
) noexcept nogil:
    """The product of the element weights and the sample weights."""
    cdef Role first = WEIGHT if has(job, WEIGHT) else SAMPLE_WEIGHT
    cdef real* product = buffer_at(scratch, WEIGHT_BUFFER)
    cdef const real* weights = fetch(operand_in(job, first), start, count, product)
    if first == SAMPLE_WEIGHT or not has(job, SAMPLE_WEIGHT):
        return weights
    cdef const real* sample_weights = fetch(
        operand_in(job, SAMPLE_WEIGHT), start, count, buffer_at(scratch, SAMPLE_WEIGHT_BUFFER)
    )
    cdef real weight, sample_weight, both
    cdef index i
    for i in range(whole_vectors(count)):
        weight, sample_weight = weights[i], sample_weights[i]
        both = times(weight, sample_weight)
        product[i] = <real>0 if sample_weight == 0 else both
    return product


cdef inline void weigh_vectors(
    index vectors,
    const real* weights,
    const real* scales,
    index scale_pitch,
    bint has_losses,
    bint has_derivatives,
    Unaliased losses,
    const real* derivatives,
    Unaliased weighed,
    Lookahead ahead,
) noexcept nogil:
    """Weigh losses where they are, and derivatives on their way."""
    cdef index vector, lane, i
    cdef real factor
    for vector in range(vectors):
        request_vector(&ahead, sizeof(real))
        for lane in range(LANES):
            i = vector * LANES + lane
            if has_losses:
                (<real*>losses)[i] = times(weights[i], (<real*>losses)[i])
            if has_derivatives:
                factor = times(weights[i], scales[vector * scale_pitch + lane])
                (<real*>weighed)[i] = times(factor, derivatives[i])


cdef void weigh_results(
    const Job* job, Task* task, index start, index count, real* scratch
) noexcept nogil:
    """Weigh the losses in scratch, and write the derivatives from there to their arrays."""
    cdef const real* weights = fetch_weights(job, start, count, scratch)
    cdef Lookahead ahead = lookahead_for(operand_in(job, WEIGHT), start + count)
    cdef real* losses = buffer_at(scratch, TERM_BUFFERS + LOSS_TERM)
    cdef real* scales = buffer_at(scratch, SCALE_BUFFER)
    cdef real* weighed = buffer_at(scratch, WEIGHED_BUFFER)
    cdef index vectors = ceil_div(count, LANES)
    cdef real* values
    cdef real* place
    cdef int term
    if not job.has_derivatives:
        weigh_vectors(vectors, weights, NULL, 0, True, False, losses, NULL, NULL, ahead)
        return
    cdef bint has_losses = wants_term(job, LOSS_TERM)  # which go with the first derivative
    cdef index pitch = 0 if has_one_scale(job, start, count) else LANES
    cdef bint is_split = gather_grad_scales(job, start, count if pitch else 1, scales)
    if pitch == 0:
        fill(scales, LANES, scales[0])
    for term in range(GRAD_TERMS, TERMS):
        if not wants_term(job, term):
            continue
        values = buffer_at(scratch, TERM_BUFFERS + term)
        place = place_for(operand_in(job, role_of_term(term)), start, count, weighed)
        if has_losses:
            weigh_vectors(vectors, weights, scales, pitch, True, True, losses, values, place, ahead)
        else:
            weigh_vectors(vectors, weights, scales, pitch, False, True, NULL, values, place, ahead)
        has_losses = False
        if is_split:
            apply_rests(job, start, count, place)
        if place == weighed:
            write_term(job, task, term, start, count, weighed)
