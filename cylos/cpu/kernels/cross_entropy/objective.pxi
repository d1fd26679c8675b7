# What a job over a class axis computes, and the scratch memory that this takes.

cdef enum Goal:
    SOFTMAX, LOG_SOFTMAX, LOGSUMEXP
    ENTROPY_OF_IDS, ENTROPY_OF_PROBABILITIES

ctypedef struct Objective:
    Goal goal
    double smoothing, z_loss
    double softcap  # 0 for none
    Tiling tiling
    void* segment_statistics  # STATISTICS reals for each segment of each row, and the whole

# Scratch holds a table, and then these tiles, up to the last that is needed. The first two are
# the buffers of exchange.pxi, and change places.
cdef enum ScratchTile:
    LOGITS, SPARE, COEFFICIENT_TILE, CAP_SLOPES, CURVATURES, CAP_BENDS, GAPS


cdef inline const Objective* objective_of(const Job* job) noexcept nogil:
    return <const Objective*>job.shared


cdef inline const Operand* output_of(const Job* job) noexcept nogil:
    """The array of the input's shape that is written first."""
    if objective_of(job).goal < ENTROPY_OF_IDS:
        return operand_in(job, RESULT)
    return operand_in(job, INPUT_GRAD if has(job, INPUT_GRAD) else TARGET_GRAD)


cdef inline bint has_output(const Job* job) noexcept nogil:
    return output_of(job).data != NULL


cdef inline bint has_ids(const Job* job) noexcept nogil:
    return objective_of(job).goal == ENTROPY_OF_IDS


cdef inline bint has_soft_targets(const Job* job) noexcept nogil:
    return objective_of(job).goal == ENTROPY_OF_PROBABILITIES or objective_of(job).smoothing != 0


cdef inline bint is_plain(const Job* job) noexcept nogil:
    """Whether all that is written is exponentials times a factor, but for a label's place."""
    cdef const Objective* objective = objective_of(job)
    if objective.goal != ENTROPY_OF_IDS or has(job, HESSIAN):
        return objective.goal == SOFTMAX
    return objective.smoothing == objective.z_loss == objective.softcap == 0


cdef inline simd* scratch_tile(
    const Job* job, const Task* task, int which, const simd* _
) noexcept nogil:
    if which <= SPARE:
        which ^= task.has_swapped_tiles
    cdef index offset = TABLE_SIZE + which * tile_elements(&objective_of(job).tiling)
    return column(<simd*>task.scratch, offset)


cdef inline bint has_coefficients(const Job* job) noexcept nogil:
    return objective_of(job).goal >= ENTROPY_OF_IDS and not is_plain(job)


cdef size_t class_scratch_size(const Job* job) noexcept nogil:
    cdef const Objective* objective = objective_of(job)
    cdef int last = COEFFICIENT_TILE if has_coefficients(job) else SPARE
    if has(job, TARGET_GRAD):
        last = GAPS
    elif has(job, HESSIAN):
        last = CAP_BENDS if objective.softcap != 0 else CURVATURES
    elif objective.softcap != 0:
        last = CAP_SLOPES
    # The last register of part of a row may reach past its tile.
    return (TABLE_SIZE + (last + 1) * tile_elements(&objective.tiling) + LANES) * real_size(job)
