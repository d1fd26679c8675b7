# The labels' summed weights: the denominator of a mean over class ids.
#
# Each row adds its sample weight times its label's class weight, and a masked row adds nothing.
# Without weights that is a count, which count_good_labels takes. add_label_weights does the rest.


cdef bint count_good_labels(const Job* job, Task* task) noexcept nogil:
    """Count a task's rows, all of one group. Return False, with nothing done, if a label is bad."""
    cdef int64_t[BLOCK] buffer
    cdef int64_t label, counted = 0, bad = 0
    cdef Ids ids = ids_of(job)
    cdef const int64_t* labels
    cdef index block, start, count, r
    for block in range(ceil_div(task.stop - task.start, BLOCK)):
        start = task.start + block * BLOCK
        count = min(<index>BLOCK, task.stop - start)
        labels = fetch(operand_in(job, TARGET), start, count, &buffer[0])
        if all_name_classes(ids, labels, count):
            counted += count
            continue
        for r in range(count):
            label = checked_label(ids, labels[r])
            counted += label >= 0
            bad |= label == BAD_LABEL
    if not bad:
        deliver_total(job, task, task.stop - task.start, counted)
    return not bad


cdef void add_label_weights(const Job* job, Task* task, const real* model) noexcept nogil:
    cdef int64_t[CHUNK] labels
    cdef real[CHUNK] products
    cdef Rows* rows = <Rows*>task.scratch
    cdef const real* row_weight = <real*>&rows.weight
    cdef real* label_weight = <real*>&rows.label_weight
    cdef index start = task.start, count, r
    cdef bint has_weights = has(job, WEIGHT) or has(job, SAMPLE_WEIGHT)
    if not has_weights and task.stop - start <= task.left and count_good_labels(job, task):
        return
    while start < task.stop:
        count = min(<index>CHUNK, task.stop - start)
        read_row_weights(job, start, count, rows, start == task.start, model)
        # A bad label keeps its weight, since a NaN denominator would reach the good rows too.
        read_labels(job, task, start, count, rows, labels, <real>1)
        read_label_weights(job, start, count, labels, label_weight)
        for r in range(count):
            products[r] = row_weight[r] * label_weight[r]
        check_signs(job, task, SAMPLE_WEIGHT, start, count, labels, row_weight, &products[0])
        check_signs(job, task, WEIGHT, start, count, labels, label_weight, &products[0])
        deliver(job, task, start, count, &products[0])
        start += count


cdef void label_weights_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        add_label_weights(job, task, <double*>NULL)
    else:
        add_label_weights(job, task, <float*>NULL)


cdef int run_label_weights(Job* job) except -1 nogil:
    cdef Schedule schedule = schedule_items(job, label_weights_task, TASK_ELEMENTS)
    return run_schedule(job, schedule, sizeof(Rows))
