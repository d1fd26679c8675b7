# Cross-entropy's gradient by its target probabilities: (1 - smoothing) * weight[j] * -log(p[j]).
#
# -log(p[j]) is the logit's gap below the peak plus the log of the total. Neither is negative, so
# nothing cancels, and the gap is kept since its exponential may underflow.


cdef void find_gaps(
    const Job* job, Task* task, const Tile* tile, const simd* logits, const simd* table
) noexcept nogil:
    cdef simd* gaps = scratch_tile(job, task, GAPS, table)
    cdef Strips strips = strips_of(tile, table)
    cdef index strip, k, at
    for strip in range(strips.count):
        for k in range(strips.length):
            at = strip * strips.pitch + k * strips.step
            gaps[at] = origins_of(tile, table, strip) - logits[at]


cdef void write_target_grad(
    const Job* job, Task* task, const Tile* tile, simd* table
) noexcept nogil:
    """This comes last, since it overwrites the coefficients with their derivatives."""
    cdef const simd* gaps = scratch_tile(job, task, GAPS, table)
    cdef simd* grads = scratch_tile(job, task, COEFFICIENT_TILE, table)
    cdef simd[LANES] log_totals
    cdef simd log_total, kept = like(table[0], 1 - objective_of(job).smoothing)
    cdef Strips strips = strips_of(tile, table)
    cdef index strip, k, at
    fill(lanes_of(grads), size_of(tile), first_lane(kept))
    if has(job, WEIGHT):
        weigh_classes(job, tile, lanes_of(grads))
    for k in range(table_registers(tile, table)):
        log_total = log1p_finite(defined_other_exps(table + k))
        # A bad target has made the sum NaN.
        log_totals[k] = nan_if_nan(column(table, COEF_SUM)[k], log_total)
        column(table, ROW_FACTOR)[k] = scale_of(table + k)
    for strip in range(strips.count):
        log_total = of_strip(tile, &log_totals[0], strip)
        for k in range(strips.length):
            at = strip * strips.pitch + k * strips.step
            grads[at] = simd_times(grads[at], gaps[at] + log_total)
    store_derivatives(operand_in(job, TARGET_GRAD), tile, lanes_of(grads), lanes_of(table))
