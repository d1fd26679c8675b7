# The product of two bfloat16 or two float32 matrices, summed and stored in float32.
#
# A linear head needs this for its logits and its totals. On the CPU, NumPy has no such product of
# bfloat16, and PyTorch rounds its result. On AMD's processors, PyTorch's product of float32 reaches
# only half of their speed.
#
# The processor multiplies *pairs* of 16 bits: two bfloat16 that are neighbours along the axis that
# is summed, or the two halves of one float32. Both factors are seen as *lines* along that axis,
# which are the first one's rows and the second one's columns.
# CHUNK lines are copied to a *panel*, which has a chunk for each pair, with a lane for each line.
# Two panels give a square of the product. Every element is summed in the same order, wherever it
# lies, so a row's bits depend neither on the other rows nor on the threads.

from libc.string cimport memcpy, memset

cdef extern from "bfloat16.h" nogil:
    bint has_fast_pair_products()
    floats add_pair_products(floats sums, floats a, floats b)
    floats repeated_pair(const uint32_t* pair)

cdef enum:
    PANEL_PAIRS = 256
    PANEL_SIZE = PANEL_PAIRS * CHUNK
    MOST_PANELS = 8  # along each side of a task's part. That many of them fit the L2 cache.
    TASKS_FOR_A_THREAD = 2  # at least, lest one be left to finish alone
    # So many rows and vectors of a square are summed at once, in half of the registers.
    SUMMED_ROWS = 4
    SUMMED_VECTORS = 4

# `length` and the strides are in halves of pairs.
ctypedef struct Lines:
    const uint16_t* data
    index count, pitch
    index length, stride, within  # between pairs, and between the halves of one

ctypedef struct Product:
    Lines rows, columns
    float* out  # whose rows are dense
    index out_pitch
    bint accumulates, is_float32
    index height, width  # of a task's part


cdef inline void interleave(
    const uint16_t* low, const uint16_t* high, index count, index pitch, Unaliased chunk
) noexcept nogil:
    cdef index i
    for i in range(count):
        (<uint32_t*>chunk)[i] = low[i * pitch] | <uint32_t>high[i * pitch] << 16


