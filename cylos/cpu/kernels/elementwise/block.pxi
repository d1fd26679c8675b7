# What the elementwise driver hands to a formula.

# A formula's terms, in the order that Formula.trace gives them.
cdef enum:
    LOSS_TERM = 0
    HESSIAN_TERM, GRAD_TERMS  # one for each argument
    TERMS = GRAD_TERMS + MAX_ARGUMENTS

# The arrays that a loop prefetches.
cdef enum:
    AHEAD_ARGUMENTS = 0
    AHEAD_GRADS = AHEAD_ARGUMENTS + COMPILED_ARGUMENTS
    AHEAD_WEIGHTS = AHEAD_GRADS + COMPILED_ARGUMENTS
    AHEAD

# Each array is contiguous whole chunks of the computing type. No result may overlap an argument.
ctypedef struct Block:
    index chunks
    const void* arguments[MAX_ARGUMENTS]
    void* extremes[MAX_ARGUMENTS]  # a running min and max, a vector each, or NULL
    bint bounds_magnitude[MAX_ARGUMENTS]  # whether those are of the absolute values
    const double* options
    double scale  # of the derivatives, where there are no `scales`
    const void* weights  # or NULL
    const void* scales  # each element's, or NULL. They need weights.
    void* results[TERMS]  # NULL for those that are not wanted
    bint sums  # whether to sum the losses into `total`, rather than store them
    # Whether to store the first gradient past the caches. Two such streams at once were slower.
    bint streams
    Lookahead ahead[AHEAD]
    Bytecode bytecode
    void* memory  # for the interpreter
    double total

ctypedef void (*Sweep)(Block* block) noexcept nogil


cdef inline void* advanced(const void* address, index vectors) noexcept nogil:
    return <char*>address + vectors * VECTOR_BYTES if address != NULL else NULL


cdef inline void skip_vectors(Block* block, index vectors) noexcept nogil:
    """Make the block start that many vectors later, apart from its weights."""
    cdef int i
    for i in range(MAX_ARGUMENTS):
        block.arguments[i] = advanced(block.arguments[i], vectors)
    for i in range(TERMS):
        block.results[i] = advanced(block.results[i], vectors)
    for i in range(AHEAD):
        block.ahead[i].address += vectors * block.ahead[i].pitch
    block.scales = advanced(block.scales, vectors)
