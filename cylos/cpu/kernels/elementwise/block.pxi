# What the elementwise driver hands to a formula.

# A formula's terms, in the order that Formula.trace gives them.
cdef enum:
    LOSS_TERM = 0
    GRAD_TERMS = 1  # one for each argument
    HESSIAN_TERM = GRAD_TERMS + MAX_ARGUMENTS
    TERMS = HESSIAN_TERM + 1

# Whole vectors of the computing type, contiguous. No result may overlap an argument.
ctypedef struct Block:
    index vectors
    const void* arguments[MAX_ARGUMENTS]
    const double* options
    double scale  # of the derivatives
    void* results[TERMS]  # NULL for those that are not wanted
    Lookahead ahead[3]

ctypedef void (*Sweep)(const Block* block) noexcept nogil
