# Softmax cross-entropy, and the focal loss.
#
# For a row of logits x with label y, and e = exp(x) up to any common factor, a plain call computes
#
#     loss = lse(x) - x[y]           = log1p(other_exps / e[y])
#     grad = softmax(x) - one_hot(y) = (e, but -other_exps at the label) / total
#
# where other_exps sums e over all but the label, and total = other_exps + e[y]. Nothing in these
# is subtracted, so a confident row keeps its digits. The call goes through these functions:
#
#  1. run_cross_entropy_of_ids, at the end of this file, gives its steps to run_over_softmax
#     (softmax/driver.pxi), which shares the rows among threads. Each thread is then in run_rows.
#  2. read_batch reads the labels and weights of 64 rows. take_shortcut (softmax/label_shortcut.pxi)
#     takes steps 3 to 5 for one tile of them after another. A tile is as many rows as fit the L1
#     cache (rows/tiles.pxi).
#  3. The tile's exponentials go to scratch, and give each row its sums and its -log(p[y]). That is
#     measure_along (softmax/label_shift.pxi) for wide rows, or measure_across (label_strips.pxi).
#  4. conclude_shortcut applies the weights and options, and finds each row's scale / total.
#  5. The tile is stored times that, with -other_exps at each label.
#  6. deliver (core/tasks.pxi) adds up the 64 losses.
#
# This file has the general case, which takes the driver's steps. It serves target probabilities,
# z_loss, adjusted logits, split rows and second derivatives. It also does again any row that the
# shortcut could not do, for an overflow or an infinity.

# In general, class j has a coefficient c[j]: its target probability times its weight. In a plain
# call only the label has one, which is its class weight.
ctypedef struct EntropyState:
    Softmax softmax
    Column coef_sum  # sum(c)
    Column gap_sum  # sum(c * (row_max - x))
    Column label_logit, has_label  # as pick_labels finds them
    Column lse_grad  # the loss's derivative by the lse
    DirectionSums direction  # for a Hessian-vector product


cdef inline EntropyState* entropy_state(const Visit* visit) noexcept nogil:
    return <EntropyState*>visit.state


# With the coefficients c, which include smoothing, the words of softmax/statistics.pxi, and
# p = e / total,
#
#     loss       = coef_sum * log1p(other_exps) + gap_sum + z_loss * lse^2
#     lse_grad   = coef_sum + 2 * z_loss * lse
#     grad[j]    = ((lse_grad * e[j] - c[j]) - c[j] * other_exps) / total
#     hessian[j] = p[j] * (lse_grad * (1 - p[j]) + 2 * z_loss * p[j])
#
# The gradient's numerator is lse_grad * e[j] - c[j] * total, in an order that keeps a tiny
# other_exps. The *soft* coefficients, from target probabilities and smoothing, fill a tile. That of
# a class id is kept apart from them, so that one tile of them can serve many rows.
#
# measure_general reads the coefficients and the logits, and finds the sums. For a Hessian-vector
# product it has a second stage. write_general then finds each derivative in turn.

# Scratch has these tiles, up to the last that the call needs.
cdef enum:
    COEFFICIENTS = OWN_TILES
    SECOND_ORDER  # the Hessian's diagonal, or else the direction v of its product
    GAPS  # for the gradient by the targets


cdef inline bint has_ids(const Job* job) noexcept nogil:
    return row_job(job).op.has_labels


cdef inline bint has_soft_targets(const Job* job) noexcept nogil:
    return not has_ids(job) or job.options[LABEL_SMOOTHING] != 0


cdef inline bint needs_exponentials(const Job* job) noexcept nogil:
    return has(job, INPUT_GRAD) or has(job, VECTOR)


cdef inline bint has_options(const Job* job) noexcept nogil:
    return job.options[LABEL_SMOOTHING] != 0 or job.options[Z_LOSS] != 0 or has(job, HESSIAN)


cdef inline bint is_plain(const Job* job) noexcept nogil:
    """Whether the gradient is a factor times the exponentials, except at the label."""
    return has_ids(job) and not has_options(job)


# Reading a tile.


