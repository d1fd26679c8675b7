# The passes over one tile that each goal takes: first to measure it, and then to write.


cdef void read_rows(
    const Job* job, Task* task, index start, index count, real* table, int64_t* labels
) noexcept nogil:
    fill(table, TABLE_SIZE, <real>0)
    read_row_weights(job, start, count, table)
    if has_ids(job):
        read_labels(job, task, start, count, table, labels, True)
        read_label_weights(job, start, count, labels, table)
    else:
        fill(labels, LANES, <int64_t>NO_LABEL)


cdef inline bint is_masked(const Tile* tile, const real* table) noexcept nogil:
    """Whether the tile need not be read at all."""
    return tile.rows == 1 and table[ROW_WEIGHT] == 0


cdef inline bint writes_from_exponentials(const Job* job) noexcept nogil:
    return has(job, INPUT_GRAD) or objective_of(job).goal == SOFTMAX and has_output(job)


cdef inline real* read_tile(
    const Job* job, Task* task, const Tile* tile, const real* table, real* peaks
) noexcept nogil:
    cdef real* logits = scratch_tile(job, task, LOGITS, peaks)
    if has_coefficients(job) and not tiles_share_coefficients(job):
        load_coefficients(job, task, tile, table)
    load_logits(operand_in(job, INPUT), tile, logits, peaks)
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
    cdef real* logits = read_tile(job, task, tile, table, table + PEAK)
    cdef const real* coefficients
    shift_infinite_rows(tile, logits, table + PEAK)
    if will_write and has(job, TARGET_GRAD):
        find_gaps(tile, logits, table, scratch_tile(job, task, GAPS, table))
    if has_soft_targets(job):
        coefficients = scratch_tile(job, task, COEFFICIENT_TILE, table)
        measure_soft_targets(tile, logits, coefficients, table, ahead[2])
    if has_ids(job):
        measure_labels(job, tile, logits, labels, table, is_plain(job))
    cdef bint stores = will_write and writes_from_exponentials(job)
    exponentiate(tile, logits, table, ahead, not is_plain(job), stores, table + OTHER_EXPS)


cdef void reread_tile(
    const Job* job,
    Task* task,
    const Tile* tile,
    const int64_t* labels,
    real* table,
    const Lookahead* ahead,
) noexcept nogil:
    """Put in scratch what write_tile needs, for rows whose statistics are known."""
    cdef real[LANES] unused
    if is_masked(tile, table):
        return
    cdef real* logits = read_tile(job, task, tile, table, &unused[0])
    shift_infinite_rows(tile, logits, table + PEAK)
    if has(job, TARGET_GRAD):
        find_gaps(tile, logits, table, scratch_tile(job, task, GAPS, table))
    if has_ids(job) and is_plain(job):
        pick_labels(tile, labels, logits, &unused[0], True)
    if writes_from_exponentials(job):
        exponentiate(tile, logits, table, ahead, False, True, &unused[0])


cdef void write_tile(
    const Job* job, Task* task, const Tile* tile, const int64_t* labels, real* table
) noexcept nogil:
    cdef real* values = scratch_tile(job, task, LOGITS, table)
    cdef real[LANES] shortfalls
    if is_masked(tile, table):
        clear_tile(output_of(job), tile)
        if has(job, HESSIAN):
            clear_tile(operand_in(job, HESSIAN), tile)
        if has(job, INPUT_GRAD) and has(job, TARGET_GRAD):
            clear_tile(operand_in(job, TARGET_GRAD), tile)
    elif objective_of(job).goal == LOG_SOFTMAX:
        store_log_probabilities(output_of(job), tile, values, table)
    elif is_plain(job):
        if has_ids(job):
            fill(&shortfalls[0], LANES, <real>0)
            find_shortfalls(tile, table, &shortfalls[0])
            subtract_at_labels(tile, labels, values, &shortfalls[0])
        find_factors(tile, has_ids(job), table)
        undo_upscaling(tile, values, table + ROW_FACTOR)
        store_derivatives(output_of(job), tile, values, table)
    else:
        if has(job, INPUT_GRAD):
            write_derivatives(job, task, tile, labels, table)
        if has(job, TARGET_GRAD):
            write_target_grad(job, task, tile, table)


cdef void find_values(const Job* job, real* table) noexcept nogil:
    cdef index r
    if objective_of(job).goal != LOGSUMEXP:
        find_losses(job, table)
        return
    for r in range(LANES):
        table[ROW_VALUE + r] = log_sum_exp(table + r)
