# Overlapping the reads and writes of long rows with their arithmetic.
#
# Reading a row, exponentiating it and writing it in turn would leave memory idle during the
# arithmetic, and the arithmetic idle during the rest. So there are two buffers. While the loop of
# exponentials works on a row in one, it also stores the previous row's results from the other, and
# loads the next row in their place: a burst of each for every burst that it exponentiates.

from libc.math cimport INFINITY

cdef enum:
    EXCHANGED_ROW = 4096  # classes. Shorter rows go no faster for it.

# What is still to be copied of one row.
ctypedef struct Transfer:
    char* array  # NULL if there is no such row
    void* buffer
    index bursts

ctypedef struct Exchange:
    const Operand* input  # either is NULL if it is not exchanged
    const Operand* output
    index classes
    Transfer outgoing, incoming
    double first, second  # the outgoing row's Epilogue
    bint subtracts
    double incoming_max


cdef inline Exchange no_exchange() noexcept nogil:
    return Exchange(NULL, NULL, 0, Transfer(NULL, NULL, 0), Transfer(NULL, NULL, 0), 0, 0, 0, 0)


cdef inline bint can_exchange(const Operand* operand, const real* model) noexcept nogil:
    cdef const Layout* layout = operand.layout
    cdef bint is_half = real is float and layout.dtype in (FLOAT16, BFLOAT16)
    return layout.class_stride == layout.itemsize and (is_half or holds(operand, model))


cdef void start_storing(
    Exchange* exchange, index row, Epilogue epilogue, real* values
) noexcept nogil:
    """Store the row's two ends at once, and leave whole bursts that start on a cache line."""
    cdef const Operand* output = exchange.output
    cdef index itemsize = output.layout.itemsize, burst = BURST * width_of(values)
    cdef char* array = locate(output, row, 1).data
    cdef index head = (-<uintptr_t>array) % CACHE_LINE // itemsize
    cdef index bursts = (exchange.classes - head) // burst
    store_classes(output, array, 0, epilogue, values, 0, head)
    store_classes(output, array, 0, epilogue, values, head + bursts * burst, exchange.classes)
    exchange.outgoing = Transfer(array + head * itemsize, values + head, bursts)
    exchange.first = (<const real*>epilogue.first)[0]
    exchange.second = (<const real*>epilogue.second)[0]
    exchange.subtracts = epilogue.subtracts


cdef inline void store_burst(Exchange* exchange, simd first, simd second) noexcept nogil:
    cdef const Layout* layout = exchange.output.layout
    cdef simd* values = <simd*>exchange.outgoing.buffer
    cdef char* array = exchange.outgoing.array
    cdef index count = BURST * width_of(lanes_of(values))
    cdef simd[BURST] done
    if simd is floats and layout.itemsize == 2:
        store_vectors(first, second, exchange.subtracts, values, BURST, &done[0], False)
        if layout.dtype == FLOAT16:
            encode_all(lanes_of(&done[0]), count, <float16*>array)
        else:
            encode_all(lanes_of(&done[0]), count, <bfloat16*>array)
    elif exchange.output.is_streamed:
        store_vectors(first, second, exchange.subtracts, values, BURST, <simd*>array, True)
    else:
        store_vectors(first, second, exchange.subtracts, values, BURST, <simd*>array, False)
    array += count * layout.itemsize
    exchange.outgoing = Transfer(array, values + BURST, exchange.outgoing.bursts - 1)


cdef void finish_storing(Exchange* exchange, const simd* model) noexcept nogil:
    while exchange.outgoing.bursts:
        store_burst(exchange, like(model[0], exchange.first), like(model[0], exchange.second))


cdef inline void start_loading(Exchange* exchange, index row, real* buffer) noexcept nogil:
    cdef index bursts = exchange.classes // (BURST * width_of(buffer))
    exchange.incoming = Transfer(locate(exchange.input, row, 1).data, buffer, bursts)


cdef inline void read_vectors(
    const Layout* layout, const char* array, index count, simd* into
) noexcept nogil:
    """Read contiguous items, which have the computing type or a half type."""
    cdef index width = width_of(lanes_of(into)), k
    if simd is doubles or layout.itemsize != 2:
        for k in range(count):
            into[k] = load_once(<const simd*>array + k)
    elif layout.dtype == FLOAT16:
        decode_all(<const float16*>array, count * width, lanes_of(into))
    else:
        decode_all(<const bfloat16*>array, count * width, lanes_of(into))


cdef inline simd load_burst(Exchange* exchange, simd running_max) noexcept nogil:
    """Return each lane's max so far."""
    cdef const Layout* layout = exchange.input.layout
    cdef simd* values = <simd*>exchange.incoming.buffer
    cdef char* array = exchange.incoming.array
    cdef index size = BURST * width_of(lanes_of(values)) * layout.itemsize
    exchange.incoming = Transfer(array + size, values + BURST, exchange.incoming.bursts - 1)
    read_vectors(layout, array, BURST, values)
    return simd_at_least(running_max, max_of_vectors(values, BURST, 1))


cdef inline simd exchange_bursts(Exchange* exchange, simd running_max) noexcept nogil:
    """Store a burst and then load one. The load overwrites the buffer that the store reads."""
    if exchange.outgoing.bursts:
        store_burst(exchange, like(running_max, exchange.first), like(running_max, exchange.second))
    return load_burst(exchange, running_max) if exchange.incoming.bursts else running_max


cdef inline double finish_loading(Exchange* exchange, simd running_max) noexcept nogil:
    """Load the end of the row, which is less than a burst, and pad it. Return the row's max."""
    cdef const Layout* layout = exchange.input.layout
    cdef simd* values = <simd*>exchange.incoming.buffer
    cdef index left = exchange.classes % (BURST * width_of(lanes_of(values))), k
    cdef index padded = left + whole_chunks(exchange.classes) - exchange.classes
    cdef index count = vectors_for(padded, lanes_of(values))
    cdef Patch patch = Patch(exchange.incoming.array, left, layout.itemsize, 1, 0, 0)
    for k in range(count):
        values[k] = like(running_max, -INFINITY)
    if left:
        read_patch(layout.dtype, &patch, lanes_of(values))
    return max_of_lanes(simd_at_least(running_max, max_of_vectors(values, count, 1)))
