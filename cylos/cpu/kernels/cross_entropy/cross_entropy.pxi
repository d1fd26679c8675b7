# The mathematics of softmax cross-entropy, a tile at a time.
#
# Class j has a coefficient c[j]: its smoothed target probability times its weight. With
# coef_sum = sum(c), gap_sum = sum(c * (peak - x)), total = 1 + other_exps and p = e / total,
#
#     loss       = coef_sum * log1p(other_exps) + gap_sum + z_loss * logsumexp^2
#     lse_grad   = coef_sum + 2 * z_loss * logsumexp, the derivative by logsumexp
#     grad[j]    = ((lse_grad * e[j] - c[j]) - c[j] * other_exps) / total
#     hessian[j] = p[j] * (lse_grad * (1 - p[j]) + 2 * z_loss * p[j])
#
# A class id's own coefficient is kept apart from the soft ones, which a plain id lacks.


cdef void measure_soft_targets(
    const Tile* tile, const real* logits, const real* coefficients, real* table, Lookahead ahead
) noexcept nogil:
    """Find each row's coef_sum and gap_sum."""
    cdef real[LANES] origin, coef_sum, coef_total, coef_carry, gap_sum, gap_total, gap_carry
    cdef index run, vector, i
    for run in range(runs_in(tile)):
        origins_to_lanes(tile, table + PEAK + run, &origin[0])
        for i in range(LANES):
            coef_sum[i] = coef_total[i] = coef_carry[i] = 0
            gap_sum[i] = gap_total[i] = gap_carry[i] = 0
        for vector in range(tile.vectors):
            request_vector(&ahead, sizeof(real))
            for i in range(LANES):
                coef_sum[i] += coefficients[i]
                gap_sum[i] += times(coefficients[i], origin[i] - logits[i])
            if ends_plain_run(tile, vector):
                add_vector(&coef_total[0], &coef_carry[0], &coef_sum[0])
                add_vector(&gap_total[0], &gap_carry[0], &gap_sum[0])
            logits, coefficients = logits + LANES, coefficients + LANES
        for i in range(LANES):
            coef_sum[i] += settle(coef_total[i], coef_carry[i])
            gap_sum[i] += settle(gap_total[i], gap_carry[i])
        sums_to_rows(tile, &coef_sum[0], table + COEF_SUM + run)
        sums_to_rows(tile, &gap_sum[0], table + GAP_SUM + run)


cdef void measure_labels(
    const Job* job, const Tile* tile, real* logits, const int64_t* labels, real* table, bint hides
) noexcept nogil:
    """Add each row's label to its coef_sum and gap_sum."""
    cdef real[LANES] picked
    cdef real coef_sum, gap, kept = <real>(1 - objective_of(job).smoothing)
    cdef index r
    if hides:
        pick_labels(tile, labels, logits, &picked[0], True)
    else:
        pick_labels(tile, labels, logits, &picked[0], False)
    for r in range(tile.rows):
        coef_sum = times(kept, table[LABEL_WEIGHT + r])
        coef_sum = coef_sum if has_class(tile, labels[r]) else <real>0
        gap = origin_for(table[PEAK + r]) - picked[r]
        table[COEF_SUM + r] += coef_sum
        table[GAP_SUM + r] += times(coef_sum, gap)
        table[HIDDEN + r] = upscaled_exp(-gap)


cdef void find_losses(const Job* job, real* table) noexcept nogil:
    cdef real z_loss = <real>objective_of(job).z_loss, log_total, normaliser, loss
    cdef index r
    for r in range(LANES):
        log_total = log1p_finite(defined_other_exps(table + r))
        normaliser = table[PEAK + r] + log_total
        loss = table[COEF_SUM + r] * log_total + table[GAP_SUM + r]
        loss += times(z_loss, normaliser * normaliser)
        table[ROW_VALUE + r] = times(table[ROW_WEIGHT + r], loss)


cdef void find_factors(const Tile* tile, bint with_coef_sum, real* table) noexcept nogil:
    """What each row's numerators are multiplied by. It is exactly 0 for a masked row."""
    cdef real scale, total, coef_sum
    cdef index r
    for r in range(tile.rows):
        scale = times(table[ROW_WEIGHT + r], table[ROW_SCALE + r])
        total = <real>1 + defined_other_exps(table + r)
        coef_sum = table[COEF_SUM + r]
        table[ROW_FACTOR + r] = times(scale, (coef_sum if with_coef_sum else <real>1) / total)


