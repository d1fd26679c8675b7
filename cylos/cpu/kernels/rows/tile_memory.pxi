# Finding tiles in arrays, and reading them into scratch memory.


cdef inline Patch no_rows() noexcept nogil:
    return Patch(NULL, 0, 0, 0, 0, 0)


cdef inline char* next_row(const Operand* operand, Patch* rows, index row) noexcept nogil:
    """Return the address of `row`, in a loop over consecutive rows.

    Locating every row would take divisions. So `rows`, which starts as no_rows(), remembers the
    evenly spaced ones that follow.
    """
    if rows.length == 0:
        rows[0] = locate(operand, row, CHUNK)
    rows.data, rows.length = rows.data + rows.stride, rows.length - 1
    return rows.data - rows.stride


cdef inline Patch tile_patch(const Operand* operand, const Tile* tile, index row) noexcept nogil:
    """As much of the tile as is evenly spaced in memory, from its row-th row on."""
    cdef index class_stride = operand.layout.class_stride
    cdef Patch rows = locate(operand, tile.row + row, tile.rows - row)
    cdef char* data = rows.data + tile.first_class * class_stride
    if tile.across:
        return Patch(data, rows.length, rows.stride, tile.classes, class_stride, CHUNK)
    return Patch(data, tile.classes, class_stride, 1, 0, 0)


cdef inline real* chunks_in_place(
    const Operand* operand, const Tile* tile, index* pitch, const real* buffer
) noexcept nogil:
    """The address of a tile across rows that lies in memory as chunks `pitch` apart, or NULL."""
    cdef Patch patch = tile_patch(operand, tile, 0)
    if patch.stride != sizeof(real) or patch.length != CHUNK or not holds(operand, buffer):
        return NULL
    pitch[0] = patch.run_stride // <index>sizeof(real)
    return <real*>patch.data


cdef inline bint streams_across(const Operand* result, const Patch* patch) noexcept nogil:
    """Whether a tile across rows is stored past the caches.

    An image's classes are often a power of 2 apart, and would then crowd each other out of them.
    """
    cdef bint is_dense = patch.stride == result.layout.itemsize
    return is_dense and streams_to(result, patch.data) and patch.run_stride % 16 == 0


cdef inline bint has_rows_in_place(
    const Operand* operand, const Tile* tile, const real* buffer
) noexcept nogil:
    """Whether rows can be used as they lie, with a last chunk that overlaps the one before it."""
    cdef bint is_dense = operand.layout.class_stride == sizeof(real) and holds(operand, buffer)
    return is_dense and tile.classes >= CHUNK


cdef inline Patch classes_at(
    const Operand* operand, const Tile* tile, char* row, index first, index most
) noexcept nogil:
    """Up to `most` of a row's classes in the tile, from its `first` on."""
    cdef index stride = operand.layout.class_stride, count = min(most, tile.classes - first)
    return Patch(row + (tile.first_class + first) * stride, count, stride, 1, 0, 0)


cdef inline void pad_row(const Tile* tile, real* row, real padding) noexcept nogil:
    """Call this before the row's classes are written, since it fills the whole last chunk."""
    if tile.classes % CHUNK:
        fill(row + (tile.chunks - 1) * CHUNK, CHUNK, padding)


cdef void load_across(const Operand* operand, const Tile* part, real* buffer) noexcept nogil:
    cdef index row = 0
    cdef Patch patch
    while row < part.rows:
        patch = tile_patch(operand, part, row)
        if needs_transposing(operand.layout, &patch):
            read_transposed(operand, &patch, buffer + row)
        else:
            read_patch(operand.layout.dtype, &patch, buffer + row)
        row += patch.length


cdef void load_tile(
    const Operand* operand, const Tile* tile, real* buffer, real padding
) noexcept nogil:
    """Copy a tile into `buffer`, in the computing type, with `padding` wherever it has no data."""
    cdef Patch rows = no_rows(), patch
    cdef index block, row, first
    cdef Tile part
    if tile.across:
        if tile.rows < CHUNK:
            fill(buffer, tile.chunks * CHUNK, padding)
        for block in range(ceil_div(tile.chunks, BLOCK_CHUNKS)):
            first = block * BLOCK_CHUNKS
            part = part_of(tile, first)
            load_across(operand, &part, buffer + first * CHUNK)
        return
    for row in range(tile.row, tile.row + tile.rows):
        pad_row(tile, buffer, padding)
        patch = classes_at(operand, tile, next_row(operand, &rows, row), 0, tile.classes)
        read_patch(operand.layout.dtype, &patch, buffer)
        buffer += tile.chunks * CHUNK


cdef enum Combination:
    ADD, MULTIPLY


cdef void combine_with_tile(
    const Operand* operand, const Tile* tile, real* values, Combination how
) noexcept nogil:
    """Add the operand's tile to `values`, or multiply them by it, with no buffer of that size."""
    cdef real[BLOCK] others
    cdef Tile band = tile[0], part
    cdef index block, r, i
    band.rows = tile.rows if tile.across else 1
    for r in range(bands_in(tile)):
        band.row = tile.row + r
        for block in range(ceil_div(tile.chunks, BLOCK_CHUNKS)):
            part = part_of(&band, block * BLOCK_CHUNKS)
            load_tile(operand, &part, &others[0], <real>0)
            for i in range(part.chunks * CHUNK):
                values[i] = values[i] + others[i] if how == ADD else times(values[i], others[i])
            values += part.chunks * CHUNK


cdef inline Lookahead from_vector(
    Lookahead ahead, index first, index stride, const real* model
) noexcept nogil:
    """Adapt a tile's lookahead to a loop over its vectors `first`, `first + stride` and so on."""
    cdef size_t per_chunk = vectors_for(CHUNK, model)
    cdef index size = min(<size_t>llabs(ahead.pitch) // per_chunk, <size_t>VECTOR_BYTES)
    return Lookahead(ahead.address + first * size, ahead.pitch * stride // <index>per_chunk)


cdef Lookahead lookahead_at_tile(const Operand* operand, const Tile* tile) noexcept nogil:
    if operand.data == NULL or tile.rows <= 0:
        return no_lookahead(operand)
    cdef Patch patch = tile_patch(operand, tile, 0)
    cdef index itemsize = operand.layout.itemsize, size = CHUNK * itemsize
    cdef bint streams = streams_across(operand, &patch) if tile.across else operand.is_streamed
    if streams and itemsize > 2:
        return no_lookahead(operand)
    if patch.stride == itemsize:
        return lookahead_at(patch.data, patch.run_stride if tile.across else size)
    if tile.across and patch.run_stride == itemsize:
        return lookahead_at(patch.data, size)
    return no_lookahead(operand)
