# Finding an operand's items by their position in the plan's order.

from libc.stdint cimport uintptr_t

cdef extern from "platform.h" nogil:
    void prefetch(uintptr_t address)
    void prefetch_to_l2(uintptr_t address)

# Memory that a later step will need, to be requested a line at a time during this one.
ctypedef struct Lookahead:
    uintptr_t address
    index pitch  # bytes from line to line


cdef inline Patch locate(const Operand* operand, index position, index count) noexcept nogil:
    """The longest patch that starts at item `position` and has at most `count` items."""
    cdef const Walk* walk = operand.walk
    cdef Patch patch = Patch(operand.data, count, walk.strides[0], 1, 0, 0)
    cdef index[2] left = [count, 1]  # items to the end of the two innermost axes
    cdef index coordinate
    cdef int axis
    for axis in range(walk.ndim):
        coordinate = position
        if axis < walk.ndim - 1:
            position = quotient(position, walk.shape[axis])
            coordinate -= position * walk.shape[axis]
        patch.data += coordinate * walk.strides[axis]
        if axis < 2:
            left[axis] = walk.shape[axis] - coordinate
    patch.length = patch.pitch = min(count, left[0])
    if left[0] == walk.shape[0] and count >= 2 * left[0]:
        patch.runs, patch.run_stride = min(quotient(count, left[0]), left[1]), walk.strides[1]
    return patch


cdef inline bint is_uniform(const Operand* operand) noexcept nogil:
    """Whether all items are the same. An absent operand is 1 throughout."""
    return operand.data == NULL or (operand.walk.ndim == 1 and operand.walk.strides[0] == 0)


cdef inline bint holds(const Operand* operand, const number* buffer) noexcept nogil:
    """Whether the operand has the buffer's type."""
    if number is float:
        return operand.walk.dtype == FLOAT32
    elif number is double:
        return operand.walk.dtype == FLOAT64
    else:
        return operand.walk.dtype == INT64


cdef inline void repeat_up_to(index size, index filled, number* buffer) noexcept nogil:
    while filled < size:
        memcpy(buffer + filled, buffer, min(filled, size - filled) * sizeof(number))
        filled *= 2


cdef void gather(const Operand* operand, index start, index count, number* buffer) noexcept nogil:
    cdef index done = 0, size
    cdef Patch patch
    if operand.data == NULL:
        fill(buffer, count, <number>1)
        return
    while done < count:
        patch = locate(operand, start + done, count - done)
        size = patch.runs * patch.length
        if patch.run_stride == 0:
            patch.runs = 1
        read_patch(operand.walk.dtype, &patch, buffer + done)
        repeat_up_to(size, patch.runs * patch.length, buffer + done)
        done += size


cdef void scatter(
    const Operand* operand, index start, index count, const number* buffer
) noexcept nogil:
    cdef index done = 0
    cdef Patch patch
    while done < count:
        patch = locate(operand, start + done, count - done)
        write_patch(operand.walk.dtype, &patch, buffer + done)
        done += patch.runs * patch.length


cdef inline double item_of(const Operand* operand, index position) noexcept nogil:
    cdef double item
    if operand.data == NULL:
        return 1
    if operand.walk.dtype == FLOAT64:
        return (<double*>locate(operand, position, 1).data)[0]
    gather(operand, position, 1, &item)
    return item


cdef inline number* place_for(
    const Operand* operand, index start, index count, number* buffer
) noexcept nogil:
    """The operand's own memory if whole lines can be used there as they lie, else `buffer`."""
    cdef Patch patch
    if operand.data == NULL or count % LANES != 0 or not holds(operand, buffer):
        return buffer
    patch = locate(operand, start, count)
    if patch.length == count and patch.stride == sizeof(number):
        return <number*>patch.data
    return buffer


cdef const number* fetch(
    const Operand* operand, index start, index count, number* buffer
) noexcept nogil:
    """Items as whole lines. The last item is repeated as padding, so padding is never at fault."""
    cdef number* place = place_for(operand, start, count, buffer)
    if place == buffer:
        gather(operand, start, count, buffer)
        fill(buffer + count, whole_lines(count) - count, buffer[count - 1])
    return place


cdef inline Lookahead lookahead_at(const void* address, index pitch) noexcept nogil:
    # An unaligned line starts in the cache line where the one before it ends.
    return Lookahead(<uintptr_t>address + CACHE_LINE - 1, pitch)


cdef inline Lookahead no_lookahead(const void* cached) noexcept nogil:
    return lookahead_at(cached, 0)


cdef inline Lookahead lookahead_for(const Operand* operand, index position) noexcept nogil:
    """The operand's items from `position` on, if they are contiguous."""
    if operand.data == NULL or operand.walk.strides[0] != operand.walk.itemsize:
        return no_lookahead(operand)
    return lookahead_at(locate(operand, position, 1).data, LANES * operand.walk.itemsize)


cdef inline void request_with(
    void (*request)(uintptr_t) noexcept nogil, Lookahead* ahead, size_t itemsize
) noexcept nogil:
    cdef size_t i
    for i in range(LANES * itemsize // CACHE_LINE):
        request(ahead.address + i * CACHE_LINE)
    ahead.address += ahead.pitch


cdef inline void request_line(Lookahead* ahead, size_t itemsize) noexcept nogil:
    """Prefetch a line of items of that size, and move on to the next."""
    request_with(prefetch, ahead, itemsize)


cdef inline void request_distant_line(Lookahead* ahead, size_t itemsize) noexcept nogil:
    """The same, for a line that would crowd the L1 cache long before it is needed."""
    request_with(prefetch_to_l2, ahead, itemsize)