cdef inline void find_shortfalls(const Tile* tile, const real* table, real* into) noexcept nogil:
    """The total less the hidden label's exponential, upscaled: minus its gradient's numerator."""
    cdef index r
    for r in range(tile.rows):
        into[r] = (upscaled(<real>1) - table[HIDDEN + r]) + table[OTHER_EXPS + r]


cdef void find_lse_grads(const Job* job, const Tile* tile, real* table) noexcept nogil:
    cdef real twice_z_loss = <real>(2 * objective_of(job).z_loss)
    cdef index r
    for r in range(tile.rows):
        table[LSE_GRAD + r] = table[COEF_SUM + r]
    for r in range(tile.rows if twice_z_loss != 0 else 0):
        table[LSE_GRAD + r] += twice_z_loss * log_sum_exp(table + r)


cdef void find_curvatures(
    const Job* job, const Tile* tile, const real* exps, const real* table, Unaliased into
) noexcept nogil:
    """The Hessian's diagonal, times the total."""
    cdef real twice_z_loss = <real>(2 * objective_of(job).z_loss), e, p, others
    cdef real[LANES] lse_grad, other_exps, inverse
    cdef index run, _vector, i, at = 0
    for run in range(runs_in(tile)):
        to_lanes(tile, table + LSE_GRAD + run, &lse_grad[0])
        to_lanes(tile, table + OTHER_EXPS + run, &other_exps[0])
        for i in range(LANES):
            inverse[i] = <real>1 / (<real>1 + downscaled(other_exps[i]))
        for _vector in range(tile.vectors):
            for i in range(LANES):
                e = exps[at + i]
                p, others = e * inverse[i], (upscaled(<real>1) - e) + other_exps[i]
                (<real*>into)[at + i] = (
                    times_upscaled(lse_grad[i], downscaled(p * others))
                    + times_upscaled(twice_z_loss, downscaled(p * e))
                )
            at += LANES


cdef void subtract_coefficients(
    const Tile* tile, const real* coefficients, const real* table, Unaliased exps
) noexcept nogil:
    """Turn the exponentials into the gradient, times the total, but for a class id's own term."""
    cdef real[LANES] lse_grad, other_exps
    cdef real c, e
    cdef index run, _vector, i, at = 0
    for run in range(runs_in(tile)):
        to_lanes(tile, table + LSE_GRAD + run, &lse_grad[0])
        to_lanes(tile, table + OTHER_EXPS + run, &other_exps[0])
        for i in range(LANES):
            other_exps[i] = downscaled(other_exps[i])
        for _vector in range(tile.vectors):
            for i in range(LANES):
                c, e = coefficients[at + i], (<real*>exps)[at + i]
                (<real*>exps)[at + i] = (lse_grad[i] * e - c) - c * other_exps[i]
            at += LANES


cdef void subtract_labels(
    const Job* job, const Tile* tile, const int64_t* labels, const real* table, real* grads
) noexcept nogil:
    """Without smoothing, which would swamp it, a second step keeps tiny other exponentials."""
    cdef real kept = <real>(1 - objective_of(job).smoothing)
    cdef real[LANES] own
    cdef index r
    fill(&own[0], LANES, <real>0)
    for r in range(tile.rows):
        own[r] = times(kept, table[LABEL_WEIGHT + r])
    if objective_of(job).smoothing == 0:
        subtract_at_labels(tile, labels, grads, &own[0])
    for r in range(tile.rows):
        own[r] *= downscaled(table[OTHER_EXPS + r]) + <real>(objective_of(job).smoothing != 0)
    subtract_at_labels(tile, labels, grads, &own[0])


cdef void write_derivatives(
    const Job* job, Task* task, const Tile* tile, const int64_t* labels, real* table
) noexcept nogil:
    """The general case."""
    cdef real* values = scratch_tile(job, task, LOGITS, table)
    find_lse_grads(job, tile, table)
    find_factors(tile, False, table)
    if has(job, HESSIAN):
        find_curvatures(job, tile, values, table, scratch_tile(job, task, CURVATURES, table))
    undo_upscaling(tile, values, table + LSE_GRAD)
    subtract_coefficients(tile, scratch_tile(job, task, COEFFICIENT_TILE, table), table, values)
    if has_ids(job):
        subtract_labels(job, tile, labels, table, values)
    if objective_of(job).softcap != 0:
        chain_through_cap(job, task, size_of(tile), values)
    store_derivatives(operand_in(job, INPUT_GRAD), tile, values, table)
    if has(job, HESSIAN):
        values = scratch_tile(job, task, CURVATURES, table)
        store_derivatives(operand_in(job, HESSIAN), tile, values, table)
