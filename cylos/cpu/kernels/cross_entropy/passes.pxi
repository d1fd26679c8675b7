# The passes over one tile that each goal takes: first to measure it, and then to write.


cdef void read_rows(
    const Job* job, Task* task, index start, index count, real* table, int64_t* ids, bint is_first
) noexcept nogil:
    read_row_weights(job, start, count, table, is_first)
    if has_ids(job):
        read_labels(job, task, start, count, table, ids, True)
        read_label_weights(job, start, count, ids, table)
    elif is_first:
        fill(ids, LANES, <int64_t>NO_LABEL)


cdef inline bint is_masked(const Tile* tile, const simd* table) noexcept nogil:
    """Whether the tile need not be read at all."""
    return tile.rows == 1 and lanes_of(table)[ROW_WEIGHT] == 0


cdef inline bint writes_from_exponentials(const Job* job) noexcept nogil:
    return has(job, INPUT_GRAD) or objective_of(job).goal == SOFTMAX and has_output(job)


cdef inline simd* read_tile(
    const Job* job, Task* task, const Tile* tile, simd* table, simd* peaks, bint is_loaded
) noexcept nogil:
    cdef simd* logits = scratch_tile(job, task, LOGITS, table)
    if has_coefficients(job) and not tiles_share_coefficients(job):
        load_coefficients(job, task, tile, lanes_of(table))
    if not is_loaded:
        load_logits(operand_in(job, INPUT), tile, lanes_of(logits), lanes_of(peaks))
    if objective_of(job).softcap != 0:
        cap_logits(job, task, tile, peaks)
    shift_infinite_rows(tile, logits, table)
    return logits


cdef void measure_tile(
    const Job* job,
    Task* task,
    const Tile* tile,
    const int64_t* labels,
    simd* table,
    Traffic* traffic,
    bint is_loaded,
    bint will_write,
) noexcept nogil:
    """Fill in the statistics of the tile's rows, and leave in scratch what write_tile needs."""
    if is_masked(tile, table):
        return
    cdef simd* logits = read_tile(job, task, tile, table, column(table, PEAK), is_loaded)
    cdef const simd* coefficients = scratch_tile(job, task, COEFFICIENT_TILE, table)
    if will_write and has(job, TARGET_GRAD):
        find_gaps(job, task, tile, logits, table)
    if has_soft_targets(job):
        measure_soft_targets(tile, logits, coefficients, table)
    if has_ids(job):
        measure_labels(job, tile, logits, labels, table)
    cdef Use use = STORED if is_plain(job) else SUMMED_WITH_TIES
    if will_write and writes_from_exponentials(job) and not is_plain(job):
        use = STORED_WITH_TIES
    exponentiate(tile, logits, table, traffic, use, column(table, OTHER_EXPS))


cdef void reread_tile(
    const Job* job,
    Task* task,
    const Tile* tile,
    const int64_t* labels,
    simd* table,
    Traffic* traffic,
) noexcept nogil:
    """Put in scratch what write_tile needs, for rows whose statistics are known."""
    cdef simd[LANES] unused
    if is_masked(tile, table):
        return
    cdef simd* logits = read_tile(job, task, tile, table, &unused[0], False)
    if has(job, TARGET_GRAD):
        find_gaps(job, task, tile, logits, table)
    if has_ids(job) and is_plain(job):
        pick_labels(tile, labels, logits, table, True)
    if writes_from_exponentials(job):
        exponentiate(tile, logits, table, traffic, STORED, &unused[0])


cdef void write_tile(
    const Job* job,
    Task* task,
    const Tile* tile,
    const int64_t* labels,
    simd* table,
    Exchange* exchange,
) noexcept nogil:
    cdef simd* values = scratch_tile(job, task, LOGITS, table)
    cdef Finish finish
    if is_masked(tile, table):
        clear_tile(output_of(job), tile)
        if has(job, HESSIAN):
            clear_tile(operand_in(job, HESSIAN), tile)
        if has(job, INPUT_GRAD) and has(job, TARGET_GRAD):
            clear_tile(operand_in(job, TARGET_GRAD), tile)
        return
    if objective_of(job).goal == LOG_SOFTMAX:
        finish = finish_log_probabilities(tile, table)
    elif is_plain(job):
        if has_ids(job):
            find_shortfalls(tile, table)
            subtract_at_labels(tile, labels, values, table)
        find_factors(tile, has_ids(job), table)
        undo_upscaling(tile, values, column(table, ROW_FACTOR))
        finish = finish_derivatives(tile, lanes_of(values), lanes_of(table))
    elif has(job, INPUT_GRAD):
        find_derivatives(job, task, tile, labels, table)
        finish = finish_derivatives(tile, lanes_of(values), lanes_of(table))
    if has(job, INPUT_GRAD) or has(job, RESULT):
        if exchange.output != NULL:
            start_storing(exchange, tile.row, finish, lanes_of(values))
        else:
            store_tile(output_of(job), tile, finish, lanes_of(values))
    if has(job, TARGET_GRAD):
        write_target_grad(job, task, tile, table)


cdef void find_values(const Job* job, index rows, simd* table) noexcept nogil:
    cdef index k
    for k in range(registers_for(rows, lanes_of(table))):
        if objective_of(job).goal == LOGSUMEXP:
            column(table, ROW_VALUE)[k] = log_sum_exp(table + k)
        else:
            column(table, ROW_VALUE)[k] = loss_of(job, table + k)
