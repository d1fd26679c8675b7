# Tiles of numbers that belong to a class, and sums over a tile's classes.


cdef void load_last_classes(
    const Operand* operand, index lacking, const Tile* tile, real* buffer
) noexcept nogil:
    """Load an operand whose named dimension has all classes but the first `lacking`. Those get 0."""
    cdef index skipped = max(lacking - tile.first_class, 0), classes = tile.classes - skipped
    cdef index stride = operand.layout.dim_stride, row = 0
    cdef Patch rows, patch
    cdef char* data
    fill(buffer, size_of(tile), <real>0)
    while row < tile.rows and classes > 0:
        rows = locate(operand, tile.row + row, tile.rows - row)
        data = rows.data + (tile.first_class + skipped - lacking) * stride
        if tile.across:
            patch = Patch(data, rows.length, rows.stride, classes, stride, CHUNK)
        else:
            patch = Patch(data, classes, stride, rows.length, rows.stride, tile.chunks * CHUNK)
        read_patch(
            operand.layout.dtype,
            &patch,
            buffer + place_of_label(tile, tile.first_class + skipped, row),
        )
        row += rows.length


cdef void sum_each_row(const Tile* tile, const simd* values, simd* per_row) noexcept nogil:
    cdef Strips strips = strips_of(tile, values)
    cdef simd recent, total, carry
    cdef index strip, left, at, _term
    for strip in range(strips.count):
        at, left = strip * strips.pitch, strips.length
        total = carry = like(values[0], 0)
        while left > 0:
            recent = like(total, 0)
            for _term in range(min(left, <index>PLAIN_ADDS)):
                recent += values[at]
                at += strips.stride
            simd_add_compensated(&total, &carry, recent)
            left -= PLAIN_ADDS
        store_sums(tile, per_row, strip, simd_settle(total, carry))
