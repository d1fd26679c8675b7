# The shortcut of cross-entropy with class ids, from a batch's logits to its losses and gradients.
#
# It takes class weights, the focal loss and label smoothing. Smoothing by s over n classes adds
# s * mean(x[y] - x) to the loss. To the gradient it adds s at the label, and -s / n everywhere.

from libc.math cimport INFINITY
from libc.stdint cimport UINT64_MAX


cdef inline simd focal_factor(const Job* job, simd log_loss, bint of_gradient) noexcept nogil:
    """What the focal loss multiplies the plain loss by, or else the plain gradient."""
    cdef simd[2] given, factors
    given[0], given[1] = log_loss, like(log_loss, job.options[GAMMA])
    focal_factors(&given[0], &factors[0])
    return factors[1] if of_gradient else factors[0]


cdef inline LabelSums* label_sums(const Visit* visit) noexcept nogil:
    """The shortcut is done with a batch before the general case starts, so they share the state."""
    return <LabelSums*>visit.state


cdef inline void apply_options(const Job* job, Visit* visit, simd* losses) noexcept nogil:
    """Turn each row's -log(p[y]) into its loss, and put what multiplies it in its grad_factor."""
    cdef LabelSums* sums = label_sums(visit)
    cdef const simd* label_weights = <simd*>&visit.rows.label_weight
    cdef simd* factors = <simd*>&visit.rows.grad_factor
    cdef simd smoothing = like(losses[0], job.options[LABEL_SMOOTHING])
    cdef index count = row_vectors(&visit.tile, losses), k
    for k in range(count):
        factors[k] = label_weights[k]
    if job.options[GAMMA] != 0:
        for k in range(count):
            factors[k] *= focal_factor(job, losses[k], True)
            losses[k] *= focal_factor(job, losses[k], False)
    if job.options[LABEL_SMOOTHING] != 0:
        for k in range(count):
            losses[k] += smoothing * (<simd*>&sums.mean_margin)[k]
            (<simd*>&sums.other_exps)[k] -= smoothing * (<simd*>&sums.total)[k]
    if has(job, WEIGHT):  # A class weight of 0 cancels an infinite loss, but not a NaN.
        for k in range(count):
            losses[k] = nan_if_nan(losses[k], simd_times(label_weights[k], losses[k]))


cdef inline Epilogue conclude_shortcut(const Job* job, Visit* visit, simd* losses) noexcept nogil:
    """Finish the rows' losses and their needs_redo. Return how to store their gradients."""
    cdef LabelSums* sums = label_sums(visit)
    cdef Rows* rows = visit.rows
    cdef simd* factors = <simd*>&rows.grad_factor
    cdef simd* needs_redo = <simd*>&sums.needs_redo
    cdef simd* offsets = <simd*>&sums.grad_offset
    cdef simd share = like(losses[0], job.options[LABEL_SMOOTHING] / job.classes)
    cdef simd least = nearest_normal(share, 0), infinity = like(share, INFINITY)
    cdef simd scale, factor, size, redo
    cdef index count = row_vectors(&visit.tile, losses), k
    apply_options(job, visit, losses)
    for k in range(count if job.has_derivatives else 0):
        factor = simd_times(weighted_scale(rows, k, losses), factors[k] / (<simd*>&sums.total)[k])
        scale, size = weighted_scale(rows, k, losses) * factors[k], simd_magnitude(factor)
        factors[k], offsets[k] = factor, simd_times(share, scale)
        # Only the general case takes a factor that has underflowed or is infinite, or a scale that
        # is so extreme that it has a second factor.
        redo = where(less(size, least) & not_equal(scale, 0), 1, needs_redo[k])
        redo = where(equal(size, infinity), 1, redo)
        needs_redo[k] = where(equal((<simd*>&rows.scale_rest)[k], 1), redo, 1)
    for k in range(count):
        losses[k] = weighted(rows, k, losses[k])
        needs_redo[k] = where(equal((<simd*>&rows.weight)[k], 0), 0, needs_redo[k])
    return Epilogue(factors, offsets, False)


