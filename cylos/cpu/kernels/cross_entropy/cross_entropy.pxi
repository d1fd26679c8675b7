# The mathematics of softmax cross-entropy, a tile at a time.
#
# Class j has a coefficient c[j]: its smoothed target probability times its weight. With
# mass = sum(c), spread = sum(c * (peak - x)), total = 1 + excess and p = e / total,
#
#     loss       = mass * log1p(excess) + spread + z_loss * logsumexp^2
#     pull       = mass + 2 * z_loss * logsumexp
#     grad[j]    = ((pull * e[j] - c[j]) - c[j] * excess) / total
#     hessian[j] = p[j] * (pull * (1 - p[j]) + 2 * z_loss * p[j])
#
# A class id's own coefficient is kept apart from the soft ones, which a plain id lacks.


cdef void measure_soft_targets(
    const Tile* tile, const real* logits, const real* coefficients, real* table, Lookahead ahead
) noexcept nogil:
    """Find each row's mass and spread."""
    cdef real[LANES] origin, mass, mass_total, mass_carry, spread, spread_total, spread_carry
    cdef index run, line, i
    for run in range(runs_in(tile)):
        origins_to_lanes(tile, table + PEAK + run, &origin[0])
        for i in range(LANES):
            mass[i] = mass_total[i] = mass_carry[i] = 0
            spread[i] = spread_total[i] = spread_carry[i] = 0
        for line in range(tile.lines):
            request_line(&ahead, sizeof(real))
            for i in range(LANES):
                mass[i] += coefficients[i]
                spread[i] += times(coefficients[i], origin[i] - logits[i])
            if ends_plain_run(tile, line):
                add_line(&mass_total[0], &mass_carry[0], &mass[0])
                add_line(&spread_total[0], &spread_carry[0], &spread[0])
            logits, coefficients = logits + LANES, coefficients + LANES
        for i in range(LANES):
            mass[i] += settle(mass_total[i], mass_carry[i])
            spread[i] += settle(spread_total[i], spread_carry[i])
        sums_to_rows(tile, &mass[0], table + MASS + run)
        sums_to_rows(tile, &spread[0], table + SPREAD + run)


cdef void measure_labels(
    const Job* job, const Tile* tile, real* logits, const int64_t* labels, real* table, bint hides
) noexcept nogil:
    """Add each row's label to its mass and spread."""
    cdef real[LANES] picked
    cdef real mass, gap, kept = <real>(1 - objective_of(job).smoothing)
    cdef index r
    if hides:
        pick_labels(tile, labels, logits, &picked[0], True)
    else:
        pick_labels(tile, labels, logits, &picked[0], False)
    for r in range(tile.rows):
        mass = times(kept, table[LABEL_WEIGHT + r])
        mass = mass if has_class(tile, labels[r]) else <real>0
        gap = origin_for(table[PEAK + r]) - picked[r]
        table[MASS + r] += mass
        table[SPREAD + r] += times(mass, gap)
        table[HIDDEN + r] = lifted_exp(-gap)


cdef void find_losses(const Job* job, real* table) noexcept nogil:
    cdef real z_loss = <real>objective_of(job).z_loss, log_total, normaliser, loss
    cdef index r
    for r in range(LANES):
        log_total = log1p_finite(defined_excess(table[PEAK + r], table[EXCESS + r]))
        normaliser = table[PEAK + r] + log_total
        loss = table[MASS + r] * log_total + table[SPREAD + r]
        loss += times(z_loss, normaliser * normaliser)
        table[ROW_LOSS + r] = times(table[ROW_WEIGHT + r], loss)


cdef void find_factors(const Tile* tile, bint with_mass, real* table) noexcept nogil:
    """What each row's numerators are multiplied by. It is exactly 0 for a masked row."""
    cdef real scale, total, mass
    cdef index r
    for r in range(tile.rows):
        scale = times(table[ROW_WEIGHT + r], table[ROW_SCALE + r])
        total = <real>1 + defined_excess(table[PEAK + r], table[EXCESS + r])
        mass = table[MASS + r]
        table[ROW_FACTOR + r] = times(scale, (mass if with_mass else <real>1) / total)


