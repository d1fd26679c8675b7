# The driver of every operator on a softmax: the order in which tiles are measured and written.
#
# run_over_softmax, at the end, cuts the job into tasks. A task takes its rows in batches, and a
# batch in tiles. A row that fits one tile is read once, and its gradient is written while it is
# still in cache. segments.pxi has the rounds that split rows take.

cdef enum:
    EXCHANGE_LEAD = 32  # chunks, by which prefetches run ahead of the exchange
    # The exchange cannot overlap a task's first load or its last store with any arithmetic. So
    # tasks are made up to this many times longer, while that leaves enough for many threads.
    MOST_LENGTHENING = 8
    ENOUGH_TASKS = 64


cdef inline bint has_long_rows(const Job* job) noexcept nogil:
    cdef const Tiling* tiling = &row_job(job).tiling
    return job.classes >= EXCHANGED_ROW and tiling.rows == tiling.segments == 1


cdef inline Exchange exchange_for(const Job* job, const real* model) noexcept nogil:
    cdef Exchange exchange = no_exchange()
    exchange.classes = job.classes
    if has_long_rows(job) and can_exchange(operand_in(job, INPUT), model):
        exchange.input = operand_in(job, INPUT)
    if has_long_rows(job) and has_output(job) and can_exchange(output_of(job), model):
        exchange.output = output_of(job)
    return exchange


cdef inline void plan_prefetches(const Job* job, const Tile* tile, Traffic* traffic) noexcept nogil:
    """While a tile is exponentiated, prefetch its place in the output, and the next tile."""
    cdef Tile following = tile_after(job, &row_job(job).tiling, tile)
    cdef const Transfer* outgoing = &traffic.exchange.outgoing
    cdef Lookahead* ahead = traffic.ahead
    ahead[0] = lookahead_at_tile(operand_in(job, INPUT), &following)
    ahead[1] = lookahead_at_tile(output_of(job), tile)
    ahead[2] = lookahead_at_target(job, &following)
    if traffic.exchange.incoming.bursts:
        ahead[0].address += EXCHANGE_LEAD * ahead[0].pitch
    if outgoing.bursts and ahead[1].pitch:
        ahead[1].address = <uintptr_t>outgoing.array + EXCHANGE_LEAD * ahead[1].pitch


cdef void run_whole_rows(const Job* job, Visit* visit, const real* model) noexcept nogil:
    """Measure and write each tile of the batch that `visit` points at."""
    cdef const RowJob* shared = row_job(job)
    cdef Task* task = visit.task
    cdef Tile* tile = &visit.tile
    cdef Exchange* exchange = &visit.traffic.exchange
    cdef const real* weights
    cdef bint is_next_read
    cdef index start = tile.row, stop = start + tile.rows
    cdef int stage
    while start < stop:
        tile[0] = tile_at(job, &shared.tiling, start, stop, 0)
        weights = <real*>&visit.rows.weight
        start += tile.rows

        visit.is_loaded = exchange.incoming.array != NULL
        exchange.incoming = Transfer(NULL, NULL, 0)
        is_next_read = not is_masked(tile, weights + 1) if start < stop else start < task.stop
        if exchange.input != NULL and is_next_read and not is_masked(tile, weights):
            start_loading(
                exchange, start, lanes_of(scratch_tile(job, task, SPARE, vectors_of(model)))
            )
        plan_prefetches(job, tile, &visit.traffic)

        for stage in range(shared.op.stages):
            measure_tile(job, visit, stage, scratch_tile(job, task, LOGITS, vectors_of(model)))
        if has_output(job):
            write_tile(job, visit, scratch_tile(job, task, LOGITS, vectors_of(model)))
        task.has_swapped_tiles ^= has_long_rows(job) and not is_masked(tile, weights)
        skip_rows(visit, tile.rows, model)


cdef void redo_rows(const Job* job, const Visit* batch, real* values) noexcept nogil:
    """Take each run of the rows that the shortcut could not do as a batch of its own."""
    cdef real[CHUNK] found
    cdef index first = 0, stop, r
    cdef Visit visit
    cdef Tile rows
    while first < batch.tile.rows:
        stop = first
        while stop < batch.tile.rows and (batch.rows_to_redo >> stop) & 1:
            stop += 1
        if stop > first:
            rows = Tile(True, batch.tile.row + first, stop - first, 0, 0, 0)
            visit = first_visit(job, batch.task)
            start_batch(&visit, rows, batch.labels)
            skip_rows(&visit, first, values)
            run_whole_rows(job, &visit, values)
            # That has moved the visit past the run, and conclude starts from its first row again.
            start_batch(&visit, rows, batch.labels)
            skip_rows(&visit, first, values)
            take_step(row_job(job).op.conclude, job, &visit, vectors_of(&found[0]))
            for r in range(first, stop if has(job, VALUE) else first):
                values[r] = found[r - first]
        first = stop + 1


