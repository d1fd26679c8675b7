# The driver of cross-entropy and softmax: which passes run over which tiles.
#
# A row that fits one tile is read once, and its gradient is written while it is still in
# cache. Split rows take three rounds: measure each segment, merge each row's segments,
# and read the segments again for the gradient.

ctypedef struct ClassJob:
    Tiling tiling
    Targets targets
    void* segment_statistics  # STATISTICS reals for each segment of each row


cdef inline const ClassJob* setup_of(const Job* job) noexcept nogil:
    return <const ClassJob*>job.shared


cdef inline real* coefficients_after(const Job* job, real* logits) noexcept nogil:
    return logits + tile_elements(&setup_of(job).tiling)


cdef size_t class_scratch_size(const Job* job) noexcept nogil:
    """Scratch holds a table, a tile of logits and, for dense targets, one of coefficients."""
    cdef index tiles = 2 if setup_of(job).targets.are_dense else 1
    cdef index tile_size = tile_elements(&setup_of(job).tiling)
    return (TABLE_SIZE + tiles * tile_size) * real_size(job)


cdef void read_rows(
    const Job* job, Task* task, index start, index count, real* table, int64_t* labels
) noexcept nogil:
    fill(table, TABLE_SIZE, <real>0)
    read_row_weights(job, start, count, table)
    if setup_of(job).targets.are_ids:
        read_labels(job, task, start, count, table, labels)
        read_label_weights(job, start, count, labels, table)
        spoil_bad_rows(count, labels, table)


cdef inline bint is_masked(const Tile* tile, const real* table) noexcept nogil:
    """Whether the tile need not be read at all."""
    return not tile.across and table[ROW_WEIGHT] == 0


cdef void measure_tile(
    const Job* job,
    Task* task,
    const Tile* tile,
    const int64_t* labels,
    real* table,
    real* logits,
    const Lookahead* ahead,
) noexcept nogil:
    """Fill in the statistics of the tile's rows, and leave its exponentials in `logits`."""
    cdef const Targets* targets = &setup_of(job).targets
    cdef real* coefficients = coefficients_after(job, logits)
    if is_masked(tile, table):
        return
    load_logits(job, tile, logits, table + PEAK)
    if targets.are_dense:
        load_coefficients(job, task, targets, tile, labels, table, coefficients)
        measure_dense(tile, logits, coefficients, table)
    elif targets.are_ids:
        measure_labels(tile, logits, labels, table)
    exponentiate(tile, logits, table + PEAK, table + EXCESS, ahead)


cdef void write_gradient(
    const Job* job, const Tile* tile, const int64_t* labels, real* table, real* exps
) noexcept nogil:
    cdef const Targets* targets = &setup_of(job).targets
    if targets.are_dense:
        subtract_dense(tile, exps, coefficients_after(job, exps), table)
    elif targets.are_ids:
        subtract_at_labels(tile, labels, exps, <real>1, table + EXCESS)
    find_factors(tile, targets.are_ids and not targets.are_dense, table)
    store_scaled(operand_in(job, GRAD), tile, exps, table + ROW_FACTOR)


cdef void run_whole_rows(
    const Job* job, Task* task, index start, index count, const int64_t* labels, real* table
) noexcept nogil:
    cdef const Tiling* tiling = &setup_of(job).tiling
    cdef real* logits = table + TABLE_SIZE
    cdef Lookahead[2] ahead
    cdef Tile tile
    cdef index r = 0
    while r < count:
        tile = tile_at(job, tiling, start + r, start + count, 0)
        ahead[0] = lookahead_past(job, tiling, &tile)
        ahead[1] = lookahead_at_tile(operand_in(job, GRAD), &tile)
        measure_tile(job, task, &tile, labels + r, table + r, logits, ahead)
        if job.wants & WANTS_GRAD:
            write_gradient(job, &tile, labels + r, table + r, logits)
        r += tile.rows


cdef inline real* statistics_of(const Job* job, index row, index segment, real* _) noexcept nogil:
    cdef const ClassJob* setup = setup_of(job)
    return <real*>setup.segment_statistics + (row * setup.tiling.segments + segment) * STATISTICS


cdef void save_statistics(
    const Job* job, index start, index count, index segment, real* table
) noexcept nogil:
    cdef index r, k
    for r in range(count):
        for k in range(STATISTICS):
            statistics_of(job, start + r, segment, table)[k] = table[PEAK + k * LANES + r]


cdef void merge_segments(const Job* job, index row, real* table) noexcept nogil:
    """Put the statistics of a whole row in the table's first place."""
    cdef index segments = setup_of(job).tiling.segments, s, top = 0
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
        if setup_of(job).tiling.segments > 1:
            for r in range(count):
                merge_segments(job, start + r, table + r)
            save_statistics(job, start, count, 0, table)
        elif job.wants or not setup_of(job).targets.are_ids:
            run_whole_rows(job, task, start, count, labels, table)
        if job.wants & WANTS_VALUE:
            find_losses(table)
            deliver(job, task, start, count, table + ROW_LOSS)
        start += count


cdef void measure_segment(const Job* job, Task* task, real* table) noexcept nogil:
    cdef const Tiling* tiling = &setup_of(job).tiling
    cdef Tile tile = numbered_tile(job, tiling, task.start)
    cdef int64_t[LANES] labels
    cdef Lookahead[2] ahead
    ahead[0], ahead[1] = lookahead_at_next(job, task.start), no_lookahead(table)
    read_rows(job, task, tile.row, tile.rows, table, labels)
    measure_tile(job, task, &tile, labels, table, table + TABLE_SIZE, ahead)
    save_statistics(job, tile.row, tile.rows, task.start % tiling.segments, table)


cdef void differentiate_segment(const Job* job, Task* task, real* table) noexcept nogil:
    cdef const ClassJob* setup = setup_of(job)
    cdef Tile tile = numbered_tile(job, &setup.tiling, task.start)
    cdef real* logits = table + TABLE_SIZE
    cdef int64_t[LANES] labels
    cdef Lookahead[2] ahead
    cdef index r, k
    ahead[0] = lookahead_at_next(job, task.start)
    ahead[1] = lookahead_at_tile(operand_in(job, GRAD), &tile)
    read_rows(job, task, tile.row, tile.rows, table, labels)
    for r in range(tile.rows):
        for k in range(STATISTICS):
            table[PEAK + k * LANES + r] = statistics_of(job, tile.row + r, 0, table)[k]
    if not is_masked(&tile, table):
        load_logits(job, &tile, logits, table + ROW_LOSS)  # the row's peak is known
        if setup.targets.are_dense:
            load_coefficients(
                job, task, &setup.targets, &tile, labels, table, coefficients_after(job, logits)
            )
        exponentiate(&tile, logits, table + PEAK, table + ROW_LOSS, ahead)  # excess not needed
    write_gradient(job, &tile, labels, table, logits)


cdef Lookahead lookahead_at_next(const Job* job, index number) noexcept nogil:
    cdef Tile following = numbered_tile(job, &setup_of(job).tiling, number + 1)
    return lookahead_at_tile(operand_in(job, INPUT), &following)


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


cdef int run_over_classes(Job* job, Targets targets) except -1 nogil:
    cdef ClassJob setup = ClassJob(choose_tiling(job), targets, NULL)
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
    return run_over_classes(job, Targets(True, job.options[0] != 0, job.options[0]))


cdef int run_cross_entropy_of_probabilities(Job* job) except -1 nogil:
    return run_over_classes(job, Targets(False, True, job.options[0]))


cdef int run_softmax(Job* job) except -1 nogil:
    return run_over_classes(job, Targets(False, False, 0))
