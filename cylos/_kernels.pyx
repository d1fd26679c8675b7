"""The CPU kernels. This source is compiled once for each SIMD level."""

cimport numpy as cnp

include "kernels/job.pxi"
include "kernels/bits.pxi"
include "kernels/polynomials.pxi"
include "kernels/math.pxi"
include "kernels/sums.pxi"
include "kernels/convert.pxi"
include "kernels/operands.pxi"
include "kernels/transpose.pxi"
include "kernels/tasks.pxi"
include "kernels/workers.pxi"
include "kernels/scales.pxi"
include "kernels/screen.pxi"

include "kernels/sweep.pxi"
include "kernels/formulas.pxi"
include "kernels/weights.pxi"
include "kernels/elementwise.pxi"
include "kernels/crossed.pxi"
include "kernels/arithmetic.pxi"

include "kernels/rows.pxi"
include "kernels/label_shares.pxi"
include "kernels/tiles.pxi"
include "kernels/tile_labels.pxi"
include "kernels/tile_memory.pxi"
include "kernels/tile_stores.pxi"
include "kernels/softmax.pxi"
include "kernels/objective.pxi"
include "kernels/softcap.pxi"
include "kernels/soft_targets.pxi"
include "kernels/cross_entropy.pxi"
include "kernels/passes.pxi"
include "kernels/segments.pxi"
include "kernels/classes.pxi"

include "kernels/labelled.pxi"
include "kernels/nll.pxi"
include "kernels/multi_margin.pxi"
include "kernels/softmax_backward.pxi"

include "kernels/sort.pxi"
include "kernels/margins.pxi"
include "kernels/multilabel.pxi"

cnp.import_array()

cdef enum:
    NUMPY_MAX_AXES = 64

ctypedef int (*Driver)(Job* job) except -1 nogil

# Any other kernel is an elementwise formula.
DRIVERS = {
    "addcmul": <size_t>run_addcmul,
    "addcdiv": <size_t>run_addcdiv,
    "label_shares": <size_t>run_label_shares,
    "cross_entropy_of_ids": <size_t>run_cross_entropy_of_ids,
    "cross_entropy_of_probabilities": <size_t>run_cross_entropy_of_probabilities,
    "softmax": <size_t>run_softmax,
    "log_softmax": <size_t>run_log_softmax,
    "logsumexp": <size_t>run_logsumexp,
    "nll_of_ids": <size_t>run_nll_of_ids,
    "multi_margin_of_ids": <size_t>run_multi_margin_of_ids,
    "softmax_backward": <size_t>run_softmax_backward,
    "multilabel_margin": <size_t>run_multilabel_margin,
    "listed_classes": <size_t>run_listed_classes,
}
FORMULAS = formula_names()


cdef int copy_walk(source, Walk* walk) except -1:
    if not 1 <= len(source.axes) <= MAX_AXES:
        raise ValueError(f"expected an array of at most {MAX_AXES} axes")
    walk.dtype, walk.itemsize = source.code, source.dtype.itemsize
    walk.class_stride, walk.ndim = source.class_stride, len(source.axes)
    for axis, (length, stride) in enumerate(source.axes):
        walk.shape[axis], walk.strides[axis] = length, stride
    walk.bounded = source.bounds is not None
    if walk.bounded:
        walk.low, walk.high = source.bounds
    return 0


cdef class Launcher:
    """A plan in the kernels' own terms. Many threads may call it at once."""

    cdef Driver driver
    cdef Job job
    cdef Walk walks[<int>SLOTS]
    cdef list slots
    cdef object count_threads, account

    def __cinit__(self, plan, count_threads, account_for):
        if plan.kernel in DRIVERS:
            self.driver = <Driver><size_t>DRIVERS[plan.kernel]
        else:
            self.driver, self.job.formula = run_elementwise, FORMULAS.index(plan.kernel)
        self.job.wants, self.job.is_double = plan.wants, plan.is_double
        self.job.groups, self.job.group_size = plan.groups, plan.group_size
        self.job.classes, self.job.scale, self.job.divisor = plan.classes, plan.scale, plan.divisor
        self.job.least_value = plan.least_value
        self.job.has_ignored_label = plan.ignored_label is not None
        self.job.ignored_label = plan.ignored_label or 0
        self.job.threads, self.job.fault = 1, NO_FAULT
        self.slots = [(walk.name, int(walk.slot)) for walk in plan.walks]
        for walk in plan.walks:
            copy_walk(walk, &self.walks[<int>walk.slot])
        elements = plan.groups * plan.group_size * plan.classes
        if elements >= 2 * TASK_ELEMENTS:
            self.count_threads, self.account = count_threads, account_for(elements)

    def __call__(self, dict arrays, tuple options, bint check):
        """Run on arrays that are laid out as planned."""
        cdef Job job = self.job
        cdef int slot, i
        for name, slot in self.slots:
            job.operands[slot].data = cnp.PyArray_BYTES(<cnp.ndarray?>arrays[name])
            job.operands[slot].walk = &self.walks[slot]
        for i in range(min(len(options), <index>MAX_OPTIONS)):
            job.options[i] = options[i]
        job.is_in_place = (
            overwrites_argument(&job, VALUE)
            or overwrites_argument(&job, GRAD)
            or overwrites_argument(&job, HESSIAN)
        )
        if self.account is not None and self.account.allows_threads():
            job.threads = self.count_threads()
        with nogil:
            self.driver(&job)
        if job.threads > 1:
            self.account.record(job.seconds_saved, job.seconds_stalled)
        return divmod(job.fault, <index>SLOTS) if check and job.fault != NO_FAULT else None


def layout_key(dict arrays):
    """The arrays' dtypes, shapes and strides as bytes, or None if any must be copied first."""
    cdef index[<int>SLOTS * (2 + 2 * NUMPY_MAX_AXES)] numbers
    cdef index used = 0, ndim, axis
    cdef cnp.ndarray array
    if len(arrays) > <int>SLOTS:
        raise ValueError("there are more arrays than slots")
    for array in arrays.values():
        ndim = cnp.PyArray_NDIM(array)
        if not cnp.PyArray_ISBEHAVED_RO(array):
            return None
        numbers[used], numbers[used + 1] = cnp.PyArray_TYPE(array), ndim
        for axis in range(ndim):
            numbers[used + 2 + 2 * axis] = cnp.PyArray_DIM(array, axis)
            numbers[used + 3 + 2 * axis] = cnp.PyArray_STRIDE(array, axis)
        used += 2 + 2 * ndim
    return (<char*>numbers)[:used * sizeof(index)]
