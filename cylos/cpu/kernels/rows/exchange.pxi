# Moving long rows to and from memory during a loop that would otherwise leave memory idle.
#
# There are two buffers. While the loop works on a row in one, the last row's results go out of
# the other, and the next row comes into it: a run of each for each run that the loop takes.

from libc.math cimport INFINITY

cdef enum:
    EXCHANGED_ROW = 4096  # classes. Shorter rows go no faster for it.

# What is left of a row's way out or in.
ctypedef struct Transfer:
    char* array  # NULL if there is no such row
    void* buffer
    index runs

ctypedef struct Exchange:
    const Operand* input  # either is NULL if it is not exchanged
    const Operand* output
    index classes
    Transfer out, into
    double first, second  # the outgoing row's Finish
    bint subtracts
    double peak  # of the row that came in


cdef inline Exchange no_exchange() noexcept nogil:
    return Exchange(NULL, NULL, 0, Transfer(NULL, NULL, 0), Transfer(NULL, NULL, 0), 0, 0, 0, 0)


cdef inline bint can_exchange(const Operand* operand, const real* like) noexcept nogil:
    cdef const Layout* layout = operand.layout
    cdef bint is_half = real is float and layout.dtype in (FLOAT16, BFLOAT16)
    return layout.class_stride == layout.itemsize and (is_half or holds(operand, like))


cdef void start_storing(Exchange* exchange, index row, Finish finish, real* values) noexcept nogil:
    """Store the row's two ends at once, and leave whole runs that start on a cache line."""
    cdef const Operand* output = exchange.output
    cdef index itemsize = output.layout.itemsize, run = RUN * width_of(values)
    cdef char* array = locate(output, row, 1).data
    cdef index head = (-<uintptr_t>array) % CACHE_LINE // itemsize
    cdef index runs = (exchange.classes - head) // run
    store_classes(output, array, 0, finish, values, 0, head)
    store_classes(output, array, 0, finish, values, head + runs * run, exchange.classes)
    exchange.out = Transfer(array + head * itemsize, values + head, runs)
    exchange.first = (<const real*>finish.first)[0]
    exchange.second = (<const real*>finish.second)[0]
    exchange.subtracts = finish.subtracts


cdef inline void store_run(Exchange* exchange, simd first, simd second) noexcept nogil:
    cdef const Layout* layout = exchange.output.layout
    cdef simd* values = <simd*>exchange.out.buffer
    cdef char* array = exchange.out.array
    cdef index count = RUN * width_of(lanes_of(values))
    cdef simd[RUN] done
    if simd is floats and layout.itemsize == 2:
        finish_run(first, second, exchange.subtracts, values, RUN, &done[0], False)
        if layout.dtype == FLOAT16:
            encode_all(lanes_of(&done[0]), count, <float16*>array)
        else:
            encode_all(lanes_of(&done[0]), count, <bfloat16*>array)
    elif exchange.output.is_streamed:
        finish_run(first, second, exchange.subtracts, values, RUN, <simd*>array, True)
    else:
        finish_run(first, second, exchange.subtracts, values, RUN, <simd*>array, False)
    exchange.out = Transfer(array + count * layout.itemsize, values + RUN, exchange.out.runs - 1)


cdef void finish_storing(Exchange* exchange, const simd* model) noexcept nogil:
    while exchange.out.runs:
        store_run(exchange, like(model[0], exchange.first), like(model[0], exchange.second))


cdef inline void start_loading(Exchange* exchange, index row, real* buffer) noexcept nogil:
    cdef index runs = exchange.classes // (RUN * width_of(buffer))
    exchange.into = Transfer(locate(exchange.input, row, 1).data, buffer, runs)


cdef inline simd load_run(Exchange* exchange, simd highest) noexcept nogil:
    """Return each lane's highest so far."""
    cdef const Layout* layout = exchange.input.layout
    cdef simd* values = <simd*>exchange.into.buffer
    cdef char* array = exchange.into.array
    cdef index count = RUN * width_of(lanes_of(values))
    exchange.into = Transfer(array + count * layout.itemsize, values + RUN, exchange.into.runs - 1)
    if simd is floats and layout.itemsize == 2:
        if layout.dtype == FLOAT16:
            decode_all(<const float16*>array, count, lanes_of(values))
        else:
            decode_all(<const bfloat16*>array, count, lanes_of(values))
        return simd_at_least(highest, highest_of(values, RUN, 1))
    return simd_at_least(highest, copy_run(<const simd*>array, values))


cdef inline simd exchange_runs(Exchange* exchange, simd highest) noexcept nogil:
    """In this order, since they share a buffer."""
    if exchange.out.runs:
        store_run(exchange, like(highest, exchange.first), like(highest, exchange.second))
    return load_run(exchange, highest) if exchange.into.runs else highest


cdef inline double finish_loading(Exchange* exchange, simd highest) noexcept nogil:
    """Read what is short of a run, pad it, and return the row's peak."""
    cdef const Layout* layout = exchange.input.layout
    cdef simd* values = <simd*>exchange.into.buffer
    cdef index left = exchange.classes % (RUN * width_of(lanes_of(values))), k
    cdef index padded = left + whole_vectors(exchange.classes) - exchange.classes
    cdef index count = registers_for(padded, lanes_of(values))
    cdef Patch patch = Patch(exchange.into.array, left, layout.itemsize, 1, 0, 0)
    for k in range(count):
        values[k] = like(highest, -INFINITY)
    if left:
        read_patch(layout.dtype, &patch, lanes_of(values))
    return max_of_lanes(simd_at_least(highest, highest_of(values, count, 1)))
