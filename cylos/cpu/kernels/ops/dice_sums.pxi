# The Dice loss's sums over all samples of a group. _ops/dice/kernels.py defines them.
#
# A task takes whole rows of one group. It adds a few bands at a time lane by lane, and then moves
# those *recent* sums to its own in float64. The tasks' are added up in order, so that the number of
# threads changes no bit.

cdef enum:
    # After the two bands come a chunk for the cross-entropy, and one for its count.
    RECENT_OVERLAPS = OWN_BANDS
    RECENT_MISMATCHES, RECENT_ENTROPY

cdef enum:
    RECENT_BANDS = 16
    LEAST_SUMMED_ROWS = 4 * CHUNK  # of a task, so that its sums take little memory beside them


cdef inline double* task_sums(const Job* job, index number) noexcept nogil:
    """A task has a pair for each class, and then the cross-entropy and its count."""
    return <double*>band_job(job).own + number * 2 * (job.classes + 1)


cdef inline void clear_recent(const Job* job, const Task* task, const simd* model) noexcept nogil:
    cdef index size = 2 * (tile_elements(&band_job(job).tiling) + CHUNK)
    fill(lanes_of(scratch_band(job, task, RECENT_OVERLAPS, model)), size, 0)


cdef void save_recent(const Job* job, const Task* task, const simd* model) noexcept nogil:
    cdef double* found = task_sums(job, task.number)
    cdef const simd* recent
    cdef index k, i
    for i in range(2):
        recent = scratch_band(job, task, RECENT_OVERLAPS + i, model)
        if band_job(job).tiling.across:
            for k in range(job.classes):
                found[2 * k + i] += fold_sum(lanes_of(recent) + k * CHUNK)
        else:
            for k in range(job.classes):
                found[2 * k + i] += lanes_of(recent)[k]
        recent = scratch_band(job, task, RECENT_ENTROPY, model)
        found[2 * job.classes + i] += fold_sum(lanes_of(recent) + i * CHUNK)
    clear_recent(job, task, model)


cdef inline void add_dice_terms(const simd* given, simd* overlap, simd* mismatch) noexcept nogil:
    """`given` has the arguments of dice_terms, with p and 1 - p times their row's weight."""
    cdef simd[2] terms
    dice_terms(given, &terms[0])
    overlap[0] += terms[0]
    mismatch[0] += terms[1]


cdef inline void add_entropy(
    const Job* job, const Band* band, const simd* weights, const simd* losses, const simd* counts
) noexcept nogil:
    """Take each lane's part of its row's loss, and of the denominator of their mean."""
    cdef simd* recent = scratch_band(job, band.task, RECENT_ENTROPY, losses)
    cdef index width = chunk_vectors(losses), i
    for i in range(width):
        recent[i] += simd_times(weights[i], losses[i])
        recent[width + i] += simd_times(weights[i], counts[i])


cdef inline simd share_of_lane(const Tile* tile, index count, simd model) noexcept nogil:
    """Divide a row's count among its lanes."""
    return like(model, count if tile.across else count * (1.0 / CHUNK))


cdef inline void add_softmax(
    const Job* job, const Band* band, const simd* weights, simd* exps, bint compensates
) noexcept nogil:
    cdef const simd* targets = scratch_band(job, band.task, BAND_TARGETS, exps)
    cdef const simd* weighted_targets = class_weighted(job, band, targets)
    cdef simd* overlaps = scratch_band(job, band.task, RECENT_OVERLAPS, exps)
    cdef simd* mismatches = scratch_band(job, band.task, RECENT_MISMATCHES, exps)
    cdef index width = chunk_vectors(exps), chunks = band.tile.chunks, chunk, i, at
    cdef simd[CHUNK] maxima, others, inverses, masses, losses
    cdef simd[5] given
    cdef simd target, gap, e
    find_lane_maxima(&band.tile, exps, &maxima[0])
    clear_lanes(&masses[0])
    clear_lanes(&losses[0])
    # A row's cross-entropy is sum(w q gap) + sum(w q) log(total).
    for chunk in range(chunks if has(job, CROSS_ENTROPY) else 0):
        for i in range(width):
            at = chunk * width + i
            target = load_once(weighted_targets + at)
            add_to_lanes(&masses[0], i, target, compensates)
            gap = lane_gap(maxima[i], exps[at])
            add_to_lanes(&losses[0], i, simd_times(target, gap), compensates)
    exponentiate_band(band, &maxima[0], exps, &others[0], compensates)

    given[3], given[4] = like(exps[0], job.options[ALPHA]), like(exps[0], job.options[BETA])
    for i in range(width):
        inverses[i] = weights[i] / (1 + others[i])
    for chunk in range(chunks):
        for i in range(width):
            at = chunk * width + i
            e, given[2] = exps[at], targets[at]
            # 1 - p would cancel where p is near 1, so it is ((1 - e) + other_exps) / total.
            given[0], given[1] = e * inverses[i], ((1 - e) + others[i]) * inverses[i]
            add_dice_terms(&given[0], overlaps + at, mismatches + at)
    if not has(job, CROSS_ENTROPY):
        return
    settle_lanes(&masses[0], compensates)
    settle_lanes(&losses[0], compensates)
    for i in range(width):
        losses[i] += masses[i] * log1p_finite(others[i])
        if not band_job(job).has_labels:  # Only a mean over class ids counts their weights.
            masses[i] = share_of_lane(&band.tile, 1, masses[i])
    add_entropy(job, band, weights, &losses[0], &masses[0])