cdef void fill_panel(const Lines* lines, index line, index start, uint32_t* panel) noexcept nogil:
    """Copy from that line and that element on. Zeros stand for whatever lies past their ends."""
    cdef const uint16_t* first = lines.data + line * lines.pitch + start // 2 * lines.stride
    cdef index count = min(lines.count - line, <index>CHUNK), within = lines.within
    cdef index length = min(lines.length - start, <index>(2 * PANEL_PAIRS)), pairs = length // 2
    cdef index done = 0, pair, i
    cdef bint is_aligned = (<uintptr_t>first | 2 * lines.pitch) % sizeof(float) == 0
    if count < CHUNK:
        memset(panel, 0, ceil_div(length, 2) * CHUNK * sizeof(uint32_t))
    if within == 1 and lines.stride == 2 and is_aligned:
        done = transpose_rows(<float*>first, lines.pitch // 2, count, <float*>panel, pairs, True)
    first += done * lines.pitch
    for pair in range(pairs):
        if lines.pitch == 1 and count - done == CHUNK:  # With constants, the loop is vectorised.
            interleave(first, first + within, CHUNK, 1, panel)
        elif lines.pitch == 2 and within == 1 and count - done == CHUNK:
            memcpy(panel, first, CHUNK * sizeof(uint32_t))
        else:
            interleave(first, first + within, count - done, lines.pitch, panel + done)
        first, panel = first + lines.stride, panel + CHUNK
    if length % 2:
        for i in range(count):
            panel[i] = first[(i - done) * lines.pitch]


cdef inline floats add_products(floats sums, floats a, floats b, bint is_float32) noexcept nogil:
    return multiply_add(a, b, sums) if is_float32 else add_pair_products(sums, a, b)


cdef inline void multiply_panels(
    const uint32_t* rows, const uint32_t* columns, index pairs, float* square, bint is_float32
) noexcept nogil:
    cdef floats[SUMMED_ROWS][SUMMED_VECTORS] sums
    cdef floats[SUMMED_VECTORS] of_columns
    cdef floats of_row
    cdef index width = width_of(square), strip, group, row, column, pair, r, v
    for strip in range(CHUNK // (SUMMED_VECTORS * width)):
        for group in range(CHUNK // SUMMED_ROWS):
            row, column = group * SUMMED_ROWS, strip * SUMMED_VECTORS * width
            for r in range(SUMMED_ROWS):
                for v in range(SUMMED_VECTORS):
                    sums[r][v] = splat(<float>0)
            for pair in range(pairs):
                for v in range(SUMMED_VECTORS):
                    of_columns[v] = vectors_of(<float*>columns + pair * CHUNK + column)[v]
                for r in range(SUMMED_ROWS):
                    of_row = repeated_pair(rows + pair * CHUNK + row + r)
                    for v in range(SUMMED_VECTORS):
                        sums[r][v] = add_products(sums[r][v], of_row, of_columns[v], is_float32)
            for r in range(SUMMED_ROWS):
                for v in range(SUMMED_VECTORS):
                    vectors_of(square + (row + r) * CHUNK + column)[v] = sums[r][v]


cdef inline void store_square(
    const Product* product, index row, index column, const float* square, bint adds
) noexcept nogil:
    cdef float* out = product.out + row * product.out_pitch + column
    cdef index count = min(product.columns.count - column, <index>CHUNK), _row, i
    for _row in range(min(product.rows.count - row, <index>CHUNK)):
        for i in range(count):
            out[i] = out[i] + square[i] if adds else square[i]
        out, square = out + product.out_pitch, square + CHUNK


cdef void product_task(const Job* job, Task* task) noexcept nogil:
    """Scratch has a square, a panel of rows, and the panels of all of the task's columns."""
    cdef const Product* product = <const Product*>job.shared
    cdef index across = ceil_div(product.columns.count, product.width)
    cdef index top = task.number // across * product.height
    cdef index left = task.number % across * product.width
    cdef index tall = ceil_div(min(product.height, product.rows.count - top), CHUNK)
    cdef index wide = ceil_div(min(product.width, product.columns.count - left), CHUNK)
    cdef float* square = <float*>task.scratch
    cdef uint32_t* rows = <uint32_t*>(square + CHUNK * CHUNK)
    cdef uint32_t* columns = rows + PANEL_SIZE
    cdef index start = 0, pairs, i, j
    while start < product.rows.length:
        pairs = min(ceil_div(product.rows.length - start, 2), <index>PANEL_PAIRS)
        for j in range(wide):
            fill_panel(&product.columns, left + j * CHUNK, start, columns + j * PANEL_SIZE)
        for i in range(tall):
            fill_panel(&product.rows, top + i * CHUNK, start, rows)
            for j in range(wide):
                if product.is_float32:  # With a constant, each call gets a loop of its own.
                    multiply_panels(rows, columns + j * PANEL_SIZE, pairs, square, True)
                else:
                    multiply_panels(rows, columns + j * PANEL_SIZE, pairs, square, False)
                store_square(
                    product, top + i * CHUNK, left + j * CHUNK, square, product.accumulates or start
                )
        start += 2 * PANEL_PAIRS


cdef inline index even_part(index count, index most) noexcept nogil:
    """The lines in each of as few equal parts as have at most that many panels."""
    cdef index panels = ceil_div(count, CHUNK)
    return ceil_div(panels, ceil_div(panels, most)) * CHUNK


cdef int run_product(Product* product, int threads) except -1 nogil:
    """Large parts copy each line fewer times, so they shrink only to give every thread work."""
    cdef index panels = MOST_PANELS, tasks
    while True:
        product.height = even_part(product.rows.count, panels)
        product.width = even_part(product.columns.count, panels)
        tasks = ceil_div(product.rows.count, product.height)
        tasks *= ceil_div(product.columns.count, product.width)
        if tasks >= TASKS_FOR_A_THREAD * threads or panels == 1:
            break
        panels -= 1
    cdef Job job
    memset(&job, 0, sizeof(job))
    job.shared, job.threads = product, threads
    cdef size_t words = CHUNK * CHUNK + (1 + product.width // CHUNK) * PANEL_SIZE
    return run_schedule(&job, schedule_numbered(product_task, tasks), words * sizeof(float))


cdef Lines rows_of(cnp.ndarray matrix):
    cdef index halves = cnp.PyArray_ITEMSIZE(matrix) // 2, step = cnp.PyArray_STRIDE(matrix, 1) // 2
    return Lines(
        <const uint16_t*>cnp.PyArray_DATA(matrix),
        cnp.PyArray_DIM(matrix, 0),
        cnp.PyArray_STRIDE(matrix, 0) // 2,
        cnp.PyArray_DIM(matrix, 1) * halves,
        step if halves == 2 else 2 * step,
        1 if halves == 2 else step,
    )


HAS_FAST_PRODUCTS = has_fast_pair_products()  # Asking is slow in a virtual machine.


def multiply_matrices(a, b, cnp.ndarray out, bint accumulates, int threads):
    """Write a @ b to `out`, or add it. All are aligned and not empty, and `out` has dense rows."""
    cdef float* data = <float*>cnp.PyArray_DATA(out)
    cdef index pitch = cnp.PyArray_STRIDE(out, 0) // <index>sizeof(float)
    cdef Product product = Product(
        rows_of(a), rows_of(b.T), data, pitch, accumulates, a.itemsize == sizeof(float), 0, 0
    )
    with nogil:
        run_product(&product, threads)
