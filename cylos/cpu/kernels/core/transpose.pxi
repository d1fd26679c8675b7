# Copies between a tile across rows and an array whose rows are contiguous.

cdef extern from "shuffles.h" nogil:
    index transpose_rows(
        float* rows, index pitch, index count, float* vectors, index width, bint to_vectors
    )


cdef inline bint needs_transposing(const Layout* layout, const Patch* patch) noexcept nogil:
    return patch.runs > 1 and patch.run_stride == layout.itemsize and patch.stride != 0


cdef inline void transpose_singly(
    Unaliased rows,
    index pitch,
    index count,
    Unaliased vectors,
    index width,
    bint to_vectors,
    real _,
) noexcept nogil:
    """The last argument only chooses the type."""
    cdef index row, vector
    for row in range(count):
        for vector in range(width):
            if to_vectors:
                (<real*>vectors)[vector * LANES + row] = (<real*>rows)[row * pitch + vector]
            else:
                (<real*>rows)[row * pitch + vector] = (<real*>vectors)[vector * LANES + row]


cdef inline void transpose(
    real* rows, index pitch, const Patch* patch, real* vectors, bint to_vectors
) noexcept nogil:
    cdef index done = 0, count = patch.length, width = patch.runs
    # With constant sizes, the compiler finds the shuffles itself.
    if pitch == width == 2:
        transpose_singly(rows, 2, count, vectors, 2, to_vectors, <real>0)
    elif pitch == width == 3:
        transpose_singly(rows, 3, count, vectors, 3, to_vectors, <real>0)
    else:
        if real is float:
            done = transpose_rows(rows, pitch, count, vectors, width, to_vectors)
        rows, vectors = rows + done * pitch, vectors + done
        transpose_singly(rows, pitch, count - done, vectors, width, to_vectors, <real>0)


cdef inline Patch as_rows(const Patch* patch) noexcept nogil:
    """The same elements, a run to each row, or all in one run if the rows adjoin."""
    if patch.stride == patch.runs * patch.run_stride:
        return Patch(patch.data, patch.runs * patch.length, patch.run_stride, 1, 0, 0)
    return Patch(patch.data, patch.runs, patch.run_stride, patch.length, patch.stride, patch.runs)


cdef void read_transposed(const Operand* operand, const Patch* patch, real* vectors) noexcept nogil:
    """Read a patch of at most BLOCK elements."""
    cdef real[BLOCK] converted
    cdef Patch rows = as_rows(patch)
    if holds(operand, vectors):
        transpose(<real*>patch.data, patch.stride // <index>sizeof(real), patch, vectors, True)
    else:
        read_patch(operand.layout.dtype, &rows, &converted[0])
        transpose(&converted[0], patch.runs, patch, vectors, True)


cdef void write_transposed(
    const Operand* operand, const Patch* patch, real* vectors
) noexcept nogil:
    cdef real[BLOCK] unconverted
    cdef Patch rows = as_rows(patch)
    if holds(operand, vectors):
        transpose(<real*>patch.data, patch.stride // <index>sizeof(real), patch, vectors, False)
    else:
        transpose(&unconverted[0], patch.runs, patch, vectors, False)
        write_patch(operand.layout.dtype, &rows, &unconverted[0])
