# The loop that exponentiates a tile and sums each row. This is where the time goes, so it is
# also where memory is kept busy.
#
# It takes INTERLEAVED adjacent registers at a step. Along rows they are one strip's, and across
# rows each is another strip's.

from libc.math cimport INFINITY

# What memory is to do while a tile is measured.
ctypedef struct Traffic:
    Lookahead ahead[3]  # at the input, the output and the target probabilities
    Exchange exchange

cdef enum Walk:
    ACROSS, ALONG, EXCHANGING  # the last is along one long row

# What becomes of the exponentials.
cdef enum Use:
    STORED  # in a tile whose labels are hidden
    STORED_WITH_TIES, SUMMED_WITH_TIES  # where those of the peak are summed apart


cdef inline void add_step(simd* sums, const simd* step, bint across) noexcept nogil:
    cdef index i
    if not across:
        sums[0] += (step[0] + step[1]) + (step[2] + step[3])
    for i in range(INTERLEAVED if across else 0):
        sums[i] += step[i]


cdef inline void exponentiate_step(
    simd* x, const simd* origins, bint across, Use use, simd* sums, simd* ties
) noexcept nogil:
    cdef simd one = like(x[0], upscaled(1.0))
    cdef simd[INTERLEAVED] e
    cdef index i, strip
    for i in range(INTERLEAVED):
        e[i] = upscaled_exp(x[i] - origins[i if across else 0])
    for i in range(INTERLEAVED):
        strip = i if across else 0
        if use != SUMMED_WITH_TIES:
            x[i] = e[i]
        if use != STORED:
            ties[strip] = where(less(e[i], one), ties[strip], ties[strip] + e[i])
            e[i] = where(less(e[i], one), e[i], 0)
    add_step(sums, &e[0], across)


cdef inline void sum_exponentials(
    const Tile* tile, simd* logits, simd* table, Traffic* traffic, Walk walk, Use use, simd* sums
) noexcept nogil:
    cdef Strips strips = strips_of(tile, logits)
    cdef Exchange exchange = traffic.exchange  # which no store can change
    cdef Lookahead[3] ahead
    cdef index arrays = 2 if use == STORED else 3  # only soft targets have a third
    cdef bint across = walk == ACROSS
    cdef index together = INTERLEAVED if across else 1  # strips
    cdef index pitch = registers_for(LANES, lanes_of(logits)) if across else INTERLEAVED
    cdef index steps = strips.length if across else strips.length // INTERLEAVED
    cdef simd zero = like(logits[0], 0), one = like(zero, upscaled(1.0))
    cdef simd highest = like(zero, -INFINITY)
    cdef simd[INTERLEAVED] origins, recent, total, carry, ties
    cdef simd* x
    cdef index strip = 0, left, step, i
    while strip < strips.count:
        x, left = logits + strip * strips.pitch, steps
        for i in range(arrays):
            ahead[i] = from_register(traffic.ahead[i], x - logits, pitch, lanes_of(x))
        for i in range(together):
            origins[i] = origins_of(tile, table, strip + i)
            total[i] = carry[i] = ties[i] = zero
        while left > 0:
            for i in range(together):
                recent[i] = zero
            for step in range(min(left, <index>PLAIN_RUN)):
                for i in range(arrays):
                    request_distant(&ahead[i], INTERLEAVED * REGISTER_BYTES)
                exponentiate_step(x, &origins[0], across, use, &recent[0], &ties[0])
                x += pitch
                if walk == EXCHANGING and step % (RUN // INTERLEAVED) == 0:
                    highest = exchange_runs(&exchange, highest)
            for i in range(together):
                simd_add_compensated(&total[i], &carry[i], recent[i])
            left -= PLAIN_RUN
        for i in range(together):
            if use == STORED:
                ties[i] = of_strip(tile, column(table, HIDDEN), strip + i)
            elif not across:
                ties[i] = splat(sum_of_lanes(ties[i]))
            total[i] += carry[i]
            if across:
                sums[strip + i] = total[i] + (ties[i] - one)
            else:
                lanes_of(sums)[strip] = sum_of_lanes(total[i]) + first_lane(ties[i] - one)
        strip += together
    if walk == EXCHANGING:
        traffic.exchange.out.runs = 0
        if exchange.into.array != NULL:
            traffic.exchange.peak = finish_loading(&exchange, highest)


cdef inline void walk_exponentials(
    const Tile* tile, simd* logits, simd* table, Traffic* traffic, Use use, simd* sums
) noexcept nogil:
    if tile.across:
        sum_exponentials(tile, logits, table, traffic, ACROSS, use, sums)
    elif traffic.exchange.out.runs or traffic.exchange.into.runs:
        sum_exponentials(tile, logits, table, traffic, EXCHANGING, use, sums)
    else:
        sum_exponentials(tile, logits, table, traffic, ALONG, use, sums)


cdef void exponentiate(
    const Tile* tile, simd* logits, simd* table, Traffic* traffic, Use use, simd* sums
) noexcept nogil:
    """Find each row's other_exps. Each inlined copy of the loop has only what it needs."""
    if use == STORED:
        walk_exponentials(tile, logits, table, traffic, STORED, sums)
    elif use == STORED_WITH_TIES:
        walk_exponentials(tile, logits, table, traffic, STORED_WITH_TIES, sums)
    else:
        walk_exponentials(tile, logits, table, traffic, SUMMED_WITH_TIES, sums)
