# The driver of cross-entropy and softmax: the order in which tiles are measured and written.
#
# A row that fits one tile is read once, and its gradient is written while it is still in
# cache. segments.pxi has the rounds that split rows take.

cdef enum:
    EXCHANGE_LEAD = 32  # vectors, by which its prefetches run ahead
    # A task's first row comes in, and its last goes out, with no loop to hide behind. So tasks
    # are made up to this many times longer, while that leaves enough of them for many threads.
    MOST_LENGTHENING = 8
    ENOUGH_TASKS = 32


cdef inline bint has_long_rows(const Job* job) noexcept nogil:
    cdef const Tiling* tiling = &objective_of(job).tiling
    return job.classes >= EXCHANGED_ROW and tiling.rows == tiling.segments == 1


cdef inline Exchange exchange_for(const Job* job, const real* like) noexcept nogil:
    cdef Exchange exchange = no_exchange()
    exchange.classes = job.classes
    if has_long_rows(job) and can_exchange(operand_in(job, INPUT), like):
        exchange.input = operand_in(job, INPUT)
    if has_long_rows(job) and has_output(job) and can_exchange(output_of(job), like):
        exchange.output = output_of(job)
    return exchange


cdef inline void look_past(const Job* job, const Tile* tile, Traffic* traffic) noexcept nogil:
    cdef Tile following = tile_after(job, &objective_of(job).tiling, tile)
    cdef Lookahead* ahead = traffic.ahead
    ahead[0] = lookahead_at_tile(operand_in(job, INPUT), &following)
    ahead[1] = lookahead_at_tile(output_of(job), tile)
    ahead[2] = lookahead_at_probabilities(job, &following)
    if traffic.exchange.into.runs:
        ahead[0].address += EXCHANGE_LEAD * ahead[0].pitch
    if traffic.exchange.out.runs and ahead[1].pitch:
        ahead[1].address = <uintptr_t>traffic.exchange.out.array + EXCHANGE_LEAD * ahead[1].pitch


cdef void run_whole_rows(
    const Job* job,
    Task* task,
    index start,
    index count,
    const int64_t* labels,
    simd* table,
    Traffic* traffic,
) noexcept nogil:
    cdef Exchange* exchange = &traffic.exchange
    cdef Tile tile
    cdef bint is_loaded, is_next_read
    cdef index stop = start + count
    while start < stop:
        tile = tile_at(job, &objective_of(job).tiling, start, stop, 0)
        start += tile.rows
        is_loaded, exchange.into = exchange.into.array != NULL, Transfer(NULL, NULL, 0)
        if is_loaded:
            lanes_of(table)[PEAK] = exchange.peak
        is_next_read = not is_masked(&tile, column(table, 1)) if start < stop else start < task.stop
        if exchange.input != NULL and is_next_read and not is_masked(&tile, table):
            start_loading(exchange, start, lanes_of(scratch_tile(job, task, SPARE, table)))
        look_past(job, &tile, traffic)
        measure_tile(job, task, &tile, labels, table, traffic, is_loaded, True)
        if has_output(job):
            write_tile(job, task, &tile, labels, table, exchange)
        task.has_swapped_tiles ^= has_long_rows(job) and not is_masked(&tile, table)
        labels, table = labels + tile.rows, column(table, tile.rows)


cdef void run_rows(const Job* job, Task* task, real* table) noexcept nogil:
    cdef int64_t[LANES] labels
    cdef index start = task.start, count, r
    cdef Tile first = tile_at(job, &objective_of(job).tiling, start, task.stop, 0)
    cdef Traffic traffic
    traffic.exchange = exchange_for(job, table)
    if has_coefficients(job) and tiles_share_coefficients(job):
        load_coefficients(job, task, &first, table)
    while start < task.stop:
        count = min(<index>LANES, task.stop - start)
        read_rows(job, task, start, count, table, labels, start == task.start)
        if objective_of(job).tiling.segments > 1:
            for r in range(count):
                merge_segments(job, start + r, table + r)
            save_statistics(job, start, count, objective_of(job).tiling.segments, table)
        elif job.has_results or not has_ids(job):
            run_whole_rows(job, task, start, count, labels, registers(table), &traffic)
        if has(job, VALUE):
            find_values(job, count, registers(table))
            deliver(job, task, start, count, table + ROW_VALUE)
        start += count
    finish_storing(&traffic.exchange, registers(table))


cdef void rows_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        run_rows(job, task, <double*>task.scratch)
    else:
        run_rows(job, task, <float*>task.scratch)


cdef int run_over_classes(Job* job, Goal goal) except -1 nogil:
    cdef const double* options = job.options
    cdef Objective setup = Objective(
        goal, options[LABEL_SMOOTHING], options[Z_LOSS], options[SOFTCAP], choose_tiling(job), NULL
    )
    job.shared = &setup
    cdef size_t scratch_size = class_scratch_size(job)
    cdef index grain = rows_per_task(&setup.tiling)
    cdef index tasks = job.groups * job.group_size // grain
    if has_long_rows(job):
        grain *= max(1, min(<index>MOST_LENGTHENING, tasks // ENOUGH_TASKS))
    cdef Schedule rows = schedule_items(job, rows_task, grain)
    if setup.tiling.segments == 1:
        return run_schedule(job, rows, scratch_size)

    # One allocation serves every round, so that none fails after `out` has been written to.
    cdef index tiles = tile_count(job, &setup.tiling)
    cdef Schedule measuring = schedule_numbered(measure_segment_task, tiles)
    cdef Schedule writing = schedule_numbered(differentiate_segment_task, tiles)
    cdef index segments = job.groups * job.group_size * (setup.tiling.segments + 1)
    cdef size_t statistics_size = segments * STATISTICS * real_size(job)
    cdef size_t room = max(
        workspace_size(job, measuring, scratch_size), workspace_size(job, rows, scratch_size)
    )
    setup.segment_statistics = allocate(statistics_size + room)
    cdef void* workspace = <char*>setup.segment_statistics + statistics_size
    try:
        run_in(workspace, job, measuring, scratch_size)
        run_in(workspace, job, rows, scratch_size)
        if has_output(job):
            run_in(workspace, job, writing, scratch_size)
    finally:
        PyMem_RawFree(setup.segment_statistics)
    return 0


cdef int run_cross_entropy_of_ids(Job* job) except -1 nogil:
    return run_over_classes(job, ENTROPY_OF_IDS)


cdef int run_cross_entropy_of_probabilities(Job* job) except -1 nogil:
    return run_over_classes(job, ENTROPY_OF_PROBABILITIES)


cdef int run_softmax(Job* job) except -1 nogil:
    return run_over_classes(job, SOFTMAX)


cdef int run_log_softmax(Job* job) except -1 nogil:
    return run_over_classes(job, LOG_SOFTMAX)


cdef int run_logsumexp(Job* job) except -1 nogil:
    return run_over_classes(job, LOGSUMEXP)
