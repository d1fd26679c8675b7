# The sparsemax loss. A row's probabilities are p = max(0, x - threshold), for the one threshold at
# which they sum to 1. The gradient is p - one_hot(label).
#
# The loss's usual formula subtracts terms as large as the logits, so a small loss would be lost in
# their rounding. Even measured from the row's max, a small p is the difference of two numbers near
# 1. So we set the label aside, call the other classes its *rivals*, and measure from their max:
#
#     gap[j]    = rival_max - x[j]
#     depth     = rival_max - threshold                 so that p[j] = max(0, depth - gap[j])
#     shortfall = max(0, rival_max + 1 - x[label])      what the label lacks of a lead of 1
#     miss      = min(1, shortfall - depth)             1 - p[label], and the sum of the rivals' p
#
#     loss      = (miss^2 + sum(p[j]^2)) / 2 + max(0, shortfall - depth - 1)
#
# No term of the loss is negative. The depth is at most half the shortfall, so the miss does not
# cancel either. If the shortfall is 0, then so are the depth, the loss and the gradient.
#
# The driver (labelled/driver.pxi) sees to threads, labels, weights and sums. It calls project_rows,
# near the end of this file, for each tile (rows/tiles.pxi), and that passes over the tile to
#
#  1. find each row's rival_max, and from that its shortfall (find_rival_maxima, shortfall_of)
#  2. lower each row's depth until it is right, which takes a few passes (lower_depths)
#  3. find p, sum its squares and store the gradient (finish_projection).
#
# Each pass takes the tile a block at a time, so its scratch does not grow with the row. An inner
# loop runs over the positions in a chunk, and the compiler vectorises it. Those are 64 classes of
# one row, or one class of 64 rows. of_band and sums_to_rows hide which.

from libc.float cimport DBL_EPSILON, FLT_EPSILON
from libc.math cimport INFINITY, NAN


cdef inline void load_rivals(
    const Job* job, const Tile* part, const int64_t* labels, real* rivals
) noexcept nogil:
    """Read a block of logits, with the labels and the padding masked."""
    cdef index r
    load_tile(operand_in(job, INPUT), part, rivals, <real>-INFINITY)
    for r in range(part.rows):
        if has_class(part, labels[r]):
            rivals[place_of_label(part, labels[r], r)] = -INFINITY


cdef inline void reload_rivals(
    const Job* job, const Tile* part, const int64_t* labels, real* rivals
) noexcept nogil:
    """A block that holds whole rows is still there from the first pass."""
    if part.classes < job.classes:
        load_rivals(job, part, labels, rivals)


cdef inline void find_rival_maxima(
    const Job* job, const Tile* tile, const int64_t* labels, real* rivals, real* rival_max
) noexcept nogil:
    cdef real[CHUNK] block_max
    cdef index block, r
    cdef Tile part
    fill(rival_max, CHUNK, <real>-INFINITY)
    for block in range(ceil_div(tile.chunks, BLOCK_CHUNKS)):
        part = part_of(tile, block * BLOCK_CHUNKS)
        load_rivals(job, &part, labels, rivals)
        find_maxima(&part, vectors_of(rivals), vectors_of(&block_max[0]))
        for r in range(tile.rows):
            rival_max[r] = at_least(rival_max[r], block_max[r])


cdef inline real shortfall_of(real label_logit, real rival_max) noexcept nogil:
    """A lead near 1 would be rounded by more than it falls short, so this sum is compensated."""
    cdef real total = rival_max, carry = 0
    add_compensated(&total, &carry, -label_logit)
    return at_least(settle(total + <real>1, carry), <real>0)


cdef inline real depth_for(real count, real gap_sum, real shortfall) noexcept nogil:
    """The depth at which `count` rivals' depth - gap add up to the miss.

    The miss is 1 or shortfall - depth, whichever is less, and each gives a linear equation.
    """
    cdef real without_label = (gap_sum + <real>1) / count
    cdef real with_label = (gap_sum + shortfall) / (count + <real>1)
    return without_label if without_label < with_label else with_label