cdef void load_coefficients(const Job* job, const Visit* visit, real* into) noexcept nogil:
    """Fill a tile with the soft coefficients. Its padding gets 0."""
    cdef const Tile* tile = &visit.tile
    cdef double smoothing = job.options[LABEL_SMOOTHING]
    cdef real kept = <real>(1 - smoothing), uniform = <real>(smoothing / job.classes)
    cdef index band, i, pitch = tile.chunks * CHUNK
    if has_ids(job):
        fill(into, size_of(tile), <real>0)
    else:
        load_tile(operand_in(job, TARGET), tile, into, <real>0)
        validate_probabilities(job, visit.task, tile, visit.rows, into)
    if uniform != 0:
        for band in range(bands_in(tile)):
            for i in range(band * pitch, band * pitch + (pitch if tile.across else tile.classes)):
                into[i] = into[i] * kept + uniform
    if has(job, WEIGHT) and has_soft_targets(job):
        combine_with_tile(operand_in(job, WEIGHT), tile, into, MULTIPLY)


cdef inline bint tiles_share_coefficients(const Job* job) noexcept nogil:
    """Whether those of a task's first tile, which is its largest, serve for all its tiles."""
    cdef bint has_whole_rows = row_job(job).tiling.segments == 1
    return has_ids(job) and has_whole_rows and is_uniform(operand_in(job, WEIGHT))


cdef inline void read_tile(const Job* job, Visit* visit, simd* logits, simd* maxima) noexcept nogil:
    """Put the coefficients and the capped logits in scratch, and their rows' max in `maxima`."""
    if not is_plain(job) and (visit.is_first or not tiles_share_coefficients(job)):
        load_coefficients(job, visit, lanes_of(scratch_tile(job, visit.task, COEFFICIENTS, logits)))
    read_logits(job, visit, logits, maxima)
    shift_infinite_rows(&visit.tile, &entropy_state(visit).softmax, logits)


cdef void keep_gaps(const Job* job, const Visit* visit, const simd* logits) noexcept nogil:
    """They cannot be recovered from their exponentials, which may underflow."""
    cdef const Softmax* softmax = &entropy_state(visit).softmax
    cdef simd* gaps = scratch_tile(job, visit.task, GAPS, logits)
    cdef Strips strips = strips_of(&visit.tile, logits)
    cdef simd shift
    cdef index strip, k, at
    for strip in range(strips.count):
        shift = shift_of_strip(&visit.tile, softmax, strip, logits)
        for k in range(strips.length):
            at = strip * strips.pitch + k * strips.stride
            gaps[at] = shift - logits[at]


cdef void reread_tile(const Job* job, Visit* visit, simd* logits) noexcept nogil:
    """For a segment, put in scratch what measure_sums leaves there for whole rows."""
    cdef const Softmax* softmax = &entropy_state(visit).softmax
    cdef simd[CHUNK] discarded
    read_tile(job, visit, logits, &discarded[0])
    if has(job, TARGET_GRAD):
        keep_gaps(job, visit, logits)
    if needs_exponentials(job):
        exponentiate(&visit.tile, logits, softmax, &visit.traffic, STORES, &discarded[0])


# Measuring.


cdef inline void add_soft_terms(
    const simd* logits, const simd* coefficients, index count, index stride, simd shift, simd* sums
) noexcept nogil:
    """Add `count` vectors to `sums`, which has a coef_sum, its carry, a gap_sum and its carry."""
    cdef simd coef_sum = like(shift, -0.0), gap_sum = coef_sum, coefficient
    cdef index k
    for k in range(count):
        coefficient = load_once(coefficients + k * stride)
        coef_sum += coefficient
        gap_sum += simd_times(coefficient, shift - logits[k * stride])
    simd_add_compensated(sums, sums + 1, coef_sum)
    simd_add_compensated(sums + 2, sums + 3, gap_sum)


