# A user's formula, as _bytecode.py assembles it.

cdef enum:
    ACCUMULATOR_SIZE = 16  # the most vectors that an instruction works on
    PART = 128  # vectors, whose terms gather in the L1 cache before they are swept

ctypedef struct Instruction:
    int operation
    int places[3]
    int loaded, stored  # the accumulator's places before and after the operation, or -1
    double constant

ctypedef struct Bytecode:
    const Instruction* instructions  # NULL for a formula that is compiled
    index places