cdef void run_rows(const Job* job, Task* task, const real* model) noexcept nogil:
    """Take the task's rows whole, or else merge their segments. Then deliver their values."""
    cdef const RowJob* shared = row_job(job)
    cdef int64_t[CHUNK] labels
    cdef real[COLUMN_LENGTH] values
    cdef Tile batch = Tile(True, task.start, 0, 0, 0, 0)
    cdef Visit visit = first_visit(job, task)
    cdef bint concludes = not visit.is_split or shared.stage == shared.op.stages - 1
    visit.traffic.exchange = exchange_for(job, model)
    while batch.row < task.stop:
        batch.rows = min(<index>CHUNK, task.stop - batch.row)
        read_batch(job, &visit, batch, labels, batch.row == task.start, model)
        if shared.op.shortcut.of_floats != NULL:  # Rows that have a shortcut are never split.
            take_step(shared.op.shortcut, job, &visit, vectors_of(&values[0]))
            start_batch(&visit, batch, labels)
            if visit.rows_to_redo:
                redo_rows(job, &visit, &values[0])
        else:
            if visit.is_split:
                merge_rows(job, &visit, model)
            elif job.has_results or not shared.op.has_labels:  # validating ids reads no logits
                run_whole_rows(job, &visit, model)
            start_batch(&visit, batch, labels)
            if concludes:
                take_step(shared.op.conclude, job, &visit, vectors_of(&values[0]))
        if concludes and has(job, VALUE):
            deliver(job, task, batch.row, batch.rows, &values[0])
        batch.row += batch.rows
    finish_storing(&visit.traffic.exchange, vectors_of(<real*>task.scratch))


cdef void rows_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        run_rows(job, task, <double*>NULL)
    else:
        run_rows(job, task, <float*>NULL)


cdef int run_in_segments(Job* job, Schedule by_row, size_t scratch_size) except -1 nogil:
    """One allocation serves every round, so that none fails after `out` has been written to."""
    cdef RowJob* shared = <RowJob*>job.shared
    cdef Schedule by_segment = schedule_numbered(segment_task, tile_count(job, &shared.tiling))
    cdef index states = job.groups * job.group_size * (shared.tiling.segments + 1)
    cdef size_t states_size = states * (shared.op.state_size // sizeof(Column)) * real_size(job)
    cdef size_t room = max(
        workspace_size(job, by_segment, scratch_size), workspace_size(job, by_row, scratch_size)
    )
    shared.saved_states = allocate(states_size + room)
    cdef void* workspace = <char*>shared.saved_states + states_size
    try:
        while shared.stage < shared.op.stages:
            run_in(workspace, job, by_segment, scratch_size)
            run_in(workspace, job, by_row, scratch_size)
            shared.stage += 1
        if has_output(job):
            run_in(workspace, job, by_segment, scratch_size)
    finally:
        PyMem_RawFree(shared.saved_states)
    return 0


cdef inline size_t row_scratch_size(const Job* job) noexcept nogil:
    cdef const RowJob* shared = row_job(job)
    # A store that starts inside a row may read a vector past the last tile, hence the extra chunk.
    cdef int tiles = shared.op.tiles + tiles_for_caps(job)
    cdef size_t elements = tiles * tile_elements(&shared.tiling) + CHUNK
    return sizeof(Rows) + shared.op.state_size + lists_size(job) + elements * real_size(job)


cdef int run_over_softmax(Job* job, RowOperator op) except -1 nogil:
    cdef Role output = INPUT_GRAD if has(job, INPUT_GRAD) else TARGET_GRAD
    output = RESULT if has(job, RESULT) else HESSIAN if has(job, VECTOR) else output
    cdef RowJob shared = RowJob(op, NULL, choose_tiling(job), operand_in(job, output), 0, NULL)
    job.shared = &shared
    cdef index grain = rows_per_task(&shared.tiling)
    cdef index tasks = job.groups * job.group_size // grain
    if has_long_rows(job):
        grain *= max(1, min(<index>MOST_LENGTHENING, tasks // ENOUGH_TASKS))
    cdef Schedule by_row = schedule_items(job, rows_task, grain)
    if shared.tiling.segments == 1:
        return run_schedule(job, by_row, row_scratch_size(job))
    return run_in_segments(job, by_row, row_scratch_size(job))