cdef void measure_soft_targets(
    const Tile* tile, const simd* logits, const simd* coefficients, EntropyState* state
) noexcept nogil:
    """Find each row's coef_sum and gap_sum over the soft coefficients."""
    cdef Strips strips = strips_of(tile, logits)
    cdef simd[4] sums
    cdef simd shift
    cdef index strip, left, at, stride = strips.stride
    for strip in range(strips.count):
        at, left = strip * strips.pitch, strips.length
        shift = shift_of_strip(tile, &state.softmax, strip, logits)
        sums[0] = sums[1] = sums[2] = sums[3] = like(shift, 0)
        while left > PLAIN_ADDS:
            add_soft_terms(logits + at, coefficients + at, PLAIN_ADDS, stride, shift, &sums[0])
            at, left = at + PLAIN_ADDS * stride, left - PLAIN_ADDS
        add_soft_terms(logits + at, coefficients + at, left, stride, shift, &sums[0])
        store_sums(tile, <simd*>&state.coef_sum, strip, simd_settle(sums[0], sums[1]))
        store_sums(tile, <simd*>&state.gap_sum, strip, simd_settle(sums[2], sums[3]))


cdef inline simd label_coefficient(
    const Job* job, const Rows* rows, index k, const simd* model
) noexcept nogil:
    cdef simd weight = (<simd*>&rows.label_weight)[k]
    return simd_times(like(weight, 1 - job.options[LABEL_SMOOTHING]), weight)


cdef void measure_labels(const Job* job, const Visit* visit, simd* logits) noexcept nogil:
    """Add each row's label to its coef_sum and gap_sum."""
    cdef EntropyState* state = entropy_state(visit)
    cdef simd* label_logit = <simd*>&state.label_logit
    cdef simd* has_label = <simd*>&state.has_label
    cdef simd coef_sum, gap, gap_sum
    cdef index k
    pick_labels(&visit.tile, visit.labels, visit.rows, logits, label_logit, has_label)
    for k in range(row_vectors(&visit.tile, logits)):
        coef_sum = simd_times(has_label[k], label_coefficient(job, visit.rows, k, logits))
        gap = shift_for((<simd*>&state.softmax.row_max)[k]) - label_logit[k]
        gap_sum = simd_times(coef_sum, gap)
        if has_soft_targets(job):
            coef_sum += (<simd*>&state.coef_sum)[k]
            gap_sum += (<simd*>&state.gap_sum)[k]
        (<simd*>&state.coef_sum)[k] = coef_sum
        (<simd*>&state.gap_sum)[k] = gap_sum


cdef void measure_sums(const Job* job, Visit* visit, simd* logits) noexcept nogil:
    """Of whole rows, this also leaves in scratch all that write_general needs."""
    cdef const Tile* tile = &visit.tile
    cdef EntropyState* state = entropy_state(visit)
    cdef Softmax* softmax = &state.softmax
    cdef const simd* coefficients = scratch_tile(job, visit.task, COEFFICIENTS, logits)
    cdef bint writes_early = visit.is_split and row_job(job).op.writes_early
    cdef int flags = COUNTS_TIES
    read_tile(job, visit, logits, <simd*>&softmax.row_max)
    if has(job, TARGET_GRAD) and not visit.is_split:
        keep_gaps(job, visit, logits)
    if has_soft_targets(job):
        measure_soft_targets(tile, logits, coefficients, state)
    if has_ids(job):
        measure_labels(job, visit, logits)
    if needs_exponentials(job) and (writes_early or not visit.is_split):
        flags += STORES
    exponentiate(tile, logits, softmax, &visit.traffic, flags, <simd*>&softmax.other_exps)
    if writes_early:
        store_exponentials_early(job, tile, lanes_of(logits))


cdef void load_direction(const Job* job, const Visit* visit, simd* direction) noexcept nogil:
    """Read the v of a Hessian-vector product.

    By the chain rule, a cap makes the softmax see v * slope, and adds grad * curvature * v to the
    product. So both of those are multiplied by v here.
    """
    cdef const simd* slopes = cap_slopes(job, visit, direction)
    cdef simd* curvatures = cap_curvatures(job, visit, direction)
    cdef index i
    load_tile(operand_in(job, VECTOR), &visit.tile, lanes_of(direction), 0)
    if has_cap(job):
        for i in range(vectors_in(&visit.tile, direction)):
            curvatures[i] *= direction[i]
            direction[i] *= slopes[i]


