# The elementwise loop, compiled for each formula and each usual combination of results.
#
# Where a loss is log1p(e) + rest, its sum needs few logarithms, since log1p(a) + log1p(b) is
# log1p(a + b + a b). Such a formula also gives e and the rest, after its terms.

cdef enum:
    BUILT_IN_TERMS = GRAD_TERMS + COMPILED_ARGUMENTS
    LOG1P_PART = BUILT_IN_TERMS
    OTHER_PART, OUTPUTS
    PLAIN_CHUNKS = 4  # chunks added plainly, before a compensated addition takes their sum

# What a loop does with the losses.
cdef enum Losses:
    UNWANTED, WHOLE, SUMMED_IN_PARTS


cdef inline void evaluate(
    void (*formula)(const simd*, const simd*, simd*) noexcept nogil,
    const Block* block,
    index at,
    const simd* options,
    simd* outputs,
) noexcept nogil:
    cdef simd[COMPILED_ARGUMENTS] arguments
    cdef index i
    for i in range(COMPILED_ARGUMENTS):
        arguments[i] = load_once(<const simd*>block.arguments[i] + at)
    formula(&arguments[0], options, outputs)
    outputs[HESSIAN_TERM] = nan_if_nan(outputs[GRAD_TERMS], outputs[HESSIAN_TERM])


cdef inline void widen_range(const Block* block, index argument, const simd* values) noexcept nogil:
    """Update an argument's running min and max. They ignore NaN."""
    cdef simd* extremes = <simd*>block.extremes[argument]
    cdef simd lowest = extremes[0], highest = extremes[1]
    cdef simd[INTERLEAVED] x
    cdef index i
    for i in range(INTERLEAVED):
        x[i] = load_once(values + i)
    if block.bounds_magnitude[argument]:
        for i in range(INTERLEAVED):
            x[i] = simd_magnitude(x[i])
    for i in range(INTERLEAVED):
        lowest, highest = simd_at_most(lowest, x[i]), simd_at_least(highest, x[i])
    extremes[0], extremes[1] = lowest, highest


cdef inline void weigh(const Block* block, index at, simd scale, simd* outputs) noexcept nogil:
    """Multiply the terms of INTERLEAVED vectors by their weights and scales."""
    cdef const simd* weights = <const simd*>block.weights + at
    cdef simd[INTERLEAVED] scales = [scale, scale, scale, scale]
    cdef index i, term
    if block.scales != NULL:
        for i in range(INTERLEAVED):
            scales[i] = (<const simd*>block.scales)[at + i]
    for i in range(INTERLEAVED):
        outputs[LOSS_TERM] = simd_times(weights[i], outputs[LOSS_TERM])
        for term in range(HESSIAN_TERM, BUILT_IN_TERMS):
            outputs[term] = simd_times(simd_times(weights[i], scales[i]), outputs[term])
        outputs += OUTPUTS


cdef inline void store_term(const Block* block, index at, int term, simd* outputs) noexcept nogil:
    cdef simd* into = <simd*>block.results[term] + at
    cdef index i
    if term == GRAD_TERMS and block.streams:
        for i in range(INTERLEAVED):
            stream(into + i, outputs[i * OUTPUTS + term])
    else:
        for i in range(INTERLEAVED):
            into[i] = outputs[i * OUTPUTS + term]


cdef inline simd sum_of_term(const simd* outputs) noexcept nogil:
    return (outputs[0] + outputs[OUTPUTS]) + (outputs[2 * OUTPUTS] + outputs[3 * OUTPUTS])


cdef inline simd joined(simd a, simd b) noexcept nogil:
    """(1 + a) (1 + b) - 1, with the digits of a tiny one kept."""
    return a * b + (a + b)


cdef inline simd joined_term(const simd* outputs) noexcept nogil:
    cdef simd pair = joined(outputs[0], outputs[OUTPUTS])
    return joined(pair, joined(outputs[2 * OUTPUTS], outputs[3 * OUTPUTS]))


