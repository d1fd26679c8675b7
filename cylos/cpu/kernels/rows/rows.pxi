# What every operator needs to know of a batch of rows: their weights, scales and labels.

from libc.math cimport NAN
from libc.stdint cimport INT32_MAX
from libc.stdlib cimport llabs

cdef extern from "platform.h" nogil:
    void keep_stores(const void* address)

cdef extern from "shuffles.h" nogil:
    void gather_chunk(const void* table, const int* indices, void* chunk, size_t itemsize)

ctypedef struct Rows:
    Column weight  # the sample weight. It is 0 for a masked row, and NaN for one with a bad label.
    Column scale, scale_rest  # the two factors of grad_output / denominator: see scales.pxi
    Column label_as_real  # to compare with vectors. Only a small label is exact.
    Column label_weight  # the class weight of the label, or 1
    Column grad_factor  # what store_derivatives multiplies the row by, before scale_rest

cdef enum:
    NO_LABEL = -1  # the row is masked
    BAD_LABEL = -2  # its id names no class

# Which ids are valid. `special` is the ignored id. If there is none, it is one of the bad ids.
ctypedef struct Ids:
    uint64_t classes
    int64_t special, special_means


cdef inline simd weighted(const Rows* rows, index k, simd x) noexcept nogil:
    """Multiply the k-th vector of rows by their weights. A masked row gives exactly 0."""
    return simd_times((<simd*>&rows.weight)[k], x)


cdef inline simd weighted_scale(const Rows* rows, index k, const simd* model) noexcept nogil:
    return weighted(rows, k, (<simd*>&rows.scale)[k])


cdef inline Ids ids_of(const Job* job) noexcept nogil:
    if job.has_ignored_label:
        return Ids(job.classes, job.ignored_label, NO_LABEL)
    return Ids(job.classes, -1, BAD_LABEL)


cdef inline int64_t checked_label(Ids ids, int64_t given) noexcept nogil:
    cdef int64_t label = given if <uint64_t>given < ids.classes else BAD_LABEL
    return ids.special_means if given == ids.special else label


cdef inline bint all_name_classes(Ids ids, const int64_t* given, index count) noexcept nogil:
    """A quick test for the usual case, in which no id is ignored or bad.

    An id that is out of range makes either itself or its distance from the last class negative.
    """
    cdef uint64_t signs = 0
    cdef index r
    for r in range(count):
        signs |= <uint64_t>given[r] | (ids.classes - 1 - <uint64_t>given[r])
    return signs >> 63 == 0 and <uint64_t>ids.special >= ids.classes


cdef inline void read_row_weights(
    const Job* job, index start, index count, Rows* rows, bint is_first, const real* model
) noexcept nogil:
    """Read a batch's weights and scales.

    What is the same for all rows is stored only for a task's first batch, which is its largest.
    """
    if is_first:
        clear_state(rows, sizeof(Rows), model)
        fill(<real*>&rows.label_weight, CHUNK, <real>1)
    if has(job, SAMPLE_WEIGHT):
        gather(operand_in(job, SAMPLE_WEIGHT), start, count, <real*>&rows.weight)
    else:
        fill(<real*>&rows.weight, CHUNK, <real>1)
    if job.has_derivatives and (is_first or not has_uniform_scale(job)):
        fill(<real*>&rows.scale_rest, CHUNK, <real>1)
        if gather_grad_scales(job, start, count, <real*>&rows.scale):
            apply_rests(job, start, count, <real*>&rows.scale_rest)