cdef void measure_general(const Job* job, Visit* visit, simd* logits) noexcept nogil:
    cdef simd* direction = scratch_tile(job, visit.task, SECOND_ORDER, logits)
    if visit.stage == 0:
        measure_sums(job, visit, logits)
        return
    if visit.is_split:
        reread_tile(job, visit, logits)
    load_direction(job, visit, direction)
    measure_direction(&visit.tile, logits, direction, &entropy_state(visit).direction)


cdef void merge_entropy(const Job* job, Visit* visit, const real* model) noexcept nogil:
    cdef EntropyState* state = entropy_state(visit)
    cdef real* coef_sum = <real*>&state.coef_sum
    cdef real* gap_sum = <real*>&state.gap_sum
    cdef Sum running = Sum(0, 0)
    cdef real gap, correction
    cdef index s
    if visit.stage == 1:
        merge_direction(job, visit, &state.direction, model)
        return
    merge_softmax(job, visit, &state.softmax, <real>1)
    add_segments(job, visit, coef_sum)
    for s in range(row_job(job).tiling.segments):  # each measured its gaps from its own max
        gap = gap_of_segment(job, visit, s, <real*>&state.softmax.row_max)
        correction = times(in_segment(job, visit, s, coef_sum), gap)
        add(&running, in_segment(job, visit, s, gap_sum) + correction)
    gap_sum[0] = <real>total_of(&running)


cdef inline simd label_gap(const EntropyState* state, index k, const simd* model) noexcept nogil:
    """In a plain call, no other class is in coef_sum and gap_sum."""
    cdef simd coef_sum = (<simd*>&state.coef_sum)[k]
    return where(equal(coef_sum, 0), 0, (<simd*>&state.gap_sum)[k] / coef_sum)


cdef void conclude_entropy(const Job* job, Visit* visit, simd* losses) noexcept nogil:
    cdef const EntropyState* state = entropy_state(visit)
    cdef simd log_total, lse, loss
    cdef index k
    if not has(job, VALUE):
        return
    for k in range(row_vectors(&visit.tile, losses)):
        log_total = log_total_of(&state.softmax, k, losses)
        lse = (<simd*>&state.softmax.row_max)[k] + log_total
        loss = (<simd*>&state.coef_sum)[k] * log_total + (<simd*>&state.gap_sum)[k]
        loss += simd_times(like(loss, job.options[Z_LOSS]), lse * lse)
        if job.options[GAMMA] != 0:
            loss *= focal_factor(job, label_gap(state, k, losses) + log_total, False)
        losses[k] = weighted(visit.rows, k, loss)


# Writing a plain gradient, which takes no pass over the tile but the one that stores it.


cdef inline void find_plain_factors(const Job* job, Visit* visit, const simd* model) noexcept nogil:
    cdef const EntropyState* state = entropy_state(visit)
    cdef simd* grad_factor = <simd*>&visit.rows.grad_factor
    cdef simd factor, log_loss
    cdef index k
    for k in range(row_vectors(&visit.tile, model)):
        factor = (<simd*>&state.coef_sum)[k]
        if job.options[GAMMA] != 0:
            log_loss = label_gap(state, k, model) + log_total_of(&state.softmax, k, model)
            factor *= focal_factor(job, log_loss, True)
        factor /= 1 + other_exps_of(&state.softmax, k, model)
        grad_factor[k] = simd_times(weighted_scale(visit.rows, k, model), factor)


cdef void write_plain(const Job* job, Visit* visit, simd* exps) noexcept nogil:
    """Subtract the total at the label in two parts, since their sum would round other_exps away."""
    cdef const simd* other_exps = <simd*>&entropy_state(visit).softmax.other_exps
    cdef simd[CHUNK] ones
    fill(lanes_of(&ones[0]), CHUNK, upscaled(first_lane(like(exps[0], 1))))
    find_plain_factors(job, visit, exps)
    subtract_at_labels(&visit.tile, visit.labels, visit.rows, exps, &ones[0])
    subtract_at_labels(&visit.tile, visit.labels, visit.rows, exps, other_exps)
    undo_upscaling(&visit.tile, exps, <simd*>&visit.rows.grad_factor)
    store_input_grad(job, visit, exps)


