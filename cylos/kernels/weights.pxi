# Weights and scales of the elementwise losses, applied to a block's results after its formula.

cdef enum:
    # The odd line keeps the buffers off each other's cache sets.
    BUFFER = LONG_BLOCK + LANES


cdef inline number* buffer_for(number* scratch, Slot slot) noexcept nogil:
    return scratch + <int>slot * BUFFER


cdef const real* fetch_weights(
    const Job* job, index start, index count, real* scratch
) noexcept nogil:
    """The product of the element weights and the sample weights."""
    cdef Slot first = WEIGHT if has(job, WEIGHT) else SAMPLE_WEIGHT
    cdef real* product = buffer_for(scratch, WEIGHT)
    cdef const real* weights = fetch(operand_in(job, first), start, count, product)
    if first == SAMPLE_WEIGHT or not has(job, SAMPLE_WEIGHT):
        return weights
    cdef const real* sample_weights = fetch(
        operand_in(job, SAMPLE_WEIGHT), start, count, buffer_for(scratch, SAMPLE_WEIGHT)
    )
    cdef real weight, sample_weight, both
    cdef index i
    for i in range(whole_lines(count)):
        weight, sample_weight = weights[i], sample_weights[i]
        both = times(weight, sample_weight)
        product[i] = <real>0 if sample_weight == 0 else both
    return product


cdef inline void weigh_lines(
    index lines,
    const real* weights,
    const real* scales,
    index scale_pitch,
    int wants,
    Unaliased losses,
    const real* derivatives,
    Unaliased weighed,
    Lookahead ahead,
) noexcept nogil:
    """Weigh losses where they are, and derivatives on their way."""
    cdef index line, lane, i
    cdef real factor
    for line in range(lines):
        request_line(&ahead, sizeof(real))
        for lane in range(LANES):
            i = line * LANES + lane
            if wants & WANTS_VALUE:
                (<real*>losses)[i] = times(weights[i], (<real*>losses)[i])
            if wants & WANTS_GRAD:
                factor = times(weights[i], scales[line * scale_pitch + lane])
                (<real*>weighed)[i] = times(factor, derivatives[i])


cdef void weigh_results(const Job* job, index start, index count, real* scratch) noexcept nogil:
    """Weigh the losses in scratch, and write the derivatives from there to their arrays."""
    cdef const real* weights = fetch_weights(job, start, count, scratch)
    cdef Lookahead ahead = lookahead_for(operand_in(job, WEIGHT), start + count)
    cdef real* losses = buffer_for(scratch, VALUE)
    cdef real* scales = buffer_for(scratch, GRAD_OUTPUT)
    cdef real* spare = buffer_for(scratch, DENOMINATOR)
    cdef index lines = ceil_div(count, LANES)
    cdef real* derivatives
    cdef real* place
    cdef int slot, both = WANTS_VALUE | WANTS_GRAD
    if not job.wants & WANTS_GRAD:
        weigh_lines(lines, weights, NULL, 0, WANTS_VALUE, losses, NULL, NULL, ahead)
        return
    cdef index pitch = 0 if has_one_scale(job, start, count) else LANES
    cdef bint is_split = gather_grad_scales(job, start, count if pitch else 1, scales)
    if pitch == 0:
        fill(scales, LANES, scales[0])
    for slot in range(<int>GRAD, <int>GRAD + (2 if job.wants & WANTS_HESSIAN else 1)):
        derivatives = buffer_for(scratch, <Slot>slot)
        place = place_for(operand_in(job, <Slot>slot), start, count, spare)
        if job.wants & WANTS_VALUE:
            weigh_lines(lines, weights, scales, pitch, both, losses, derivatives, place, ahead)
        else:
            weigh_lines(lines, weights, scales, pitch, WANTS_GRAD, NULL, derivatives, place, ahead)
        if is_split:
            apply_rests(job, start, count, place)
        if place == spare:
            scatter(operand_in(job, <Slot>slot), start, count, spare)
