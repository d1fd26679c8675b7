# The loop that exponentiates a tile and finds each row's other_exps. Most of the time goes here,
# so this loop also prefetches, and moves the neighbouring rows to and from memory.
#
# other_exps must leave out the max's own 1, and subtracting 1 from a finished sum is too late. So
# COUNTS_TIES sums the exponentials that equal 1 apart from the rest, which costs a comparison for
# each vector. An operator that needs only the total can do without.
#
# The loop takes INTERLEAVED adjacent vectors at a time. Along rows they all belong to one strip,
# and across rows each belongs to another.

from libc.math cimport INFINITY

# The memory that the loop is to prefetch or copy.
ctypedef struct Traffic:
    Lookahead ahead[3]  # at the input, the output, and a target of their shape
    Exchange exchange

cdef enum Walk:
    ACROSS, ALONG, EXCHANGING  # the last is along one long row: see exchange.pxi

# The loop's flags. They must be constants, so that each inlined copy has only the code it needs.
cdef enum:
    STORES = 1  # replace each logit by its exponential
    COUNTS_TIES = 2  # see above
    TEMPERS = 4  # multiply each gap by the inverse temperature
    WEIGHS_GAPS = 8  # also sum e * gap


cdef inline Traffic no_traffic(const void* cached) noexcept nogil:
    cdef Traffic traffic
    traffic.ahead[0] = traffic.ahead[1] = traffic.ahead[2] = no_lookahead(cached)
    traffic.exchange = no_exchange()
    return traffic


cdef inline void add_interleaved(simd* sums, const simd* terms, bint across) noexcept nogil:
    cdef index i
    if across:
        for i in range(INTERLEAVED):
            sums[i] += terms[i]
    else:
        sums[0] += (terms[0] + terms[1]) + (terms[2] + terms[3])


cdef inline void exponentiate_interleaved(
    simd* x, const simd* shifts, simd inv_temp, bint across, int flags, simd* sums, simd* apart
) noexcept nogil:
    """Add each strip's exponentials to sums[strip], and e * gap to sums[INTERLEAVED + strip]."""
    cdef simd one = like(inv_temp, upscaled(1.0))
    cdef simd[INTERLEAVED] e, power, weighted_gap
    cdef index i, strip
    for i in range(INTERLEAVED):
        power[i] = x[i] - shifts[i if across else 0]
        if flags & TEMPERS:
            power[i] *= inv_temp
        e[i] = upscaled_exp(power[i])
    for i in range(INTERLEAVED):
        strip = i if across else 0
        if flags & STORES:
            x[i] = e[i]
        if flags & WEIGHS_GAPS:  # a masked class's gap is infinite, and 0 * inf would be NaN
            weighted_gap[i] = e[i] * simd_at_most(-power[i], like(one, HUGE_GAP))
        if flags & COUNTS_TIES:
            apart[strip] = where(less(e[i], one), apart[strip], apart[strip] + e[i])
            e[i] = where(less(e[i], one), e[i], 0)
    add_interleaved(sums, &e[0], across)
    if flags & WEIGHS_GAPS:
        add_interleaved(sums + INTERLEAVED, &weighted_gap[0], across)


