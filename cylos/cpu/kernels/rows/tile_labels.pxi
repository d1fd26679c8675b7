# Finding each row's label in a tile.

from libc.math cimport INFINITY

cdef extern from "platform.h":
    const int REGISTER_BYTES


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


cdef inline real* at_label(
    const Tile* tile, const int64_t* labels, index row, real* values
) noexcept nogil:
    cdef index place = labels[row] - tile.first_class
    return values + (place * LANES + row if tile.across else row * tile.vectors * LANES + place)


cdef inline bint compares_vectors(const Tile* tile) noexcept nogil:
    """Whether comparing every vector with the labels is faster than visiting each label."""
    return tile.across and tile.vectors <= REGISTER_BYTES // 2


cdef inline void pick_labels(
    const Tile* tile, const int64_t* labels, real* values, real* picked, bint hides
) noexcept nogil:
    """Read each row's value at its label, or -inf if the tile lacks it. Hiding leaves -inf."""
    cdef real[LANES] vectors, found
    cdef real x, nothing = -INFINITY
    cdef int vector, i
    if not compares_vectors(tile):
        for i in range(<int>tile.rows):
            picked[i] = nothing
            if has_class(tile, labels[i]):
                picked[i] = at_label(tile, labels, i, values)[0]
                if hides:
                    at_label(tile, labels, i, values)[0] = nothing
        return
    find_vectors(tile, labels, &vectors[0])
    fill(&found[0], LANES, nothing)
    for vector in range(<int>tile.vectors):
        for i in range(LANES):
            x = values[<index>vector * LANES + i]
            found[i] = x if vectors[i] == vector else found[i]
            if hides:
                values[<index>vector * LANES + i] = nothing if vectors[i] == vector else x
    to_lanes(tile, &found[0], picked)


cdef void subtract_at_labels(
    const Tile* tile, const int64_t* labels, real* values, const real* amounts
) noexcept nogil:
    cdef real[LANES] vectors, amount
    cdef real x, changed
    cdef int vector, i
    if not compares_vectors(tile):
        for i in range(<int>tile.rows):
            if has_class(tile, labels[i]):
                at_label(tile, labels, i, values)[0] -= amounts[i]
        return
    find_vectors(tile, labels, &vectors[0])
    to_lanes(tile, amounts, &amount[0])
    for vector in range(<int>tile.vectors):
        for i in range(LANES):
            x = values[<index>vector * LANES + i]
            changed = x - amount[i]
            values[<index>vector * LANES + i] = changed if vectors[i] == vector else x