cdef void write_stored_segment(const Job* job, Visit* visit, real* buffer) noexcept nogil:
    """Rescale the exponentials that measure_sums left in the output, and add the labels' terms."""
    cdef const Tile* tile = &visit.tile
    cdef const EntropyState* state = entropy_state(visit)
    cdef int64_t[CHUNK] labels
    cdef real[CHUNK] gaps, label_grads
    cdef real deficit
    cdef index k, r
    find_plain_factors(job, visit, vectors_of(buffer))
    for k in range(row_vectors(tile, vectors_of(buffer))):
        vectors_of(&gaps[0])[k] = label_gap(state, k, vectors_of(buffer))
    for r in range(tile.rows):
        deficit = (1 - exp_of(-gaps[r], 0)) + downscaled((<real*>&state.softmax.other_exps)[r])
        label_grads[r] = times((<real*>&visit.rows.grad_factor)[r], -deficit)
        label_grads[r] *= (<real*>&visit.rows.scale_rest)[r]
        labels[r] = visit.labels[r] if has_class(tile, visit.labels[r]) else NO_LABEL
    rescale_stored_exponentials(job, visit, &state.softmax, buffer)
    write_at_labels(output_of(job), tile.row, tile.rows, labels, &label_grads[0])


# Writing any other. Each derivative by the logits is first found as a *numerator*, which is total
# times too large. Storing it then applies the row's grad_factor, which is scale / total.


cdef inline void find_general_factors(
    const Job* job, const Visit* visit, const simd* model
) noexcept nogil:
    """Find each row's lse_grad and grad_factor."""
    cdef EntropyState* state = entropy_state(visit)
    cdef simd* lse_grad = <simd*>&state.lse_grad
    cdef simd* grad_factor = <simd*>&visit.rows.grad_factor
    cdef simd twice_z_loss = like(lse_grad[0], 2 * job.options[Z_LOSS]), inverse
    cdef index k
    for k in range(row_vectors(&visit.tile, model)):
        lse_grad[k] = (<simd*>&state.coef_sum)[k]
        if first_lane(twice_z_loss) != 0:
            lse_grad[k] += twice_z_loss * lse_of(&state.softmax, k, model)
        inverse = like(twice_z_loss, 1) / (1 + other_exps_of(&state.softmax, k, model))
        grad_factor[k] = simd_times(weighted_scale(visit.rows, k, model), inverse)


cdef inline simd times_upscaled(simd factor, simd x) noexcept nogil:
    """factor * downscaled(x), in an order that underflows only if the result does."""
    cdef simd size = simd_magnitude(factor)
    cdef simd early = simd_downscaled(where(greater(size, 1), factor, 1))
    return (early * x) * where(greater(size, 1), 1, factor)


cdef void find_hessian_numerators(
    const Job* job, const Visit* visit, const simd* exps, simd* into
) noexcept nogil:
    """1 - p would cancel where p is near 1, so it is found as ((1 - e) + other_exps) / total."""
    cdef const Tile* tile = &visit.tile
    cdef const EntropyState* state = entropy_state(visit)
    cdef Strips strips = strips_of(tile, exps)
    cdef simd one = like(exps[0], upscaled(1.0)), twice_z_loss = like(one, 2 * job.options[Z_LOSS])
    cdef simd lse_grad, other_exps, inverse, e, p
    cdef index strip, k, at
    for strip in range(strips.count):
        lse_grad = of_strip(tile, <simd*>&state.lse_grad, strip)
        other_exps = of_strip(tile, <simd*>&state.softmax.other_exps, strip)
        inverse = like(one, 1) / (1 + simd_downscaled(other_exps))
        for k in range(strips.length):
            at = strip * strips.pitch + k * strips.stride
            e = exps[at]
            p = e * inverse
            into[at] = (
                times_upscaled(lse_grad, simd_downscaled(p * ((one - e) + other_exps)))
                + times_upscaled(twice_z_loss, simd_downscaled(p * e))
            )


