# The driver of the multilabel margin loss: whole rows, each with a list of class ids.

from libc.math cimport NAN


cdef inline Tile whole_row(const Job* job, index row) noexcept nogil:
    return Tile(False, row, 1, 0, job.classes, ceil_div(job.classes, LANES))


cdef Listed read_list(const Job* job, Task* task, index row, int64_t* buffer) noexcept nogil:
    """A row's ids up to the first -1. The count is -1 if any entry at all is out of range."""
    cdef const Operand* target = operand_in(job, TARGET)
    cdef Tile tile = whole_row(job, row)
    cdef Patch patch = tile_patch(target, &tile, 0)
    cdef const int64_t* ids = <const int64_t*>patch.data
    if not holds(target, buffer) or patch.stride != sizeof(int64_t):
        read_patch(target.layout.dtype, &patch, buffer)
        ids = buffer
    # Shifted, the ids that are allowed start at 0. A uint64 that reads as -1 is not among them.
    cdef uint64_t shift = target.layout.dtype != UINT64, limit = job.classes + shift, largest = 0
    cdef index i, count = 0
    for i in range(job.classes):
        largest = max(largest, <uint64_t>ids[i] + shift)
    if largest >= limit:
        while count < job.classes - 1 and <uint64_t>ids[count] + shift < limit:
            count += 1
        report(task, TARGET, row * job.classes + count)
        return Listed(ids, -1)
    # These become addresses, so they are checked as copies that no other thread can change.
    while count < job.classes:
        buffer[count] = ids[count]
        if <uint64_t>buffer[count] >= <uint64_t>job.classes:
            break
        count += 1
    return Listed(buffer, count)


cdef void flag_listed(Listed listed, index classes, real* flags) noexcept nogil:
    """1 for listed classes and for the padding of the last vector, 0 for the others."""
    cdef index j
    fill(flags, classes, <real>0)
    fill(flags + classes, whole_vectors(classes) - classes, <real>1)
    for j in range(listed.count):
        flags[listed.ids[j]] = 1


cdef real margin_row(
    const Job* job, Task* task, index row, real* table, real* scores
) noexcept nogil:
    """Return a row's weighted sum of hinges, and write its gradient."""
    cdef index classes = job.classes, room = whole_vectors(classes)
    cdef real weight = table[ROW_WEIGHT], scale = table[ROW_SCALE]
    cdef real* counts = scores + room
    cdef int64_t* buffer = <int64_t*>(counts + room)
    cdef Tile tile = whole_row(job, row)
    cdef Listed listed = read_list(job, task, row, buffer) if weight != 0 else Listed(NULL, 0)
    cdef double loss = NAN if listed.count < 0 else 0
    if not job.has_results:
        return 0
    flag_listed(listed, classes, counts)
    if listed.count > 0:
        load_tile(operand_in(job, INPUT), &tile, scores, <real>0)
        if listed.count <= FEW_LABELS:
            loss = hinges_directly(scores, classes, listed, counts)
        else:
            loss = hinges_by_sorting(scores, classes, listed, counts, buffer + room)
    table[ROW_FACTOR] = times(times(weight, scale), <real>1 if loss == loss else <real>NAN)
    if job.has_derivatives:
        store_derivatives(operand_in(job, INPUT_GRAD), &tile, counts, table)
    return weight * <real>loss


cdef void run_margin_rows(const Job* job, Task* task, real* table) noexcept nogil:
    cdef index start = task.start, count, r
    while start < task.stop:
        count = min(<index>LANES, task.stop - start)
        read_row_weights(job, start, count, table, start == task.start)
        for r in range(count):
            table[ROW_VALUE + r] = margin_row(job, task, start + r, table + r, table + TABLE_SIZE)
        if has(job, VALUE):
            deliver(job, task, start, count, table + ROW_VALUE)
        start += count


cdef void margin_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        run_margin_rows(job, task, <double*>task.scratch)
    else:
        run_margin_rows(job, task, <float*>task.scratch)


cdef void listed_classes_task(const Job* job, Task* task) noexcept nogil:
    cdef float* flags = <float*>task.scratch
    cdef int64_t* buffer = <int64_t*>(flags + whole_vectors(job.classes))
    cdef float one = 1
    cdef Tile tile
    cdef index row
    for row in range(task.start, task.stop):
        tile = whole_row(job, row)
        flag_listed(read_list(job, task, row, buffer), job.classes, flags)
        store_scaled(operand_in(job, MASK), &tile, flags, &one)


cdef int run_lists(Job* job, Work work) except -1 nogil:
    """Scratch holds a table, and rows of scores, counts and ids, and what sorting needs."""
    cdef index room = whole_vectors(job.classes)
    cdef size_t size = (TABLE_SIZE + 2 * room) * real_size(job) + room * sizeof(int64_t)
    size += sorting_size(job.classes, real_size(job))
    return run_schedule(job, schedule_items(job, work, ceil_div(TASK_ELEMENTS, room)), size)


cdef int run_multilabel_margin(Job* job) except -1 nogil:
    return run_lists(job, margin_task)


cdef int run_listed_classes(Job* job) except -1 nogil:
    return run_lists(job, listed_classes_task)
