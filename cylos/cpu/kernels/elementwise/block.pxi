# What the elementwise driver hands to a formula.

# A formula's terms, in the order that Formula.trace gives them.
cdef enum:
    LOSS_TERM = 0
    HESSIAN_TERM, GRAD_TERMS  # one for each argument
    TERMS = GRAD_TERMS + MAX_ARGUMENTS

# Whole vectors of the computing type, contiguous. No result may overlap an argument.
ctypedef struct Block:
    index vectors
    const void* arguments[MAX_ARGUMENTS]
    void* extremes[MAX_ARGUMENTS]  # two registers that track each lane's range, or NULL
    bint bounds_magnitude[MAX_ARGUMENTS]  # that range is of the absolute values
    const double* options
    double scale  # of the derivatives, where there are no `scales`
    const void* weights  # or NULL
    const void* scales  # each element's, or NULL. They need weights.
    void* results[TERMS]  # NULL for those that are not wanted
    bint sums  # the losses, into `total`, rather than storing them
    bint streams  # the first gradient
    Lookahead ahead[4]
    Bytecode bytecode
    void* memory  # for the interpreter
    double total

ctypedef void (*Sweep)(Block* block) noexcept nogil
