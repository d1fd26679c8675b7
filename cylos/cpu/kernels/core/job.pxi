# A plan, laid out for C. The constants for roles and options come from the kernels' declarations.

from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.stdint cimport int64_t

cdef enum:
    TASK_ELEMENTS = 16384  # the least work that is worth handing to a thread
    STREAMED_BYTES = 1 << 25  # a result so large will have left the cache before it is read

ctypedef int Role

# How to find an operand's elements. Axes are innermost first, and strides in bytes.
ctypedef struct Layout:
    Dtype dtype
    index itemsize
    index offset  # of its first element, from the array's address
    index class_stride
    index dim_stride  # along its other named dimension
    int ndim
    index shape[MAX_AXES]
    index strides[MAX_AXES]
    bint bounded, bounds_magnitude
    double low, high

ctypedef struct Operand:
    char* data  # NULL when the call has no such operand
    const Layout* layout
    bint is_in_place  # a result that lies over an argument
    bint is_streamed  # a result that is best stored past the caches

# A value out of range.
ctypedef struct Fault:
    index position
    Role role

cdef Fault NO_FAULT = Fault(PY_SSIZE_T_MAX, 0)

# A call covers groups * group_size items: elements, or rows of `classes` elements.
# Each group sums to one value.
ctypedef struct Job:
    Operand operands[ROLES]
    double options[OPTION_SLOTS]
    void* formula  # its Sweep, for the elementwise driver
    Bytecode bytecode
    bint is_double
    bint has_results, has_derivatives
    Role summed  # into the value: VALUE for the losses, or else a gradient
    index groups, group_size, classes
    index dims[DIM_SLOTS]  # the lengths of the other named dimensions
    index item_size  # in elements of the first array
    index columns  # how many groups take turns, item by item
    index items_per_scale  # that have one grad_output and one denominator
    double scale, divisor
    bint has_ignored_label
    int64_t ignored_label
    bint is_in_place
    int threads
    double seconds_saved, seconds_stalled  # by using them: see _contention.py
    double deadline  # when to look for signals next, or 0 before the first wave of tasks
    void* shared  # what a kernel's tasks have in common
    Fault fault  # the first


cdef inline const Operand* operand_in(const Job* job, Role role) noexcept nogil:
    return &job.operands[role]


cdef inline bint has(const Job* job, Role role) noexcept nogil:
    return operand_in(job, role).data != NULL


cdef inline Fault earlier(Fault a, Fault b) noexcept nogil:
    return a if a.position < b.position or (a.position == b.position and a.role < b.role) else b


cdef inline index elements_in(const Job* job) noexcept nogil:
    return job.groups * job.group_size * job.item_size


cdef inline size_t real_size(const Job* job) noexcept nogil:
    return sizeof(double) if job.is_double else sizeof(float)
