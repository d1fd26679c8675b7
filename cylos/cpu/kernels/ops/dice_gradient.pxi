# The way back from the Dice loss's sums to the logits. _ops/dice/kernels.py defines the sums.
#
# The gradient by a sample's probabilities is its *direction*. A softmax takes two stages: the first
# measures the softmax, and the second finds the direction and its sums for the Jacobian. Writing
# then multiplies the two. A sigmoid needs no sums, and so does all of its work as it writes.

ctypedef struct DiceState:
    Softmax softmax
    DirectionSums direction
    Column mass  # sum(w q), for the cross-entropy

cdef enum:
    DICE_TARGETS = OWN_TILES
    DIRECTIONS, BY_OVERLAPS, BY_MISMATCHES, DICE_WEIGHTS, DICE_TILES


cdef inline DiceState* dice_state(const Visit* visit) noexcept nogil:
    return <DiceState*>visit.state


cdef void load_class_values(const Job* job, const Visit* visit, const simd* model) noexcept nogil:
    cdef const Tile* tile = &visit.tile
    cdef index lacking = job.classes - job.dims[DIM_SCORED]
    cdef simd* by_overlap = scratch_tile(job, visit.task, BY_OVERLAPS, model)
    cdef simd* by_mismatch = scratch_tile(job, visit.task, BY_MISMATCHES, model)
    cdef simd* class_weights = scratch_tile(job, visit.task, DICE_WEIGHTS, model)
    load_last_classes(operand_in(job, BY_OVERLAP), lacking, tile, lanes_of(by_overlap))
    load_last_classes(operand_in(job, BY_MISMATCH), lacking, tile, lanes_of(by_mismatch))
    if has(job, WEIGHT):
        load_tile(operand_in(job, WEIGHT), tile, lanes_of(class_weights), 0)


cdef void keep_class_values(const Job* job, Visit* visit, simd* model) noexcept nogil:
    """Load them when a tile of whole rows is first measured. A segment loads them at each use."""
    if needs_class_values(job, visit) and not visit.is_split:
        load_class_values(job, visit, model)


cdef void find_direction(const Job* job, Visit* visit, const simd* model) noexcept nogil:
    """Load the targets, and find the direction from them."""
    cdef const simd* by_overlap = scratch_tile(job, visit.task, BY_OVERLAPS, model)
    cdef const simd* by_mismatch = scratch_tile(job, visit.task, BY_MISMATCHES, model)
    cdef simd* targets = scratch_tile(job, visit.task, DICE_TARGETS, model)
    cdef simd* direction = scratch_tile(job, visit.task, DIRECTIONS, model)
    cdef simd[5] given
    cdef index i
    if visit.is_split:
        load_class_values(job, visit, model)
    load_targets(job, visit, targets)
    given[3], given[4] = like(model[0], job.options[ALPHA]), like(model[0], job.options[BETA])
    for i in range(vectors_in(&visit.tile, model)):
        given[0], given[1], given[2] = targets[i], by_overlap[i], by_mismatch[i]
        dice_direction(&given[0], direction + i)


cdef inline void read_entropy_scales(const Job* job, const Tile* tile, real* into) noexcept nogil:
    """Each row gets the loss's derivative by the summed cross-entropy."""
    fill(into, CHUNK, <real>0)
    gather(operand_in(job, BY_CROSS_ENTROPY), tile.row, tile.rows, into)


# ---- Through a softmax ----


cdef void prepare_softmax_tile(const Job* job, Visit* visit, simd* exps) noexcept nogil:
    """Find the direction and w q, and the exponentials too if the row is split."""
    cdef const Softmax* softmax = &dice_state(visit).softmax
    cdef const simd* class_weights = scratch_tile(job, visit.task, DICE_WEIGHTS, exps)
    cdef simd[CHUNK] discarded
    if visit.is_split:
        reread_logits(job, visit, softmax, exps)
        exponentiate(&visit.tile, exps, softmax, &visit.traffic, STORES, &discarded[0])
    find_direction(job, visit, exps)
    weigh_classes(job, &visit.tile, class_weights, scratch_tile(job, visit.task, DICE_TARGETS, exps))


cdef void measure_dice(const Job* job, Visit* visit, simd* exps) noexcept nogil:
    cdef const Tile* tile = &visit.tile
    cdef DiceState* state = dice_state(visit)
    cdef Softmax* softmax = &state.softmax
    cdef const simd* direction = scratch_tile(job, visit.task, DIRECTIONS, exps)
    if visit.stage == 0:
        read_logits(job, visit, exps, <simd*>&softmax.row_max)
        shift_infinite_rows(tile, softmax, exps)
        exponentiate(
            tile, exps, softmax, &visit.traffic, STORES + COUNTS_TIES, <simd*>&softmax.other_exps
        )
        keep_class_values(job, visit, exps)
        return
    prepare_softmax_tile(job, visit, exps)
    measure_direction(tile, exps, direction, &state.direction)
    if has(job, BY_CROSS_ENTROPY):
        sum_each_row(tile, scratch_tile(job, visit.task, DICE_TARGETS, exps), <simd*>&state.mass)


cdef void merge_dice(const Job* job, Visit* visit, const real* model) noexcept nogil:
    if visit.stage == 0:
        merge_softmax(job, visit, &dice_state(visit).softmax, <real>1)
    else:
        merge_direction(job, visit, &dice_state(visit).direction, model)
        add_segments(job, visit, <real*>&dice_state(visit).mass)


