# The Dice loss's sums over all samples of a group. _ops/dice/kernels.py defines them.
#
# A task takes whole rows of one group. It adds each tile to its running sums, which have an entry
# for each vector of a strip: a class across rows, or a vector of classes along them. sum_classes
# then makes of these two numbers for each class, and the tasks' numbers are added up in order, so
# that the number of threads changes no bit.

cdef enum:
    OVERLAPS, OVERLAP_CARRIES, MISMATCHES, MISMATCH_CARRIES, RUNNING_SUMS  # an entry's vectors

cdef enum:
    # The logits' own tile ends up with the probabilities p, and COMPLEMENTS with 1 - p.
    SUMMED_TARGETS = OWN_TILES
    COMPLEMENTS, ENTROPY_TERMS, SUMMED_WEIGHTS, RUNNING_TILE

cdef enum:
    LEAST_SUMMED_ROWS = 8 * CHUNK  # of a task, so that its sums take little memory beside them

# What a task has found. An overlap and a mismatch for each class follow it in memory.
ctypedef struct TaskSums:
    Sum cross_entropy, count


cdef inline size_t task_sums_size(const Job* job) noexcept nogil:
    return sizeof(TaskSums) + 2 * job.classes * sizeof(double)


cdef inline TaskSums* task_sums(const Job* job, index number) noexcept nogil:
    return <TaskSums*>(<char*>row_job(job).own + number * task_sums_size(job))


cdef void add_to_classes(const Job* job, const Visit* visit, const simd* p) noexcept nogil:
    cdef const Tile* tile = &visit.tile
    cdef Strips strips = strips_of(tile, p)
    cdef const simd* not_p = scratch_tile(job, visit.task, COMPLEMENTS, p)
    cdef const simd* targets = scratch_tile(job, visit.task, SUMMED_TARGETS, p)
    cdef simd* running = scratch_tile(job, visit.task, RUNNING_TILE, p)
    cdef simd[CHUNK] weights  # of each strip
    cdef simd[5] given
    cdef simd[2] terms
    cdef simd overlap, mismatch
    cdef index strip, k, at
    for strip in range(strips.count):
        weights[strip] = of_strip(tile, <simd*>&visit.rows.weight, strip)
    if tile.across:  # Lanes without a row must add nothing.
        for k in range(tile.rows, CHUNK):
            lanes_of(&weights[0])[k] = 0
    given[3], given[4] = like(p[0], job.options[ALPHA]), like(p[0], job.options[BETA])
    for k in range(strips.length):
        overlap = mismatch = like(p[0], 0)
        for strip in range(strips.count):
            at = strip * strips.pitch + k * strips.stride
            given[0], given[1], given[2] = p[at], not_p[at], targets[at]
            dice_terms(&given[0], &terms[0])
            overlap += simd_times(weights[strip], terms[0])
            mismatch += simd_times(weights[strip], terms[1])
        simd_add_compensated(running + OVERLAPS, running + OVERLAP_CARRIES, overlap)
        simd_add_compensated(running + MISMATCHES, running + MISMATCH_CARRIES, mismatch)
        running += RUNNING_SUMS


cdef void sum_weighted_classes(
    const Job* job, const Visit* visit, simd* values, simd* per_row
) noexcept nogil:
    cdef simd* class_weights = scratch_tile(job, visit.task, SUMMED_WEIGHTS, values)
    if has(job, WEIGHT) and needs_class_values(job, visit):
        load_tile(operand_in(job, WEIGHT), &visit.tile, lanes_of(class_weights), 0)
    weigh_classes(job, &visit.tile, class_weights, values)
    sum_each_row(&visit.tile, values, per_row)


cdef void add_cross_entropies(
    const Job* job, const Visit* visit, simd* losses, simd* counts
) noexcept nogil:
    """Take each row's loss, and its part in the denominator of their mean."""
    cdef TaskSums* found = task_sums(job, visit.task.number)
    cdef index k
    for k in range(row_vectors(&visit.tile, losses)):
        losses[k], counts[k] = weighted(visit.rows, k, losses[k]), weighted(visit.rows, k, counts[k])
    add_all(&found.cross_entropy, lanes_of(losses), visit.tile.rows)
    add_all(&found.count, lanes_of(counts), visit.tile.rows)


