# (p - q) * G in one pass, for probabilities p, smoothed class ids q, and G in WEIGHT.


cdef void subtract_smoothed_labels(
    const Job* job, const Tile* tile, const int64_t* labels, const real* table, Lookahead ahead
) noexcept nogil:
    cdef real[BLOCK] values, incoming
    cdef real[LANES] zeros
    cdef double alpha = job.options[0]
    cdef real elsewhere = <real>(alpha / (job.classes - 1) if job.classes > 1 else 0)
    cdef index first = 0, line, i
    cdef Tile part
    fill(&zeros[0], LANES, <real>0)
    while first < tile.lines:
        part = part_of(tile, first)
        load_tile(operand_in(job, INPUT), &part, &values[0], <real>0)
        subtract_at_labels(&part, labels, &values[0], <real>(1 - alpha - elsewhere), &zeros[0])
        for line in range(part.lines):
            request_line(&ahead, sizeof(real))
            for i in range(LANES):
                values[line * LANES + i] -= elsewhere
        if has(job, WEIGHT):
            load_tile(operand_in(job, WEIGHT), &part, &incoming[0], <real>0)
            for i in range(part.lines * LANES):
                values[i] *= incoming[i]
        store_scaled(operand_in(job, GRAD), &part, &values[0], table + ROW_FACTOR)
        first += part.lines


cdef void run_backward_rows(const Job* job, Task* task, real* table) noexcept nogil:
    cdef const Tiling* tiling = <const Tiling*>job.shared
    cdef int64_t[LANES] labels
    cdef index start = task.start, count, r
    cdef Tile tile
    fill(table, TABLE_SIZE, <real>0)
    while start < task.stop:
        count = min(<index>LANES, task.stop - start)
        read_row_weights(job, start, count, table)
        read_labels(job, task, start, count, table, labels)
        spoil_bad_rows(count, labels, table)
        for r in range(count):
            table[ROW_FACTOR + r] = times(table[ROW_WEIGHT + r], table[ROW_SCALE + r])
        r = 0
        while r < count and job.wants:
            tile = tile_at(job, tiling, start + r, start + count, 0)
            subtract_smoothed_labels(
                job, &tile, labels + r, table + r, lookahead_past(job, tiling, &tile)
            )
            r += tile.rows
        start += count


cdef void softmax_backward_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        run_backward_rows(job, task, <double*>task.scratch)
    else:
        run_backward_rows(job, task, <float*>task.scratch)


cdef int run_softmax_backward(Job* job) except -1 nogil:
    # Nothing is read twice, so rows need no splitting to stay in cache.
    cdef Tiling tiling = Tiling(choose_tiling(job).across, 1, job.classes)
    cdef Schedule schedule = schedule_items(job, softmax_backward_task, rows_per_task(&tiling))
    job.shared = &tiling
    return run_schedule(job, schedule, TABLE_SIZE * real_size(job))
