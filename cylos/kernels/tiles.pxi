# How kernels over a class axis see their data: as tiles, made of lines of LANES elements.
#
# A tile *along* a row puts consecutive classes in a line's lanes. It suits wide rows.
# A tile *across* rows gives each lane a row and each line a class. It suits strided
# classes, and few classes, which are transposed as they are read. The same vector
# loops serve both. A row too long for one tile is split into segments.

from libc.stdlib cimport llabs
from libc.string cimport memset

cdef enum:
    BLOCK_LINES = BLOCK // LANES
    WIDE_ROW = 96  # from here on, a row's fixed costs are less than those of transposing it
    FEW_ROWS = 8
    SEGMENT_ACROSS = 1024  # classes
    SEGMENT_ALONG = 16384
    LONGEST_WHOLE_ROW = 1 << 18  # longer rows would leave the cache between two passes

ctypedef struct Tiling:
    bint across
    index segments, segment_size

ctypedef struct Tile:
    bint across
    index row, rows
    index first_class, classes
    index lines


cdef Tiling choose_tiling(const Job* job) noexcept nogil:
    cdef const Walk* walk = operand_in(job, INPUT).walk
    cdef index classes = job.classes, segments = 1
    cdef bint rows_are_closer = llabs(walk.strides[0]) < llabs(walk.class_stride)
    cdef bint across = classes < WIDE_ROW or (rows_are_closer and walk.shape[0] >= FEW_ROWS)
    if across:
        segments = max(1, classes // SEGMENT_ACROSS)
    elif classes > LONGEST_WHOLE_ROW or job.groups * job.group_size < FEW_ROWS:
        segments = max(1, classes // SEGMENT_ALONG)  # few rows are split to use every core
    cdef index size = ceil_div(classes, segments)
    return Tiling(across, ceil_div(classes, size), size)


cdef inline index rows_per_tile(const Tiling* tiling) noexcept nogil:
    return LANES if tiling.across else 1


cdef inline index tile_elements(const Tiling* tiling) noexcept nogil:
    return whole_lines(rows_per_tile(tiling) * tiling.segment_size)


cdef inline index rows_per_task(const Tiling* tiling) noexcept nogil:
    return ceil_div(TASK_ELEMENTS, tile_elements(tiling)) * rows_per_tile(tiling)


cdef inline Tile tile_at(
    const Job* job, const Tiling* tiling, index row, index stop, index segment
) noexcept nogil:
    """The tile that starts at `row` and ends before row `stop`."""
    cdef index first_class = segment * tiling.segment_size
    cdef index classes = min(tiling.segment_size, job.classes - first_class)
    cdef index lines = classes if tiling.across else ceil_div(classes, LANES)
    cdef index rows = min(rows_per_tile(tiling), stop - row)
    return Tile(tiling.across, row, rows, first_class, classes, lines)


cdef inline Tile tile_after(const Job* job, const Tiling* tiling, const Tile* tile) noexcept nogil:
    return tile_at(job, tiling, tile.row + tile.rows, job.groups * job.group_size, 0)


cdef inline index tile_count(const Job* job, const Tiling* tiling) noexcept nogil:
    return ceil_div(job.groups * job.group_size, rows_per_tile(tiling)) * tiling.segments


cdef inline Tile numbered_tile(const Job* job, const Tiling* tiling, index number) noexcept nogil:
    cdef index row = number // tiling.segments * rows_per_tile(tiling)
    return tile_at(job, tiling, row, job.groups * job.group_size, number % tiling.segments)


cdef inline Tile part_of(const Tile* tile, index line) noexcept nogil:
    """Up to a block of the tile, from `line` on. A partial last line is a part by itself."""
    cdef Tile part = tile[0]
    cdef index classes_per_line = 1 if tile.across else LANES
    part.lines = min(<index>BLOCK_LINES, tile.lines - line)
    if not tile.across and part.lines > 1 and (line + part.lines) * LANES > tile.classes:
        part.lines -= 1
    part.first_class += line * classes_per_line
    part.classes = min(part.lines * classes_per_line, tile.classes - line * classes_per_line)
    return part


cdef inline bint has_class(const Tile* tile, int64_t label) noexcept nogil:
    return <size_t>(label - tile.first_class) < <size_t>tile.classes


cdef inline void find_lines(const Tile* tile, const int64_t* labels, real* lines) noexcept nogil:
    """The line in which each lane holds its row's label, or -1."""
    cdef index i, place = labels[0] - tile.first_class
    if tile.across:
        for i in range(LANES):
            lines[i] = <int>(labels[i] - tile.first_class) if has_class(tile, labels[i]) else -1
        return
    fill(lines, LANES, <real>-1)
    if has_class(tile, labels[0]):
        lines[place % LANES] = place // LANES


cdef void pick_labels(
    const Tile* tile, const int64_t* labels, const real* values, real* picked
) noexcept nogil:
    """Read each row's value at its label, or 0 if the tile lacks that class."""
    cdef real[LANES] lines
    cdef real[LANES] found
    cdef real x
    cdef int line, i
    if not tile.across:
        picked[0] = values[labels[0] - tile.first_class] if has_class(tile, labels[0]) else 0
        return
    # Comparing whole lines is faster than visiting each lane's label.
    find_lines(tile, labels, &lines[0])
    fill(&found[0], LANES, <real>0)
    for line in range(<int>tile.lines):
        for i in range(LANES):
            x = values[<index>line * LANES + i]
            found[i] = x if lines[i] == line else found[i]
    to_lanes(tile, &found[0], picked)


cdef void subtract_at_labels(
    const Tile* tile, const int64_t* labels, real* values, real first, const real* seconds
) noexcept nogil:
    """From each row's value at its label, subtract `first` and then the row's second."""
    cdef real[LANES] lines
    cdef real[LANES] second
    cdef real x, changed
    cdef int line, i
    if not tile.across:
        if has_class(tile, labels[0]):
            values += labels[0] - tile.first_class
            values[0] = (values[0] - first) - seconds[0]
        return
    find_lines(tile, labels, &lines[0])
    to_lanes(tile, seconds, &second[0])
    for line in range(<int>tile.lines):
        for i in range(LANES):
            x = values[<index>line * LANES + i]
            changed = (x - first) - second[i]
            values[<index>line * LANES + i] = changed if lines[i] == line else x


cdef inline Patch tile_patch(const Operand* operand, const Tile* tile, index row) noexcept nogil:
    """As much of the tile as is evenly spaced in memory, from its row-th row on."""
    cdef index class_stride = operand.walk.class_stride
    cdef Patch rows = locate(operand, tile.row + row, tile.rows - row)
    cdef char* data = rows.data + tile.first_class * class_stride
    if tile.across:
        return Patch(data, rows.length, rows.stride, tile.classes, class_stride, LANES)
    return Patch(data, tile.classes, class_stride, 1, 0, 0)


cdef inline real* lines_in_place(
    const Operand* operand, const Tile* part, index* pitch, const real* buffer
) noexcept nogil:
    """The part's address if it lies in memory as whole lines, `pitch` apart, or else NULL."""
    cdef Patch patch = tile_patch(operand, part, 0)
    if patch.stride != sizeof(real) or patch.length % LANES or not holds(operand, buffer):
        return NULL
    pitch[0] = patch.run_stride // <index>sizeof(real) if part.across else LANES
    return <real*>patch.data


cdef void load_tile(
    const Operand* operand, const Tile* tile, real* buffer, real padding
) noexcept nogil:
    """Read a tile along a row, or a part of one across rows."""
    cdef index row = 0, line
    cdef Patch patch
    if not tile.across and tile.classes % LANES:
        fill(buffer + (tile.lines - 1) * LANES, LANES, padding)
    elif tile.across and tile.rows < LANES:
        for line in range(tile.lines):
            fill(buffer + line * LANES, LANES, padding)
    while row < tile.rows:
        patch = tile_patch(operand, tile, row)
        if needs_transposing(operand.walk, &patch):
            read_transposed(operand, &patch, buffer + row)
        else:
            read_patch(operand.walk.dtype, &patch, buffer + row)
        row += patch.length


cdef void store_tile(const Operand* operand, const Tile* tile, real* buffer) noexcept nogil:
    """Write a tile along a row, or a part of one across rows."""
    cdef index row = 0
    cdef Patch patch
    while row < tile.rows:
        patch = tile_patch(operand, tile, row)
        if needs_transposing(operand.walk, &patch):
            write_transposed(operand, &patch, buffer + row)
        else:
            write_patch(operand.walk.dtype, &patch, buffer + row)
        row += patch.length


cdef void clear_tile(const Operand* operand, const Tile* tile) noexcept nogil:
    cdef index row = 0, itemsize = operand.walk.itemsize, run
    cdef float zero = 0
    cdef Patch patch, singly
    while row < tile.rows:
        patch = tile_patch(operand, tile, row)
        row += patch.length if tile.across else 1
        if needs_transposing(operand.walk, &patch):
            patch = as_rows(&patch)
        for run in range(patch.runs):
            singly = Patch(patch.data + run * patch.run_stride, 1, 0, patch.length, patch.stride, 0)
            if patch.stride == itemsize:
                memset(singly.data, 0, patch.length * itemsize)
            else:
                write_patch(operand.walk.dtype, &singly, &zero)


cdef Lookahead lookahead_at_tile(const Operand* operand, const Tile* tile) noexcept nogil:
    if operand.data == NULL or tile.rows <= 0:
        return no_lookahead(operand)
    cdef Patch patch = tile_patch(operand, tile, 0)
    cdef index itemsize = operand.walk.itemsize, span = LANES * itemsize
    if patch.stride == itemsize:
        return lookahead_at(patch.data, patch.run_stride if tile.across else span)
    if tile.across and patch.run_stride == itemsize:
        return lookahead_at(patch.data, span)
    return no_lookahead(operand)


cdef inline void to_lanes(const Tile* tile, const real* per_row, real* line) noexcept nogil:
    """Give each lane the figure of the row that it holds."""
    cdef index i
    if tile.across:
        for i in range(LANES):
            line[i] = per_row[i]
    else:
        fill(line, LANES, per_row[0])


cdef inline void sums_to_rows(const Tile* tile, real* line, real* per_row) noexcept nogil:
    if tile.across:
        to_lanes(tile, line, per_row)
    else:
        per_row[0] = fold_sum(line)