cdef inline void find_shortfalls(const Tile* tile, const real* table, real* into) noexcept nogil:
    """The total less the hidden label's exponential, lifted: its gradient's numerator, negated."""
    cdef index r
    for r in range(tile.rows):
        into[r] = (lifted(<real>1) - table[HIDDEN + r]) + table[EXCESS + r]


cdef void find_pulls(const Job* job, const Tile* tile, real* table) noexcept nogil:
    cdef real twice_z_loss = <real>(2 * objective_of(job).z_loss)
    cdef index r
    for r in range(tile.rows):
        table[PULL + r] = table[MASS + r]
    for r in range(tile.rows if twice_z_loss != 0 else 0):
        table[PULL + r] += twice_z_loss * log_sum_exp(table + r)


cdef void find_curvatures(
    const Job* job, const Tile* tile, const real* exps, const real* table, Unaliased into
) noexcept nogil:
    """The Hessian's diagonal, times the total."""
    cdef real twice_z_loss = <real>(2 * objective_of(job).z_loss), e, p, others
    cdef real[LANES] pull, excess, inverse
    cdef index run, _line, i, at = 0
    for run in range(runs_in(tile)):
        to_lanes(tile, table + PULL + run, &pull[0])
        to_lanes(tile, table + EXCESS + run, &excess[0])
        for i in range(LANES):
            inverse[i] = <real>1 / (<real>1 + lowered(excess[i]))
        for _line in range(tile.lines):
            for i in range(LANES):
                e = exps[at + i]
                p, others = e * inverse[i], (lifted(<real>1) - e) + excess[i]
                (<real*>into)[at + i] = (
                    times_lifted(pull[i], lowered(p * others))
                    + times_lifted(twice_z_loss, lowered(p * e))
                )
            at += LANES


cdef void subtract_coefficients(
    const Tile* tile, const real* coefficients, const real* table, Unaliased exps
) noexcept nogil:
    """Turn the exponentials into the gradient, times the total, but for a class id's own term."""
    cdef real[LANES] pull, excess
    cdef real c
    cdef index run, _line, i, at = 0
    for run in range(runs_in(tile)):
        to_lanes(tile, table + PULL + run, &pull[0])
        to_lanes(tile, table + EXCESS + run, &excess[0])
        for i in range(LANES):
            excess[i] = lowered(excess[i])
        for _line in range(tile.lines):
            for i in range(LANES):
                c = coefficients[at + i]
                (<real*>exps)[at + i] = (pull[i] * (<real*>exps)[at + i] - c) - c * excess[i]
            at += LANES


cdef void subtract_labels(
    const Job* job, const Tile* tile, const int64_t* labels, const real* table, real* grads
) noexcept nogil:
    """Without smoothing, which would swamp it, a second step keeps a tiny excess."""
    cdef real kept = <real>(1 - objective_of(job).smoothing)
    cdef real[LANES] own
    cdef index r
    fill(&own[0], LANES, <real>0)
    for r in range(tile.rows):
        own[r] = times(kept, table[LABEL_WEIGHT + r])
    if objective_of(job).smoothing == 0:
        subtract_at_labels(tile, labels, grads, &own[0])
    for r in range(tile.rows):
        own[r] *= lowered(table[EXCESS + r]) + <real>(objective_of(job).smoothing != 0)
    subtract_at_labels(tile, labels, grads, &own[0])


cdef void write_derivatives(
    const Job* job, Task* task, const Tile* tile, const int64_t* labels, real* table
) noexcept nogil:
    """The general case."""
    cdef real* values = scratch_tile(job, task, LOGITS, table)
    find_pulls(job, tile, table)
    find_factors(tile, False, table)
    if has(job, HESSIAN):
        find_curvatures(job, tile, values, table, scratch_tile(job, task, CURVATURES, table))
    cancel_lift(tile, values, table + PULL)
    subtract_coefficients(tile, scratch_tile(job, task, COEFFICIENT_TILE, table), table, values)
    if has_ids(job):
        subtract_labels(job, tile, labels, table, values)
    if objective_of(job).softcap != 0:
        chain_through_cap(job, task, size_of(tile), values)
    store_derivatives(operand_in(job, INPUT_GRAD), tile, values, table)
    if has(job, HESSIAN):
        values = scratch_tile(job, task, CURVATURES, table)
        store_derivatives(operand_in(job, HESSIAN), tile, values, table)
