# Rows that are split into segments, which different threads may take.
#
# Each stage takes two rounds of tasks: one measures each segment and saves its state, and the next
# merges each row's segments and saves the row's state. A last round writes each segment.


cdef inline real* saved_state(
    const Job* job, index row, index segment, const real* model
) noexcept nogil:
    """It has one number for each column. The segment after the last stands for the whole row."""
    cdef const RowJob* shared = row_job(job)
    cdef index place = row * (shared.tiling.segments + 1) + segment
    return <real*>shared.saved_states + place * (shared.op.state_size // sizeof(Column))


cdef void copy_state(
    const Job* job, const Visit* visit, index segment, bint saves, const real* model
) noexcept nogil:
    """Save the state of the visit's rows as that of `segment`, or else restore it from there."""
    cdef real* saved
    cdef real* column
    cdef index r
    cdef size_t i
    for r in range(visit.tile.rows):
        saved = saved_state(job, visit.tile.row + r, segment, model)
        for i in range(row_job(job).op.state_size // sizeof(Column)):
            column = <real*>(<Column*>visit.state + i)
            if saves:
                saved[i] = column[r]
            else:
                column[r] = saved[i]


cdef inline real in_segment(
    const Job* job, const Visit* visit, index segment, const real* field
) noexcept nogil:
    """What a field was in one segment. `field` points to a row's number in the visit's state."""
    cdef size_t offset = <char*>field - <char*>visit.state
    cdef index row = visit.tile.row + offset % sizeof(Column) // sizeof(real)
    return saved_state(job, row, segment, field)[offset // sizeof(Column)]


cdef inline real gap_of_segment(
    const Job* job, const Visit* visit, index segment, const real* row_max
) noexcept nogil:
    """How far the segment's max lies below the whole row's."""
    return gap_below(row_max[0], in_segment(job, visit, segment, row_max))


cdef index merge_softmax(
    const Job* job, const Visit* visit, Softmax* softmax, real inv_temp
) noexcept nogil:
    """Find a row's row_max and other_exps. Return the first segment that has the max."""
    cdef real* row_max = <real*>&softmax.row_max
    cdef real* other_exps = <real*>&softmax.other_exps
    cdef index segments = row_job(job).tiling.segments, s, top = 0
    cdef Sum running = Sum(0, 0)
    cdef real others, gap
    for s in range(segments):
        if in_segment(job, visit, s, row_max) > in_segment(job, visit, top, row_max):
            top = s
    row_max[0] = in_segment(job, visit, top, row_max)
    for s in range(segments):
        others = in_segment(job, visit, s, other_exps)
        gap = gap_of_segment(job, visit, s, row_max) * inv_temp
        if s != top:  # its whole total counts, measured from the row's max and not from its own
            others = (1 + downscaled(others)) * exp_of(-gap, UPSCALE_BITS)
        add(&running, others)
    other_exps[0] = <real>total_of(&running)
    return top


cdef void add_segments(const Job* job, const Visit* visit, real* field) noexcept nogil:
    """Merge a field that is a plain sum over the classes."""
    cdef Sum running = Sum(0, 0)
    cdef index s
    for s in range(row_job(job).tiling.segments):
        add(&running, in_segment(job, visit, s, field))
    field[0] = <real>total_of(&running)


# Writing early. The last round would have to read and exponentiate each segment again. But where a
# result is just the exponentials times a factor, measuring can store them in the output, and the
# last round only rescales them there. A narrower output would round them twice, so it cannot.
# Nor can a gradient that needs the chain rule.


cdef inline bint can_write_early(const Job* job, Role output) noexcept nogil:
    cdef Dtype computed = FLOAT64 if job.is_double else FLOAT32
    cdef bint is_direct = not has_cap(job) and job.options[LOGIT_SCALE] == 0
    return has(job, output) and operand_in(job, output).layout.dtype == computed and is_direct


cdef void store_exponentials_early(
    const Job* job, const Tile* tile, const real* exps
) noexcept nogil:
    cdef real[CHUNK] factors
    fill(&factors[0], CHUNK, downscaled(<real>1))
    store_scaled(output_of(job), tile, exps, &factors[0])


cdef void rescale_stored_exponentials(
    const Job* job, const Visit* visit, const Softmax* softmax, real* buffer
) noexcept nogil:
    """Apply each row's grad_factor, and correct for their having used the segment's own max."""
    cdef const Tile* tile = &visit.tile
    cdef const real* row_max = <real*>&softmax.row_max
    cdef real* grad_factor = <real*>&visit.rows.grad_factor
    cdef index segment = tile.first_class // row_job(job).tiling.segment_size, r
    for r in range(tile.rows):
        grad_factor[r] *= exp_of(-gap_of_segment(job, visit, segment, row_max + r), 0)
    load_tile(output_of(job), tile, buffer, <real>0)
    store_derivatives(output_of(job), tile, buffer, visit.rows)


# The rounds.


cdef void merge_rows(const Job* job, const Visit* batch, const real* model) noexcept nogil:
    cdef const RowJob* shared = row_job(job)
    cdef index row_slot = shared.tiling.segments, _row
    cdef Visit visit = batch[0]
    if shared.stage > 0:
        copy_state(job, batch, row_slot, False, model)
    visit.tile.rows, visit.stage = 1, shared.stage
    for _row in range(batch.tile.rows):
        if real is float:
            shared.op.merge.of_floats(job, &visit, model)
        else:
            shared.op.merge.of_doubles(job, &visit, model)
        visit.tile.row += 1
        skip_rows(&visit, 1, model)
    copy_state(job, batch, row_slot, True, model)


cdef void visit_segment(const Job* job, Task* task, const real* model) noexcept nogil:
    """Measure the task's segment or, after the last stage, write it."""
    cdef const RowJob* shared = row_job(job)
    cdef Tile tile = numbered_tile(job, &shared.tiling, task.number)
    cdef Tile following = numbered_tile(job, &shared.tiling, task.number + 1)
    cdef int64_t[CHUNK] labels
    cdef Visit visit = first_visit(job, task)
    visit.traffic.ahead[0] = lookahead_at_tile(operand_in(job, INPUT), &following)
    if shared.stage == shared.op.stages or shared.op.writes_early:
        visit.traffic.ahead[1] = lookahead_at_tile(output_of(job), &tile)
    visit.traffic.ahead[2] = lookahead_at_target(job, &following)
    read_batch(job, &visit, tile, labels, True, model)
    if shared.stage > 0:
        copy_state(job, &visit, shared.tiling.segments, False, model)
    if shared.stage == shared.op.stages:
        write_tile(job, &visit, scratch_tile(job, task, LOGITS, vectors_of(model)))
    else:
        measure_tile(job, &visit, shared.stage, scratch_tile(job, task, LOGITS, vectors_of(model)))
        copy_state(job, &visit, task.number % shared.tiling.segments, True, model)


cdef void segment_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        visit_segment(job, task, <double*>NULL)
    else:
        visit_segment(job, task, <float*>NULL)
