# Rows that are split into segments. They take three rounds: measure each segment, merge each
# row's segments, and write each segment.
#
# Where the gradient is plain and has the computing type, the first round parks its
# exponentials there, and the last only rescales them. Otherwise it reads the input again.


cdef inline bint parks_exponentials(const Job* job, const real* like) noexcept nogil:
    return has_output(job) and is_plain(job) and holds(output_of(job), like)


cdef inline real* exponentials_in(const Job* job, const Task* task, real* table) noexcept nogil:
    return lanes_of(scratch_tile(job, task, LOGITS, registers(table)))


cdef inline real* statistics_of(const Job* job, index row, index segment, real* _) noexcept nogil:
    """The segment after the last stands for the whole row."""
    cdef index place = row * (objective_of(job).tiling.segments + 1) + segment
    return <real*>objective_of(job).segment_statistics + place * STATISTICS


cdef void save_statistics(
    const Job* job, index start, index count, index segment, real* table
) noexcept nogil:
    cdef index r, k
    for r in range(count):
        for k in range(STATISTICS):
            statistics_of(job, start + r, segment, table)[k] = table[PEAK + k * COLUMN + r]


cdef void merge_segments(const Job* job, index row, real* table) noexcept nogil:
    """Put the statistics of a whole row in the table's first place."""
    cdef index segments = objective_of(job).tiling.segments, s, top = 0
    cdef const real* all = statistics_of(job, row, 0, table)
    cdef Sum other_exps = Sum(0, 0), coef_sum = Sum(0, 0), gap_sum = Sum(0, 0)
    cdef real peak, part_peak, part_exps, part_coef_sum, part_gap_sum, gap
    for s in range(segments):
        top = s if all[s * STATISTICS] > all[top * STATISTICS] else top
    peak = all[top * STATISTICS]
    for s in range(segments):
        part_peak, part_exps, part_coef_sum, part_gap_sum = all[0], all[1], all[2], all[3]
        gap = gap_below(peak, part_peak)
        if s != top:
            part_exps = (1 + downscaled(part_exps)) * exp_of(-gap, UPSCALE_BITS)
        add(&other_exps, part_exps)
        add(&coef_sum, part_coef_sum)
        add(&gap_sum, part_gap_sum + times(part_coef_sum, gap))
        all += STATISTICS
    table[PEAK], table[OTHER_EXPS] = peak, <real>total_of(&other_exps)
    table[COEF_SUM], table[GAP_SUM] = <real>total_of(&coef_sum), <real>total_of(&gap_sum)


cdef void measure_segment(const Job* job, Task* task, real* table) noexcept nogil:
    cdef const Tiling* tiling = &objective_of(job).tiling
    cdef Tile tile = numbered_tile(job, tiling, task.number)
    cdef Tile following = numbered_tile(job, tiling, task.number + 1)
    cdef int64_t[LANES] labels
    cdef Traffic traffic
    cdef bint parks = parks_exponentials(job, table)
    traffic.exchange = no_exchange()
    traffic.ahead[0] = lookahead_at_tile(operand_in(job, INPUT), &following)
    traffic.ahead[1] = lookahead_at_tile(output_of(job), &tile) if parks else no_lookahead(table)
    traffic.ahead[2] = lookahead_at_probabilities(job, &following)
    read_rows(job, task, tile.row, tile.rows, table, labels, True)
    measure_tile(job, task, &tile, labels, registers(table), &traffic, False, parks)
    if parks and not is_masked(&tile, registers(table)):
        fill(table + ROW_FACTOR, LANES, downscaled(<real>1))
        store_scaled(output_of(job), &tile, exponentials_in(job, task, table), table + ROW_FACTOR)
    save_statistics(job, tile.row, tile.rows, task.number % tiling.segments, table)


cdef void rescale_parked(
    const Job* job, Task* task, const Tile* tile, int64_t* labels, real* table
) noexcept nogil:
    cdef const Operand* grad = output_of(job)
    cdef index segment = task.number % objective_of(job).tiling.segments, r
    cdef real* exps = exponentials_in(job, task, table)
    cdef real[LANES] own
    cdef real gap
    find_factors(tile, has_ids(job), registers(table))
    find_shortfalls(tile, registers(table))
    for r in range(tile.rows):
        gap = gap_below(table[PEAK + r], statistics_of(job, tile.row + r, segment, table)[0])
        own[r] = times(table[ROW_FACTOR + r], -downscaled(table[AT_LABEL + r]))
        own[r] *= table[SCALE_REST + r]
        table[ROW_FACTOR + r] *= exp_of(-gap, 0)
        labels[r] = labels[r] if has_class(tile, labels[r]) else NO_LABEL
    load_tile(grad, tile, exps, <real>0)
    store_derivatives(grad, tile, exps, table)
    write_at_labels(grad, tile.row, tile.rows, labels, &own[0])


cdef void differentiate_segment(const Job* job, Task* task, real* table) noexcept nogil:
    cdef const Tiling* tiling = &objective_of(job).tiling
    cdef Tile tile = numbered_tile(job, tiling, task.number)
    cdef Tile following = numbered_tile(job, tiling, task.number + 1)
    cdef int64_t[LANES] labels
    cdef Traffic traffic
    cdef const real* merged
    cdef index r, k
    read_rows(job, task, tile.row, tile.rows, table, labels, True)
    for r in range(tile.rows):
        merged = statistics_of(job, tile.row + r, tiling.segments, table)
        for k in range(STATISTICS):
            table[PEAK + k * COLUMN + r] = merged[k]
        if is_plain(job) and table[COEF_SUM + r] != 0:  # then the sums have only the label's term
            table[HIDDEN + r] = exp_of(-table[GAP_SUM + r] / table[COEF_SUM + r], UPSCALE_BITS)
    if parks_exponentials(job, table) and not is_masked(&tile, registers(table)):
        rescale_parked(job, task, &tile, labels, table)
        return
    traffic.exchange = no_exchange()
    traffic.ahead[0] = lookahead_at_tile(operand_in(job, INPUT), &following)
    traffic.ahead[1] = lookahead_at_tile(output_of(job), &tile)
    reread_tile(job, task, &tile, labels, registers(table), &traffic)
    write_tile(job, task, &tile, labels, registers(table), &traffic.exchange)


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