cdef inline bint lower_depths(
    const Job* job,
    const Tile* tile,
    const int64_t* labels,
    real* rivals,
    const real* rival_max,
    const real* shortfall,
    real* depth,
) noexcept nogil:
    """Take a step of Michelot's iteration, and return whether any row's depth fell.

    Sorting would tell which rivals have any p, but it is slow and needs a copy of the row. Instead
    we keep those whose gaps are within the depth so far, and solve for the depth as if they were
    the ones. That is never too low. It depends only on which were kept, so it can fall again only
    if one drops out, and the iteration must end.
    """
    # Many equal gaps just beyond the true depth draw the solution so near themselves that it could
    # be rounded to their far side. They would never drop out, and the depth would stay too high.
    # So the cutoff lies short of the depth, by more than a step's roundings can add up to.
    cdef real shrink = 1 - 8 * (FLT_EPSILON if real is float else DBL_EPSILON)
    cdef real[CHUNK] maxima, depths, totals, carries, gap_sum
    cdef double[CHUNK] counts, count  # A float would stop counting at 2^24.
    cdef real gap, lower
    cdef bint drops_out, has_fallen = False
    cdef index block, chunk, i, r
    cdef Tile part
    of_band(tile, rival_max, &maxima[0])
    of_band(tile, depth, &depths[0])
    for i in range(CHUNK):
        counts[i] = totals[i] = carries[i] = 0
    for block in range(ceil_div(tile.chunks, BLOCK_CHUNKS)):
        part = part_of(tile, block * BLOCK_CHUNKS)
        reload_rivals(job, &part, labels, rivals)
        for chunk in range(part.chunks):
            for i in range(CHUNK):
                gap = gap_below(maxima[i], rivals[chunk * CHUNK + i])
                drops_out = gap > shrink * depths[i]  # A NaN stays, and so reaches the depth.
                counts[i] += <real>0 if drops_out else <real>1
                add_compensated(&totals[i], &carries[i], <real>0 if drops_out else gap)
    for i in range(CHUNK):
        totals[i] += carries[i]
    sums_to_rows(tile, &counts[0], &count[0])
    sums_to_rows(tile, &totals[0], &gap_sum[0])
    for r in range(tile.rows):
        lower = depth_for(<real>count[r], gap_sum[r], shortfall[r])
        # Two logits of +inf have no limit.
        lower = <real>NAN if (rival_max[r] == INFINITY) & (count[r] > 1) else lower
        has_fallen |= lower < depth[r]
        depth[r] = depth[r] if lower >= depth[r] else lower
    return has_fallen


cdef inline void finish_projection(
    const Job* job,
    const Tile* tile,
    const int64_t* labels,
    const Rows* rows,
    real* rivals,
    const real* rival_max,
    const real* depth,
    const real* miss,
    real* square_sum,
) noexcept nogil:
    """Replace the rivals by their p, sum its squares, and store the gradient if it is wanted."""
    cdef real[CHUNK] maxima, depths, totals, carries
    cdef Lookahead ahead = lookahead_past(job, INPUT, tile)
    cdef real p
    cdef index block, chunk, i
    cdef Tile part
    of_band(tile, rival_max, &maxima[0])
    of_band(tile, depth, &depths[0])
    for i in range(CHUNK):
        totals[i] = carries[i] = 0
    for block in range(ceil_div(tile.chunks, BLOCK_CHUNKS)):
        part = part_of(tile, block * BLOCK_CHUNKS)
        reload_rivals(job, &part, labels, rivals)
        for chunk in range(part.chunks):
            request_chunk(&ahead, sizeof(real))
            for i in range(CHUNK):
                p = at_least(depths[i] - gap_below(maxima[i], rivals[chunk * CHUNK + i]), <real>0)
                add_compensated(&totals[i], &carries[i], p * p)
                rivals[chunk * CHUNK + i] = p
        if job.has_derivatives:  # This may overwrite the block's logits, which no later pass reads.
            subtract_at_labels(&part, labels, rows, vectors_of(rivals), vectors_of(miss))
            store_derivatives(operand_in(job, INPUT_GRAD), &part, rivals, rows)
    for i in range(CHUNK):
        totals[i] += carries[i]
    sums_to_rows(tile, &totals[0], square_sum)


cdef void project_rows(
    const Job* job, const Tile* tile, const int64_t* labels, const Rows* rows, real* losses
) noexcept nogil:
    cdef real[BLOCK] block
    cdef real* rivals = &block[0]
    cdef real[CHUNK] label_logit, rival_max, shortfall, depth, miss, square_sum
    cdef index r
    for r in range(CHUNK):
        label_logit[r] = depth[r] = miss[r] = 0
    read_at_labels(operand_in(job, INPUT), tile.row, tile.rows, labels, &label_logit[0])
    find_rival_maxima(job, tile, labels, rivals, &rival_max[0])
    for r in range(tile.rows):
        if job.classes == 1:  # A lone class is sure, even at -inf.
            label_logit[r] = at_least(label_logit[r], <real>0)
        shortfall[r] = shortfall_of(label_logit[r], rival_max[r])
        depth[r] = depth_for(<real>1, <real>0, shortfall[r])  # as if only the best rival had any p

    while lower_depths(job, tile, labels, rivals, &rival_max[0], &shortfall[0], &depth[0]):
        pass

    for r in range(tile.rows):
        miss[r] = <real>1 if shortfall[r] - depth[r] > 1 else shortfall[r] - depth[r]
    finish_projection(
        job, tile, labels, rows, rivals, &rival_max[0], &depth[0], &miss[0], &square_sum[0]
    )
    for r in range(tile.rows):
        losses[r] = <real>0.5 * (miss[r] * miss[r] + square_sum[r])
        losses[r] += (shortfall[r] - depth[r]) - miss[r]


cdef void sparsemax_task(const Job* job, Task* task) noexcept nogil:
    if job.is_double:
        run_labelled_rows(project_rows[double], job, task, <double*>NULL)
    else:
        run_labelled_rows(project_rows[float], job, task, <float*>NULL)


cdef int run_sparsemax(Job* job) except -1 nogil:
    return run_labelled(job, sparsemax_task)
