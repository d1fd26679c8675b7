# What a job over a class axis computes, and the scratch memory that this takes.

cdef enum Goal:
    SOFTMAX, LOG_SOFTMAX, LOGSUMEXP  # the first two write their result where a gradient would go
    ENTROPY_OF_IDS, ENTROPY_OF_PROBABILITIES

ctypedef struct Objective:
    Goal goal
    double smoothing, z_loss
    double softcap  # 0 for none
    Tiling tiling
    void* segment_statistics  # STATISTICS reals for each segment of each row

# Scratch holds a table, a block of coefficients, and then these tiles, as far as they are needed.
cdef enum ScratchTile:
    LOGITS, CAP_SLOPES, CAP_BENDS


cdef inline const Objective* objective_of(const Job* job) noexcept nogil:
    return <const Objective*>job.shared


cdef inline bint has_ids(const Job* job) noexcept nogil:
    return objective_of(job).goal == ENTROPY_OF_IDS


cdef inline bint has_soft_targets(const Job* job) noexcept nogil:
    return objective_of(job).goal == ENTROPY_OF_PROBABILITIES or objective_of(job).smoothing != 0


cdef inline real* scratch_tile(const Job* job, const Task* task, int which, real* _) noexcept nogil:
    cdef index size = tile_elements(&objective_of(job).tiling)
    return <real*>task.scratch + TABLE_SIZE + BLOCK + which * size


cdef inline real* scratch_coefficients(const Task* task, real* _) noexcept nogil:
    return <real*>task.scratch + TABLE_SIZE


cdef size_t class_scratch_size(const Job* job) noexcept nogil:
    cdef const Objective* objective = objective_of(job)
    cdef index tiles = 1 if objective.softcap == 0 else 3 if job.wants & WANTS_HESSIAN else 2
    return (TABLE_SIZE + BLOCK + tiles * tile_elements(&objective.tiling)) * real_size(job)
