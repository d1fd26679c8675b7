# The two kernels of the Dice loss. _ops/segmentation.py puts them together.
#
# With each sample's softmax p and targets q, the first sums over all samples, for each class:
#
#     overlap = sum(p * q),    mismatch = sum(p * (1 - q) + q * (1 - p))
#
# The second is given the loss's derivatives by those sums. By a sample's probabilities, the
# gradient is then by_mismatch + q * (by_overlap - 2 * by_mismatch). The softmax's Jacobian, times
# that direction, is the gradient by its logits.

ctypedef struct DiceState:
    Softmax softmax
    DirectionSums direction

cdef enum:
    TARGET_TILE = OWN_TILES


cdef inline DiceState* dice_state(const Visit* visit) noexcept nogil:
    return <DiceState*>visit.state


cdef void measure_exponentials(const Job* job, Visit* visit, simd* logits) noexcept nogil:
    """Find each row's softmax statistics, and overwrite the logits with their exponentials."""
    cdef Softmax* softmax = &dice_state(visit).softmax
    cdef simd* other_exps = <simd*>&softmax.other_exps
    read_logits(job, visit, logits, <simd*>&softmax.row_max)
    shift_infinite_rows(&visit.tile, softmax, logits)
    exponentiate(&visit.tile, logits, softmax, &visit.traffic, STORES + COUNTS_TIES, other_exps)


cdef void load_targets(const Job* job, const Visit* visit, simd* targets) noexcept nogil:
    """Class ids become one-hot rows."""
    cdef const Tile* tile = &visit.tile
    cdef simd[CHUNK] minus_ones
    cdef index k
    if not row_job(job).op.has_labels:
        load_tile(operand_in(job, TARGET), tile, lanes_of(targets), 0)
        validate_probabilities(job, visit.task, tile, visit.rows, lanes_of(targets))
        return
    for k in range(vectors_in(tile, targets)):
        targets[k] = like(targets[0], 0)
    for k in range(row_vectors(tile, targets)):
        minus_ones[k] = like(targets[0], -1)
    subtract_at_labels(tile, visit.labels, visit.rows, targets, &minus_ones[0])


# ---- The sums ----
#
# A task takes whole rows of one group. add_samples adds each tile to the task's running sums, which
# have an entry for each vector of a strip: a class across rows, or a vector of classes along them.
# sum_classes then makes of these two numbers for each class, and write_class_sums adds up the tasks
# in order, so that the number of threads changes no bit.

cdef enum:
    OVERLAPS, OVERLAP_CARRIES, MISMATCHES, MISMATCH_CARRIES, RUNNING_SUMS  # an entry's vectors
    RUNNING_TILE = TARGET_TILE + 1
    LEAST_SUMMED_ROWS = 8 * CHUNK  # of a task, so that its sums take little memory beside them


cdef void add_samples(const Job* job, Visit* visit, simd* exps) noexcept nogil:
    cdef const Tile* tile = &visit.tile
    cdef const Softmax* softmax = &dice_state(visit).softmax
    cdef Strips strips = strips_of(tile, exps)
    cdef simd* targets = scratch_tile(job, visit.task, TARGET_TILE, exps)
    cdef simd* running = scratch_tile(job, visit.task, RUNNING_TILE, exps)
    cdef simd[CHUNK] row_factors, factors, others  # the last two are for each strip
    cdef simd inverse, overlap, mismatch, e, q
    cdef index strip, k, at
    measure_exponentials(job, visit, exps)
    load_targets(job, visit, targets)
    for k in range(row_vectors(tile, exps)):
        inverse = like(exps[0], 1) / (1 + other_exps_of(softmax, k, exps))
        row_factors[k] = weighted(visit.rows, k, inverse)
    if tile.across:  # lanes without a row must add nothing
        for k in range(tile.rows, CHUNK):
            lanes_of(&row_factors[0])[k] = 0
    for strip in range(strips.count):
        factors[strip] = of_strip(tile, &row_factors[0], strip)
        others[strip] = simd_downscaled(of_strip(tile, <simd*>&softmax.other_exps, strip))
    for k in range(strips.length):
        overlap = mismatch = like(exps[0], 0)
        for strip in range(strips.count):
            at = strip * strips.pitch + k * strips.stride
            e, q = simd_downscaled(exps[at]), targets[at]
            overlap += simd_times(factors[strip], e * q)
            # 1 - p would cancel where p is near 1, so it is ((1 - e) + other_exps) / total.
            mismatch += simd_times(factors[strip], e * (1 - q) + q * ((1 - e) + others[strip]))
        simd_add_compensated(running + OVERLAPS, running + OVERLAP_CARRIES, overlap)
        simd_add_compensated(running + MISMATCHES, running + MISMATCH_CARRIES, mismatch)
        running += RUNNING_SUMS


