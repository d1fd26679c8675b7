# The passes over one tile that each goal takes: first to measure it, and then to write.


cdef void read_rows(
    const Job* job, Task* task, index start, index count, real* table, int64_t* labels
) noexcept nogil:
    fill(table, TABLE_SIZE, <real>0)
    read_row_weights(job, start, count, table)
    if has_ids(job):
        read_labels(job, task, start, count, table, labels)
        read_label_weights(job, start, count, labels, table)
        spoil_bad_rows(count, labels, table)
    else:
        fill(labels, LANES, <int64_t>NO_LABEL)


cdef inline bint is_masked(const Tile* tile, const real* table) noexcept nogil:
    """Whether the tile need not be read at all."""
    return not tile.across and table[ROW_WEIGHT] == 0


cdef inline bint writes_from_exponentials(const Job* job) noexcept nogil:
    return job.wants & WANTS_GRAD and objective_of(job).goal != LOG_SOFTMAX


cdef inline real* read_tile(
    const Job* job, Task* task, const Tile* tile, real* peaks
) noexcept nogil:
    cdef real* logits = scratch_tile(job, task, LOGITS, peaks)
    load_logits(job, tile, logits, peaks)
    if objective_of(job).softcap != 0:
        cap_logits(job, task, tile, peaks)
    return logits


cdef void measure_tile(
    const Job* job,
    Task* task,
    const Tile* tile,
    const int64_t* labels,
    real* table,
    const Lookahead* ahead,
    bint will_write,
) noexcept nogil:
    """Fill in the statistics of the tile's rows, and leave in scratch what write_tile needs."""
    if is_masked(tile, table):
        return
    cdef real* logits = read_tile(job, task, tile, table + PEAK)
    shift_infinite_rows(tile, logits, table + PEAK)
    if has_soft_targets(job):
        measure_soft_targets(job, task, tile, logits, table, ahead[2])
    if has_ids(job):
        measure_labels(job, tile, logits, labels, table)
    find_excesses(tile, logits, table, ahead, will_write and writes_from_exponentials(job))


cdef void reread_tile(
    const Job* job, Task* task, const Tile* tile, real* table, const Lookahead* ahead
) noexcept nogil:
    """Put in scratch what write_tile needs, for rows whose statistics are known."""
    if is_masked(tile, table):
        return
    cdef real* logits = read_tile(job, task, tile, table + ROW_LOSS)  # its own peaks go unused
    shift_infinite_rows(tile, logits, table + PEAK)
    if writes_from_exponentials(job):
        exponentiate(tile, logits, table, ahead)


cdef inline bint is_plain(const Job* job) noexcept nogil:
    cdef const Objective* objective = objective_of(job)
    if has_soft_targets(job) or job.wants & WANTS_HESSIAN:
        return False
    return objective.z_loss == 0 and objective.softcap == 0


cdef void write_tile(
    const Job* job, Task* task, const Tile* tile, const int64_t* labels, real* table, bint measured
) noexcept nogil:
    cdef real* values = scratch_tile(job, task, LOGITS, table)
    if is_masked(tile, table):
        clear_tile(operand_in(job, GRAD), tile)
        if job.wants & WANTS_HESSIAN:
            clear_tile(operand_in(job, HESSIAN), tile)
    elif objective_of(job).goal == LOG_SOFTMAX:
        subtract_log_totals(tile, values, table)
        store_scaled(operand_in(job, GRAD), tile, values, table + ROW_WEIGHT)
    elif is_plain(job):
        if has_ids(job):
            subtract_at_labels(tile, labels, values, <real>1, table + EXCESS)
        find_factors(tile, has_ids(job), table)
        store_scaled(operand_in(job, GRAD), tile, values, table + ROW_FACTOR)
    else:
        write_derivatives(job, task, tile, labels, table, measured)


cdef void find_values(const Job* job, real* table) noexcept nogil:
    cdef index r
    if objective_of(job).goal != LOGSUMEXP:
        find_losses(job, table)
        return
    for r in range(LANES):
        table[ROW_LOSS + r] = log_sum_exp(table + r)
