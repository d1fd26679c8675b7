# The driver of cross-entropy and softmax: the order in which tiles are measured and written.
#
# A row that fits one tile is read once, and its gradient is written while it is still in
# cache. Split rows take three rounds: measure each segment, merge each row's segments,
# and read the segments again for the gradient.


cdef inline Lookahead lookahead_at_probabilities(const Job* job, const Tile* tile) noexcept nogil:
    if objective_of(job).goal != ENTROPY_OF_PROBABILITIES:
        return no_lookahead(job)
    return lookahead_at_tile(operand_in(job, TARGET), tile)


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
        ahead[1] = lookahead_at_tile(operand_in(job, GRAD), &tile)
        ahead[2] = lookahead_at_probabilities(job, &following)
        measure_tile(job, task, &tile, labels + r, table + r, ahead, True)
        if job.wants & WANTS_GRAD:
            write_tile(job, task, &tile, labels + r, table + r, True)
        r += tile.rows


cdef inline real* statistics_of(const Job* job, index row, index segment, real* _) noexcept nogil:
    cdef index place = row * objective_of(job).tiling.segments + segment
    return <real*>objective_of(job).segment_statistics + place * STATISTICS


cdef void save_statistics(
    const Job* job, index start, index count, index segment, real* table
) noexcept nogil:
    cdef index r, k
    for r in range(count):
        for k in range(STATISTICS):
            statistics_of(job, start + r, segment, table)[k] = table[PEAK + k * LANES + r]


cdef void merge_segments(const Job* job, index row, real* table) noexcept nogil:
    """Put the statistics of a whole row in the table's first place."""
    cdef index segments = objective_of(job).tiling.segments, s, top = 0
    cdef const real* all = statistics_of(job, row, 0, table)
    cdef Sum excess = Sum(0, 0), mass = Sum(0, 0), spread = Sum(0, 0)
    cdef real peak, part_peak, part_excess, part_mass, part_spread, gap
    for s in range(segments):
        top = s if all[s * STATISTICS] > all[top * STATISTICS] else top
    peak = all[top * STATISTICS]
    for s in range(segments):
        part_peak, part_excess, part_mass, part_spread = all[0], all[1], all[2], all[3]
        gap = gap_below(peak, part_peak)
        add(&excess, part_excess if s == top else (1 + part_excess) * exp_nonpositive(-gap))
        add(&mass, part_mass)
        add(&spread, part_spread + times(part_mass, gap))
        all += STATISTICS
    table[PEAK], table[EXCESS] = peak, <real>total_of(&excess)
    table[MASS], table[SPREAD] = <real>total_of(&mass), <real>total_of(&spread)


cdef void run_rows(const Job* job, Task* task, real* table) noexcept nogil:
    cdef int64_t[LANES] labels
    cdef index start = task.start, count, r
    while start < task.stop:
        count = min(<index>LANES, task.stop - start)
        read_rows(job, task, start, count, table, labels)
        if objective_of(job).tiling.segments > 1:
            for r in range(count):
                merge_segments(job, start + r, table + r)
            save_statistics(job, start, count, 0, table)
        elif job.wants or not has_ids(job):
            run_whole_rows(job, task, start, count, labels, table)
        if job.wants & WANTS_VALUE:
            find_values(job, table)
            deliver(job, task, start, count, table + ROW_LOSS)
        start += count


cdef void measure_segment(const Job* job, Task* task, real* table) noexcept nogil:
    cdef const Tiling* tiling = &objective_of(job).tiling
    cdef Tile tile = numbered_tile(job, tiling, task.start)
    cdef Tile following = numbered_tile(job, tiling, task.start + 1)
    cdef int64_t[LANES] labels
    cdef Lookahead[3] ahead
    ahead[0], ahead[1] = lookahead_at_tile(operand_in(job, INPUT), &following), no_lookahead(table)
    ahead[2] = lookahead_at_probabilities(job, &following)
    read_rows(job, task, tile.row, tile.rows, table, labels)
    measure_tile(job, task, &tile, labels, table, ahead, False)
    save_statistics(job, tile.row, tile.rows, task.start % tiling.segments, table)


cdef void differentiate_segment(const Job* job, Task* task, real* table) noexcept nogil:
    cdef Tile tile = numbered_tile(job, &objective_of(job).tiling, task.start)
    cdef Tile following = numbered_tile(job, &objective_of(job).tiling, task.start + 1)
    cdef int64_t[LANES] labels
    cdef Lookahead[2] ahead
    cdef index r, k
    ahead[0] = lookahead_at_tile(operand_in(job, INPUT), &following)
    ahead[1] = lookahead_at_tile(operand_in(job, GRAD), &tile)
    read_rows(job, task, tile.row, tile.rows, table, labels)
    for r in range(tile.rows):
        for k in range(STATISTICS):
            table[PEAK + k * LANES + r] = statistics_of(job, tile.row + r, 0, table)[k]
    reread_tile(job, task, &tile, table, ahead)
    write_tile(job, task, &tile, labels, table, False)


cdef void rows_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        run_rows(job, task, <double*>task.scratch)
    else:
        run_rows(job, task, <float*>task.scratch)


cdef void measure_segment_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        measure_segment(job, task, <double*>task.scratch)
    else:
        measure_segment(job, task, <float*>task.scratch)


cdef void differentiate_segment_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        differentiate_segment(job, task, <double*>task.scratch)
    else:
        differentiate_segment(job, task, <float*>task.scratch)


cdef int run_over_classes(Job* job, Goal goal) except -1 nogil:
    cdef const double* options = job.options
    cdef Objective setup = Objective(
        goal, options[0], options[1], options[2], choose_tiling(job), NULL
    )
    job.shared = &setup
    cdef size_t scratch_size = class_scratch_size(job)
    cdef Schedule rows = schedule_items(job, rows_task, rows_per_task(&setup.tiling))
    if setup.tiling.segments == 1:
        return run_schedule(job, rows, scratch_size)

    cdef index tiles = tile_count(job, &setup.tiling)
    cdef index segments = job.groups * job.group_size * setup.tiling.segments
    setup.segment_statistics = allocate(segments * STATISTICS * real_size(job))
    try:
        run_schedule(job, schedule_numbered(measure_segment_task, tiles), scratch_size)
        run_schedule(job, rows, scratch_size)
        if job.wants & WANTS_GRAD:
            run_schedule(job, schedule_numbered(differentiate_segment_task, tiles), scratch_size)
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
