# The backward pass of softmax_output: (p - q) * g, for probabilities p, smoothed class ids q, and
# an optional incoming gradient g for each element.
#
# q is 1 - alpha at the label and alpha / (classes - 1) elsewhere. subtract_smoothed_labels takes a
# tile a block at a time, unless the shortcut of subtract_directly applies.


cdef bint subtract_directly(
    const Job* job, const Tile* tile, const int64_t* labels, const Rows* rows, const real* model
) noexcept nogil:
    """Scale a wide row straight from the input to the result, and then correct its label's place.

    Return False, with nothing done, if the row needs more than that.
    """
    cdef const Operand* input = operand_in(job, INPUT)
    cdef const Operand* grad = operand_in(job, RESULT)
    cdef const real* grad_factor = <real*>&rows.grad_factor
    if tile.across or job.options[SMOOTH_ALPHA] != 0 or has(job, ELEMENT_SCALE):
        return False
    if grad.is_in_place or (<real*>&rows.scale_rest)[0] != 1:
        return False
    if not (has_rows_in_place(input, tile, model) and has_rows_in_place(grad, tile, model)):
        return False
    cdef const real* row = <const real*>locate(input, tile.row, 1).data
    store_scaled(grad, tile, row, grad_factor)
    cdef real label_grad = times(grad_factor[0], row[max(labels[0], 0)] - <real>1)  # now in cache
    write_at_labels(grad, tile.row, 1, labels, &label_grad)
    return True


cdef void subtract_smoothed_labels(
    const Job* job, const Tile* tile, const int64_t* labels, const Rows* rows, real* losses
) noexcept nogil:
    if subtract_directly(job, tile, labels, rows, losses):
        return
    cdef Lookahead ahead = lookahead_past(job, INPUT, tile)
    cdef real[BLOCK] values, incoming
    cdef real[CHUNK] at_labels  # what q has there, beyond what it has elsewhere
    cdef double alpha = job.options[SMOOTH_ALPHA]
    cdef real elsewhere = <real>(alpha / (job.classes - 1) if job.classes > 1 else 0)
    cdef index first = 0, chunk, i
    cdef Tile part
    fill(&at_labels[0], CHUNK, <real>(1 - alpha - elsewhere))
    while first < tile.chunks:
        part = part_of(tile, first)
        load_tile(operand_in(job, INPUT), &part, &values[0], <real>0)
        subtract_at_labels(&part, labels, rows, vectors_of(&values[0]), vectors_of(&at_labels[0]))
        for chunk in range(part.chunks):
            request_chunk(&ahead, sizeof(real))
            for i in range(CHUNK):
                values[chunk * CHUNK + i] -= elsewhere
        if has(job, ELEMENT_SCALE):
            load_tile(operand_in(job, ELEMENT_SCALE), &part, &incoming[0], <real>0)
            for i in range(part.chunks * CHUNK):
                values[i] *= incoming[i]
        store_derivatives(operand_in(job, RESULT), &part, &values[0], rows)
        first += part.chunks


cdef void softmax_backward_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        run_labelled_rows(subtract_smoothed_labels[double], job, task, <double*>NULL)
    else:
        run_labelled_rows(subtract_smoothed_labels[float], job, task, <float*>NULL)


cdef int run_softmax_backward(Job* job) except -1 nogil:
    return run_labelled(job, softmax_backward_task)