cdef inline void sweep(
    void (*formula)(const simd*, const simd*, simd*) noexcept nogil,
    int arguments,
    Block* block,
    Losses losses,
    int grads,
    bint has_hessian,
) noexcept nogil:
    """`grads` has a bit for each argument whose gradient is to be stored."""
    cdef Block own = block[0]  # a copy, which the loop's stores cannot alias
    cdef simd[MAX_OPTIONS] options
    cdef simd[INTERLEAVED * OUTPUTS] outputs
    cdef simd zero = like((<const simd*>own.arguments[0])[0], 0), scale = like(zero, own.scale)
    cdef simd total = zero, carry = zero, recent, product
    cdef bint is_weighted = losses != SUMMED_IN_PARTS and own.weights != NULL
    cdef index per_chunk = CHUNK * lane_size(&zero) // VECTOR_BYTES
    cdef index at = 0, end = own.chunks * per_chunk, stop, i, term
    for i in range(MAX_OPTIONS):
        options[i] = like(zero, own.options[i])
    while at < end:
        recent, product, stop = zero, zero, min(end, at + PLAIN_CHUNKS * per_chunk)
        while at < stop:
            for i in range(arguments):
                request_vectors(own.ahead[AHEAD_ARGUMENTS + i], at)
                if (grads >> i) & 1:
                    request_vectors(own.ahead[AHEAD_GRADS + i], at)
                if own.extremes[i] != NULL:
                    widen_range(&own, i, <const simd*>own.arguments[i] + at)
            # Written out, since a compiler would not unroll a loop over a long formula.
            evaluate(formula, &own, at, &options[0], &outputs[0])
            evaluate(formula, &own, at + 1, &options[0], &outputs[OUTPUTS])
            evaluate(formula, &own, at + 2, &options[0], &outputs[2 * OUTPUTS])
            evaluate(formula, &own, at + 3, &options[0], &outputs[3 * OUTPUTS])
            if is_weighted:
                request_vectors(own.ahead[AHEAD_WEIGHTS], at)
                weigh(&own, at, scale, &outputs[0])
            else:
                for i in range(INTERLEAVED):
                    for term in range(HESSIAN_TERM, BUILT_IN_TERMS):
                        outputs[i * OUTPUTS + term] *= scale
            if losses == SUMMED_IN_PARTS:
                recent += sum_of_term(&outputs[OTHER_PART])
                product = joined(product, joined_term(&outputs[LOG1P_PART]))
            elif losses == WHOLE:
                # Adding them up even if they are stored keeps the usual case free of jumps.
                recent += sum_of_term(&outputs[LOSS_TERM])
                if not own.sums:
                    store_term(&own, at, LOSS_TERM, &outputs[0])
            for i in range(COMPILED_ARGUMENTS):
                if (grads >> i) & 1:
                    store_term(&own, at, GRAD_TERMS + i, &outputs[0])
            if has_hessian:
                store_term(&own, at, HESSIAN_TERM, &outputs[0])
            at += INTERLEAVED
        if losses == SUMMED_IN_PARTS:
            recent += log1p_finite(product)
        simd_add_compensated(&total, &carry, recent)
    if losses != UNWANTED:
        block.total = sum_of_lanes(total + carry)


cdef inline void specialise(
    void (*formula)(const simd*, const simd*, simd*) noexcept nogil,
    int arguments,
    bint has_parts,
    Block* block,
) noexcept nogil:
    """Call sweep with constants, so that each inlined copy loses the code it has no use for."""
    cdef bint has_losses = block.results[LOSS_TERM] != NULL
    cdef bint takes_parts = has_parts and block.sums and block.weights == NULL
    cdef int grads = 0, i
    cdef int done = 0b001  # the gradients that the first loop finds, if they are wanted
    for i in range(max(arguments, 1)):
        grads |= (block.results[GRAD_TERMS + i] != NULL) << i
    if block.results[HESSIAN_TERM] != NULL:
        sweep(formula, arguments, block, UNWANTED, 0b001, True)
    elif takes_parts and grads & 1:
        sweep(formula, arguments, block, SUMMED_IN_PARTS, 0b001, False)
    elif takes_parts:
        sweep(formula, arguments, block, SUMMED_IN_PARTS, 0, False)
    elif arguments == 3 and has_losses and grads == 0b011:  # a ranked pair's two gradients
        sweep(formula, arguments, block, WHOLE, 0b011, False)
        done = grads
    elif arguments == 3 and has_losses and grads == 0b101:  # a mean's and a variance's
        sweep(formula, arguments, block, WHOLE, 0b101, False)
        done = grads
    elif has_losses and grads & 1:
        sweep(formula, arguments, block, WHOLE, 0b001, False)
    elif has_losses:
        sweep(formula, arguments, block, WHOLE, 0, False)
    elif grads & 1:
        sweep(formula, arguments, block, UNWANTED, 0b001, False)
    # Any other gradient finds the block in cache. A loop for each combination would not repay
    # its time to compile.
    if arguments > 1 and grads & ~done & 0b010:
        sweep(formula, arguments, block, UNWANTED, 0b010, False)
    if arguments > 2 and grads & ~done & 0b100:
        sweep(formula, arguments, block, UNWANTED, 0b100, False)