cdef void subtract_coefficients(
    const Tile* tile, const simd* coefficients, const EntropyState* state, simd* exps
) noexcept nogil:
    """Turn the exponentials into the gradient's numerators, except for a class id's own term."""
    cdef Strips strips = strips_of(tile, exps)
    cdef simd[CHUNK] exp_factors
    cdef simd exp_factor, other_exps, c
    cdef index strip, k, at
    for k in range(row_vectors(tile, exps)):
        exp_factors[k] = (<simd*>&state.lse_grad)[k]
    undo_upscaling(tile, exps, &exp_factors[0])
    for strip in range(strips.count):
        exp_factor = of_strip(tile, &exp_factors[0], strip)
        other_exps = simd_downscaled(of_strip(tile, <simd*>&state.softmax.other_exps, strip))
        for k in range(strips.length):
            at = strip * strips.pitch + k * strips.stride
            c = coefficients[at]
            exps[at] = (exp_factor * exps[at] - c) - c * other_exps


cdef void subtract_labels(const Job* job, const Visit* visit, simd* grads) noexcept nogil:
    """Subtract c * total at each label.

    Forming the total would round a tiny other_exps away, so c and c * other_exps are subtracted in
    turn. With smoothing, its share of the gradient swamps such digits, and one subtraction will do.
    """
    cdef const Tile* tile = &visit.tile
    cdef bint is_smoothed = job.options[LABEL_SMOOTHING] != 0
    cdef simd[CHUNK] amounts
    cdef simd other_exps
    cdef index k
    for k in range(row_vectors(tile, grads)):
        amounts[k] = label_coefficient(job, visit.rows, k, grads)
    if not is_smoothed:
        subtract_at_labels(tile, visit.labels, visit.rows, grads, &amounts[0])
    for k in range(row_vectors(tile, grads)):
        other_exps = simd_downscaled((<simd*>&entropy_state(visit).softmax.other_exps)[k])
        amounts[k] *= other_exps + like(other_exps, is_smoothed)
    subtract_at_labels(tile, visit.labels, visit.rows, grads, &amounts[0])


cdef void find_grad_numerators(const Job* job, const Visit* visit, simd* exps) noexcept nogil:
    """Overwrite the exponentials with the numerators of the gradient by the capped logits."""
    cdef const simd* coefficients = scratch_tile(job, visit.task, COEFFICIENTS, exps)
    subtract_coefficients(&visit.tile, coefficients, entropy_state(visit), exps)
    if has_ids(job):
        subtract_labels(job, visit, exps)


cdef void write_derivatives(const Job* job, Visit* visit, simd* values) noexcept nogil:
    """Store the gradient by the input, and the Hessian's diagonal if that is wanted."""
    cdef simd* hessians = scratch_tile(job, visit.task, SECOND_ORDER, values)
    cdef const simd* slopes = cap_slopes(job, visit, values)
    cdef const simd* curvatures = cap_curvatures(job, visit, values)
    cdef bint has_hessian = has(job, HESSIAN)
    cdef index i
    find_general_factors(job, visit, values)
    if has_hessian:
        find_hessian_numerators(job, visit, values, hessians)
    find_grad_numerators(job, visit, values)
    if has_hessian and has_cap(job):  # the chain rule, from the capped logits to the input
        for i in range(vectors_in(&visit.tile, values)):
            hessians[i] = hessians[i] * slopes[i] * slopes[i] + values[i] * curvatures[i]
    if has_hessian:
        store_derivatives(operand_in(job, HESSIAN), &visit.tile, lanes_of(hessians), visit.rows)
    store_input_grad(job, visit, values)


cdef void write_product(const Job* job, Visit* visit, simd* values) noexcept nogil:
    """Store the whole Hessian times v. By the logits that the softmax sees, that is

        lse_grad * p * (v - sum(p * v)) + 2 * z_loss * p * sum(p * v)
    """
    cdef const EntropyState* state = entropy_state(visit)
    cdef simd* direction = scratch_tile(job, visit.task, SECOND_ORDER, values)
    cdef const simd* slopes = cap_slopes(job, visit, values)
    cdef const simd* curvatures = cap_curvatures(job, visit, values)
    cdef simd* product = direction if has_cap(job) else values  # a cap needs the exponentials again
    cdef index i
    if visit.is_split:
        load_direction(job, visit, direction)
    find_general_factors(job, visit, values)
    multiply_by_jacobian(
        &visit.tile,
        values,
        direction,
        &state.softmax,
        &state.direction,
        <simd*>&state.lse_grad,
        like(values[0], 2 * job.options[Z_LOSS]),
        product,
    )
    if has_cap(job):
        find_grad_numerators(job, visit, values)
        for i in range(vectors_in(&visit.tile, values)):
            values[i] = product[i] * slopes[i] + values[i] * curvatures[i]
    store_scaled_output(job, visit, values)


