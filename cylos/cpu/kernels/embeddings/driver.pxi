# The driver of the losses of embeddings: which passes a tile takes, and what lies between them.

ctypedef struct Embeddings:
    Measure measure
    Tiling tiling


cdef inline void fill_columns(
    const Tile* tile, simd* table, index first, index columns, double x
) noexcept nogil:
    cdef index i, k
    for i in range(columns):
        for k in range(table_registers(tile, table)):
            column(table, first + i * COLUMN)[k] = like(table[0], x)


cdef inline simd is_unsafe(Measure measure, simd total) noexcept nogil:
    """1 or 0. The cosine's epsilon swamps whatever squares would underflow."""
    cdef simd limit = by_type(total, 2.0**80, 2.0**800), one = like(total, 1)
    cdef simd is_small = where(less(total * limit, like(total, measure != COSINE)), one, 0)
    return where(less(total, limit), is_small, one)


cdef inline void choose_units(Measure measure, const Tile* tile, simd* table) noexcept nogil:
    """Safe rows keep their units, and so their bits."""
    cdef simd limit = by_type(table[0], 2.0**120, 2.0**1000), unsafe, peak, unit
    cdef index i, k
    for i in range(norms_in(measure)):
        for k in range(table_registers(tile, table)):
            peak = column(table, PART_PEAKS + i * COLUMN)[k]
            if measure == ANY_NORM:
                unit = where(equal(peak, 0), 1, peak)
            else:
                unsafe = is_unsafe(measure, column(table, PART_SUMS + i * COLUMN)[k])
                nearest_log2(simd_at_most(simd_at_least(peak, like(peak, 1) / limit), limit), &unit)
                unit = where(equal(unsafe, 0), 1, unit)
            column(table, UNITS + i * COLUMN)[k] = unit


cdef inline bint has_unsafe_sums(Measure measure, const Tile* tile, simd* table) noexcept nogil:
    cdef simd unsafe = like(table[0], 0)
    cdef index i, k
    for i in range(norms_in(measure)):
        for k in range(table_registers(tile, table)):
            unsafe += is_unsafe(measure, column(table, PART_SUMS + i * COLUMN)[k])
    return any_lane(unsafe)


cdef inline void conclude_embeddings(
    Measure measure, const Job* job, const Tile* tile, simd* table
) noexcept nogil:
    cdef simd[3 * PARTS] given
    cdef simd[5] terms
    cdef simd unit
    cdef index i, k
    for k in range(table_registers(tile, table)):
        for i in range(PARTS):
            given[i] = column(table, PART_SUMS + i * COLUMN)[k]
            given[i] = simd_settle(given[i], column(table, PART_CARRIES + i * COLUMN)[k])
            unit = column(table, UNITS + i * COLUMN)[k]
            given[PARTS + i] = unit if measure in (COSINE, ANY_NORM) else like(unit, 1) / unit
        given[6] = like(unit, job.options[MARGIN])
        if measure == COSINE:
            given[5] = column(table, LABEL)[k]
            cosine_terms(&given[0], &terms[0])
        else:
            given[7] = like(unit, job.options[POWER] if measure == ANY_NORM else 2)
            given[8] = like(unit, job.options[SWAP])
            triplet_terms(&given[0], &terms[0])
        column(table, ROW_VALUE)[k] = simd_times(column(table, ROW_WEIGHT)[k], terms[0])
        column(table, ROW_FACTOR)[k] = scale_of(table + k)
        for i in range(4 if measure == COSINE else 3):
            column(table, PART_FACTORS + i * COLUMN)[k] = terms[1 + i]


cdef inline void run_embedding_tile(
    Measure measure, const Job* job, Task* task, const Tile* tile, simd* table
) noexcept nogil:
    cdef bint needs_peaks = measure == ANY_NORM
    cdef int _attempt
    fill_columns(tile, table, UNITS, PARTS, 1)
    for _attempt in range(1 if measure == ANY_NORM else 2):
        if needs_peaks:
            fill_columns(tile, table, PART_PEAKS, PARTS, 0)
            pass_over_tile(measure, PEAKS, job, task, tile, table)
            choose_units(measure, tile, table)
        fill_columns(tile, table, PART_SUMS, 2 * PARTS, 0)
        pass_over_tile(measure, SUMS, job, task, tile, table)
        needs_peaks = has_unsafe_sums(measure, tile, table)
        if not needs_peaks:
            break
    conclude_embeddings(measure, job, tile, table)
    if job.has_derivatives:
        pass_over_tile(measure, GRADIENTS, job, task, tile, table)


cdef void read_signs(
    const Job* job, Task* task, index start, index count, real* table
) noexcept nogil:
    """Read the cosine's targets. Those out of range become NaN."""
    cdef const Operand* target = operand_in(job, ARGUMENT_2)
    cdef real* signs = table + LABEL
    gather(target, start, count, signs)
    cdef index bad = poison_outside(target.layout, signs, table + ROW_WEIGHT, count, signs)
    if bad >= 0:
        report(task, ARGUMENT_2, (start + bad) * job.classes)


cdef void run_embedding_rows(const Job* job, Task* task, real* table) noexcept nogil:
    cdef Measure measure = (<const Embeddings*>job.shared).measure
    cdef const Tiling* tiling = &(<const Embeddings*>job.shared).tiling
    cdef index start = task.start, count, r
    cdef Tile tile
    fill(table + TABLE_SIZE, ARGUMENT_BLOCKS - TABLE_SIZE, <real>0)
    fill(table + OFFSETS, BLOCK, <real>job.options[EPS])
    fill(table + OFFSETS + BLOCK, LANES, <real>0)
    while start < task.stop:
        count, r = min(<index>LANES, task.stop - start), 0
        read_row_weights(job, start, count, table, start == task.start)
        if measure == COSINE:
            read_signs(job, task, start, count, table)
        while r < count:
            tile = tile_at(job, tiling, start + r, start + count, 0)
            if measure == COSINE:
                run_embedding_tile(COSINE, job, task, &tile, registers(table + r))
            elif measure == EUCLIDEAN:
                run_embedding_tile(EUCLIDEAN, job, task, &tile, registers(table + r))
            elif measure == EUCLIDEAN_WITH_SWAP:
                run_embedding_tile(EUCLIDEAN_WITH_SWAP, job, task, &tile, registers(table + r))
            else:
                run_embedding_tile(ANY_NORM, job, task, &tile, registers(table + r))
            r += tile.rows
        if has(job, VALUE):
            deliver(job, task, start, count, table + ROW_VALUE)
        start += count


cdef void embeddings_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        run_embedding_rows(job, task, <double*>task.scratch)
    else:
        run_embedding_rows(job, task, <float*>task.scratch)


cdef int run_embeddings(Job* job, Measure measure) except -1 nogil:
    cdef bint across = goes_across(job, ARGUMENT_0)
    cdef Tiling tiling = Tiling(across, LANES if across else 1, 1, job.classes)
    cdef Embeddings shared = Embeddings(measure, tiling)
    job.shared = &shared
    cdef Schedule schedule = schedule_items(job, embeddings_task, rows_per_task(&tiling))
    return run_schedule(job, schedule, EMBEDDINGS_SCRATCH * real_size(job))


cdef int run_cosine_embedding(Job* job) except -1 nogil:
    return run_embeddings(job, COSINE)


cdef int run_euclidean_triplet(Job* job) except -1 nogil:
    return run_embeddings(job, EUCLIDEAN_WITH_SWAP if job.options[SWAP] else EUCLIDEAN)


cdef int run_triplet(Job* job) except -1 nogil:
    return run_embeddings(job, ANY_NORM)