cdef void add_softmax_entropies(const Job* job, const Visit* visit, simd* gaps) noexcept nogil:
    """A row's is sum(w q gap) + sum(w q) log(total). This overwrites the gaps and the targets."""
    cdef simd* targets = scratch_tile(job, visit.task, SUMMED_TARGETS, gaps)
    cdef simd[CHUNK] losses, masses
    cdef index k
    sum_weighted_classes(job, visit, targets, &masses[0])
    for k in range(vectors_in(&visit.tile, gaps)):
        gaps[k] = simd_times(targets[k], gaps[k])
    sum_each_row(&visit.tile, gaps, &losses[0])
    for k in range(row_vectors(&visit.tile, gaps)):
        losses[k] += masses[k] * log_total_of(<Softmax*>visit.state, k, gaps)
        if not row_job(job).op.has_labels:  # Only a mean over class ids counts their weights.
            masses[k] = like(gaps[0], 1)
    add_cross_entropies(job, visit, &losses[0], &masses[0])


cdef void add_softmax_rows(const Job* job, Visit* visit, simd* logits) noexcept nogil:
    cdef const Tile* tile = &visit.tile
    cdef Softmax* softmax = <Softmax*>visit.state
    cdef Strips strips = strips_of(tile, logits)
    cdef simd* not_p = scratch_tile(job, visit.task, COMPLEMENTS, logits)
    cdef simd* gaps = scratch_tile(job, visit.task, ENTROPY_TERMS, logits)
    cdef simd[CHUNK] inverses
    cdef simd shift, others, inverse, e
    cdef index strip, k, at
    read_logits(job, visit, logits, <simd*>&softmax.row_max)
    shift_infinite_rows(tile, softmax, logits)
    for strip in range(strips.count if has(job, CROSS_ENTROPY) else 0):
        shift = shift_of_strip(tile, softmax, strip, logits)
        for k in range(strips.length):
            at = strip * strips.pitch + k * strips.stride
            gaps[at] = shift - logits[at]
    exponentiate(
        tile, logits, softmax, &visit.traffic, STORES + COUNTS_TIES, <simd*>&softmax.other_exps
    )
    for k in range(row_vectors(tile, logits)):
        inverses[k] = like(logits[0], 1) / (1 + other_exps_of(softmax, k, logits))
    for strip in range(strips.count):
        inverse = of_strip(tile, &inverses[0], strip)
        others = simd_downscaled(of_strip(tile, <simd*>&softmax.other_exps, strip))
        for k in range(strips.length):
            at = strip * strips.pitch + k * strips.stride
            e = simd_downscaled(logits[at])
            # 1 - p would cancel where p is near 1, so it is ((1 - e) + other_exps) / total.
            logits[at], not_p[at] = e * inverse, ((1 - e) + others) * inverse
    load_targets(job, visit, scratch_tile(job, visit.task, SUMMED_TARGETS, logits))
    add_to_classes(job, visit, logits)
    if has(job, CROSS_ENTROPY):
        add_softmax_entropies(job, visit, gaps)


cdef void add_sigmoid_rows(const Job* job, Visit* visit, simd* logits) noexcept nogil:
    cdef simd* targets = scratch_tile(job, visit.task, SUMMED_TARGETS, logits)
    cdef simd* not_p = scratch_tile(job, visit.task, COMPLEMENTS, logits)
    cdef simd* entropies = scratch_tile(job, visit.task, ENTROPY_TERMS, logits)
    cdef bint has_entropy = has(job, CROSS_ENTROPY)
    cdef simd[CHUNK] losses, counts
    cdef simd[2] given
    cdef simd[4] terms
    cdef index k
    read_plain_logits(job, visit, logits)
    load_targets(job, visit, targets)
    for k in range(vectors_in(&visit.tile, logits)):
        given[0], given[1] = logits[k], targets[k]
        sigmoid_terms(&given[0], &terms[0])
        logits[k], not_p[k] = terms[0], terms[1]
        if has_entropy:
            entropies[k] = terms[2]
    add_to_classes(job, visit, logits)
    if has_entropy:
        sum_weighted_classes(job, visit, entropies, &losses[0])
        for k in range(row_vectors(&visit.tile, logits)):
            counts[k] = like(logits[0], job.classes)
        add_cross_entropies(job, visit, &losses[0], &counts[0])


