# Copies between a tile across rows and an array whose rows are contiguous.

cdef extern from "platform.h" nogil:
    index transpose_rows(
        float* rows, index pitch, index count, float* lines, index width, bint to_lines
    )


cdef inline bint needs_transposing(const Walk* walk, const Patch* patch) noexcept nogil:
    return patch.runs > 1 and patch.run_stride == walk.itemsize and patch.stride != 0


cdef inline void transpose(
    real* rows, index pitch, const Patch* patch, real* lines, bint to_lines
) noexcept nogil:
    cdef index done = 0, row, line, count = patch.length
    if real is float:
        done = transpose_rows(rows, pitch, count, lines, patch.runs, to_lines)
    for line in range(patch.runs if done < count else 0):
        for row in range(done, count):
            if to_lines:
                lines[line * LANES + row] = rows[row * pitch + line]
            else:
                rows[row * pitch + line] = lines[line * LANES + row]


cdef inline Patch as_rows(const Patch* patch) noexcept nogil:
    """The same elements, a run to each row, or all in one run if the rows adjoin."""
    if patch.stride == patch.runs * patch.run_stride:
        return Patch(patch.data, patch.runs * patch.length, patch.run_stride, 1, 0, 0)
    return Patch(patch.data, patch.runs, patch.run_stride, patch.length, patch.stride, patch.runs)


cdef void read_transposed(const Operand* operand, const Patch* patch, real* lines) noexcept nogil:
    """Read a patch of at most BLOCK elements."""
    cdef real[BLOCK] converted
    cdef Patch rows = as_rows(patch)
    if holds(operand, lines):
        transpose(<real*>patch.data, patch.stride // <index>sizeof(real), patch, lines, True)
    else:
        read_patch(operand.walk.dtype, &rows, &converted[0])
        transpose(&converted[0], patch.runs, patch, lines, True)


cdef void write_transposed(const Operand* operand, const Patch* patch, real* lines) noexcept nogil:
    cdef real[BLOCK] unconverted
    cdef Patch rows = as_rows(patch)
    if holds(operand, lines):
        transpose(<real*>patch.data, patch.stride // <index>sizeof(real), patch, lines, False)
    else:
        transpose(&unconverted[0], patch.runs, patch, lines, False)
        write_patch(operand.walk.dtype, &rows, &unconverted[0])