cdef inline void shortcut_across(const Job* job, Visit* visit, simd* losses) noexcept nogil:
    """A batch is one tile, which is stored whole. So if one row is redone, they all are."""
    cdef LabelSums* sums = label_sums(visit)
    cdef Tile* tile = &visit.tile
    cdef simd* exps = scratch_tile(job, visit.task, LOGITS, losses)
    tile[0] = tile_at(job, &row_job(job).tiling, tile.row, tile.row + tile.rows, 0)
    plan_prefetches(job, tile, &visit.traffic)
    measure_across(job, visit, job.options[LABEL_SMOOTHING] != 0, exps, sums, losses)
    cdef Epilogue epilogue = conclude_shortcut(job, visit, losses)
    if any_lane(max_of_vectors(<simd*>&sums.needs_redo, row_vectors(tile, exps), 1)):
        visit.rows_to_redo = UINT64_MAX
    elif has_output(job):
        store_strips(job, visit, sums, epilogue, exps)


cdef inline void store_done_rows(
    const Job* job, Visit* visit, Epilogue epilogue, real* exps
) noexcept nogil:
    """Skip the rows that are to be redone, since the output may be the input."""
    cdef const Operand* output = output_of(job)
    cdef const LabelSums* sums = label_sums(visit)
    cdef const Tile* tile = &visit.tile
    cdef Patch rows = no_rows()
    cdef char* array
    cdef bint is_done
    cdef index r
    for r in range(tile.rows):
        array = next_row(output, &rows, tile.row + r)
        if visit.labels[r] >= 0:
            exps[visit.labels[r]] = -(<real*>&sums.other_exps)[r]
        is_done = (<real*>&sums.needs_redo)[r] == 0
        if is_done and visit.traffic.exchange.output != NULL:  # Such a tile has a single row.
            start_storing(&visit.traffic.exchange, tile.row, epilogue, exps)
        elif is_done:
            store_classes(output, array, r, epilogue, exps, 0, tile.classes)
        exps += tile.chunks * CHUNK


cdef inline void shortcut_along(const Job* job, Visit* visit, real* losses) noexcept nogil:
    cdef Tile* tile = &visit.tile
    cdef index first = tile.row, count = tile.rows, done = 0, r
    cdef real* exps = lanes_of(scratch_tile(job, visit.task, LOGITS, vectors_of(losses)))
    cdef bint is_smoothed = job.options[LABEL_SMOOTHING] != 0
    cdef LabelSums* sums = label_sums(visit)
    cdef Epilogue epilogue
    read_at_labels(operand_in(job, INPUT), first, count, visit.labels, <real*>&sums.label_logit)
    while done < count:
        tile[0] = tile_at(job, &row_job(job).tiling, first + done, first + count, 0)
        sums = label_sums(visit)
        measure_along(job, visit, is_smoothed, vectors_of(exps), sums, vectors_of(losses + done))
        epilogue = conclude_shortcut(job, visit, vectors_of(losses + done))
        if has_output(job):
            store_done_rows(job, visit, epilogue, exps)
        for r in range(tile.rows):
            if (<real*>&sums.needs_redo)[r]:
                visit.rows_to_redo |= <uint64_t>1 << (done + r)
        skip_rows(visit, tile.rows, exps)
        done += tile.rows
    if visit.rows_to_redo:  # The general case will need the buffer that is being stored.
        finish_storing(&visit.traffic.exchange, vectors_of(exps))


cdef void take_shortcut(const Job* job, Visit* visit, simd* losses) noexcept nogil:
    visit.rows_to_redo = 0
    if row_job(job).tiling.across:
        shortcut_across(job, visit, losses)
    else:
        shortcut_along(job, visit, lanes_of(losses))


cdef bint can_take_shortcut(const Job* job) noexcept nogil:
    cdef Tiling tiling = choose_tiling(job)
    cdef const Operand* input = operand_in(job, INPUT)
    cdef double smoothing = job.options[LABEL_SMOOTHING]
    cdef bint is_dense = (
        can_exchange(input, <double*>NULL) if job.is_double else can_exchange(input, <float*>NULL)
    )
    # With more smoothing than this, its term could cancel most of the loss.
    if smoothing > 0.5 or (smoothing != 0 and has(job, WEIGHT)) or job.options[Z_LOSS] != 0:
        return False
    if has(job, LINEAR_BIAS) or job.options[LOGIT_SCALE] != 0 or has_cap(job):
        return False
    if has(job, HESSIAN) or not job.has_results:
        return False
    return tiling.segments == 1 and (tiling.across or is_dense)
