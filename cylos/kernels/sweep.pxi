# The elementwise vector loop, compiled for each formula and each combination of results.

# Whole lines of the computing type, contiguous. No result may overlap an argument.
ctypedef struct Block:
    int formula
    int wants
    index lines
    const void* input
    const void* target
    const void* extra
    double scale  # of the derivatives
    void* losses
    void* grads
    void* hessians
    Lookahead ahead[3]


cdef inline void sweep(
    real (*formula)(real, real, real, const real*, real*, real*) noexcept nogil,
    const Block* block,
    const real* options,
    int wants,
    Unaliased losses,
    Unaliased grads,
    Unaliased hessians,
) noexcept nogil:
    cdef const real* input = <const real*>block.input
    cdef const real* target = <const real*>block.target
    cdef const real* extra = <const real*>block.extra
    cdef Lookahead inputs = block.ahead[0], targets = block.ahead[1], results = block.ahead[2]
    cdef real loss, grad, hessian, scale = <real>block.scale
    cdef real[MAX_OPTIONS] own_options  # which no store can then be feared to change
    cdef index line, lane, i
    for i in range(MAX_OPTIONS):
        own_options[i] = options[i]
    for line in range(block.lines):
        request_line(&inputs, sizeof(real))
        request_line(&targets, sizeof(real))
        request_line(&results, sizeof(real))
        for lane in range(LANES):
            i = line * LANES + lane
            loss = formula(input[i], target[i], extra[i], &own_options[0], &grad, &hessian)
            if wants & WANTS_VALUE:
                (<real*>losses)[i] = loss
            if wants & WANTS_GRAD:
                (<real*>grads)[i] = scale * grad
            if wants & WANTS_HESSIAN:
                (<real*>hessians)[i] = nan_if_nan(grad, scale * hessian)


cdef inline void specialise(
    real (*formula)(real, real, real, const real*, real*, real*) noexcept nogil,
    const Block* block,
    const real* options,
) noexcept nogil:
    """Call sweep with constants, so that each inlined copy loses the code it has no use for."""
    cdef void* losses = block.losses
    cdef void* grads = block.grads
    if block.wants == WANTS_VALUE:
        sweep(formula, block, options, WANTS_VALUE, losses, NULL, NULL)
    elif block.wants == WANTS_GRAD:
        sweep(formula, block, options, WANTS_GRAD, NULL, grads, NULL)
    elif block.wants == WANTS_VALUE | WANTS_GRAD:
        sweep(formula, block, options, WANTS_VALUE | WANTS_GRAD, losses, grads, NULL)
    else:
        sweep(formula, block, options, WANTS_GRAD | WANTS_HESSIAN, NULL, grads, block.hessians)
