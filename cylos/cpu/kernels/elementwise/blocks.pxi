# One block of an elementwise loss: its range checks, its formula, and its results' way out.
#
# A block is first run on the guess that all is well, and the formula's loop checks the ranges
# on its way. Where a value is out of range or the sum overflows, it is run again with care.

from libc.math cimport isfinite

ctypedef struct Arguments:
    const void* at[MAX_ARGUMENTS]


cdef inline Arguments fetch_arguments(
    const Job* job, index start, index count, real* scratch, bint has_read_second
) noexcept nogil:
    """An argument that is absent points to its buffer, whose contents the formula ignores."""
    cdef Arguments arguments
    cdef real* buffer
    cdef int i
    for i in range(MAX_ARGUMENTS):
        arguments.at[i] = buffer = buffer_at(scratch, ARGUMENT_BUFFERS + i)
        if has(job, ARGUMENT_0 + i) and not (i == 1 and has_read_second):
            arguments.at[i] = fetch(operand_in(job, ARGUMENT_0 + i), start, count, buffer)
    return arguments


cdef inline const Layout* bounds_of(const Job* job, int argument) noexcept nogil:
    cdef Role role = ARGUMENT_0 + argument
    return operand_in(job, role).layout if is_bounded(job, role) else NULL


cdef void validate(
    const Job* job, Task* task, index start, index count, real* scratch, Arguments* arguments
) noexcept nogil:
    cdef const Layout* layout
    cdef const real* values
    cdef const real* weights
    cdef real* buffer
    cdef index bad
    cdef int i
    for i in range(MAX_ARGUMENTS):
        values, buffer = <const real*>arguments.at[i], buffer_at(scratch, ARGUMENT_BUFFERS + i)
        layout = bounds_of(job, i)
        if layout != NULL and any_outside(layout, values, whole_chunks(count)):
            weights = fetch_weights(job, start, count, scratch)
            bad = set_outside_to_nan(layout, values, weights, whole_chunks(count), buffer)
            arguments.at[i], task.has_met_outliers = buffer, True
            if bad >= 0:
                report(task, ARGUMENT_0 + i, start + bad)


cdef inline void look_ahead(
    const Job* job, index start, index count, real* scratch, Block* block
) noexcept nogil:
    cdef Lookahead* of_grads = block.ahead + AHEAD_GRADS
    cdef real* buffer
    cdef int i
    for i in range(COMPILED_ARGUMENTS):
        buffer = buffer_at(scratch, ARGUMENT_BUFFERS + i)
        block.ahead[AHEAD_ARGUMENTS + i] = lookahead_from(
            operand_in(job, ARGUMENT_0 + i), start, count, block.arguments[i], buffer
        )
        buffer = buffer_at(scratch, TERM_BUFFERS + GRAD_TERMS + i)
        of_grads[i] = lookahead_from(
            operand_in(job, GRAD_0 + i), start, count, block.results[GRAD_TERMS + i], buffer
        )
    if block.streams:
        of_grads[0] = no_lookahead(block)
    block.ahead[AHEAD_WEIGHTS] = no_lookahead(block)
    if has(job, VECTOR):
        of_grads[0] = lookahead_from(operand_in(job, VECTOR), start, 0, NULL, scratch)


cdef inline bint has_one_sum(const Job* job, const Task* task, index count) noexcept nogil:
    """Whether a block's losses all go to one value, and it has no padding."""
    return job.columns == 1 and count <= task.left and count % CHUNK == 0


cdef inline void place_results(
    const Job* job, const Task* task, index start, index count, real* scratch, Block* block
) noexcept nogil:
    cdef real* buffers = buffer_at(scratch, TERM_BUFFERS)
    cdef real* place
    cdef int i
    for i in range(TERMS):
        place = buffer_at(buffers, i) if wants_term(job, i) else NULL
        if place != NULL and (i != LOSS_TERM or is_unreduced(job)):
            place = place_for_result(operand_in(job, role_of_term(i)), start, count, place)
        block.results[i] = place
    if has(job, VECTOR):  # the Hessian's loop also stores the gradient
        block.results[HESSIAN_TERM] = buffer_at(buffers, HESSIAN_TERM)
        block.results[GRAD_TERMS] = buffer_at(buffers, GRAD_TERMS)
    block.sums = wants_term(job, LOSS_TERM) and has_one_sum(job, task, count)
    place = <real*>block.results[GRAD_TERMS]
    block.streams = place != buffer_at(buffers, GRAD_TERMS)
    block.streams &= streams_to(operand_in(job, GRAD_0), place)


cdef bint sweep_finds_outliers(
    const Job* job, index start, index count, simd* scratch, Block* block
) noexcept nogil:
    cdef simd[2 * MAX_ARGUMENTS] extremes
    cdef bint found = False
    cdef int i
    for i in range(MAX_ARGUMENTS):
        block.extremes[i] = NULL
        if bounds_of(job, i) != NULL:
            block.extremes[i] = &extremes[2 * i]
            block.bounds_magnitude[i] = bounds_of(job, i).bounds_magnitude
            start_range(bounds_of(job, i), &extremes[2 * i])
    if needs_weights(job, block):
        sweep_weighted(job, start, count, lanes_of(scratch), block)
    else:
        (<Sweep>job.formula)(block)
    for i in range(MAX_ARGUMENTS):
        if bounds_of(job, i) != NULL:
            found |= has_widened(bounds_of(job, i), &extremes[2 * i])
    return found


