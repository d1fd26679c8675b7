# The way back from the Dice loss's sums to the logits. _ops/dice/kernels.py defines the sums.
#
# The gradient by a sample's probabilities is its *direction*. The activation's Jacobian times that
# is the gradient by its logits.

cdef enum:
    # After these bands comes a chunk of the loss's derivative by the summed cross-entropy.
    BY_OVERLAPS = OWN_BANDS
    BY_MISMATCHES, DIRECTIONS, BY_ENTROPY


cdef void load_scored(const Job* job, Role role, const Tile* tile, real* buffer) noexcept nogil:
    """Load a band of an operand that has only the classes that are scored. The others get 0."""
    cdef const Operand* operand = operand_in(job, role)
    cdef index scored = job.dims[DIM_SCORED], stride = operand.layout.dim_stride, row = 0, at
    cdef Patch patch
    fill(buffer, size_of(tile), <real>0)
    while row < tile.rows:
        patch = locate(operand, tile.row + row, tile.rows - row)
        if tile.across:
            patch = Patch(patch.data, patch.length, patch.stride, scored, stride, CHUNK)
        else:
            patch = Patch(patch.data, scored, stride, 1, 0, 0)
        at = place_of_label(tile, job.classes - scored, row)
        read_patch(operand.layout.dtype, &patch, buffer + at)
        row += patch.length


cdef void load_slopes(const Job* job, const Band* band, const simd* model) noexcept nogil:
    cdef const Tile* tile = &band.tile
    cdef simd* by_overlap = scratch_band(job, band.task, BY_OVERLAPS, model)
    cdef simd* by_mismatch = scratch_band(job, band.task, BY_MISMATCHES, model)
    cdef simd* by_entropy = scratch_band(job, band.task, BY_ENTROPY, model)
    cdef simd[CHUNK] of_rows
    load_scored(job, BY_OVERLAP, tile, lanes_of(by_overlap))
    load_scored(job, BY_MISMATCH, tile, lanes_of(by_mismatch))
    fill(lanes_of(&of_rows[0]), CHUNK, 0)
    gather(operand_in(job, BY_CROSS_ENTROPY), tile.row, tile.rows, lanes_of(&of_rows[0]))
    of_band(tile, lanes_of(&of_rows[0]), lanes_of(by_entropy))


cdef inline simd direction_at(
    const simd* targets, const simd* by_overlap, const simd* by_mismatch, index at, simd* given
) noexcept nogil:
    """`given` has room for the arguments of dice_direction, and holds alpha and beta already."""
    cdef simd direction
    given[0], given[1], given[2] = targets[at], by_overlap[at], by_mismatch[at]
    dice_direction(given, &direction)
    return direction


cdef inline void through_softmax(
    const Job* job, const Band* band, simd* factors, simd* exps, bint has_entropy, bint compensates
) noexcept nogil:
    """softmax/jacobian.pxi explains why sum(e v) is kept in two parts."""
    cdef const Tile* tile = &band.tile
    cdef const simd* targets = scratch_band(job, band.task, BAND_TARGETS, exps)
    cdef const simd* weighted_targets = class_weighted(job, band, targets)
    cdef const simd* by_overlap = scratch_band(job, band.task, BY_OVERLAPS, exps)
    cdef const simd* by_mismatch = scratch_band(job, band.task, BY_MISMATCHES, exps)
    cdef const simd* by_entropy = scratch_band(job, band.task, BY_ENTROPY, exps)
    cdef simd* directions = scratch_band(job, band.task, DIRECTIONS, exps)
    cdef index width = chunk_vectors(exps), chunks = tile.chunks, chunk, i, at
    cdef simd[CHUNK] maxima, others, inverses, at_max, at_others, masses
    cdef simd[5] given
    cdef simd e, v, slope
    find_lane_maxima(tile, exps, &maxima[0])
    exponentiate_band(band, &maxima[0], exps, &others[0], compensates)
    clear_lanes(&at_max[0])
    clear_lanes(&at_others[0])
    clear_lanes(&masses[0])
    given[3], given[4] = like(exps[0], job.options[ALPHA]), like(exps[0], job.options[BETA])
    for chunk in range(chunks):
        for i in range(width):
            at = chunk * width + i
            e, v = exps[at], direction_at(targets, by_overlap, by_mismatch, at, &given[0])
            at_max[i] = where(less(e, 1), at_max[i], at_max[i] + v)
            add_to_lanes(&at_others[0], i, where(less(e, 1), e * v, 0), compensates)
            if has_entropy:
                add_to_lanes(&masses[0], i, weighted_targets[at], compensates)
            directions[at] = v
    share_sums(tile, &at_max[0], False)
    share_sums(tile, &at_others[0], compensates)
    share_sums(tile, &masses[0], compensates)

    for i in range(width):
        inverses[i] = like(exps[0], 1) / (1 + others[i])
        factors[i] = simd_times(factors[i], inverses[i])
    for chunk in range(chunks):
        for i in range(width):
            at = chunk * width + i
            e, v = exps[at], directions[at]
            v = e * (inverses[i] * ((v - at_max[i]) + (v * others[i] - at_others[i])))
            if has_entropy:
                given[0], given[1] = e, weighted_targets[at]
                given[2], given[3] = masses[i], others[i]
                softmax_entropy_slope(&given[0], &slope)
                v += by_entropy[i] * slope
            exps[at] = v


