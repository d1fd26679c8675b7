# A block's buffers, and the way of its results from there to their arrays.

cdef enum:
    # Buffers a power of 2 apart would compete for the same cache sets, hence the extra chunk.
    BUFFER = LONG_BLOCK + CHUNK
    LONG_RUN = 4 * CHUNK
    LEAD = 4 * CHUNK  # elements, by which prefetches run ahead

cdef enum:
    ARGUMENT_BUFFERS = 0
    TERM_BUFFERS = ARGUMENT_BUFFERS + MAX_ARGUMENTS
    WEIGHT_BUFFER = TERM_BUFFERS + TERMS
    SAMPLE_WEIGHT_BUFFER, SCALE_BUFFER, DIRECTION_BUFFER, BUFFERS


cdef inline number* buffer_at(number* scratch, int which) noexcept nogil:
    return scratch + which * BUFFER


cdef index next_block_size(const Job* job, Role leader, index start, index stop) noexcept nogil:
    """A block needs no copy if it is contiguous and whole chunks, so end it where that stops."""
    cdef const Operand* operand = operand_in(job, leader)
    cdef index count = min(<index>LONG_BLOCK, stop - start)
    if operand.data != NULL and operand.layout.shape[0] >= LONG_RUN:
        count = locate(operand, start, count).length
    return count - count % CHUNK if count >= LONG_RUN else count


cdef inline number* place_for_result(
    const Operand* result, index start, index count, number* buffer
) noexcept nogil:
    """The vector loops do not allow a result to lie over an argument."""
    return buffer if result.is_in_place else place_for(result, start, count, buffer)


cdef inline Lookahead lookahead_from(
    const Operand* operand, index start, index count, const void* place, const real* buffer
) noexcept nogil:
    """Stay a little ahead of the vector loop, or a block ahead of a copy that runs before it."""
    cdef Lookahead ahead = lookahead_at(<const real*>place + LEAD, VECTOR_BYTES)
    if place == buffer or place == NULL:
        ahead = lookahead_for(operand, start + count)
        ahead.pitch //= CHUNK // width_of(buffer)
    return ahead


cdef inline Role role_of_term(int term) noexcept nogil:
    if term == LOSS_TERM:
        return VALUE
    return HESSIAN if term == HESSIAN_TERM else GRAD_0 + (term - GRAD_TERMS)


cdef inline bint wants_term(const Job* job, int term) noexcept nogil:
    if role_of_term(term) == job.summed:
        return has(job, VALUE)
    return term != LOSS_TERM and has(job, role_of_term(term))


cdef inline size_t bytecode_memory(const Job* job) noexcept nogil:
    """A part of each term, an accumulator's worth for each place, and the places' addresses."""
    cdef size_t each = ACCUMULATOR_SIZE * VECTOR_BYTES + sizeof(void*)
    if job.bytecode.instructions == NULL:
        return 0
    return whole_cache_lines(TERMS * PART * VECTOR_BYTES + job.bytecode.places * each)


cdef inline size_t blocks_scratch_size(const Job* job) noexcept nogil:
    """The buffers, and then the interpreter's memory. A driver may have more after that."""
    return BUFFERS * BUFFER * real_size(job) + bytecode_memory(job)


cdef inline double* column_totals(const Job* job, const Task* task) noexcept nogil:
    """Where the job has columns, scratch ends with LONG_BLOCK totals and then their carries."""
    return <double*>(<char*>task.scratch + blocks_scratch_size(job))


cdef void add_to_columns(double* totals, const real* values, index count) noexcept nogil:
    cdef index i
    for i in range(count):
        if real is float:
            totals[i] += values[i]
        else:
            add_compensated(&totals[i], &totals[LONG_BLOCK + i], values[i])


cdef inline void write_term(
    const Job* job, Task* task, int term, index start, index count, const real* values
) noexcept nogil:
    if role_of_term(term) != job.summed:
        scatter(operand_in(job, role_of_term(term)), start, count, values)
    elif job.columns > 1:
        add_to_columns(column_totals(job, task) + (start - task.start), values, count)
    else:
        deliver(job, task, start, count, values)