cdef void sum_classes(const Job* job, Task* task, const simd* model) noexcept nogil:
    """Run the task's rows, and store its overlap and mismatch for each class."""
    cdef bint across = row_job(job).tiling.across
    cdef index width = width_of(lanes_of(model)), k, i
    cdef index entries = job.classes if across else whole_chunks(job.classes) // width
    cdef simd* running = scratch_tile(job, task, RUNNING_TILE, model)
    cdef double* found = <double*>row_job(job).own + 2 * job.classes * task.number
    cdef simd* pair
    cdef simd total
    for k in range(RUNNING_SUMS * entries):
        running[k] = like(running[0], 0)
    run_rows(job, task, lanes_of(model))
    for k in range(job.classes):
        for i in range(2):
            pair = running + RUNNING_SUMS * (k if across else k // width) + 2 * i
            total = simd_settle(pair[0], pair[1])
            found[2 * k + i] = sum_of_lanes(total) if across else lanes_of(&total)[k % width]


cdef void class_sums_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        sum_classes(job, task, <doubles*>NULL)
    else:
        sum_classes(job, task, <floats*>NULL)


cdef void write_class_sums(const Job* job, const double* found, index pieces) noexcept nogil:
    cdef const Operand* result
    cdef index group, k, i, piece
    cdef double total
    cdef Sum running
    cdef Patch one
    for group in range(job.groups):
        for i in range(2):
            result = operand_in(job, MISMATCH if i else OVERLAP)
            one = locate(result, group, 1)
            for k in range(job.classes):
                running = Sum(0, 0)
                for piece in range(pieces):
                    add(&running, found[2 * ((group * pieces + piece) * job.classes + k) + i])
                total = total_of(&running)
                write_patch(result.layout.dtype, &one, &total)
                one.data += result.layout.class_stride


cdef int run_dice_sums(Job* job, bint has_labels) except -1 nogil:
    cdef Tiling tiling = choose_tiling(job)
    if tiling.segments > 1:  # add_samples needs each row's total, so rows are never split
        tiling = Tiling(False, 1, 1, job.classes)
    cdef RowOperator op = RowOperator(
        measure=Step(add_samples[floats], add_samples[doubles]),
        merge=ScalarStep(NULL, NULL),
        write=Step(no_step[floats], no_step[doubles]),
        conclude=Step(no_step[floats], no_step[doubles]),
        stages=1,
        state_size=sizeof(DiceState),
        tiles=RUNNING_TILE + (1 if tiling.across else RUNNING_SUMS),
        has_labels=has_labels,
        has_id_lists=False,
        writes_early=False,
    )
    cdef index grain = max(whole_chunks(rows_per_task(&tiling)), <index>LEAST_SUMMED_ROWS)
    cdef index pieces = ceil_div(job.group_size, grain)
    cdef Schedule schedule = schedule_items(job, class_sums_task, min(grain, job.group_size or 1))
    cdef double* found = <double*>allocate(2 * job.classes * schedule.tasks * sizeof(double))
    cdef RowJob shared = RowJob(op, found, tiling, operand_in(job, RESULT), 0, NULL)
    job.shared = &shared
    try:
        run_schedule(job, schedule, row_scratch_size(job))
        if job.has_results:
            write_class_sums(job, found, pieces)
    finally:
        PyMem_RawFree(found)
    return 0


cdef int run_dice_sums_of_ids(Job* job) except -1 nogil:
    return run_dice_sums(job, True)


cdef int run_dice_sums_of_probabilities(Job* job) except -1 nogil:
    return run_dice_sums(job, False)


# ---- The gradient ----
#
# The first stage measures the softmax. The second finds the direction, and its sums for the
# Jacobian. write_dice then multiplies the two.

cdef enum:
    BY_MISMATCH_TILE = TARGET_TILE + 1
    BY_OVERLAP_TILE


cdef void load_sum_grads(const Job* job, const Visit* visit, const simd* model) noexcept nogil:
    cdef simd* by_mismatch = scratch_tile(job, visit.task, BY_MISMATCH_TILE, model)
    cdef simd* by_overlap = scratch_tile(job, visit.task, BY_OVERLAP_TILE, model)
    load_tile(operand_in(job, BY_MISMATCH), &visit.tile, lanes_of(by_mismatch), 0)
    load_tile(operand_in(job, BY_OVERLAP), &visit.tile, lanes_of(by_overlap), 0)


cdef void find_direction(const Job* job, Visit* visit, simd* exps) noexcept nogil:
    """Load the targets, and overwrite them with the gradient by the probabilities."""
    cdef const simd* by_mismatch = scratch_tile(job, visit.task, BY_MISMATCH_TILE, exps)
    cdef const simd* by_overlap = scratch_tile(job, visit.task, BY_OVERLAP_TILE, exps)
    cdef simd* targets = scratch_tile(job, visit.task, TARGET_TILE, exps)
    cdef const Softmax* softmax = &dice_state(visit).softmax
    cdef simd[CHUNK] discarded
    cdef index i
    load_targets(job, visit, targets)
    if visit.is_split:
        reread_logits(job, visit, softmax, exps)
        exponentiate(&visit.tile, exps, softmax, &visit.traffic, STORES, &discarded[0])
    if visit.is_split or not is_uniform(operand_in(job, BY_OVERLAP)):
        load_sum_grads(job, visit, exps)
    for i in range(vectors_in(&visit.tile, exps)):
        targets[i] = by_mismatch[i] + targets[i] * (by_overlap[i] - 2 * by_mismatch[i])


cdef void measure_dice(const Job* job, Visit* visit, simd* exps) noexcept nogil:
    cdef const simd* direction = scratch_tile(job, visit.task, TARGET_TILE, exps)
    if visit.stage == 0:
        measure_exponentials(job, visit, exps)
        if visit.is_first:  # where all rows share them, those of this largest tile serve for all
            load_sum_grads(job, visit, exps)
    else:
        find_direction(job, visit, exps)
        measure_direction(&visit.tile, exps, direction, &dice_state(visit).direction)


cdef void merge_dice(const Job* job, Visit* visit, const real* model) noexcept nogil:
    if visit.stage == 0:
        merge_softmax(job, visit, &dice_state(visit).softmax, <real>1)
    else:
        merge_direction(job, visit, &dice_state(visit).direction, model)


cdef void write_dice(const Job* job, Visit* visit, simd* exps) noexcept nogil:
    cdef const Tile* tile = &visit.tile
    cdef const DiceState* state = dice_state(visit)
    cdef const simd* direction = scratch_tile(job, visit.task, TARGET_TILE, exps)
    cdef simd* grad_factor = <simd*>&visit.rows.grad_factor
    cdef simd[CHUNK] ones
    cdef simd zero = like(grad_factor[0], 0), inverse
    cdef index k
    if visit.is_split:
        find_direction(job, visit, exps)
    for k in range(row_vectors(tile, exps)):
        ones[k] = like(zero, 1)
        inverse = ones[k] / (1 + other_exps_of(&state.softmax, k, exps))
        grad_factor[k] = simd_times(weighted_scale(visit.rows, k, exps), inverse)
    multiply_by_jacobian(
        tile, exps, direction, &state.softmax, &state.direction, &ones[0], zero, exps
    )
    store_scaled_output(job, visit, exps)


cdef int run_dice_grad(Job* job, bint has_labels) except -1 nogil:
    cdef RowOperator op = RowOperator(
        measure=Step(measure_dice[floats], measure_dice[doubles]),
        merge=ScalarStep(merge_dice[float], merge_dice[double]),
        write=Step(write_dice[floats], write_dice[doubles]),
        conclude=Step(no_step[floats], no_step[doubles]),
        stages=2,
        state_size=sizeof(DiceState),
        tiles=BY_OVERLAP_TILE + 1,
        has_labels=has_labels,
        has_id_lists=False,
        writes_early=False,
    )
    return run_over_softmax(job, op)


cdef int run_dice_grad_of_ids(Job* job) except -1 nogil:
    return run_dice_grad(job, True)


cdef int run_dice_grad_of_probabilities(Job* job) except -1 nogil:
    return run_dice_grad(job, False)
