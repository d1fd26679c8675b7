# The driver of the elementwise losses: blocks, weights and range checks.

cdef enum:
    LONG_RUN = 4 * LANES
    LEAD = 4 * LANES


cdef index next_block_size(const Job* job, index start, index stop) noexcept nogil:
    """Cut blocks where that lets them be used in place: at the input's gaps, and before a tail."""
    cdef const Operand* input = operand_in(job, INPUT)
    cdef bint is_weighted = has(job, WEIGHT) or has(job, SAMPLE_WEIGHT)
    cdef index count = min(<index>(BLOCK if is_weighted else LONG_BLOCK), stop - start)
    if input.data != NULL and input.walk.shape[0] >= LONG_RUN:
        count = locate(input, start, count).length
    return count - count % LANES if count >= LONG_RUN else count


cdef const real* fetch_screened(
    const Job* job, Task* task, Slot slot, index start, index count, real* scratch, bint is_read
) noexcept nogil:
    """`is_read` tells that the values are in the slot's buffer already."""
    cdef const Operand* operand = operand_in(job, slot)
    cdef real* buffer = buffer_for(scratch, slot)
    if operand.data == NULL:
        return buffer  # the formula does not read it
    cdef const real* values = buffer
    if not is_read:
        values = fetch(operand, start, count, buffer)
    if not (operand.walk.bounded and any_outside(operand.walk, values, whole_lines(count))):
        return values
    cdef const real* weights = fetch_weights(job, start, count, scratch)
    cdef index bad = poison_outside(operand.walk, values, weights, whole_lines(count), buffer)
    if bad >= 0:
        report(task, slot, start + bad)
    return buffer


cdef inline number* place_for_result(
    const Job* job, Slot slot, index start, index count, number* buffer
) noexcept nogil:
    if job.is_in_place and overwrites_argument(job, slot):
        return buffer  # since the vector loops do not allow that
    return place_for(operand_in(job, slot), start, count, buffer)


cdef inline Lookahead lookahead_from(
    const Job* job, Slot slot, index start, index count, const real* place, real* scratch
) noexcept nogil:
    """Stay a little ahead of the vector loop, or a block ahead of one that runs before it."""
    cdef const Operand* operand = operand_in(job, slot)
    if place == buffer_for(scratch, slot):
        return lookahead_for(operand, start + count)
    return lookahead_at(place + (count if operand.walk.bounded else LEAD), LANES * sizeof(real))


cdef void run_block(
    const Job* job, Task* task, index start, index count, real* scratch, bint has_target
) noexcept nogil:
    cdef Block block
    block.input = fetch_screened(job, task, INPUT, start, count, scratch, False)
    block.target = fetch_screened(job, task, TARGET, start, count, scratch, has_target)
    block.extra = fetch_screened(job, task, EXTRA, start, count, scratch, False)
    if not job.wants:
        return
    block.formula, block.wants, block.lines = job.formula, job.wants, ceil_div(count, LANES)

    cdef bint weighted = has(job, WEIGHT) or has(job, SAMPLE_WEIGHT)
    cdef Scale scale
    if job.wants & WANTS_GRAD and not weighted:
        scale = grad_scale(job, group_of(job, start))
        block.scale = scale.first
        # Only weighing lets a zero cancel an infinity, or takes a scale in two factors.
        weighted = <real>scale.first == 0 or scale.rest != 1 or not has_one_scale(job, start, count)

    cdef real* losses = buffer_for(scratch, VALUE)
    cdef real* grads = buffer_for(scratch, GRAD)
    cdef real* hessians = buffer_for(scratch, HESSIAN)
    block.losses, block.grads, block.hessians = losses, grads, hessians
    if weighted or not job.wants & WANTS_GRAD:
        block.scale = 1
    if not weighted:
        block.grads = place_for_result(job, GRAD, start, count, grads)
        block.hessians = place_for_result(job, HESSIAN, start, count, hessians)
    if not weighted and is_unreduced(job):
        block.losses = place_for_result(job, VALUE, start, count, losses)
    block.ahead[0] = lookahead_from(job, INPUT, start, count, <const real*>block.input, scratch)
    block.ahead[1] = lookahead_from(job, TARGET, start, count, <const real*>block.target, scratch)
    block.ahead[2] = lookahead_from(job, GRAD, start, count, <const real*>block.grads, scratch)

    cdef real[MAX_OPTIONS] options
    cdef int i
    for i in range(MAX_OPTIONS):
        options[i] = <real>job.options[i]
    apply_formula(&block, &options[0])
    if weighted:
        weigh_results(job, start, count, scratch)
    if job.wants & WANTS_GRAD and block.grads == grads and not weighted:
        scatter(operand_in(job, GRAD), start, count, grads)
    if job.wants & WANTS_HESSIAN and block.hessians == hessians and not weighted:
        scatter(operand_in(job, HESSIAN), start, count, hessians)
    if job.wants & WANTS_VALUE and block.losses == losses:
        deliver(job, task, start, count, losses)


cdef void run_blocks(const Job* job, Task* task, real* scratch) noexcept nogil:
    cdef index start = task.start, count
    while start < task.stop:
        count = next_block_size(job, start, task.stop)
        run_block(job, task, start, count, scratch, False)
        start += count


cdef void elementwise_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        run_blocks(job, task, <double*>task.scratch)
    else:
        run_blocks(job, task, <float*>task.scratch)


cdef int run_elementwise(Job* job) except -1 nogil:
    cdef Schedule schedule = schedule_items(job, elementwise_task, TASK_ELEMENTS)
    if has_crossed_target(job):
        return run_crossed(job)
    return run_schedule(job, schedule, <int>SLOTS * BUFFER * real_size(job))
