# One block of an elementwise loss: its range checks, its formula, and its weights.


cdef const real* fetch_validated(
    const Job* job, Task* task, int argument, index start, index count, real* scratch, bint is_read
) noexcept nogil:
    """`is_read` tells that the values are in the argument's buffer already."""
    cdef const Operand* operand = operand_in(job, ARGUMENT_0 + argument)
    cdef real* buffer = buffer_at(scratch, ARGUMENT_BUFFERS + argument)
    if operand.data == NULL:
        return buffer  # the formula does not read it
    cdef const real* values = buffer
    if not is_read:
        values = fetch(operand, start, count, buffer)
    if not (operand.layout.bounded and any_outside(operand.layout, values, whole_vectors(count))):
        return values
    cdef const real* weights = fetch_weights(job, start, count, scratch)
    cdef index bad = poison_outside(operand.layout, values, weights, whole_vectors(count), buffer)
    if bad >= 0:
        report(task, ARGUMENT_0 + argument, start + bad)
    return buffer


cdef inline Lookahead lookahead_from(
    const Operand* operand, index start, index count, const void* place, const real* buffer
) noexcept nogil:
    """Stay a little ahead of the vector loop, or a block ahead of one that runs before it."""
    if place == buffer or place == NULL:
        return lookahead_for(operand, start + count)
    cdef index lead = count if operand.layout.bounded else LEAD
    return lookahead_at(<const real*>place + lead, LANES * sizeof(real))


cdef void run_block(
    const Job* job, Task* task, index start, index count, real* scratch, bint has_read_second
) noexcept nogil:
    cdef Block block
    cdef int i
    for i in range(MAX_ARGUMENTS):
        block.arguments[i] = fetch_validated(
            job, task, i, start, count, scratch, has_read_second and i == 1
        )
    if not job.has_results:
        return
    block.vectors, block.scale = ceil_div(count, LANES), 1
    block.options = <const double*>job.options

    cdef bint weighted = has(job, WEIGHT) or has(job, SAMPLE_WEIGHT)
    cdef Scale scale
    if job.has_derivatives and not weighted:
        scale = grad_scale(job, start)
        # Only weighing lets a zero cancel an infinity, or takes a scale in two factors.
        weighted = <real>scale.first == 0 or scale.rest != 1 or not has_one_scale(job, start, count)
        block.scale = 1 if weighted else scale.first

    cdef real* buffers = buffer_at(scratch, TERM_BUFFERS)
    cdef real* place
    for i in range(TERMS):
        place = buffer_at(buffers, i) if wants_term(job, i) else NULL
        if place != NULL and not weighted and (i != LOSS_TERM or is_unreduced(job)):
            place = place_for_result(operand_in(job, role_of_term(i)), start, count, place)
        block.results[i] = place
    for i in range(2):
        place = buffer_at(scratch, ARGUMENT_BUFFERS + i)
        block.ahead[i] = lookahead_from(
            operand_in(job, ARGUMENT_0 + i), start, count, block.arguments[i], place
        )
    place = buffer_at(buffers, GRAD_TERMS)
    block.ahead[2] = lookahead_from(
        operand_in(job, GRAD_0), start, count, block.results[GRAD_TERMS], place
    )

    (<Sweep>job.formula)(&block)
    if weighted:
        weigh_results(job, task, start, count, scratch)
    for i in range(GRAD_TERMS if weighted else TERMS):
        if block.results[i] == buffer_at(buffers, i):
            write_term(job, task, i, start, count, buffer_at(buffers, i))


cdef void run_blocks(const Job* job, Task* task, real* scratch) noexcept nogil:
    cdef index start = task.start, count
    while start < task.stop:
        count = next_block_size(job, ARGUMENT_0, start, task.stop)
        run_block(job, task, start, count, scratch, False)
        start += count