cdef void read_labels(
    const Job* job,
    Task* task,
    index start,
    index count,
    Rows* rows,
    Unaliased into,
    real bad_label_factor,
) noexcept nogil:
    """Read a batch's class ids. Masked rows get NO_LABEL and a weight of 0.

    An id that names no class is reported and becomes BAD_LABEL, and its row's weight is multiplied
    by `bad_label_factor`. A loss passes NaN, which then fills all of that row's results.
    """
    # Loops that mix 64-bit integers with floats vectorise only while they are this simple.
    cdef int64_t* labels = <int64_t*>into
    cdef real* weights = <real*>&rows.weight
    cdef real* label_as_real = <real*>&rows.label_as_real
    cdef int64_t[CHUNK] buffer
    cdef const int64_t* given = fetch(operand_in(job, TARGET), start, count, &buffer[0])
    cdef Lookahead following = lookahead_for(operand_in(job, TARGET), start + count)
    cdef Ids ids = ids_of(job)
    cdef int64_t label, faults = 0
    cdef real weight
    cdef index r
    request_chunk(&following, sizeof(int64_t))
    for r in range(CHUNK):
        labels[r] = given[r]
    # Labels become addresses. Left to itself, the compiler reads the caller's array again after
    # the check, by when another thread may have changed it.
    keep_stores(labels)
    if count == CHUNK and ids.classes <= INT32_MAX and not has(job, SAMPLE_WEIGHT):
        if all_name_classes(ids, labels, CHUNK):
            for r in range(CHUNK):
                label_as_real[r] = <int>labels[r]
            return
    for r in range(CHUNK):
        labels[r] = checked_label(ids, labels[r])
        faults |= labels[r] == BAD_LABEL
    fill(labels + count, CHUNK - count, <int64_t>NO_LABEL)
    if has(job, SAMPLE_WEIGHT):
        for r in range(CHUNK):
            label = labels[r]
            labels[r] = NO_LABEL if weights[r] == 0 else label
    for r in range(CHUNK):
        label_as_real[r] = <int>min(labels[r], <int64_t>INT32_MAX)
    for r in range(CHUNK):
        weight = weights[r]
        weights[r] = <real>0 if label_as_real[r] == <int>NO_LABEL else weight
    if faults:
        for r in range(count):
            if labels[r] == BAD_LABEL:
                report(task, TARGET, (start + r) * job.classes)
                weights[r] *= bad_label_factor


cdef inline void copy_at_labels(
    const Operand* operand, index start, index count, const int64_t* labels, real* items, bint reads
) noexcept nogil:
    """Copy each row's element at its label. Rows without a label are skipped."""
    cdef Patch rows, one = Patch(NULL, 1, 0, 1, 0, 0)
    cdef index stride = operand.layout.class_stride, done = 0, r, ahead
    cdef bint is_direct = holds(operand, items)
    cdef char* element
    while done < count:
        rows = locate(operand, start + done, count - done)
        # Where rows lie this close, the next batch's labels will be in the same cache lines.
        ahead = CHUNK * rows.stride if llabs(rows.stride) <= CACHE_LINE else 0
        for r in range(done, done + rows.length):
            if labels[r] < 0:
                continue
            element = rows.data + (r - done) * rows.stride + labels[r] * stride
            prefetch(<uintptr_t>element + ahead)
            if is_direct and reads:
                items[r] = (<real*>element)[0]
            elif is_direct:
                (<real*>element)[0] = items[r]
            else:
                one.data = element
                if reads:
                    read_patch(operand.layout.dtype, &one, items + r)
                else:
                    write_patch(operand.layout.dtype, &one, items + r)
        done += rows.length


cdef void read_at_labels(
    const Operand* operand, index start, index count, const int64_t* labels, real* into
) noexcept nogil:
    copy_at_labels(operand, start, count, labels, into, True)


cdef void write_at_labels(
    const Operand* operand, index start, index count, const int64_t* labels, real* values
) noexcept nogil:
    copy_at_labels(operand, start, count, labels, values, False)


cdef void read_label_weights(
    const Job* job, index start, index count, const int64_t* labels, real* into
) noexcept nogil:
    """Look up the class weight of each row's label. A row without a label gets 1."""
    cdef const Operand* weight = operand_in(job, WEIGHT)
    cdef real[CHUNK] found
    cdef int[CHUNK] places
    cdef index r
    if weight.data == NULL:
        return
    fill(into, CHUNK, <real>1)
    cdef bint is_array = holds(weight, into) and weight.layout.class_stride == sizeof(real)
    if not (is_array and is_uniform(weight) and job.classes <= INT32_MAX):
        read_at_labels(weight, start, count, labels, into)
        return
    for r in range(CHUNK):
        places[r] = max(<int>labels[r], 0)
    gather_chunk(weight.data, places, found, sizeof(real))
    for r in range(CHUNK):
        into[r] = <real>1 if <int>labels[r] < 0 else found[r]


cdef inline void check_signs(
    const Job* job,
    Task* task,
    Role role,
    index start,
    index count,
    const int64_t* labels,
    const real* weights,
    real* products,
) noexcept nogil:
    """Report a negative weight whose product counts in a mean, and make that product NaN."""
    cdef int negatives = 0
    cdef index r
    if not is_bounded(job, role):
        return
    for r in range(count):
        negatives += weights[r] < 0
    if not negatives:
        return
    for r in range(count):
        if weights[r] < 0 and products[r] != 0:
            report(task, role, (start + r) * job.classes + max(labels[r], 0))
            products[r] = <real>NAN
