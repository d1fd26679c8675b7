# The hinges of one row: max(0, 1 + x[i] - x[j]) for each listed j and unlisted i.
#
# Both methods take `counts` with 1 at listed classes and padding, and 0 elsewhere. They leave
# it holding the gradient, which counts each class's active hinges, and return the hinges' sum.

from libc.math cimport INFINITY, NAN

cdef enum:
    FEW_LABELS = 64  # up to here, comparing every pair beats sorting
    RUN_LABELS = 8  # hinges added plainly, before their sum joins the class's total

ctypedef struct Listed:
    const int64_t* ids
    index count


cdef inline real hinge_argument(real other, real listed) noexcept nogil:
    # Subtracting first keeps the margin when both scores are large.
    return (other - listed) + <real>1


cdef inline void hide_listed(const real* scores, const real* flags, real* others) noexcept nogil:
    cdef real x
    cdef index i
    for i in range(LANES):
        x = scores[i]
        others[i] = <real>-INFINITY if flags[i] != 0 else x


cdef inline void finish_vector(
    const real* active, const real* sums, real* counts, real* block, index at, index end, Sum* total
) noexcept nogil:
    """Store a vector's counts, and add its sums to the total once they fill a block."""
    cdef index i, used = at % BLOCK
    for i in range(LANES):
        block[used + i] = times(<real>1 - counts[at + i], sums[i])
        counts[at + i] = active[i]
    if used + LANES == BLOCK or at + LANES >= end:
        add_all(total, block, used + LANES)


cdef double hinges_directly(
    const real* scores, index classes, Listed listed, real* counts
) noexcept nogil:
    """O(classes * labels)."""
    cdef real[FEW_LABELS * LANES] beaten  # for each label, its active hinges by lane
    cdef real[FEW_LABELS] chosen
    cdef real[LANES] others, active, recent, sums
    cdef real[BLOCK] block
    cdef real argument, hit
    cdef Sum total = Sum(0, 0)
    cdef index vector, run, j, i
    for j in range(listed.count):
        chosen[j] = scores[listed.ids[j]]
    fill(&beaten[0], listed.count * LANES, <real>0)
    for vector in range(ceil_div(classes, LANES)):
        hide_listed(scores + vector * LANES, counts + vector * LANES, &others[0])
        for i in range(LANES):
            active[i] = sums[i] = 0
        for run in range(ceil_div(listed.count, RUN_LABELS)):
            fill(&recent[0], LANES, <real>0)
            for j in range(run * RUN_LABELS, min((run + 1) * RUN_LABELS, listed.count)):
                for i in range(LANES):
                    argument = hinge_argument(others[i], chosen[j])
                    hit = <real>1 if argument > 0 else <real>0
                    recent[i] += at_least(argument, <real>0)
                    active[i] += hit
                    beaten[j * LANES + i] += hit
            for i in range(LANES):
                sums[i] += recent[i]
        finish_vector(&active[0], &sums[0], counts, &block[0], vector * LANES, classes, &total)
    for j in range(listed.count):
        counts[listed.ids[j]] -= fold_sum(&beaten[j * LANES])
    return total_of(&total)


cdef inline void count_below(
    const real* ranked, int count, const real* x, real margin, int* found
) noexcept nogil:
    """For each lane, how many of `ranked` lie below x + margin: LANES binary searches in step."""
    cdef real[LANES] probes
    cdef int half, i
    for i in range(LANES):
        found[i] = 0
    while count > 0:
        half = max(count // 2, 1)
        gather_vector(ranked + half - 1, found, &probes[0], sizeof(real))
        for i in range(LANES):
            found[i] += half if (x[i] - probes[i]) + margin > 0 else 0
        count -= half


cdef inline size_t sorting_size(index classes, size_t itemsize) noexcept nogil:
    return whole_vectors(classes + 1) * (sizeof(index) + 2 * itemsize)


cdef double hinges_by_sorting(
    const real* scores, index classes, Listed listed, real* counts, void* scratch
) noexcept nogil:
    """O(classes * log(labels)).

    A class's active hinges are with the n lowest labels. Their sum is n times the smallest
    of them, plus depth[n - 1], how far those labels lie below the highest of them in all.
    Every term is positive, so nothing cancels as it would with plain prefix sums.
    """
    cdef index labels = listed.count, room = whole_vectors(labels + 1), vector, j, i, n
    cdef index* reaching = <index*>scratch  # how many classes have n active hinges, or more
    cdef real* ranked = <real*>(reaching + room) + 1
    cdef real* depth = ranked + room
    cdef int[LANES] found
    cdef real[LANES] others, active, sums, nearest, depths
    cdef real[BLOCK] block
    cdef real lowest, highest
    cdef Sum total = Sum(0, 0), below = Sum(0, 0)
    (ranked - 1)[0] = (depth - 1)[0] = 0  # for a class with no active hinge
    for j in range(labels):
        ranked[j] = scores[listed.ids[j]]
    sort(ranked, depth, labels)
    for j in range(labels):
        add(&below, j * <double>gap_below(ranked[j], ranked[max(j - 1, 0)]))
        depth[j] = <real>total_of(&below)
    fill(<int64_t*>reaching, labels + 1, <int64_t>0)

    for vector in range(ceil_div(classes, LANES)):
        hide_listed(scores + vector * LANES, counts + vector * LANES, &others[0])
        count_below(ranked, labels, &others[0], <real>1, found)
        gather_vector(ranked - 1, found, &nearest[0], sizeof(real))
        gather_vector(depth - 1, found, &depths[0], sizeof(real))
        for i in range(LANES):
            active[i] = <real>found[i]
            sums[i] = times(active[i], hinge_argument(others[i], nearest[i])) + depths[i]
            # If any hinge is NaN, then so is one with a label at either end.
            lowest, highest = others[i] - ranked[0], others[i] - ranked[labels - 1]
            sums[i] = sums[i] if (lowest == lowest) & (highest == highest) else <real>NAN
        for i in range(LANES):
            reaching[found[i]] += 1
        finish_vector(&active[0], &sums[0], counts, &block[0], vector * LANES, classes, &total)

    for n in range(labels - 1, 0, -1):
        reaching[n] += reaching[n + 1]
    for vector in range(ceil_div(labels, LANES)):
        n = min(<index>LANES, labels - vector * LANES)
        for i in range(n):
            others[i] = scores[listed.ids[vector * LANES + i]]
        count_below(ranked, labels, &others[0], <real>0, found)
        for i in range(n):
            counts[listed.ids[vector * LANES + i]] -= <real>reaching[min(found[i] + 1, labels)]
    return total_of(&total)
