# What a batch of up to LANES rows needs besides its scores: weights, scales and labels.

from libc.math cimport NAN

# Offsets of the lines in a batch's table. Each line has one figure per row.
cdef enum:
    ROW_WEIGHT = 0 * LANES  # 0 for a masked row, NaN for one with a bad label
    ROW_SCALE = 1 * LANES
    LABEL_WEIGHT = 2 * LANES
    ROW_LOSS = 3 * LANES
    ROW_FACTOR = 4 * LANES
    # The statistics of a row, or of one segment of it:
    PEAK = 5 * LANES
    EXCESS = 6 * LANES
    MASS = 7 * LANES
    SPREAD = 8 * LANES
    STATISTICS = 4
    PULL = 9 * LANES
    TABLE_SIZE = 10 * LANES

cdef enum:
    NO_LABEL = -1
    BAD_LABEL = -2


cdef inline void read_row_weights(
    const Job* job, index start, index count, real* table
) noexcept nogil:
    gather(operand_in(job, SAMPLE_WEIGHT), start, count, table + ROW_WEIGHT)
    if job.wants & WANTS_GRAD:
        gather_grad_scales(job, start, count, table + ROW_SCALE)


cdef void read_labels(
    const Job* job, Task* task, index start, index count, real* table, int64_t* labels
) noexcept nogil:
    """Read class ids. Masked rows get NO_LABEL, and ids that name no class get BAD_LABEL."""
    cdef int64_t ignored = job.ignored_label, classes = job.classes, label
    cdef bint ignores = job.has_ignored_label, masked, bad
    cdef index r, faults = 0
    cdef real weight
    cdef Lookahead following = lookahead_for(operand_in(job, TARGET), start + count)
    gather(operand_in(job, TARGET), start, count, labels)
    fill(labels + count, LANES - count, <int64_t>NO_LABEL)
    request_line(&following, sizeof(int64_t))
    for r in range(count):
        label, weight = labels[r], table[ROW_WEIGHT + r]
        masked = (weight == 0) | (ignores & (label == ignored))
        bad = <uint64_t>label >= <uint64_t>classes
        label = BAD_LABEL if bad else label
        labels[r] = NO_LABEL if masked else label
        table[ROW_WEIGHT + r] = <real>0 if masked else weight
        faults += labels[r] == BAD_LABEL
    if faults:
        for r in range(count):
            if labels[r] == BAD_LABEL:
                report(task, TARGET, (start + r) * classes)


cdef inline void spoil_bad_rows(index count, const int64_t* labels, real* table) noexcept nogil:
    cdef index r
    cdef real weight
    for r in range(count):
        weight = table[ROW_WEIGHT + r]
        table[ROW_WEIGHT + r] = <real>NAN if labels[r] == BAD_LABEL else weight


cdef inline char* row_after(const Operand* operand, Patch* rows, index row) noexcept nogil:
    """The address of `row`, for rows in turn. `rows` holds what is left of a run, at first none."""
    if rows.length == 0:
        rows[0] = locate(operand, row, LANES)
    rows.data, rows.length = rows.data + rows.stride, rows.length - 1
    return rows.data - rows.stride


cdef void read_at_labels(
    const Operand* operand, index start, index count, const int64_t* labels, real* into
) noexcept nogil:
    """Each row's element at its label. Rows without a label are passed over."""
    cdef Patch rows = Patch(NULL, 0, 0, 0, 0, 0), one = Patch(NULL, 1, 0, 1, 0, 0)
    cdef index stride = operand.walk.class_stride, r
    cdef Dtype dtype = operand.walk.dtype
    cdef char* row
    for r in range(count):
        row = row_after(operand, &rows, start + r)
        if labels[r] < 0:
            continue
        if dtype == FLOAT32:
            into[r] = (<const float*>(row + labels[r] * stride))[0]
        elif dtype == FLOAT64:
            into[r] = <real>(<const double*>(row + labels[r] * stride))[0]
        else:
            one.data = row + labels[r] * stride
            read_patch(dtype, &one, into + r)


cdef void write_at_labels(
    const Operand* operand, index start, index count, const int64_t* labels, const real* values
) noexcept nogil:
    cdef Patch rows = Patch(NULL, 0, 0, 0, 0, 0), one = Patch(NULL, 1, 0, 1, 0, 0)
    cdef index stride = operand.walk.class_stride, r
    cdef bint is_direct = holds(operand, values)
    cdef char* row
    for r in range(count):
        row = row_after(operand, &rows, start + r)
        if labels[r] >= 0 and is_direct:
            (<real*>(row + labels[r] * stride))[0] = values[r]
        elif labels[r] >= 0:
            one.data = row + labels[r] * stride
            write_patch(operand.walk.dtype, &one, values + r)


cdef inline void read_label_weights(
    const Job* job, index start, index count, const int64_t* labels, real* table
) noexcept nogil:
    """The class weight of each row's label, or 1 where there is none."""
    fill(table + LABEL_WEIGHT, LANES, <real>1)
    if has(job, WEIGHT):
        read_at_labels(operand_in(job, WEIGHT), start, count, labels, table + LABEL_WEIGHT)


cdef void add_label_shares(const Job* job, Task* task, real* table) noexcept nogil:
    cdef int64_t[LANES] labels
    cdef index start = task.start, count, r
    while start < task.stop:
        count = min(<index>LANES, task.stop - start)
        read_row_weights(job, start, count, table)
        read_labels(job, task, start, count, table, labels)
        read_label_weights(job, start, count, labels, table)
        for r in range(count):
            table[ROW_LOSS + r] = table[ROW_WEIGHT + r] * table[LABEL_WEIGHT + r]
        deliver(job, task, start, count, table + ROW_LOSS)
        start += count


cdef void label_shares_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        add_label_shares(job, task, <double*>task.scratch)
    else:
        add_label_shares(job, task, <float*>task.scratch)


cdef int run_label_shares(Job* job) except -1 nogil:
    """Sum the labels' weights: the denominator of a mean over class ids."""
    cdef Schedule schedule = schedule_items(job, label_shares_task, TASK_ELEMENTS)
    return run_schedule(job, schedule, TABLE_SIZE * real_size(job))
