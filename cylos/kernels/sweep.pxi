# The elementwise vector loop, compiled for each formula and each combination of results.

# Whole lines of the computing type, contiguous. No result may overlap an argument.
ctypedef struct Block:
    index lines
    int wants
    const void* input
    const void* target
    const void* extra
    const void* weights  # NULL for a block with no weights, and `scale` throughout
    const void* scales
    double scale
    void* losses
    void* grads
    Lookahead ahead[3]


cdef inline void sweep(
    real (*formula)(real, real, real, const real*, real*) noexcept nogil,
    const Block* block,
    const real* options,
    int wants,
    bint weighted,
    Unaliased losses,
    Unaliased grads,
) noexcept nogil:
    cdef const real* input = <const real*>block.input
    cdef const real* target = <const real*>block.target
    cdef const real* extra = <const real*>block.extra
    cdef const real* weights = <const real*>block.weights
    cdef const real* scales = <const real*>block.scales
    cdef Lookahead inputs = block.ahead[0], targets = block.ahead[1], results = block.ahead[2]
    cdef real loss, grad, scale = <real>block.scale
    cdef index line, lane, i
    for line in range(block.lines):
        request_line(&inputs, sizeof(real))
        request_line(&targets, sizeof(real))
        request_line(&results, sizeof(real))
        for lane in range(LANES):
            i = line * LANES + lane
            loss = formula(input[i], target[i], extra[i], options, &grad)
            if wants & WANTS_VALUE:
                (<real*>losses)[i] = times(weights[i], loss) if weighted else loss
            if wants & WANTS_GRAD and weighted:
                (<real*>grads)[i] = times(times(weights[i], scales[i]), grad)
            elif wants & WANTS_GRAD:
                (<real*>grads)[i] = scale * grad


cdef inline void specialise_weights(
    real (*formula)(real, real, real, const real*, real*) noexcept nogil,
    const Block* block,
    const real* options,
    int wants,
) noexcept nogil:
    if block.weights == NULL:
        sweep(formula, block, options, wants, False, block.losses, block.grads)
    else:
        sweep(formula, block, options, wants, True, block.losses, block.grads)


cdef inline void specialise(
    real (*formula)(real, real, real, const real*, real*) noexcept nogil,
    const Block* block,
    const real* options,
) noexcept nogil:
    """Call sweep with constants, so that each inlined copy loses the code it has no use for."""
    if block.wants == WANTS_VALUE:
        specialise_weights(formula, block, options, WANTS_VALUE)
    elif block.wants == WANTS_GRAD:
        specialise_weights(formula, block, options, WANTS_GRAD)
    else:
        specialise_weights(formula, block, options, WANTS_VALUE | WANTS_GRAD)