cdef void multiply_by_direction(
    const Job* job, index start, index count, real* scratch, Block* block
) noexcept nogil:
    """Find a Hessian-vector product. The Hessian is diagonal, and the product replaces it."""
    cdef real* diagonal = <real*>block.results[HESSIAN_TERM]
    cdef real* into = place_for_result(operand_in(job, HESSIAN), start, count, diagonal)
    cdef const real* direction = fetch(
        operand_in(job, VECTOR), start, count, buffer_at(scratch, DIRECTION_BUFFER)
    )
    cdef bint streams = into != diagonal and streams_to(operand_in(job, HESSIAN), into)
    cdef index k
    for k in range(whole_chunks(count) // width_of(scratch)):
        store_or_stream(
            vectors_of(into) + k,
            simd_times(vectors_of(diagonal)[k], vectors_of(direction)[k]),
            streams,
        )
    block.results[HESSIAN_TERM], block.results[GRAD_TERMS] = into, NULL


cdef bint try_block(
    const Job* job,
    Task* task,
    index start,
    index count,
    real* scratch,
    Arguments arguments,
    bint is_validated,
) noexcept nogil:
    """Return whether all was well, as it always is for arguments that have been validated."""
    cdef Block block
    cdef int i
    block.arguments = arguments.at
    block.chunks, block.options = ceil_div(count, CHUNK), <const double*>job.options
    block.bytecode, block.memory = job.bytecode, buffer_at(scratch, BUFFERS)
    cdef bint has_rests = find_scales(job, start, count, scratch, &block)
    place_results(job, task, start, count, scratch, &block)
    look_ahead(job, start, count, scratch, &block)
    cdef bint has_outliers = sweep_finds_outliers(job, start, count, vectors_of(scratch), &block)
    cdef bint overflows = block.sums and not isfinite(block.total)
    if (has_outliers or overflows) and not is_validated:
        return False
    if overflows:  # store the losses instead, since their sum may still fit a double
        block.sums = False
        sweep_finds_outliers(job, start, count, vectors_of(scratch), &block)
    elif block.sums:
        deliver_total(job, task, count, block.total)
        block.results[LOSS_TERM] = NULL
    if has(job, VECTOR):
        multiply_by_direction(job, start, count, scratch, &block)
    for i in range(TERMS):
        if has_rests and i != LOSS_TERM and block.results[i] != NULL:
            apply_rests(job, start, count, <real*>block.results[i])
        if block.results[i] == buffer_at(scratch, TERM_BUFFERS + i):
            write_term(job, task, i, start, count, buffer_at(scratch, TERM_BUFFERS + i))
    return True


cdef void run_block(
    const Job* job, Task* task, index start, index count, real* scratch, bint has_read_second
) noexcept nogil:
    cdef Arguments arguments = fetch_arguments(job, start, count, scratch, has_read_second)
    # Masked padding may be out of range in every block, so a task stops guessing once it is wrong.
    if job.has_results and not task.has_met_outliers:
        if try_block(job, task, start, count, scratch, arguments, False):
            return
    validate(job, task, start, count, scratch, &arguments)
    if job.has_results:
        try_block(job, task, start, count, scratch, arguments, True)


cdef bint needs_no_buffers(
    const Job* job, const Task* task, index start, index count, real* scratch
) noexcept nogil:
    cdef const Operand* operand
    cdef int i
    for i in range(MAX_ARGUMENTS):
        operand = operand_in(job, ARGUMENT_0 + i)
        if operand.data != NULL and place_for(operand, start, count, scratch) == scratch:
            return False
    for i in range(TERMS):
        operand = operand_in(job, role_of_term(i))
        if not wants_term(job, i) or (i == LOSS_TERM and has_one_sum(job, task, count)):
            continue
        if i == LOSS_TERM and not is_unreduced(job):
            return False
        if place_for_result(operand, start, count, scratch) == scratch:
            return False
    if job.has_derivatives and not has_one_scale(job, start, count):
        return False
    return job.has_results and not has(job, VECTOR)


cdef void run_blocks(const Job* job, Task* task, real* scratch) noexcept nogil:
    cdef index start = task.start, count = (task.stop - start) // CHUNK * CHUNK
    cdef Arguments arguments
    # Only the buffers limit a block's size.
    if count > LONG_BLOCK and needs_no_buffers(job, task, start, count, scratch):
        arguments = fetch_arguments(job, start, count, scratch, False)
        if try_block(job, task, start, count, scratch, arguments, False):
            start += count
    while start < task.stop:
        count = next_block_size(job, ARGUMENT_0, start, task.stop)
        run_block(job, task, start, count, scratch, False)
        start += count
