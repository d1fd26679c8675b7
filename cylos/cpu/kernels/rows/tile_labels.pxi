# Finding each row's label in a tile.

from libc.math cimport INFINITY


cdef inline bint has_class(const Tile* tile, int64_t label) noexcept nogil:
    return <size_t>(label - tile.first_class) < <size_t>tile.classes


cdef inline void find_label_chunks(
    const Tile* tile, const int64_t* labels, real* chunks
) noexcept nogil:
    """For each position in a chunk, find which of the band's chunks has a label there, or -1."""
    cdef index i, place = labels[0] - tile.first_class
    if tile.across:
        for i in range(CHUNK):
            chunks[i] = <int>(labels[i] - tile.first_class) if has_class(tile, labels[i]) else -1
        return
    fill(chunks, CHUNK, <real>-1)
    if has_class(tile, labels[0]):
        chunks[place % CHUNK] = place // CHUNK


cdef inline index place_of_label(const Tile* tile, int64_t label, index row) noexcept nogil:
    cdef index place = label - tile.first_class
    return place * CHUNK + row if tile.across else row * tile.chunks * CHUNK + place


cdef inline bint compares_classes(const Tile* tile) noexcept nogil:
    """Whether comparing every class with the labels is faster than visiting each label."""
    return tile.across and tile.first_class == 0 and tile.classes <= VECTOR_BYTES // 2


cdef inline void pick_labels(
    const Tile* tile,
    const int64_t* labels,
    const Rows* rows,
    const simd* values,
    simd* picked,
    simd* has_label,
) noexcept nogil:
    """Copy each row's value at its label to `picked`.

    `has_label` gets 1 for each row whose label is in the tile. The others get 0, and pick -inf.
    """
    cdef index per_chunk = vectors_for(CHUNK, lanes_of(values)), r, _class, k
    cdef const simd* label = <simd*>&rows.label_as_real
    cdef simd here = like(values[0], 0)
    cdef simd[CHUNK] found
    if not compares_classes(tile):
        for r in range(tile.rows):
            lanes_of(picked)[r] = -INFINITY
            lanes_of(has_label)[r] = has_class(tile, labels[r])
            if has_class(tile, labels[r]):
                lanes_of(picked)[r] = lanes_of(values)[place_of_label(tile, labels[r], r)]
        return
    for k in range(per_chunk):
        found[k] = like(here, -INFINITY)
    for _class in range(tile.classes):
        for k in range(per_chunk):
            found[k] = where(equal(label[k], here), values[k], found[k])
        values, here = values + per_chunk, here + 1
    for k in range(per_chunk):
        picked[k] = found[k]
        has_label[k] = where(greater_equal(label[k], 0) & less(label[k], here), like(here, 1), 0)


cdef void subtract_at_labels(
    const Tile* tile, const int64_t* labels, const Rows* rows, simd* values, const simd* amounts
) noexcept nogil:
    """Subtract each row's amount from its value at its label, if that is in the tile."""
    cdef index per_chunk = vectors_for(CHUNK, lanes_of(values)), r, _class, k
    cdef const simd* label = <simd*>&rows.label_as_real
    cdef simd here = like(values[0], 0)
    if not compares_classes(tile):
        for r in range(tile.rows):
            if has_class(tile, labels[r]):
                lanes_of(values)[place_of_label(tile, labels[r], r)] -= lanes_of(amounts)[r]
        return
    for _class in range(tile.classes):
        for k in range(per_chunk):
            values[k] -= where(equal(label[k], here), amounts[k], 0)
        values, here = values + per_chunk, here + 1
