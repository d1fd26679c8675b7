# From an array to the logits that a softmax sees, and from their gradient back to an array.
#
# On the way in, a row may be *adjusted*: logits = cap((input + bias) * scale). A linear head has
# its kernel do that, so that no pass of its own has to. On the way out, the chain rule multiplies
# the gradient by the cap's slopes and by the scale. Operators see only the adjusted logits.

from libc.math cimport INFINITY

# An option of 0 means that there is no such step.
ctypedef struct Adjustment:
    const Operand* bias
    double scale, softcap
    int slopes  # the tile that keeps the cap's first derivatives


cdef inline Adjustment adjustment_of(const Job* job, Role logits) noexcept nogil:
    """`logits` is INPUT, or TARGET for a teacher's."""
    cdef int tile = row_job(job).op.tiles
    if logits == INPUT:
        return Adjustment(
            operand_in(job, LINEAR_BIAS), job.options[LOGIT_SCALE], job.options[SOFTCAP], tile
        )
    return Adjustment(
        operand_in(job, TEACHER_BIAS),
        job.options[TEACHER_LOGIT_SCALE],
        job.options[TEACHER_SOFTCAP],
        tile + 1,
    )


cdef inline bint has_cap(const Job* job) noexcept nogil:
    return job.options[SOFTCAP] != 0


cdef inline int tiles_for_caps(const Job* job) noexcept nogil:
    """They follow the operator's: the slopes, and then a teacher's slopes or else curvatures."""
    if job.options[TEACHER_SOFTCAP] != 0:
        return 2
    return 1 + has(job, HESSIAN) if has_cap(job) else 0


cdef inline simd* cap_slopes(const Job* job, const Visit* visit, const simd* model) noexcept nogil:
    return scratch_tile(job, visit.task, row_job(job).op.tiles, model)


cdef inline simd* cap_curvatures(
    const Job* job, const Visit* visit, const simd* model
) noexcept nogil:
    """The cap's second derivatives, which are kept only for a Hessian."""
    return scratch_tile(job, visit.task, row_job(job).op.tiles + 1, model)


cdef void cap_logits(
    const Job* job, const Visit* visit, const Adjustment* adjustment, simd* logits
) noexcept nogil:
    """Replace each logit by cap * tanh(x / cap), and keep that function's derivatives.

    A logit of -inf stays as it is. It masks its class, which the cap would bring back as -cap.
    """
    cdef simd* slopes = scratch_tile(job, visit.task, adjustment.slopes, logits)
    cdef simd* curvatures = cap_curvatures(job, visit, logits)
    cdef simd cap = nearest_normal(logits[0], adjustment.softcap), x, ratio, bounded
    cdef simd twice_inverse = like(cap, 2) / cap
    cdef bint has_hessian = has(job, HESSIAN)
    cdef index i
    for i in range(vectors_in(&visit.tile, logits)):
        x = logits[i]
        ratio = x / cap
        bounded, slopes[i] = tanh_any(ratio), sech_squared(ratio)
        if has_hessian:
            curvatures[i] = -bounded * twice_inverse * slopes[i]
        # Near 0, tanh changes no digit, and the ratio may have underflowed.
        logits[i] = where(
            less(simd_magnitude(ratio), like(cap, 1e-9)) | equal(x, like(cap, -INFINITY)),
            x,
            cap * bounded,
        )


cdef void adjust_logits(
    const Job* job, const Visit* visit, const Adjustment* adjustment, simd* logits
) noexcept nogil:
    cdef simd scale = nearest_normal(logits[0], adjustment.scale)
    cdef index i
    if adjustment.bias.data != NULL:
        combine_with_tile(adjustment.bias, &visit.tile, lanes_of(logits), ADD)
    if adjustment.scale != 0:
        for i in range(vectors_in(&visit.tile, logits)):
            logits[i] *= scale
    if adjustment.softcap != 0:
        cap_logits(job, visit, adjustment, logits)


cdef inline void read_logits_of(
    const Job* job, const Visit* visit, Role role, simd* logits, simd* row_max
) noexcept nogil:
    """Put the tile's adjusted logits in `logits`, and find each row's max."""
    cdef Adjustment adjustment = adjustment_of(job, role)
    if role == INPUT and visit.is_loaded:
        lanes_of(row_max)[0] = visit.traffic.exchange.incoming_max
    else:
        load_logits(operand_in(job, role), &visit.tile, lanes_of(logits), lanes_of(row_max))
    if adjustment.bias.data != NULL or adjustment.scale != 0 or adjustment.softcap != 0:
        adjust_logits(job, visit, &adjustment, logits)
        find_maxima(&visit.tile, logits, row_max)


cdef inline void read_logits(
    const Job* job, const Visit* visit, simd* logits, simd* row_max
) noexcept nogil:
    read_logits_of(job, visit, INPUT, logits, row_max)


cdef inline void reread_logits(
    const Job* job, const Visit* visit, const Softmax* softmax, simd* logits
) noexcept nogil:
    """Read a segment again, once `softmax` has the whole rows' statistics, which are kept."""
    cdef simd[CHUNK] discarded
    read_logits(job, visit, logits, &discarded[0])
    shift_infinite_rows(&visit.tile, softmax, logits)


cdef inline void apply_chain_rule(
    const Job* job, const Visit* visit, Role role, simd* grads
) noexcept nogil:
    """Turn a gradient by the adjusted logits into one by the array. It is yet to be stored."""
    cdef Adjustment adjustment = adjustment_of(job, role)
    cdef const simd* slopes = scratch_tile(job, visit.task, adjustment.slopes, grads)
    cdef index i
    if adjustment.softcap != 0:
        for i in range(vectors_in(&visit.tile, grads)):
            grads[i] *= slopes[i]
    if adjustment.scale != 0:
        for i in range(row_vectors(&visit.tile, grads)):
            (<simd*>&visit.rows.grad_factor)[i] *= nearest_normal(grads[0], adjustment.scale)


cdef inline void store_output(
    const Job* job, Visit* visit, simd* values, Epilogue epilogue
) noexcept nogil:
    """Write out the result that overwrote the logits in scratch, or leave that to the exchange."""
    if visit.traffic.exchange.output != NULL:
        start_storing(&visit.traffic.exchange, visit.tile.row, epilogue, lanes_of(values))
    else:
        store_tile(output_of(job), &visit.tile, epilogue, lanes_of(values))


cdef inline void store_scaled_output(const Job* job, Visit* visit, simd* values) noexcept nogil:
    """As store_output, with each row multiplied as store_derivatives does."""
    store_output(job, visit, values, derivative_epilogue(&visit.tile, lanes_of(values), visit.rows))


cdef inline void store_input_grad(const Job* job, Visit* visit, simd* grads) noexcept nogil:
    """As store_scaled_output, for a gradient by the adjusted logits."""
    apply_chain_rule(job, visit, INPUT, grads)
    store_scaled_output(job, visit, grads)