cdef void add_softmax_entropy(
    const Job* job, const Visit* visit, const simd* of_dice, simd* exps
) noexcept nogil:
    """Overwrite the exponentials with the sum of the two gradients, times each row's total."""
    cdef const Tile* tile = &visit.tile
    cdef const DiceState* state = dice_state(visit)
    cdef const simd* targets = scratch_tile(job, visit.task, DICE_TARGETS, exps)
    cdef Strips strips = strips_of(tile, exps)
    cdef simd[CHUNK] scales
    cdef simd[4] given
    cdef simd scale, slope
    cdef index strip, k, at
    read_entropy_scales(job, tile, lanes_of(&scales[0]))
    for strip in range(strips.count):
        scale = of_strip(tile, &scales[0], strip)
        given[2] = of_strip(tile, <simd*>&state.mass, strip)
        given[3] = simd_downscaled(of_strip(tile, <simd*>&state.softmax.other_exps, strip))
        for k in range(strips.length):
            at = strip * strips.pitch + k * strips.stride
            given[0], given[1] = simd_downscaled(exps[at]), targets[at]
            softmax_entropy_slope(&given[0], &slope)
            exps[at] = of_dice[at] + scale * slope


cdef void write_dice(const Job* job, Visit* visit, simd* exps) noexcept nogil:
    cdef const Tile* tile = &visit.tile
    cdef const DiceState* state = dice_state(visit)
    cdef simd* direction = scratch_tile(job, visit.task, DIRECTIONS, exps)
    cdef simd* of_dice = direction if has(job, BY_CROSS_ENTROPY) else exps
    cdef simd* grad_factor = <simd*>&visit.rows.grad_factor
    cdef simd[CHUNK] ones
    cdef simd zero = like(grad_factor[0], 0), inverse
    cdef index k
    if visit.is_split:
        prepare_softmax_tile(job, visit, exps)
    for k in range(row_vectors(tile, exps)):
        ones[k] = like(zero, 1)
        inverse = ones[k] / (1 + other_exps_of(&state.softmax, k, exps))
        grad_factor[k] = simd_times(weighted_scale(visit.rows, k, exps), inverse)
    multiply_by_jacobian(
        tile, exps, direction, &state.softmax, &state.direction, &ones[0], zero, of_dice
    )
    if has(job, BY_CROSS_ENTROPY):
        add_softmax_entropy(job, visit, of_dice, exps)
    store_scaled_output(job, visit, exps)


# ---- Through a sigmoid ----


cdef void merge_nothing(const Job* job, Visit* visit, const real* model) noexcept nogil:
    pass


cdef void write_sigmoid_dice(const Job* job, Visit* visit, simd* logits) noexcept nogil:
    cdef const Tile* tile = &visit.tile
    cdef Strips strips = strips_of(tile, logits)
    cdef const simd* direction = scratch_tile(job, visit.task, DIRECTIONS, logits)
    cdef simd* targets = scratch_tile(job, visit.task, DICE_TARGETS, logits)
    cdef simd[CHUNK] scales
    cdef simd[2] given
    cdef simd[4] terms
    cdef index strip, k, at
    read_plain_logits(job, visit, logits)
    find_direction(job, visit, logits)
    for k in range(vectors_in(tile, logits)):
        given[0], given[1] = logits[k], targets[k]
        sigmoid_terms(&given[0], &terms[0])
        logits[k], targets[k] = terms[0] * terms[1] * direction[k], terms[3]
    if has(job, BY_CROSS_ENTROPY):  # whose slopes have taken the targets' place
        weigh_classes(job, tile, scratch_tile(job, visit.task, DICE_WEIGHTS, logits), targets)
        read_entropy_scales(job, tile, lanes_of(&scales[0]))
        for strip in range(strips.count):
            for k in range(strips.length):
                at = strip * strips.pitch + k * strips.stride
                logits[at] += of_strip(tile, &scales[0], strip) * targets[at]
    for k in range(row_vectors(tile, logits)):
        (<simd*>&visit.rows.grad_factor)[k] = weighted_scale(visit.rows, k, logits)
    store_scaled_output(job, visit, logits)


cdef RowOperator softmax_dice(bint has_labels) noexcept nogil:
    return RowOperator(
        measure=Step(measure_dice[floats], measure_dice[doubles]),
        merge=ScalarStep(merge_dice[float], merge_dice[double]),
        write=Step(write_dice[floats], write_dice[doubles]),
        conclude=Step(no_step[floats], no_step[doubles]),
        stages=2,
        state_size=sizeof(DiceState),
        tiles=DICE_TILES,
        has_labels=has_labels,
        has_id_lists=False,
        writes_early=False,
    )


cdef int run_dice_grad_of_ids(Job* job) except -1 nogil:
    return run_over_softmax(job, softmax_dice(True))


cdef int run_dice_grad_of_probabilities(Job* job) except -1 nogil:
    return run_over_softmax(job, softmax_dice(False))


cdef int run_dice_grad_of_masks(Job* job) except -1 nogil:
    cdef RowOperator op = softmax_dice(False)
    op.measure, op.stages = Step(keep_class_values[floats], keep_class_values[doubles]), 1
    op.merge = ScalarStep(merge_nothing[float], merge_nothing[double])
    op.write = Step(write_sigmoid_dice[floats], write_sigmoid_dice[doubles])
    return run_over_softmax(job, op)
