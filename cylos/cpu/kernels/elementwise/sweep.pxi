# The elementwise vector loop, compiled for each formula and each usual combination of results.


cdef inline void sweep(
    void (*formula)(const real*, const real*, real*) noexcept nogil,
    const Block* block,
    bint has_loss,
    int grad_term,
    bint has_hessian,
    Unaliased losses,
    Unaliased grads,
    Unaliased hessians,
) noexcept nogil:
    """`grad_term` is the one gradient to store, or 0."""
    cdef const real* first = <const real*>block.arguments[0]
    cdef const real* second = <const real*>block.arguments[1]
    cdef const real* third = <const real*>block.arguments[2]
    cdef Lookahead firsts = block.ahead[0], seconds = block.ahead[1], results = block.ahead[2]
    cdef real scale = <real>block.scale
    cdef real[MAX_ARGUMENTS] arguments
    cdef real[MAX_OPTIONS] options
    cdef real[TERMS] terms
    cdef index vector, lane, i
    for i in range(MAX_OPTIONS):
        options[i] = <real>block.options[i]
    for vector in range(block.vectors):
        request_vector(&firsts, sizeof(real))
        request_vector(&seconds, sizeof(real))
        request_vector(&results, sizeof(real))
        for lane in range(LANES):
            i = vector * LANES + lane
            arguments[0], arguments[1], arguments[2] = first[i], second[i], third[i]
            formula(&arguments[0], &options[0], &terms[0])
            if has_loss:
                (<real*>losses)[i] = terms[LOSS_TERM]
            if grad_term:
                (<real*>grads)[i] = scale * terms[grad_term]
            if has_hessian:
                (<real*>hessians)[i] = nan_if_nan(terms[grad_term], scale * terms[HESSIAN_TERM])


cdef inline void specialise(
    void (*formula)(const real*, const real*, real*) noexcept nogil, const Block* block
) noexcept nogil:
    """Call sweep with constants, so that each inlined copy loses the code it has no use for."""
    cdef void* losses = block.results[LOSS_TERM]
    cdef void* grads = block.results[GRAD_TERMS]
    cdef void* hessians = block.results[HESSIAN_TERM]
    if hessians != NULL:
        sweep(formula, block, False, GRAD_TERMS, True, NULL, grads, hessians)
    elif losses != NULL and grads != NULL:
        sweep(formula, block, True, GRAD_TERMS, False, losses, grads, NULL)
    elif losses != NULL:
        sweep(formula, block, True, 0, False, losses, NULL, NULL)
    elif grads != NULL:
        sweep(formula, block, False, GRAD_TERMS, False, NULL, grads, NULL)
    # The other gradients find the block in cache. A loop for each combination would not repay
    # its time to compile.
    grads = block.results[GRAD_TERMS + 1]
    if grads != NULL:
        sweep(formula, block, False, GRAD_TERMS + 1, False, NULL, grads, NULL)
    grads = block.results[GRAD_TERMS + 2]
    if grads != NULL:
        sweep(formula, block, False, GRAD_TERMS + 2, False, NULL, grads, NULL)
