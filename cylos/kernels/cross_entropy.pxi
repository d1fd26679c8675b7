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


cdef inline real label_coefficient(const Job* job, const real* table) noexcept nogil:
    return times(<real>(1 - objective_of(job).smoothing), table[LABEL_WEIGHT])


cdef void measure_soft_targets(
    const Job* job, Task* task, const Tile* tile, const real* logits, real* table, Lookahead ahead
) noexcept nogil:
    """Find each row's mass and spread."""
    cdef real[LANES] origin, mass, mass_total, mass_carry, spread, spread_total, spread_carry
    cdef real* coefficients = scratch_coefficients(task, table)
    cdef index first = 0, line, i, at
    cdef Tile part
    origins_to_lanes(tile, table + PEAK, &origin[0])
    for i in range(LANES):
        mass[i] = mass_total[i] = mass_carry[i] = 0
        spread[i] = spread_total[i] = spread_carry[i] = 0
    while first < tile.lines:
        part = part_of(tile, first)
        load_coefficients(job, task, &part, table, True, coefficients)
        for line in range(part.lines):
            request_line(&ahead, sizeof(real))
            for i in range(LANES):
                at = line * LANES + i
                mass[i] += coefficients[at]
                spread[i] += times(coefficients[at], origin[i] - logits[at])
            if (first + line) % RUN_LINES == RUN_LINES - 1:
                add_line(&mass_total[0], &mass_carry[0], &mass[0])
                add_line(&spread_total[0], &spread_carry[0], &spread[0])
        first, logits = first + part.lines, logits + part.lines * LANES
    for i in range(LANES):
        mass[i] += settle(mass_total[i], mass_carry[i])
        spread[i] += settle(spread_total[i], spread_carry[i])
    sums_to_rows(tile, &mass[0], table + MASS)
    sums_to_rows(tile, &spread[0], table + SPREAD)


cdef void measure_labels(
    const Job* job, const Tile* tile, const real* logits, const int64_t* labels, real* table
) noexcept nogil:
    """Add each row's label to its mass and spread."""
    cdef real[LANES] picked
    cdef real mass
    cdef index r
    pick_labels(tile, labels, logits, &picked[0])
    for r in range(tile.rows):
        mass = label_coefficient(job, table + r)
        mass = mass if has_class(tile, labels[r]) else <real>0
        table[MASS + r] += mass
        table[SPREAD + r] += times(mass, origin_for(table[PEAK + r]) - picked[r])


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


cdef void find_pulls(const Job* job, const Tile* tile, real* table) noexcept nogil:
    cdef real twice_z_loss = <real>(2 * objective_of(job).z_loss)
    cdef index r
    for r in range(tile.rows):
        table[PULL + r] = table[MASS + r]
    for r in range(tile.rows if twice_z_loss != 0 else 0):
        table[PULL + r] += twice_z_loss * log_sum_exp(table + r)


cdef void find_curvatures(
    const Job* job, const Tile* part, const real* exps, const real* table, Unaliased into
) noexcept nogil:
    """The Hessian's diagonal, times the total."""
    cdef real twice_z_loss = <real>(2 * objective_of(job).z_loss), e, others
    cdef real[LANES] pull, excess, inverse
    cdef index line, i
    to_lanes(part, table + PULL, &pull[0])
    to_lanes(part, table + EXCESS, &excess[0])
    for i in range(LANES):
        inverse[i] = <real>1 / (<real>1 + excess[i])
    for line in range(part.lines):
        for i in range(LANES):
            e = exps[line * LANES + i]
            others = (<real>1 - e) + excess[i]
            (<real*>into)[line * LANES + i] = e * inverse[i] * (pull[i] * others + twice_z_loss * e)


cdef void subtract_coefficients(
    const Job* job,
    const Tile* part,
    const int64_t* labels,
    const real* soft,
    const real* table,
    Unaliased exps,
) noexcept nogil:
    """Turn the exponentials into the gradient, times the total."""
    cdef real[LANES] pull, excess, own, lines
    cdef real c
    cdef index at, i
    cdef int line
    to_lanes(part, table + PULL, &pull[0])
    to_lanes(part, table + EXCESS, &excess[0])
    to_lanes(part, table + LABEL_WEIGHT, &own[0])
    find_lines(part, labels, &lines[0])
    for i in range(LANES):
        own[i] = times(<real>(1 - objective_of(job).smoothing), own[i])
    for line in range(<int>part.lines):
        for i in range(LANES):
            at = <index>line * LANES + i
            c = own[i]
            c = soft[at] + (c if lines[i] == line else <real>0)
            (<real*>exps)[at] = (pull[i] * (<real*>exps)[at] - c) - c * excess[i]


cdef void write_derivatives(
    const Job* job, Task* task, const Tile* tile, const int64_t* labels, real* table, bint measured
) noexcept nogil:
    """The general case. `measured` tells whether scratch still has the last coefficients."""
    cdef real* exps = scratch_tile(job, task, LOGITS, table)
    cdef real* soft = scratch_coefficients(task, table)
    cdef real[BLOCK] hessians
    cdef index first = 0
    cdef Tile part
    find_pulls(job, tile, table)
    find_factors(tile, False, table)
    while first < tile.lines:
        part = part_of(tile, first)
        if not (measured and has_soft_targets(job) and part.lines == tile.lines):
            load_coefficients(job, task, &part, table, False, soft)
        if job.wants & WANTS_HESSIAN:
            find_curvatures(job, &part, exps, table, &hessians[0])
        subtract_coefficients(job, &part, labels, soft, table, exps)
        if objective_of(job).softcap != 0:
            chain_through_cap(job, task, first * LANES, part.lines * LANES, exps, &hessians[0])
        store_scaled(operand_in(job, GRAD), &part, exps, table + ROW_FACTOR)
        if job.wants & WANTS_HESSIAN:
            store_scaled(operand_in(job, HESSIAN), &part, &hessians[0], table + ROW_FACTOR)
        first, exps = first + part.lines, exps + part.lines * LANES
