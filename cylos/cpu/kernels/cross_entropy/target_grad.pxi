# Cross-entropy's gradient by its target probabilities: (1 - smoothing) * weight[j] * -log(p[j]).
#
# -log(p[j]) is the logit's gap below the peak plus the log of the total. Neither is negative, so
# nothing cancels, and the gap is kept since its exponential may underflow.


cdef void find_gaps(
    const Tile* tile, const real* logits, const real* table, Unaliased gaps
) noexcept nogil:
    cdef real[LANES] origin
    cdef index run, _vector, i, at = 0
    for run in range(runs_in(tile)):
        origins_to_lanes(tile, table + PEAK + run, &origin[0])
        for _vector in range(tile.vectors):
            for i in range(LANES):
                (<real*>gaps)[at + i] = origin[i] - logits[at + i]
            at += LANES


cdef void write_target_grad(
    const Job* job, Task* task, const Tile* tile, real* table
) noexcept nogil:
    """This comes last, since it overwrites the coefficients with their derivatives."""
    cdef const real* gaps = scratch_tile(job, task, GAPS, table)
    cdef real* grads = scratch_tile(job, task, COEFFICIENT_TILE, table)
    cdef real[LANES] log_totals, log_total
    cdef index run, _vector, i, at = 0
    fill(grads, size_of(tile), <real>(1 - objective_of(job).smoothing))
    if has(job, WEIGHT):
        weigh_classes(job, tile, grads)
    fill(&log_totals[0], LANES, <real>0)
    for i in range(tile.rows):
        log_totals[i] = log1p_finite(defined_other_exps(table + i))
        log_totals[i] = nan_if_nan(table[COEF_SUM + i], log_totals[i])  # as a bad target makes it
        table[ROW_FACTOR + i] = times(table[ROW_WEIGHT + i], table[ROW_SCALE + i])
    for run in range(runs_in(tile)):
        to_lanes(tile, &log_totals[run], &log_total[0])
        for _vector in range(tile.vectors):
            for i in range(LANES):
                grads[at + i] = times(grads[at + i], gaps[at + i] + log_total[i])
            at += LANES
    store_derivatives(operand_in(job, TARGET_GRAD), tile, grads, table)