cdef inline void through_sigmoids(const Job* job, const Band* band, simd* logits) noexcept nogil:
    cdef simd* targets = scratch_band(job, band.task, BAND_TARGETS, logits)
    cdef const simd* by_overlap = scratch_band(job, band.task, BY_OVERLAPS, logits)
    cdef const simd* by_mismatch = scratch_band(job, band.task, BY_MISMATCHES, logits)
    cdef const simd* by_entropy = scratch_band(job, band.task, BY_ENTROPY, logits)
    cdef index width = chunk_vectors(logits), chunk, i, at
    cdef Lookahead[2] ahead = [band.ahead[0], band.ahead[1]]
    cdef simd[5] given
    cdef simd[4] terms
    cdef simd direction
    given[3], given[4] = like(logits[0], job.options[ALPHA]), like(logits[0], job.options[BETA])
    for chunk in range(band.tile.chunks):
        request_chunks(ahead, logits)
        for i in range(width):
            at = chunk * width + i
            direction = direction_at(targets, by_overlap, by_mismatch, at, &given[0])
            given[0], given[1] = logits[at], targets[at]
            sigmoid_terms(&given[0], &terms[0])
            # The cross-entropy's gradient takes the target's place.
            logits[at], targets[at] = terms[0] * terms[1] * direction, terms[3]
    if not has(job, BY_CROSS_ENTROPY):
        return
    cdef const simd* slopes = class_weighted(job, band, targets)
    for chunk in range(band.tile.chunks):
        for i in range(width):
            logits[chunk * width + i] += by_entropy[i] * slopes[chunk * width + i]


cdef void write_band(const Job* job, Band* band, simd* factors, simd* logits) noexcept nogil:
    cdef bint has_entropy = has(job, BY_CROSS_ENTROPY)
    if band.has_new_group:
        load_slopes(job, band, logits)
    if band_job(job).is_sigmoid:
        through_sigmoids(job, band, logits)
    elif is_long(&band.tile):
        through_softmax(job, band, factors, logits, has_entropy, True)
    elif has_entropy:  # With constants, the loops over an image's few classes have no branches.
        through_softmax(job, band, factors, logits, True, False)
    else:
        through_softmax(job, band, factors, logits, False, False)
    store_scaled(operand_in(job, INPUT_GRAD), &band.tile, lanes_of(logits), lanes_of(factors))


cdef void dice_gradient_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        run_bands[doubles](write_band[doubles], job, task, <doubles*>NULL)
    else:
        run_bands[floats](write_band[floats], job, task, <floats*>NULL)


cdef int run_dice_grad(Job* job, bint has_labels, bint is_sigmoid) except -1 nogil:
    cdef BandJob shared = BandJob(band_tiling(job), has_labels, is_sigmoid, NULL)
    cdef Schedule schedule = schedule_items(
        job, dice_gradient_task, rows_per_band_task(&shared.tiling)
    )
    job.shared = &shared
    return run_schedule(job, schedule, bands_size(job, BY_ENTROPY, 1))


cdef int run_dice_grad_of_ids(Job* job) except -1 nogil:
    return run_dice_grad(job, has_labels=True, is_sigmoid=False)


cdef int run_dice_grad_of_probabilities(Job* job) except -1 nogil:
    return run_dice_grad(job, has_labels=False, is_sigmoid=False)


cdef int run_dice_grad_of_masks(Job* job) except -1 nogil:
    return run_dice_grad(job, has_labels=False, is_sigmoid=True)
