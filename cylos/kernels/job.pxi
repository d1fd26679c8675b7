# The types that every kernel shares: a plan from _plan.py, laid out for C.

from libc.stdint cimport int64_t

cdef extern from *:
    # Memory that a function reaches through this pointer alone.
    ctypedef void* Unaliased "void* __restrict__"

ctypedef Py_ssize_t index

ctypedef fused real:
    float
    double

cdef enum:
    # Vector loops run over a line of this many elements: several registers' worth,
    # so that independent polynomials hide each other's latency.
    LANES = 64
    BLOCK = 1024  # elements handled at a time, few enough to stay in the L1 cache
    BLOCK_LINES = BLOCK // LANES
    LONG_BLOCK = 2048  # the same, for work that needs few buffers
    TASK_ELEMENTS = 16384  # the least work that is worth handing to a thread
    CACHE_LINE = 64
    MAX_AXES = 32
    MAX_OPTIONS = 4

# The next three follow the order of their namesakes in _plan.py and _dtypes.py.
cdef enum Slot:
    INPUT, TARGET, WEIGHT, EXTRA, SAMPLE_WEIGHT, GRAD_OUTPUT, DENOMINATOR
    VALUE, GRAD, HESSIAN, SLOTS

cdef enum:
    WANTS_VALUE = 1
    WANTS_GRAD = 2
    WANTS_HESSIAN = 4

cdef enum Dtype:
    FLOAT16, BFLOAT16, FLOAT32, FLOAT64, LONG_DOUBLE, BOOL
    INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, COMPLEX64, COMPLEX128

# How to find an operand's elements. Axes are innermost first, and strides in bytes.
ctypedef struct Walk:
    Dtype dtype
    index itemsize
    index class_stride
    int ndim
    index shape[MAX_AXES]
    index strides[MAX_AXES]
    bint bounded
    double low, high

ctypedef struct Operand:
    char* data  # NULL when the call has no such operand
    const Walk* walk

# A call covers groups * group_size items: elements, or rows of `classes` elements.
# Each group sums to one value.
ctypedef struct Job:
    Operand operands[<int>SLOTS]
    int formula
    int wants
    bint is_double
    index groups, group_size, classes
    double scale, divisor, least_value
    double options[MAX_OPTIONS]
    bint has_ignored_label
    int64_t ignored_label
    bint is_in_place
    int threads
    double seconds_saved, seconds_stalled  # by using them: see _contention.py
    void* shared  # what a kernel's tasks have in common
    index fault  # the first bad value: SLOTS * position + slot


cdef inline const Operand* operand_in(const Job* job, Slot slot) noexcept nogil:
    return &job.operands[<int>slot]


cdef inline bint has(const Job* job, Slot slot) noexcept nogil:
    return operand_in(job, slot).data != NULL


cdef inline bint overwrites_argument(const Job* job, Slot result) noexcept nogil:
    cdef int argument
    for argument in range(<int>SAMPLE_WEIGHT if has(job, result) else 0):
        if operand_in(job, result).data == job.operands[argument].data:
            return True
    return False


cdef inline index ceil_div(index a, index b) noexcept nogil:
    return (a + b - 1) // b


cdef inline index quotient(index a, index b) noexcept nogil:
    """a // b, sparing the cost of a 64-bit division, near 100 cycles on older processors."""
    if a < b:
        return 0
    return a // b if (a | b) >> 32 else <index>(<unsigned>a // <unsigned>b)


cdef inline index whole_lines(index count) noexcept nogil:
    """count, rounded up to a multiple of LANES."""
    return ceil_div(count, LANES) * LANES


cdef inline size_t real_size(const Job* job) noexcept nogil:
    return sizeof(double) if job.is_double else sizeof(float)
