# Each row's highest value. NaN is passed over.

from libc.math cimport INFINITY


cdef inline simd highest_of(const simd* values, index count, index step) noexcept nogil:
    """Of `count` registers, `step` apart."""
    cdef simd first = like(values[0], -INFINITY), second = first  # one would wait for itself
    cdef index k
    for k in range(count // 2):
        first = simd_at_least(first, values[2 * k * step])
        second = simd_at_least(second, values[(2 * k + 1) * step])
    if count % 2:
        first = simd_at_least(first, values[(count - 1) * step])
    return simd_at_least(first, second)


cdef inline simd copy_run(const simd* source, simd* copy) noexcept nogil:
    """Return each lane's highest."""
    cdef simd[RUN] run
    cdef index k
    for k in range(RUN):
        run[k] = copy[k] = load_once(source + k)
    return highest_of(&run[0], RUN, 1)


cdef void find_peaks(const Tile* tile, const simd* logits, simd* peaks) noexcept nogil:
    cdef Strips strips = strips_of(tile, logits)
    cdef simd highest
    cdef index strip
    for strip in range(strips.count):
        highest = highest_of(logits, strips.length, strips.step)
        logits += strips.pitch
        if tile.across:
            peaks[strip] = highest
        else:
            lanes_of(peaks)[strip] = max_of_lanes(highest)


cdef inline simd copy_row(const simd* row, index classes, simd* copy) noexcept nogil:
    """Return each lane's highest. The last register overlaps the one before it."""
    cdef index width = width_of(lanes_of(row)), last = classes - width, count = classes // width, k
    cdef simd end = registers(lanes_of(row) + last)[0], highest = like(end, -INFINITY)
    for k in range(count // RUN):
        highest = simd_at_least(highest, copy_run(row + k * RUN, copy + k * RUN))
    for k in range(count - count % RUN, count):
        copy[k] = row[k]
        highest = simd_at_least(highest, copy[k])
    registers(lanes_of(copy) + last)[0] = end
    return simd_at_least(highest, end)


cdef void load_logits(
    const Operand* input, const Tile* tile, real* logits, real* peaks
) noexcept nogil:
    """Read the tile and find each row's peak: in one pass, where nothing needs converting."""
    cdef Patch rows = no_rows()
    cdef const real* row
    cdef index r
    if tile.across or not has_rows_in_place(input, tile, logits):
        load_tile(input, tile, logits, <real>-INFINITY)
        find_peaks(tile, registers(logits), registers(peaks))
        return
    for r in range(tile.rows):
        row = <const real*>row_after(input, &rows, tile.row + r) + tile.first_class
        pad_run(tile, logits, <real>-INFINITY)
        peaks[r] = max_of_lanes(copy_row(registers(row), tile.classes, registers(logits)))
        logits += tile.vectors * LANES
