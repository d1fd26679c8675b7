# Finding each row's label in a tile.

from libc.math cimport INFINITY


cdef inline bint has_class(const Tile* tile, int64_t label) noexcept nogil:
    return <size_t>(label - tile.first_class) < <size_t>tile.classes


cdef inline void find_vectors(
    const Tile* tile, const int64_t* labels, real* vectors
) noexcept nogil:
    """The vector of a run in which each lane holds its row's label, or -1."""
    cdef index i, place = labels[0] - tile.first_class
    if tile.across:
        for i in range(LANES):
            vectors[i] = <int>(labels[i] - tile.first_class) if has_class(tile, labels[i]) else -1
        return
    fill(vectors, LANES, <real>-1)
    if has_class(tile, labels[0]):
        vectors[place % LANES] = place // LANES


cdef inline index place_of_label(const Tile* tile, const int64_t* labels, index row) noexcept nogil:
    cdef index place = labels[row] - tile.first_class
    return place * LANES + row if tile.across else row * tile.vectors * LANES + place


cdef inline bint compares_classes(const Tile* tile) noexcept nogil:
    """Whether comparing every class with the labels is faster than visiting each label."""
    return tile.across and tile.first_class == 0 and tile.classes <= REGISTER_BYTES // 2


cdef inline void pick_labels(
    const Tile* tile, const int64_t* labels, simd* values, simd* table, bint hides
) noexcept nogil:
    """Fill in AT_LABEL and HAS_LABEL. Hiding leaves -inf, which a missing label gives too."""
    cdef Strips strips = strips_of(tile, values)
    cdef simd nothing = like(values[0], -INFINITY), label, here, found, x
    cdef index r, strip, k, at
    if not compares_classes(tile):
        for r in range(tile.rows):
            lanes_of(table)[AT_LABEL + r] = -INFINITY
            lanes_of(table)[HAS_LABEL + r] = has_class(tile, labels[r])
            if has_class(tile, labels[r]):
                at = place_of_label(tile, labels, r)
                lanes_of(table)[AT_LABEL + r] = lanes_of(values)[at]
                if hides:
                    lanes_of(values)[at] = -INFINITY
        return
    for strip in range(strips.count):
        label, here, found = column(table, LABEL)[strip], like(nothing, 0), nothing
        for k in range(strips.length):
            at = strip + k * strips.step
            x = load_once(values + at)
            found = where(equal(label, here), x, found)
            if hides:
                values[at] = where(equal(label, here), nothing, x)
            here += 1
        column(table, AT_LABEL)[strip] = found
        found = where(greater_equal(label, 0) & less(label, here), like(label, 1), 0)
        column(table, HAS_LABEL)[strip] = found


cdef void subtract_at_labels(
    const Tile* tile, const int64_t* labels, simd* values, const simd* table
) noexcept nogil:
    """Subtract each row's AT_LABEL."""
    cdef Strips strips = strips_of(tile, values)
    cdef simd label, here, amount
    cdef index r, strip, k, at
    if not compares_classes(tile):
        for r in range(tile.rows):
            if has_class(tile, labels[r]):
                lanes_of(values)[place_of_label(tile, labels, r)] -= lanes_of(table)[AT_LABEL + r]
        return
    for strip in range(strips.count):
        label, amount = column(table, LABEL)[strip], column(table, AT_LABEL)[strip]
        here = like(label, 0)
        for k in range(strips.length):
            at = strip + k * strips.step
            values[at] -= where(equal(label, here), amount, 0)
            here += 1
