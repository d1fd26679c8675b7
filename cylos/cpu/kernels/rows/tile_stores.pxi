# Writing tiles from scratch memory to arrays, with an *epilogue* of arithmetic on the way.
#
# Scaling a tile and then copying it would take two passes. The epilogue does both in one.

from libc.string cimport memset


cdef void copy_out_across(const Operand* operand, const Tile* part, real* buffer) noexcept nogil:
    cdef index row = 0
    cdef Patch patch
    while row < part.rows:
        patch = tile_patch(operand, part, row)
        if needs_transposing(operand.layout, &patch):
            write_transposed(operand, &patch, buffer + row)
        else:
            write_patch(operand.layout.dtype, &patch, buffer + row)
        row += patch.length


# Each x is stored as x * first - second, or else as (x - first) - second. Each row has its own of
# those two. A factor of 0 cancels even an infinity or a NaN.
ctypedef struct Epilogue:
    const void* first
    const void* second
    bint subtracts

cdef double[COLUMN_LENGTH] ZEROS  # for an epilogue that only multiplies, in either type


cdef inline simd apply_epilogue(simd x, simd first, simd second, bint subtracts) noexcept nogil:
    if subtracts:
        return (x - first) - second
    return where(equal(first, 0), 0, first * x - second)


cdef inline void store_vectors(
    simd a, simd b, bint subtracts, const simd* values, index count, simd* into, bint streams
) noexcept nogil:
    cdef index turn, i, k
    if subtracts:
        for k in range(count):
            store_or_stream(into + k, apply_epilogue(values[k], a, b, True), streams)
    elif first_lane(a) == 0:
        for k in range(count):
            store_or_stream(into + k, like(a, 0), streams)
    else:
        # This is unrolled, since counting would take as long as a single vector's arithmetic.
        for turn in range(count // INTERLEAVED):
            for i in range(INTERLEAVED):
                k = turn * INTERLEAVED + i
                store_or_stream(into + k, a * values[k] - b, streams)
        for k in range(count - count % INTERLEAVED, count):
            store_or_stream(into + k, a * values[k] - b, streams)


cdef inline void store_in_row(
    index row, Epilogue epilogue, const real* values, index count, real* into, bint streams
) noexcept nogil:
    """Store `count` vectors that all belong to the tile's `row`."""
    cdef real a = (<const real*>epilogue.first)[row], b = (<const real*>epilogue.second)[row]
    store_vectors(
        splat(a), splat(b), epilogue.subtracts, vectors_of(values), count, vectors_of(into), streams
    )


cdef inline void store_dense_row(
    index row, Epilogue epilogue, const real* values, index classes, real* into, bint streams
) noexcept nogil:
    """A store that straddles two cache lines is slow, so only the row's two ends may."""
    cdef index width = width_of(into), head = (-<uintptr_t>into) % VECTOR_BYTES // sizeof(real)
    cdef index count = (classes - head) // width, last = classes - width
    if head != 0:
        store_in_row(row, epilogue, values, 1, into, False)
    if streams:
        store_in_row(row, epilogue, values + head, count, into + head, True)
    else:
        store_in_row(row, epilogue, values + head, count, into + head, False)
    if head + count * width < classes:
        store_in_row(row, epilogue, values + last, 1, into + last, False)


cdef inline void store_chunks(
    const Tile* tile, Epilogue epilogue, const simd* values, simd* into, index pitch, bint streams
) noexcept nogil:
    """Store a tile across rows as chunks that start `pitch` elements apart."""
    cdef index per_chunk = vectors_for(CHUNK, lanes_of(values)), _chunk, k
    cdef simd[CHUNK] first, second
    cdef simd result
    for k in range(per_chunk):
        first[k] = (<const simd*>epilogue.first)[k]
        second[k] = (<const simd*>epilogue.second)[k]
    for _chunk in range(tile.chunks):
        for k in range(per_chunk):
            result = apply_epilogue(values[k], first[k], second[k], epilogue.subtracts)
            store_or_stream(into + k, result, streams)
        values, into = values + per_chunk, vectors_of(lanes_of(into) + pitch)


cdef inline void store_across(
    const Operand* operand, const Tile* tile, Epilogue epilogue, const real* values
) noexcept nogil:
    cdef real[BLOCK] done
    cdef index block, pitch
    cdef real* chunks = chunks_in_place(operand, tile, &pitch, values)
    cdef Tile part
    cdef Patch patch
    if chunks != NULL:
        patch = tile_patch(operand, tile, 0)
        if streams_across(operand, &patch):
            store_chunks(tile, epilogue, vectors_of(values), vectors_of(chunks), pitch, True)
        else:
            store_chunks(tile, epilogue, vectors_of(values), vectors_of(chunks), pitch, False)
        return
    for block in range(ceil_div(tile.chunks, BLOCK_CHUNKS)):
        part = part_of(tile, block * BLOCK_CHUNKS)
        store_chunks(&part, epilogue, vectors_of(values), vectors_of(&done[0]), CHUNK, False)
        values += BLOCK
        copy_out_across(operand, &part, &done[0])


cdef inline void store_classes(
    const Operand* operand,
    char* array,
    index row,
    Epilogue epilogue,
    const real* values,
    index first,
    index stop,
) noexcept nogil:
    """Store values[first:stop] of one row, where values[0] belongs at `array`."""
    cdef real[BLOCK] done
    cdef index stride = operand.layout.class_stride, count = stop - first
    cdef Patch patch = Patch(array + first * stride, 0, stride, 1, 0, 0)
    values += first
    if holds(operand, values) and stride == sizeof(real) and count >= width_of(values):
        store_dense_row(row, epilogue, values, count, <real*>patch.data, operand.is_streamed)
        return
    while count > 0:
        patch.length = min(count, <index>BLOCK)
        store_in_row(row, epilogue, values, vectors_for(patch.length, values), &done[0], False)
        write_patch(operand.layout.dtype, &patch, &done[0])
        patch.data, values, count = patch.data + BLOCK * stride, values + BLOCK, count - BLOCK


cdef void store_tile(
    const Operand* operand, const Tile* tile, Epilogue epilogue, const real* values
) noexcept nogil:
    cdef Patch rows = no_rows()
    cdef index offset = tile.first_class * operand.layout.class_stride, row
    cdef char* array
    if tile.across:
        store_across(operand, tile, epilogue, values)
        return
    for row in range(tile.rows):
        array = next_row(operand, &rows, tile.row + row) + offset
        store_classes(operand, array, row, epilogue, values, 0, tile.classes)
        values += tile.chunks * CHUNK


cdef inline void store_scaled(
    const Operand* operand, const Tile* tile, const real* values, const real* factors
) noexcept nogil:
    """Write the tile, each row times its factor. A zero factor gives zeros."""
    store_tile(operand, tile, Epilogue(factors, &ZEROS[0], False), values)


cdef inline void store_unchanged(
    const Operand* operand, const Tile* tile, real* values
) noexcept nogil:
    """Write a tile across rows as it is."""
    cdef real[CHUNK] ones
    cdef index block, pitch
    cdef Tile part
    if chunks_in_place(operand, tile, &pitch, values) != NULL:  # store_tile can stream those.
        fill(&ones[0], CHUNK, <real>1)
        store_scaled(operand, tile, values, &ones[0])
        return
    for block in range(ceil_div(tile.chunks, BLOCK_CHUNKS)):
        part = part_of(tile, block * BLOCK_CHUNKS)
        copy_out_across(operand, &part, values + block * BLOCK)


cdef void multiply_rows(const Tile* tile, simd* values, const simd* factors) noexcept nogil:
    cdef Strips strips = strips_of(tile, values)
    cdef index strip, k, at
    for strip in range(strips.count):
        for k in range(strips.length):
            at = strip * strips.pitch + k * strips.stride
            values[at] = simd_times(of_strip(tile, factors, strip), values[at])


cdef inline Epilogue derivative_epilogue(
    const Tile* tile, real* values, const Rows* rows
) noexcept nogil:
    """Arrange for each row to be multiplied by its grad_factor, and then by its scale_rest.

    The second is nearly always 1. If it is not, the product of the two could overflow or
    underflow, so the first is applied here and only the second is left to the epilogue.
    """
    cdef const real* factors = <real*>&rows.grad_factor
    cdef const real* rests = <real*>&rows.scale_rest
    cdef int has_rests = 0
    cdef index r
    for r in range(tile.rows):
        has_rests |= rests[r] != 1
    if has_rests:
        multiply_rows(tile, vectors_of(values), vectors_of(factors))
        factors = rests
    return Epilogue(factors, &ZEROS[0], False)


cdef void store_derivatives(
    const Operand* operand, const Tile* tile, real* values, const Rows* rows
) noexcept nogil:
    store_tile(operand, tile, derivative_epilogue(tile, values, rows), values)


cdef void clear_tile(const Operand* operand, const Tile* tile) noexcept nogil:
    """Fill the tile's place in an array with zeros."""
    cdef index row = 0, itemsize = operand.layout.itemsize, run
    cdef float zero = 0
    cdef Patch patch, singly
    while row < tile.rows:
        patch = tile_patch(operand, tile, row)
        row += patch.length if tile.across else 1
        if needs_transposing(operand.layout, &patch):
            patch = as_rows(&patch)
        for run in range(patch.runs):
            singly = Patch(patch.data + run * patch.run_stride, 1, 0, patch.length, patch.stride, 0)
            if patch.stride == itemsize:
                memset(singly.data, 0, patch.length * itemsize)
            else:
                write_patch(operand.layout.dtype, &singly, &zero)
