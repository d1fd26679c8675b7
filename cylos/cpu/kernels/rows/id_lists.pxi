# Rows that each have a list of class ids, and arrays that have a number for each id in the list.

from libc.math cimport NAN


cdef inline index list_length(const Job* job) noexcept nogil:
    return job.dims[DIM_IDS]


cdef inline void read_for_each_id(
    const Job* job, Role role, Patch* rows, index row, number* into
) noexcept nogil:
    """Read a row's list, in a loop over consecutive rows. `rows` is as next_row takes it."""
    cdef const Operand* operand = operand_in(job, role)
    cdef index count = list_length(job), stride = operand.layout.dim_stride
    cdef Patch patch = Patch(next_row(operand, rows, row), count, stride, 1, 0, 0)
    if count == 1 and holds(operand, into):  # which spares short rows a call
        into[0] = (<const number*>patch.data)[0]
    elif count > 0:
        read_patch(operand.layout.dtype, &patch, into)


cdef inline void read_id_list(
    const Job* job, Patch* rows, index row, int64_t* labels
) noexcept nogil:
    """An id that is ignored becomes NO_LABEL, and one that names no class BAD_LABEL."""
    cdef Ids ids = ids_of(job)
    cdef index k
    read_for_each_id(job, TARGET, rows, row, labels)
    keep_stores(labels)  # read_labels says why
    for k in range(list_length(job)):
        labels[k] = checked_label(ids, labels[k])


cdef void check_id_lists(
    const Job* job, Task* task, const Tile* batch, int64_t* labels, real* weights
) noexcept nogil:
    """Mask each row whose ids are all ignored. One with a bad id is reported, and weighs NaN.

    `labels` is room for one list.
    """
    cdef Patch rows = no_rows()
    cdef index count = list_length(job), ignored, bad, r, k
    for r in range(batch.rows):
        read_id_list(job, &rows, batch.row + r, labels)
        ignored, bad = 0, count
        for k in range(count):
            ignored += labels[k] == NO_LABEL
            bad = min(bad, k if labels[k] == BAD_LABEL else count)
        if ignored == count:
            weights[r] = 0
        elif bad < count:
            report(task, TARGET, (batch.row + r) * count + bad)
            weights[r] = NAN
