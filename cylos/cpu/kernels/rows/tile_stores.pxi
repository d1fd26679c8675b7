# Writing tiles from scratch memory to arrays, with a last step of arithmetic on the way.

from libc.string cimport memset


cdef void store_across(const Operand* operand, const Tile* part, real* buffer) noexcept nogil:
    cdef index row = 0
    cdef Patch patch
    while row < part.rows:
        patch = tile_patch(operand, part, row)
        if needs_transposing(operand.layout, &patch):
            write_transposed(operand, &patch, buffer + row)
        else:
            write_patch(operand.layout.dtype, &patch, buffer + row)
        row += patch.length


cdef inline void finish_vectors(
    const real* values,
    index count,
    const real* first,
    const real* second,
    bint subtracts,
    Unaliased into,
    index pitch,
) noexcept nogil:
    """Multiply each lane by `first`, or subtract `first` and then `second` from it."""
    cdef real x
    cdef index vector, i
    for vector in range(count):
        for i in range(LANES):
            x = values[vector * LANES + i]
            x = (x - first[i]) - second[i] if subtracts else times(first[i], x)
            (<real*>into)[vector * pitch + i] = x


cdef inline void finish_dense_row(
    const real* values,
    index classes,
    const real* first,
    const real* second,
    bint subtracts,
    real* row,
) noexcept nogil:
    """A store that straddles two cache lines is slow, so only the row's two ends may."""
    cdef index head = (-<uintptr_t>row) % CACHE_LINE // sizeof(real), last = classes - LANES
    cdef index vectors = (classes - head) // LANES
    if head != 0:
        finish_vectors(values, 1, first, second, subtracts, row, 0)
    finish_vectors(values + head, vectors, first, second, subtracts, row + head, LANES)
    if head + vectors * LANES < classes:
        finish_vectors(values + last, 1, first, second, subtracts, row + last, 0)


cdef inline void finish_across(
    const Operand* operand,
    const Tile* tile,
    const real* values,
    const real* first,
    const real* second,
    bint subtracts,
) noexcept nogil:
    cdef real[BLOCK] done
    cdef index block, vector, pitch
    cdef real* vectors = vectors_in_place(operand, tile, &pitch, values)
    cdef Tile part
    if vectors != NULL:
        finish_vectors(values, tile.vectors, first, second, subtracts, vectors, pitch)
        return
    for block in range(ceil_div(tile.vectors, BLOCK_VECTORS)):
        vector = block * BLOCK_VECTORS
        part = part_of(tile, vector)
        finish_vectors(
            values + vector * LANES, part.vectors, first, second, subtracts, &done[0], LANES
        )
        store_across(operand, &part, &done[0])


cdef inline void finish_tile(
    const Operand* operand,
    const Tile* tile,
    const real* values,
    const real* firsts,
    const real* seconds,
    bint subtracts,
) noexcept nogil:
    cdef real[LANES] first, second
    cdef real[BLOCK] done
    cdef Patch rows = no_rows(), patch
    cdef index block, run, at, vectors
    cdef char* row
    for run in range(runs_in(tile)):
        to_lanes(tile, firsts + run, &first[0])
        to_lanes(tile, seconds + run, &second[0])
        if tile.across:
            finish_across(operand, tile, values, &first[0], &second[0], subtracts)
            return
        row = row_after(operand, &rows, tile.row + run)
        if has_rows_in_place(operand, tile, values):
            row += tile.first_class * sizeof(real)
            finish_dense_row(values, tile.classes, &first[0], &second[0], subtracts, <real*>row)
        else:
            for block in range(ceil_div(tile.classes, BLOCK)):
                at = block * BLOCK
                patch = classes_at(operand, tile, row, at, BLOCK)
                vectors = ceil_div(patch.length, LANES)
                finish_vectors(
                    values + at, vectors, &first[0], &second[0], subtracts, &done[0], LANES
                )
                write_patch(operand.layout.dtype, &patch, &done[0])
        values += tile.vectors * LANES


cdef void store_scaled(
    const Operand* operand, const Tile* tile, const real* values, const real* factors
) noexcept nogil:
    """Write the tile, each row times its factor. A zero factor gives zeros."""
    finish_tile(operand, tile, values, factors, factors, False)


cdef void multiply_rows(const Tile* tile, real* values, const real* factors) noexcept nogil:
    cdef real[LANES] of_lanes
    cdef index run, _vector, i
    for run in range(runs_in(tile)):
        to_lanes(tile, factors + run, &of_lanes[0])
        for _vector in range(tile.vectors):
            for i in range(LANES):
                values[i] = times(of_lanes[i], values[i])
            values += LANES


cdef void store_derivatives(
    const Operand* operand, const Tile* tile, real* values, const real* table
) noexcept nogil:
    """Write the tile, each row times its factor and then the rest of its scale."""
    cdef int is_split = 0
    cdef index r
    for r in range(tile.rows):
        is_split |= table[SCALE_REST + r] != 1
    if is_split:
        multiply_rows(tile, values, table + ROW_FACTOR)
    store_scaled(operand, tile, values, table + (SCALE_REST if is_split else ROW_FACTOR))


cdef void store_less(
    const Operand* operand, const Tile* tile, const real* values, const real* a, const real* b
) noexcept nogil:
    """Write the tile, each row less its `a` and then less its `b`."""
    finish_tile(operand, tile, values, a, b, True)


cdef void clear_tile(const Operand* operand, const Tile* tile) noexcept nogil:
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
