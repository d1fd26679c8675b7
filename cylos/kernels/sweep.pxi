# The elementwise vector loop, compiled for each formula and each combination of results.

# Whole lines of the computing type, contiguous.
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
    const Block* source,
    const real* shared_options,
    int wants,
    bint weighted,
) noexcept nogil:
    # Local copies, and results staged in local lines, show the compiler that no store
    # changes what the loop reads. That is not so of `grads`, which may be `input`.
    cdef Block block = source[0]
    cdef real[MAX_OPTIONS] options
    cdef real[LANES] losses, grads
    cdef real loss, grad, weight, factor = <real>block.scale
    cdef index line, i, at
    for i in range(MAX_OPTIONS):
        options[i] = shared_options[i]

    for line in range(block.lines):
        for i in range(3 if wants & WANTS_GRAD else 2):
            request_line(&block.ahead[i], line, sizeof(real))
        for i in range(LANES):
            at = line * LANES + i
            loss = formula(
                (<const real*>block.input)[at],
                (<const real*>block.target)[at],
                (<const real*>block.extra)[at],
                options,
                &grad,
            )
            if weighted:
                weight = (<const real*>block.weights)[at]
                losses[i] = times(weight, loss)
                if wants & WANTS_GRAD:
                    grads[i] = times(times(weight, (<const real*>block.scales)[at]), grad)
            else:
                losses[i] = loss
                grads[i] = factor * grad
        if wants & WANTS_VALUE:
            for i in range(LANES):
                (<real*>block.losses)[line * LANES + i] = losses[i]
        if wants & WANTS_GRAD:
            for i in range(LANES):
                (<real*>block.grads)[line * LANES + i] = grads[i]


cdef inline void specialise_weights(
    real (*formula)(real, real, real, const real*, real*) noexcept nogil,
    const Block* block,
    const real* options,
    int wants,
) noexcept nogil:
    if block.weights == NULL:
        sweep(formula, block, options, wants, False)
    else:
        sweep(formula, block, options, wants, True)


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
