# The driver of cross-entropy and softmax: the order in which tiles are measured and written.
#
# A row that fits one tile is read once, and its gradient is written while it is still in
# cache. segments.pxi has the rounds that split rows take.


cdef void run_whole_rows(
    const Job* job, Task* task, index start, index count, const int64_t* labels, real* table
) noexcept nogil:
    cdef const Tiling* tiling = &objective_of(job).tiling
    cdef Lookahead[3] ahead
    cdef Tile tile, following
    cdef index r = 0
    while r < count:
        tile = tile_at(job, tiling, start + r, start + count, 0)
        following = tile_after(job, tiling, &tile)
        ahead[0] = lookahead_at_tile(operand_in(job, INPUT), &following)
        ahead[1] = lookahead_at_tile(output_of(job), &tile)
        ahead[2] = lookahead_at_probabilities(job, &following)
        measure_tile(job, task, &tile, labels + r, table + r, ahead, True)
        if has_output(job):
            write_tile(job, task, &tile, labels + r, table + r)
        r += tile.rows


cdef void run_rows(const Job* job, Task* task, real* table) noexcept nogil:
    cdef int64_t[LANES] labels
    cdef index start = task.start, count, r
    cdef Tile first = tile_at(job, &objective_of(job).tiling, start, task.stop, 0)
    if has_coefficients(job) and tiles_share_coefficients(job):
        load_coefficients(job, task, &first, table)
    while start < task.stop:
        count = min(<index>LANES, task.stop - start)
        read_rows(job, task, start, count, table, labels)
        if objective_of(job).tiling.segments > 1:
            for r in range(count):
                merge_segments(job, start + r, table + r)
            save_statistics(job, start, count, objective_of(job).tiling.segments, table)
        elif job.has_results or not has_ids(job):
            run_whole_rows(job, task, start, count, labels, table)
        if has(job, VALUE):
            find_values(job, table)
            deliver(job, task, start, count, table + ROW_VALUE)
        start += count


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
    cdef Schedule rows = schedule_items(job, rows_task, rows_per_task(&setup.tiling))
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
