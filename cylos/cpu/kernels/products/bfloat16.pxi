# The product of two bfloat16 matrices, summed and stored in float32.
#
# A linear head needs this for its logits and its totals. On the CPU, NumPy has no such product and
# PyTorch rounds its result to bfloat16. Widening the factors instead takes twice as long or more.
#
# The processor multiplies *pairs*: two neighbours along the axis that is summed. Both factors are
# seen as *lines* along that axis, which are the first one's rows and the second one's columns.
# CHUNK lines are copied to a *panel*, which has a chunk for each pair, with a lane for each line.
# Two panels give a square of the product. Every element is summed in the same order, wherever it
# lies, so a row's bits depend neither on the other rows nor on the threads.

from libc.string cimport memset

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

# Strides are in elements.
ctypedef struct Lines:
    const uint16_t* data
    index count, pitch
    index length, stride

ctypedef struct Product:
    Lines rows, columns
    float* out  # whose rows are dense
    index out_pitch
    bint accumulates
    index height, width  # of a task's part


cdef inline void interleave(
    const uint16_t* low, const uint16_t* high, index count, index pitch, Unaliased chunk
) noexcept nogil:
    cdef index i
    for i in range(count):
        (<uint32_t*>chunk)[i] = low[i * pitch] | <uint32_t>high[i * pitch] << 16


cdef void fill_panel(const Lines* lines, index line, index start, uint32_t* panel) noexcept nogil:
    """Copy from that line and that element on. Zeros stand for whatever lies past their ends."""
    cdef const uint16_t* first = lines.data + line * lines.pitch + start * lines.stride
    cdef index count = min(lines.count - line, <index>CHUNK), stride = lines.stride
    cdef index length = min(lines.length - start, <index>(2 * PANEL_PAIRS)), pairs = length // 2
    cdef index done = 0, pair, i
    if count < CHUNK:
        memset(panel, 0, ceil_div(length, 2) * CHUNK * sizeof(uint32_t))
    if stride == 1 and (<uintptr_t>first | 2 * lines.pitch) % sizeof(float) == 0:
        done = transpose_rows(<float*>first, lines.pitch // 2, count, <float*>panel, pairs, True)
    first += done * lines.pitch
    for pair in range(pairs):
        if lines.pitch == 1 and count - done == CHUNK:  # With constants, the loop is vectorised.
            interleave(first, first + stride, CHUNK, 1, panel)
        else:
            interleave(first, first + stride, count - done, lines.pitch, panel + done)
        first, panel = first + 2 * stride, panel + CHUNK
    if length % 2:
        for i in range(count):
            panel[i] = first[(i - done) * lines.pitch]


cdef void multiply_panels(
    const uint32_t* rows, const uint32_t* columns, index pairs, float* square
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
                        sums[r][v] = add_pair_products(sums[r][v], of_row, of_columns[v])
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
                multiply_panels(rows, columns + j * PANEL_SIZE, pairs, square)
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
    cdef index size = cnp.PyArray_ITEMSIZE(matrix)
    return Lines(
        <const uint16_t*>cnp.PyArray_DATA(matrix),
        cnp.PyArray_DIM(matrix, 0),
        cnp.PyArray_STRIDE(matrix, 0) // size,
        cnp.PyArray_DIM(matrix, 1),
        cnp.PyArray_STRIDE(matrix, 1) // size,
    )


MULTIPLIES_BFLOAT16 = has_fast_pair_products()  # Asking is slow in a virtual machine.


def multiply_bfloat16(a, b, cnp.ndarray out, bint accumulates, int threads):
    """Write a @ b to `out`, or add it. All are aligned and not empty, and `out` has dense rows."""
    cdef float* data = <float*>cnp.PyArray_DATA(out)
    cdef index pitch = rows_of(out).pitch
    cdef Product product = Product(rows_of(a), rows_of(b.T), data, pitch, accumulates, 0, 0)
    with nogil:
        run_product(&product, threads)