cdef void write_target_grad(const Job* job, const Visit* visit, simd* grads) noexcept nogil:
    """Store the gradient by the target probabilities: (1 - smoothing) * weight[j] * -log(p[j]).

    -log(p[j]) is gap[j] + log(total). Neither is negative, so nothing cancels.
    """
    cdef const Tile* tile = &visit.tile
    cdef const EntropyState* state = entropy_state(visit)
    cdef const simd* gaps = scratch_tile(job, visit.task, GAPS, grads)
    cdef simd[CHUNK] log_totals
    cdef simd log_total, kept = like(grads[0], 1 - job.options[LABEL_SMOOTHING])
    cdef Strips strips = strips_of(tile, grads)
    cdef index strip, k, at
    fill(lanes_of(grads), size_of(tile), first_lane(kept))
    if has(job, WEIGHT):
        combine_with_tile(operand_in(job, WEIGHT), tile, lanes_of(grads), MULTIPLY)
    for k in range(row_vectors(tile, grads)):
        log_total = log_total_of(&state.softmax, k, grads)
        # A target out of range has made coef_sum NaN, and must fill its row with NaN here too.
        log_totals[k] = nan_if_nan((<simd*>&state.coef_sum)[k], log_total)
        (<simd*>&visit.rows.grad_factor)[k] = weighted_scale(visit.rows, k, grads)
    for strip in range(strips.count):
        log_total = of_strip(tile, &log_totals[0], strip)
        for k in range(strips.length):
            at = strip * strips.pitch + k * strips.stride
            grads[at] = simd_times(grads[at], gaps[at] + log_total)
    store_derivatives(operand_in(job, TARGET_GRAD), tile, lanes_of(grads), visit.rows)


cdef void write_general(const Job* job, Visit* visit, simd* exps) noexcept nogil:
    if visit.is_split and row_job(job).op.writes_early:
        write_stored_segment(job, visit, lanes_of(exps))
        return
    if visit.is_split:
        reread_tile(job, visit, exps)
    if is_plain(job):
        write_plain(job, visit, exps)
    elif has(job, VECTOR):
        write_product(job, visit, exps)
    elif has(job, INPUT_GRAD):
        write_derivatives(job, visit, exps)
    if has(job, TARGET_GRAD):  # last, since it overwrites the coefficients
        write_target_grad(job, visit, scratch_tile(job, visit.task, COEFFICIENTS, exps))


# The entry points.


cdef int last_tile(const Job* job) noexcept nogil:
    if has(job, TARGET_GRAD):
        return GAPS
    return SECOND_ORDER if has(job, HESSIAN) else COEFFICIENTS


cdef RowOperator entropy_operator(const Job* job, bint has_labels) noexcept nogil:
    return RowOperator(
        measure=Step(measure_general[floats], measure_general[doubles]),
        merge=ScalarStep(merge_entropy[float], merge_entropy[double]),
        write=Step(write_general[floats], write_general[doubles]),
        conclude=Step(conclude_entropy[floats], conclude_entropy[doubles]),
        shortcut=NO_SHORTCUT,
        stages=2 if has(job, VECTOR) and job.has_results else 1,
        state_size=max(sizeof(EntropyState), sizeof(LabelSums)),
        tiles=last_tile(job) + 1,
        has_labels=has_labels,
        has_id_lists=False,
        writes_early=False,
    )


cdef int run_cross_entropy_of_ids(Job* job) except -1 nogil:
    cdef RowOperator op = entropy_operator(job, True)
    if not has_options(job):
        op.tiles, op.writes_early = OWN_TILES, can_write_early(job, INPUT_GRAD)
    if can_take_shortcut(job):
        op.shortcut = Step(take_shortcut[floats], take_shortcut[doubles])
    return run_over_softmax(job, op)


cdef int run_cross_entropy_of_probabilities(Job* job) except -1 nogil:
    return run_over_softmax(job, entropy_operator(job, False))