cdef inline void sum_exponentials(
    const Tile* tile,
    simd* logits,
    const Softmax* softmax,
    simd inv_temp,
    Traffic* traffic,
    Walk walk,
    int flags,
    simd* other_exps,
    simd* weighted_gaps,
) noexcept nogil:
    cdef Strips strips = strips_of(tile, logits)
    cdef Exchange exchange = traffic.exchange  # a copy, which the loop's stores cannot alias
    cdef Lookahead[3] ahead
    cdef index arrays = 3 if flags & COUNTS_TIES else 2  # softmax has no target to prefetch
    cdef bint across = walk == ACROSS
    cdef index together = INTERLEAVED if across else 1  # strips
    cdef index pitch = vectors_for(CHUNK, lanes_of(logits)) if across else INTERLEAVED
    cdef index turns = strips.length if across else strips.length // INTERLEAVED
    cdef simd zero = like(logits[0], 0), one = like(zero, upscaled(1.0))
    cdef simd incoming_max = like(zero, -INFINITY)
    cdef simd[INTERLEAVED] shifts, apart  # the exponentials that are kept out of the sum
    cdef simd[2 * INTERLEAVED] recent, total, carry
    cdef simd* x
    cdef index strip = 0, left, turn, i
    while strip < strips.count:
        x, left = logits + strip * strips.pitch, turns
        for i in range(arrays):
            ahead[i] = from_vector(traffic.ahead[i], x - logits, pitch, lanes_of(x))
        for i in range(together):
            shifts[i] = shift_of_strip(tile, softmax, strip + i, logits)
            total[i] = carry[i] = total[INTERLEAVED + i] = carry[INTERLEAVED + i] = apart[i] = zero
        while left > 0:
            for i in range(together):
                recent[i] = recent[INTERLEAVED + i] = zero
            for turn in range(min(left, <index>PLAIN_ADDS)):
                for i in range(arrays):
                    request_distant(&ahead[i], INTERLEAVED * VECTOR_BYTES)
                exponentiate_interleaved(
                    x, &shifts[0], inv_temp, across, flags, &recent[0], &apart[0]
                )
                x += pitch
                if walk == EXCHANGING and turn % (BURST // INTERLEAVED) == 0:
                    incoming_max = exchange_bursts(&exchange, incoming_max)
            for i in range(together):
                simd_add_compensated(&total[i], &carry[i], recent[i])
            if flags & WEIGHS_GAPS:
                for i in range(INTERLEAVED, INTERLEAVED + together):
                    simd_add_compensated(&total[i], &carry[i], recent[i])
            left -= PLAIN_ADDS
        for i in range(together):
            if flags & WEIGHS_GAPS:
                total[INTERLEAVED + i] += carry[INTERLEAVED + i]
                store_sums(tile, weighted_gaps, strip + i, total[INTERLEAVED + i])
            if flags & COUNTS_TIES and not across:
                apart[i] = splat(sum_of_lanes(apart[i]))
            total[i] += carry[i]
            if across:
                other_exps[strip + i] = total[i] + (apart[i] - one)
            else:
                lanes_of(other_exps)[strip] = sum_of_lanes(total[i]) + first_lane(apart[i] - one)
        strip += together
    if walk == EXCHANGING:
        traffic.exchange.outgoing.bursts = 0
        if exchange.incoming.array != NULL:
            traffic.exchange.incoming_max = finish_loading(&exchange, incoming_max)


cdef inline void walk_exponentials(
    const Tile* tile,
    simd* logits,
    const Softmax* softmax,
    simd inv_temp,
    Traffic* traffic,
    int flags,
    simd* sums,
    simd* gaps,
) noexcept nogil:
    """Store each row's other_exps in `sums`, and with WEIGHS_GAPS its sum(e * gap) in `gaps`."""
    if tile.across:
        sum_exponentials(tile, logits, softmax, inv_temp, traffic, ACROSS, flags, sums, gaps)
    elif traffic.exchange.outgoing.bursts or traffic.exchange.incoming.bursts:
        sum_exponentials(tile, logits, softmax, inv_temp, traffic, EXCHANGING, flags, sums, gaps)
    else:
        sum_exponentials(tile, logits, softmax, inv_temp, traffic, ALONG, flags, sums, gaps)


cdef void exponentiate(
    const Tile* tile, simd* logits, const Softmax* softmax, Traffic* traffic, int flags, simd* sums
) noexcept nogil:
    """As walk_exponentials, without a temperature. All operators share these copies of the loop."""
    cdef simd one = like(logits[0], 1)
    cdef simd* no_gaps = NULL
    if flags == STORES:
        walk_exponentials(tile, logits, softmax, one, traffic, STORES, sums, no_gaps)
    elif flags == COUNTS_TIES:
        walk_exponentials(tile, logits, softmax, one, traffic, COUNTS_TIES, sums, no_gaps)
    else:
        walk_exponentials(tile, logits, softmax, one, traffic, STORES + COUNTS_TIES, sums, no_gaps)
