# The formula of a user's loss, run from the instructions that _bytecode.py describes.
#
# The whole program runs on a few vectors of elements at a time, so that its accumulator stays in
# registers. Its terms gather in the L1 cache, and a compiled sweep then weighs, sums and stores.
#
# Products are rounded before they are added, as in NumPy. A fused multiply-add would make
# a * a - b * b negative at a == b, and its square root NaN.

cdef enum:
    MOST_MULTIPLIED = 16  # a whole exponent up to this is taken by multiplying


cdef inline index accumulator_size() noexcept nogil:
    """More vectors spread a dispatch's cost further, but spill beyond half of the registers."""
    return ACCUMULATOR_SIZE if VECTOR_BYTES == 64 else ACCUMULATOR_SIZE // 2


cdef inline void raise_to_whole(const simd* bases, int exponent, simd* results) noexcept nogil:
    cdef simd[INTERLEAVED] product
    cdef index k
    cdef int _factor
    for k in range(INTERLEAVED):
        product[k] = bases[k] if exponent else like(bases[k], 1)
    for _factor in range(exponent - 1):
        for k in range(INTERLEAVED):
            product[k] *= bases[k]
    for k in range(INTERLEAVED):
        results[k] = product[k]


cdef inline void call_function(
    int operation, const simd* x, const simd* y, index n, simd* results
) noexcept nogil:
    """It is inlined, since a real call would make the compiler keep the accumulator in memory."""
    cdef index k
    cdef double exponent = first_lane(y[0])
    if operation == OP_EXP_ANY:
        for k in range(n):
            results[k] = exp_any(x[k])
    elif operation == OP_EXP_NONPOSITIVE:
        for k in range(n):
            results[k] = exp_nonpositive(x[k])
    elif operation == OP_EXP_REMAINDER_TO_ONE:
        for k in range(n):
            results[k] = exp_remainder_to_one(x[k])
    elif operation == OP_LOG_ANY:
        for k in range(n):
            results[k] = log_any(x[k])
    elif operation == OP_LOG1P_ANY:
        for k in range(n):
            results[k] = log1p_any(x[k])
    elif operation == OP_LOG1P_TO_ONE:
        for k in range(n):
            results[k] = log1p_to_one(x[k])
    elif operation == OP_TANH_ANY:
        for k in range(n):
            results[k] = tanh_any(x[k])
    elif operation == OP_SECH_SQUARED:
        for k in range(n):
            results[k] = sech_squared(x[k])
    elif operation == OP_LOG_GAMMA_NEAR_TWO:
        for k in range(n):
            results[k] = log_gamma_near_two(x[k])
    elif operation == OP_NORMAL_EXCESS_FIT:
        for k in range(n):
            results[k] = normal_excess_fit(x[k])
    elif operation == OP_NEAREST_WHOLE:
        for k in range(n):
            results[k] = nearest_whole(x[k])
    elif operation == OP_UNIFORM_POWER and 0 <= exponent <= MOST_MULTIPLIED and (
        exponent == <int>exponent
    ):
        for k in range(n // INTERLEAVED):
            raise_to_whole(x + k * INTERLEAVED, <int>exponent, results + k * INTERLEAVED)
    else:
        for k in range(n):
            results[k] = power_any(x[k], y[k])


cdef inline const Instruction* run_program(
    const Instruction* instruction, simd** places, const double* options, index n
) noexcept nogil:
    """Run on `n` vectors up to a stop, and return the instruction after it."""
    cdef simd[ACCUMULATOR_SIZE] x
    cdef index k
    cdef int operation
    cdef simd* a
    cdef simd* b
    cdef simd* c
    for k in range(n):
        x[k] = like(places[0][0], 0)
    while True:
        operation = instruction.operation
        a = places[instruction.places[0]]
        b = places[instruction.places[1]]
        c = places[instruction.places[2]]
        if instruction.loaded >= 0:
            for k in range(n):
                x[k] = places[instruction.loaded][k]
        if operation == OP_STOP:
            return instruction + 1
        elif operation == OP_COPY:
            pass
        elif operation == OP_CONSTANT:
            for k in range(n):
                x[k] = like(x[k], instruction.constant)
        elif operation == OP_OPTION:
            for k in range(n):
                x[k] = like(x[k], options[<int>instruction.constant])
        elif operation == OP_NEGATIVE:
            for k in range(n):
                x[k] = -x[k]
        elif operation == OP_MAGNITUDE:
            for k in range(n):
                x[k] = simd_magnitude(x[k])
        elif operation == OP_SQUARE_ROOT:
            for k in range(n):
                x[k] = square_root(x[k])
        elif operation == OP_ADD:
            for k in range(n):
                x[k] = x[k] + a[k]
        elif operation == OP_SUBTRACT:
            for k in range(n):
                x[k] = x[k] - a[k]
        elif operation == OP_SUBTRACT_FROM:
            for k in range(n):
                x[k] = a[k] - x[k]
        elif operation == OP_MULTIPLY:
            for k in range(n):
                x[k] = x[k] * a[k]
        elif operation == OP_DIVIDE:
            for k in range(n):
                x[k] = x[k] / a[k]
        elif operation == OP_DIVIDE_INTO:
            for k in range(n):
                x[k] = a[k] / x[k]
        elif operation == OP_MULTIPLY_ADD:
            for k in range(n):
                x[k] = rounded_product(x[k], a[k]) + b[k]
        elif operation == OP_MULTIPLY_SUBTRACT:
            for k in range(n):
                x[k] = rounded_product(x[k], a[k]) - b[k]
        elif operation == OP_MULTIPLY_SUBTRACT_FROM:
            for k in range(n):
                x[k] = b[k] - rounded_product(x[k], a[k])
        elif operation == OP_ADD_PRODUCT:
            for k in range(n):
                x[k] = x[k] + rounded_product(a[k], b[k])
        elif operation == OP_SUBTRACT_PRODUCT:
            for k in range(n):
                x[k] = x[k] - rounded_product(a[k], b[k])
        elif operation == OP_SUBTRACT_FROM_PRODUCT:
            for k in range(n):
                x[k] = rounded_product(a[k], b[k]) - x[k]
        elif operation == OP_IF_LESS:
            for k in range(n):
                x[k] = where(less(x[k], a[k]), b[k], c[k])
        elif operation == OP_IF_LESS_EQUAL:
            for k in range(n):
                x[k] = where(less_equal(x[k], a[k]), b[k], c[k])
        elif operation == OP_IF_GREATER:
            for k in range(n):
                x[k] = where(greater(x[k], a[k]), b[k], c[k])
        elif operation == OP_IF_GREATER_EQUAL:
            for k in range(n):
                x[k] = where(greater_equal(x[k], a[k]), b[k], c[k])
        elif operation == OP_IF_EQUAL:
            for k in range(n):
                x[k] = where(equal(x[k], a[k]), b[k], c[k])
        elif operation == OP_KEEP_IF_LESS:
            for k in range(n):
                x[k] = where(less(a[k], b[k]), x[k], c[k])
        elif operation == OP_KEEP_UNLESS_LESS:
            for k in range(n):
                x[k] = where(less(a[k], b[k]), c[k], x[k])
        elif operation == OP_KEEP_IF_LESS_EQUAL:
            for k in range(n):
                x[k] = where(less_equal(a[k], b[k]), x[k], c[k])
        elif operation == OP_KEEP_UNLESS_LESS_EQUAL:
            for k in range(n):
                x[k] = where(less_equal(a[k], b[k]), c[k], x[k])
        elif operation == OP_KEEP_IF_EQUAL:
            for k in range(n):
                x[k] = where(equal(a[k], b[k]), x[k], c[k])
        elif operation == OP_KEEP_UNLESS_EQUAL:
            for k in range(n):
                x[k] = where(equal(a[k], b[k]), c[k], x[k])
        else:
            call_function(operation, a, b, n, c)
            for k in range(n):
                x[k] = c[k]
        if instruction.stored >= 0:
            a = places[instruction.stored]
            for k in range(n):
                a[k] = x[k]
        instruction += 1


cdef const Instruction* run_long(
    const Instruction* instruction, simd** places, const double* options
) noexcept nogil:
    return run_program(instruction, places, options, accumulator_size())


cdef void run_short(
    const Instruction* instruction, simd** places, const double* options
) noexcept nogil:
    """A block may end with too few vectors to fill the accumulator."""
    run_program(instruction, places, options, INTERLEAVED)


cdef inline void pass_on(const simd* arguments, const simd* options, simd* terms) noexcept nogil:
    """A formula for the sweep, whose arguments are the terms that the program has found."""
    terms[LOSS_TERM], terms[HESSIAN_TERM] = arguments[LOSS_TERM], arguments[HESSIAN_TERM]
    terms[GRAD_TERMS] = arguments[GRAD_TERMS]


cdef double finish_part(const Block* block, index at, index count, simd* terms) noexcept nogil:
    """Sweep `count` vectors of each term, which are the block's from `at` on. Return the sum."""
    cdef index per_chunk = CHUNK // width_of(lanes_of(terms))
    cdef Block part = block[0]
    cdef double total = 0
    cdef int i
    part.chunks = count // per_chunk
    part.weights, part.scales = advanced(block.weights, at), advanced(block.scales, at)
    for i in range(AHEAD):
        part.ahead[i] = no_lookahead(block)
    for i in range(MAX_ARGUMENTS):  # the sweep's arguments are terms, which have no bounds
        part.extremes[i] = NULL
    for i in range(GRAD_TERMS + 1):
        part.arguments[i], part.results[i] = terms + i * PART, advanced(block.results[i], at)
    for i in range(GRAD_TERMS, TERMS):  # each other gradient takes the first one's place
        if i == GRAD_TERMS or block.results[i] != NULL:
            part.arguments[GRAD_TERMS], part.total = terms + i * PART, 0
            part.results[GRAD_TERMS] = advanced(block.results[i], at)
            specialise[simd](pass_on[simd], 1, False, &part)
            total += part.total
            part.results[LOSS_TERM] = part.results[HESSIAN_TERM] = NULL
            part.streams = False
    return total


cdef inline void widen_ranges(const Block* block, const simd* model) noexcept nogil:
    cdef index end = block.chunks * (CHUNK // width_of(lanes_of(model))), i, k
    for i in range(MAX_ARGUMENTS):
        if block.extremes[i] != NULL:
            for k in range(end // INTERLEAVED):
                widen_range(block, i, <const simd*>block.arguments[i] + k * INTERLEAVED)


cdef void interpret(Block* block, simd* terms) noexcept nogil:
    """The program's memory starts with the terms. See bytecode_memory."""
    cdef Bytecode code = block.bytecode
    cdef index end = block.chunks * (CHUNK // width_of(lanes_of(terms)))
    cdef index first = 0, count, at, n, i, k
    cdef simd* slots = terms + TERMS * PART
    cdef simd** places = <simd**>(slots + code.places * ACCUMULATOR_SIZE)
    for i in range(code.places):
        places[i] = slots + i * accumulator_size()
    cdef const Instruction* body = run_long(code.instructions, places, block.options)
    widen_ranges(block, terms)
    block.total = 0
    while first < end:
        count, at = min(<index>PART, end - first), 0
        while at < count:
            n = accumulator_size() if at + accumulator_size() <= count else INTERLEAVED
            for i in range(MAX_ARGUMENTS):
                places[i] = <simd*>block.arguments[i] + first + at
            for i in range(TERMS):
                places[MAX_ARGUMENTS + i] = terms + i * PART + at
            for i in range(AHEAD):
                for k in range(n // INTERLEAVED if block.ahead[i].pitch else 0):
                    request_vectors(block.ahead[i], first + at + k * INTERLEAVED)
            if n == INTERLEAVED:
                run_short(body, places, block.options)
            else:
                run_long(body, places, block.options)
            at += n
        block.total += finish_part(block, first, count, terms)
        first += count


cdef void interpret_float(Block* block) noexcept nogil:
    interpret(block, <floats*>block.memory)


cdef void interpret_double(Block* block) noexcept nogil:
    interpret(block, <doubles*>block.memory)


FORMULAS["interpreted"] = <size_t>interpret_float, <size_t>interpret_double
