# Elementwise losses whose target lies in the opposite memory order to their input.
#
# In the input's order, each target would take a cache line of its own. So a task is a rectangle
# of the two axes, whose targets are transposed first.

cdef enum:
    CROSSED_LINES = 8  # along the input's contiguous axis
    CROSSED_RUNS = 2 * BLOCK_LINES  # along the target's


cdef bint has_crossed_target(const Job* job) noexcept nogil:
    if not has(job, TARGET) or not (job.groups == 1 or is_unreduced(job)):
        return False  # the sums of several groups need their items in order
    cdef const Walk* walk = operand_in(job, TARGET).walk
    if walk.ndim != 2 or walk.strides[1] != walk.itemsize or walk.strides[0] == 0:
        return False
    return walk.shape[0] >= LANES and walk.shape[1] >= 4


cdef void run_rectangle(const Job* job, Task* task, real* scratch) noexcept nogil:
    cdef const Operand* target = operand_in(job, TARGET)
    cdef const Walk* walk = target.walk
    cdef index across = ceil_div(walk.shape[1], CROSSED_RUNS)
    cdef index first = task.number // across * CROSSED_LINES * LANES
    cdef index first_run = task.number % across * CROSSED_RUNS
    cdef index count = min(CROSSED_LINES * LANES, walk.shape[0] - first)
    cdef index runs = min(<index>CROSSED_RUNS, walk.shape[1] - first_run)
    cdef real* stage = buffer_for(scratch, SLOTS)  # for each line, that line of every run
    cdef real* buffer = buffer_for(scratch, TARGET)
    cdef index line, run, block
    cdef Patch patch = Patch(NULL, 0, walk.strides[0], 0, walk.itemsize, LANES)
    for line in range(ceil_div(count, LANES)):
        for block in range(ceil_div(runs, BLOCK_LINES)):
            run = block * BLOCK_LINES
            patch.data = target.data + (first + line * LANES) * patch.stride
            patch.data += (first_run + run) * walk.itemsize
            patch.length = min(<index>LANES, count - line * LANES)
            patch.runs = min(<index>BLOCK_LINES, runs - run)
            read_transposed(target, &patch, stage + (line * CROSSED_RUNS + run) * LANES)
    for run in range(runs):
        for line in range(ceil_div(count, LANES)):
            memcpy(
                buffer + line * LANES,
                stage + (line * CROSSED_RUNS + run) * LANES,
                LANES * sizeof(real),
            )
        fill(buffer + count, whole_lines(count) - count, buffer[count - 1])
        run_block(job, task, (first_run + run) * walk.shape[0] + first, count, scratch, True)


cdef void rectangle_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        run_rectangle(job, task, <double*>task.scratch)
    else:
        run_rectangle(job, task, <float*>task.scratch)


cdef int run_crossed(Job* job) except -1 nogil:
    cdef const Walk* walk = operand_in(job, TARGET).walk
    cdef index down = ceil_div(walk.shape[0], CROSSED_LINES * LANES)
    cdef index tasks = down * ceil_div(walk.shape[1], CROSSED_RUNS)
    cdef Schedule schedule = schedule_numbered(rectangle_task, tasks)
    cdef index size = <int>SLOTS * BUFFER + CROSSED_LINES * CROSSED_RUNS * LANES
    schedule.pieces = tasks if job.groups == 1 else 1
    return run_schedule(job, schedule, size * real_size(job))