cdef void sum_classes(const Job* job, Task* task, const simd* model) noexcept nogil:
    """Run the task's rows, and store its overlap and mismatch for each class."""
    cdef bint across = row_job(job).tiling.across
    cdef index width = width_of(lanes_of(model)), k, i
    cdef index entries = job.classes if across else whole_chunks(job.classes) // width
    cdef simd* running = scratch_tile(job, task, RUNNING_TILE, model)
    cdef TaskSums* found = task_sums(job, task.number)
    cdef double* of_classes = <double*>(found + 1)
    cdef simd* pair
    cdef simd total
    found[0] = TaskSums(Sum(0, 0), Sum(0, 0))
    for k in range(RUNNING_SUMS * entries):
        running[k] = like(running[0], 0)
    run_rows(job, task, lanes_of(model))
    for k in range(job.classes):
        for i in range(2):
            pair = running + RUNNING_SUMS * (k if across else k // width) + 2 * i
            total = simd_settle(pair[0], pair[1])
            of_classes[2 * k + i] = sum_of_lanes(total) if across else lanes_of(&total)[k % width]


cdef void class_sums_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        sum_classes(job, task, <doubles*>NULL)
    else:
        sum_classes(job, task, <floats*>NULL)


cdef void write_sum(const Job* job, Role role, index group, index k, const Sum* found) noexcept nogil:
    """Store it as the group's k-th."""
    cdef const Operand* result = operand_in(job, role)
    cdef Patch one = locate(result, group, 1)
    cdef double total = total_of(found)
    one.data += k * result.layout.dim_stride
    write_patch(result.layout.dtype, &one, &total)


cdef void write_class_sums(const Job* job, index pieces) noexcept nogil:
    """Each group has that many tasks."""
    cdef index first = job.classes - job.dims[DIM_SCORED], group, k, number
    cdef const double* pair
    cdef Sum overlap, mismatch
    for group in range(job.groups):
        for k in range(first, job.classes):
            overlap = mismatch = Sum(0, 0)
            for number in range(group * pieces, (group + 1) * pieces):
                pair = <double*>(task_sums(job, number) + 1) + 2 * k
                add(&overlap, pair[0])
                add(&mismatch, pair[1])
            write_sum(job, OVERLAP, group, k - first, &overlap)
            write_sum(job, MISMATCH, group, k - first, &mismatch)


cdef void write_cross_entropy(const Job* job, index pieces) noexcept nogil:
    """Its sums run over all of an example's images, even where each of those is a group."""
    cdef index images = job.dims[DIM_IMAGES], group = 0, number
    cdef Sum cross_entropy, count
    while group < job.groups:
        cross_entropy = count = Sum(0, 0)
        for number in range(group * pieces, (group + images) * pieces):
            add(&cross_entropy, total_of(&task_sums(job, number).cross_entropy))
            add(&count, total_of(&task_sums(job, number).count))
        write_sum(job, CROSS_ENTROPY, group, 0, &cross_entropy)
        write_sum(job, COUNT, group, 0, &count)
        group += images


cdef int run_dice_sums(Job* job, Step add_rows, bint has_labels) except -1 nogil:
    cdef Tiling tiling = choose_tiling(job)
    if tiling.segments > 1:  # A softmax's terms need each row's total, so rows are never split.
        tiling = Tiling(False, 1, 1, job.classes)
    cdef RowOperator op = RowOperator(
        measure=add_rows,
        merge=ScalarStep(NULL, NULL),
        write=Step(no_step[floats], no_step[doubles]),
        conclude=Step(no_step[floats], no_step[doubles]),
        stages=1,
        state_size=sizeof(Softmax),
        tiles=RUNNING_TILE + (1 if tiling.across else RUNNING_SUMS),
        has_labels=has_labels,
        has_id_lists=False,
        writes_early=False,
    )
    cdef index grain = max(whole_chunks(rows_per_task(&tiling)), <index>LEAST_SUMMED_ROWS)
    cdef index pieces = ceil_div(job.group_size, grain)
    cdef Schedule schedule = schedule_items(job, class_sums_task, min(grain, job.group_size or 1))
    cdef void* found = allocate(schedule.tasks * task_sums_size(job))
    cdef RowJob shared = RowJob(op, found, tiling, operand_in(job, RESULT), 0, NULL)
    job.shared = &shared
    try:
        run_schedule(job, schedule, row_scratch_size(job))
        if has(job, OVERLAP):
            write_class_sums(job, pieces)
        if has(job, CROSS_ENTROPY):
            write_cross_entropy(job, pieces)
    finally:
        PyMem_RawFree(found)
    return 0


cdef int run_dice_sums_of_ids(Job* job) except -1 nogil:
    return run_dice_sums(job, Step(add_softmax_rows[floats], add_softmax_rows[doubles]), True)


cdef int run_dice_sums_of_probabilities(Job* job) except -1 nogil:
    return run_dice_sums(job, Step(add_softmax_rows[floats], add_softmax_rows[doubles]), False)


cdef int run_dice_sums_of_masks(Job* job) except -1 nogil:
    return run_dice_sums(job, Step(add_sigmoid_rows[floats], add_sigmoid_rows[doubles]), False)
