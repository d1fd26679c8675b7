# The mathematics of softmax cross-entropy, a tile at a time.
#
# Class j has a coefficient c[j]: its smoothed target probability times its weight. With
# mass = sum(c) and spread = sum(c * (peak - x)),
#
#     loss    = mass * log1p(excess) + spread
#     grad[j] = ((mass * e[j] - c[j]) - c[j] * excess) / (1 + excess)
#
# A plain class id has one coefficient that is not 0, and needs no tile of them.

# With neither ids nor dense targets, the "gradient" is the softmax itself.
ctypedef struct Targets:
    bint are_ids
    bint are_dense  # probabilities, or smoothed ids
    double smoothing


cdef inline void weigh_coefficients(
    const Job* job, const Targets* targets, const Tile* part, real* coefficients
) noexcept nogil:
    """Turn the probabilities in `coefficients` (zeros for ids) into smoothed, weighted ones."""
    cdef real[BLOCK] weights
    cdef real kept = <real>(1 - targets.smoothing), shared = <real>(targets.smoothing / job.classes)
    cdef index i, used = part.lines * LANES if part.across else part.classes
    if shared != 0:
        for i in range(used):
            coefficients[i] = coefficients[i] * kept + shared
    if has(job, WEIGHT):
        load_tile(operand_in(job, WEIGHT), part, &weights[0], <real>0)
        for i in range(used):
            coefficients[i] = times(coefficients[i], weights[i])


cdef void load_probabilities(
    const Job* job, Task* task, const Tile* part, const real* table, real* into
) noexcept nogil:
    cdef const Operand* target = operand_in(job, TARGET)
    cdef real[LANES] weights
    cdef index line, lane, row, label
    load_tile(target, part, into, <real>0)
    if not any_outside(target.walk, into, part.lines * LANES):
        return
    to_lanes(part, table + ROW_WEIGHT, &weights[0])
    for line in range(part.lines):
        lane = poison_outside(target.walk, into, &weights[0], LANES, into)
        if lane >= 0:
            row = lane if part.across else 0
            label = line if part.across else line * LANES + lane
            report(task, TARGET, (part.row + row) * job.classes + part.first_class + label)
        into += LANES


cdef void load_coefficients(
    const Job* job,
    Task* task,
    const Targets* targets,
    const Tile* tile,
    const int64_t* labels,
    const real* table,
    real* coefficients,
) noexcept nogil:
    cdef real kept = <real>(1 - targets.smoothing)
    cdef real[LANES] hard
    cdef index first = 0, r
    cdef Tile part
    while first < tile.lines:
        part = part_of(tile, first)
        if targets.are_ids:
            fill(coefficients + first * LANES, part.lines * LANES, <real>0)
        else:
            load_probabilities(job, task, &part, table, coefficients + first * LANES)
        weigh_coefficients(job, targets, &part, coefficients + first * LANES)
        first += part.lines
    if targets.are_ids:
        for r in range(LANES if tile.across else 1):
            hard[r] = -times(kept, table[LABEL_WEIGHT + r])
        subtract_at_labels(tile, labels, coefficients, <real>0, &hard[0])


cdef void measure_dense(
    const Tile* tile, const real* logits, const real* coefficients, real* table
) noexcept nogil:
    """Find each row's mass and spread."""
    cdef real[LANES] peak, mass, mass_total, mass_carry, spread, spread_total, spread_carry
    cdef index line, i, at
    to_lanes(tile, table + PEAK, &peak[0])
    for i in range(LANES):
        mass[i] = mass_total[i] = mass_carry[i] = 0
        spread[i] = spread_total[i] = spread_carry[i] = 0
    for line in range(tile.lines):
        for i in range(LANES):
            at = line * LANES + i
            mass[i] += coefficients[at]
            spread[i] += times(coefficients[at], gap_below(peak[i], logits[at]))
        if line % RUN_LINES == RUN_LINES - 1:
            add_line(&mass_total[0], &mass_carry[0], &mass[0])
            add_line(&spread_total[0], &spread_carry[0], &spread[0])
    for i in range(LANES):
        mass[i] += settle(mass_total[i], mass_carry[i])
        spread[i] += settle(spread_total[i], spread_carry[i])
    sums_to_rows(tile, &mass[0], table + MASS)
    sums_to_rows(tile, &spread[0], table + SPREAD)


cdef void measure_labels(
    const Tile* tile, const real* logits, const int64_t* labels, real* table
) noexcept nogil:
    """Find each row's mass and spread, when only its label has a coefficient."""
    cdef real[LANES] picked
    cdef real mass
    cdef index r
    pick_labels(tile, labels, logits, &picked[0])
    for r in range(tile.rows):
        mass = table[LABEL_WEIGHT + r]
        mass = mass if has_class(tile, labels[r]) else <real>0
        table[MASS + r] = mass
        table[SPREAD + r] = times(mass, gap_below(table[PEAK + r], picked[r]))


cdef void find_losses(real* table) noexcept nogil:
    cdef real excess, loss
    cdef index r
    for r in range(LANES):
        excess = defined_excess(table[PEAK + r], table[EXCESS + r])
        loss = table[MASS + r] * log1p_finite(excess) + table[SPREAD + r]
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


cdef void subtract_dense(
    const Tile* tile, real* exps, const real* coefficients, const real* table
) noexcept nogil:
    cdef real[LANES] mass, excess
    cdef index line, i, at
    to_lanes(tile, table + MASS, &mass[0])
    to_lanes(tile, table + EXCESS, &excess[0])
    for line in range(tile.lines):
        for i in range(LANES):
            at = line * LANES + i
            exps[at] = (mass[i] * exps[at] - coefficients[at]) - coefficients[at] * excess[i]