cdef inline void add_sigmoids(
    const Job* job, const Band* band, const simd* weights, simd* logits
) noexcept nogil:
    cdef const simd* targets = scratch_band(job, band.task, BAND_TARGETS, logits)
    cdef simd* overlaps = scratch_band(job, band.task, RECENT_OVERLAPS, logits)
    cdef simd* mismatches = scratch_band(job, band.task, RECENT_MISMATCHES, logits)
    cdef index width = chunk_vectors(logits), chunk, i, at
    cdef Lookahead[2] ahead = [band.ahead[0], band.ahead[1]]
    cdef simd[CHUNK] losses, counts
    cdef simd[5] given
    cdef simd[4] terms
    given[3], given[4] = like(logits[0], job.options[ALPHA]), like(logits[0], job.options[BETA])
    for chunk in range(band.tile.chunks):
        request_chunks(ahead, logits)
        for i in range(width):
            at = chunk * width + i
            given[0], given[1] = logits[at], targets[at]
            sigmoid_terms(&given[0], &terms[0])
            given[0], given[1], given[2] = weights[i] * terms[0], weights[i] * terms[1], given[1]
            add_dice_terms(&given[0], overlaps + at, mismatches + at)
            logits[at] = terms[2]  # its cross-entropy
    if not has(job, CROSS_ENTROPY):
        return
    cdef const simd* entropies = class_weighted(job, band, logits)
    clear_lanes(&losses[0])
    for chunk in range(band.tile.chunks):
        for i in range(width):
            add_to_lanes(&losses[0], i, entropies[chunk * width + i], is_long(&band.tile))
    settle_lanes(&losses[0], is_long(&band.tile))
    for i in range(width):
        counts[i] = share_of_lane(&band.tile, job.classes, logits[0])
    add_entropy(job, band, weights, &losses[0], &counts[0])


cdef void add_band(const Job* job, Band* band, simd* weights, simd* logits) noexcept nogil:
    if band_job(job).is_sigmoid:
        add_sigmoids(job, band, weights, logits)
    elif is_long(&band.tile):
        add_softmax(job, band, weights, logits, True)
    else:
        add_softmax(job, band, weights, logits, False)
    if (band.number + 1) % RECENT_BANDS == 0 or band.tile.row + band.tile.rows == band.task.stop:
        save_recent(job, band.task, logits)


cdef void class_sums_task(const Job* job, Task* task) noexcept nogil:
    fill(task_sums(job, task.number), 2 * (job.classes + 1), <double>0)
    if job.is_double:
        clear_recent(job, task, <doubles*>NULL)
        run_bands[doubles](add_band[doubles], job, task, <doubles*>NULL)
    else:
        clear_recent(job, task, <floats*>NULL)
        run_bands[floats](add_band[floats], job, task, <floats*>NULL)


cdef void write_sum(
    const Job* job, Role role, index group, index k, index tasks, const double* found
) noexcept nogil:
    """Add up one of the sums of consecutive tasks, and store it as the group's k-th."""
    cdef const Operand* result = operand_in(job, role)
    cdef Patch one = locate(result, group, 1)
    cdef Sum running = Sum(0, 0)
    cdef index number
    for number in range(tasks):
        add(&running, found[number * 2 * (job.classes + 1)])
    cdef double total = total_of(&running)
    one.data += k * result.layout.dim_stride
    write_patch(result.layout.dtype, &one, &total)


cdef void write_sums(const Job* job, index tasks) noexcept nogil:
    """Each group has that many tasks."""
    cdef index scored = job.dims[DIM_SCORED], images = job.dims[DIM_IMAGES], group, k
    cdef const double* pair
    for group in range(job.groups):
        pair = task_sums(job, group * tasks) + 2 * (job.classes - scored)
        for k in range(scored):
            write_sum(job, OVERLAP, group, k, tasks, pair)
            write_sum(job, MISMATCH, group, k, tasks, pair + 1)
            pair += 2
        # The cross-entropy is of all of an example's images, even where each of those is a group.
        if has(job, CROSS_ENTROPY) and group % images == 0:
            write_sum(job, CROSS_ENTROPY, group, 0, images * tasks, pair)
            write_sum(job, COUNT, group, 0, images * tasks, pair + 1)


cdef int run_dice_sums(Job* job, bint has_labels, bint is_sigmoid) except -1 nogil:
    cdef Tiling tiling = band_tiling(job)
    cdef index grain = max(rows_per_band_task(&tiling), <index>LEAST_SUMMED_ROWS)
    cdef Schedule schedule = schedule_items(job, class_sums_task, min(grain, job.group_size or 1))
    cdef void* found = allocate(schedule.tasks * 2 * (job.classes + 1) * sizeof(double))
    cdef BandJob shared = BandJob(tiling, has_labels, is_sigmoid, found)
    job.shared = &shared
    try:
        run_schedule(job, schedule, bands_size(job, RECENT_ENTROPY, 2))
        if job.has_results:
            write_sums(job, ceil_div(job.group_size, grain))
    finally:
        PyMem_RawFree(found)
    return 0


cdef int run_dice_sums_of_ids(Job* job) except -1 nogil:
    return run_dice_sums(job, has_labels=True, is_sigmoid=False)


cdef int run_dice_sums_of_probabilities(Job* job) except -1 nogil:
    return run_dice_sums(job, has_labels=False, is_sigmoid=False)


cdef int run_dice_sums_of_masks(Job* job) except -1 nogil:
    return run_dice_sums(job, has_labels=False, is_sigmoid=True)
