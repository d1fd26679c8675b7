"""The CPU kernels. This source is compiled once for each SIMD level."""

from importlib import import_module

cimport numpy as cnp

include "constants.pxi"  # generated

include "cpu/kernels/math/types.pxi"
include "cpu/kernels/math/bits.pxi"
include "cpu/kernels/math/polynomials.pxi"
include "cpu/kernels/math/functions.pxi"
include "cpu/kernels/math/sums.pxi"

include "cpu/kernels/core/prefetch.pxi"
include "cpu/kernels/core/job.pxi"
include "cpu/kernels/core/convert.pxi"
include "cpu/kernels/core/operands.pxi"
include "cpu/kernels/core/transpose.pxi"
include "cpu/kernels/core/tasks.pxi"
include "cpu/kernels/core/workers.pxi"
include "cpu/kernels/core/scales.pxi"
include "cpu/kernels/core/bounds.pxi"

include "cpu/kernels/elementwise/block.pxi"
include "cpu/kernels/elementwise/buffers.pxi"
include "cpu/kernels/elementwise/weights.pxi"
include "cpu/kernels/elementwise/blocks.pxi"
include "cpu/kernels/elementwise/transposed.pxi"
include "cpu/kernels/elementwise/driver.pxi"
include "cpu/kernels/elementwise/arithmetic.pxi"

include "cpu/kernels/rows/rows.pxi"
include "cpu/kernels/rows/label_weights.pxi"
include "cpu/kernels/rows/tiles.pxi"
include "cpu/kernels/rows/tile_labels.pxi"
include "cpu/kernels/rows/tile_memory.pxi"
include "cpu/kernels/rows/tile_stores.pxi"

include "cpu/kernels/cross_entropy/softmax.pxi"
include "cpu/kernels/cross_entropy/objective.pxi"
include "cpu/kernels/cross_entropy/softcap.pxi"
include "cpu/kernels/cross_entropy/soft_targets.pxi"
include "cpu/kernels/cross_entropy/cross_entropy.pxi"
include "cpu/kernels/cross_entropy/target_grad.pxi"
include "cpu/kernels/cross_entropy/passes.pxi"
include "cpu/kernels/cross_entropy/segments.pxi"
include "cpu/kernels/cross_entropy/driver.pxi"

include "cpu/kernels/labelled/driver.pxi"
include "cpu/kernels/labelled/nll.pxi"
include "cpu/kernels/labelled/multi_margin.pxi"
include "cpu/kernels/labelled/softmax_backward.pxi"

include "cpu/kernels/multilabel/sort.pxi"
include "cpu/kernels/multilabel/margins.pxi"
include "cpu/kernels/multilabel/driver.pxi"

cnp.import_array()

cdef enum:
    NUMPY_MAX_AXES = 64

ctypedef int (*Driver)(Job* job) except -1 nogil

# Any other kernel is a formula, with the addresses of its float and double sweeps.
DRIVERS = {
    "addcmul": <size_t>run_addcmul,
    "addcdiv": <size_t>run_addcdiv,
    "label_weights": <size_t>run_label_weights,
    "cross_entropy_of_ids": <size_t>run_cross_entropy_of_ids,
    "adjusted_cross_entropy_of_ids": <size_t>run_cross_entropy_of_ids,
    "cross_entropy_of_probabilities": <size_t>run_cross_entropy_of_probabilities,
    "softmax": <size_t>run_softmax,
    "log_softmax": <size_t>run_log_softmax,
    "logsumexp": <size_t>run_logsumexp,
    "nll": <size_t>run_nll,
    "multi_margin": <size_t>run_multi_margin,
    "softmax_backward": <size_t>run_softmax_backward,
    "multilabel_margin": <size_t>run_multilabel_margin,
    "listed_classes": <size_t>run_listed_classes,
}
FORMULAS = import_module(__name__.replace("_kernels", "_formulas")).FORMULAS


cdef int copy_layout(operand, Layout* layout) except -1:
    if not 1 <= len(operand.axes) <= MAX_AXES:
        raise ValueError(f"expected an array of at most {MAX_AXES} axes")
    layout.dtype, layout.itemsize = operand.code, operand.dtype.itemsize
    layout.class_stride, layout.ndim = operand.class_stride, len(operand.axes)
    for axis, (length, stride) in enumerate(operand.axes):
        layout.shape[axis], layout.strides[axis] = length, stride
    layout.bounded = operand.bounds is not None
    if layout.bounded:
        layout.low, layout.high = operand.bounds
    return 0


cdef class Launcher:
    """A plan in the kernels' own terms. Many threads may call it at once."""

    cdef Driver driver
    cdef Job job
    cdef Layout layouts[MAX_OPERANDS]
    cdef Role roles[MAX_OPERANDS]
    cdef int arguments  # how many of the operands, which come before the results
    cdef list arrays
    cdef tuple options
    cdef object count_threads, account

    def __cinit__(self, plan, count_threads, account_for):
        name, results = plan.kernel.name, plan.results
        if name in DRIVERS:
            self.driver = <Driver><size_t>DRIVERS[name]
        else:
            self.driver = run_elementwise
            self.job.formula = <void*><size_t>FORMULAS[name][plan.is_double]
        self.job.is_double, self.job.has_results = plan.is_double, bool(results)
        self.job.has_derivatives = plan.has_derivatives
        self.job.summed = ROLE_NAMES.index(plan.summed_grad or "value")
        self.job.groups, self.job.group_size = plan.groups, plan.group_size
        self.job.items_per_scale = 1 if plan.summed_grad else plan.group_size
        self.job.classes, self.job.scale, self.job.divisor = plan.classes, plan.scale, plan.divisor
        self.job.least_value = plan.least_value
        self.job.has_ignored_label = plan.ignored_label is not None
        self.job.ignored_label = plan.ignored_label or 0
        self.job.threads, self.job.fault = 1, NO_FAULT
        self.options, self.arrays = plan.kernel.options, []
        self.arguments = len(plan.operands) - len(results)
        for i, role in enumerate(sorted(plan.operands, key=results.count)):
            self.roles[i] = ROLE_NAMES.index(role)
            self.arrays.append(plan.operands[role].array)
            copy_layout(plan.operands[role], &self.layouts[i])
        elements = plan.groups * plan.group_size * plan.classes
        if elements >= 2 * TASK_ELEMENTS:
            self.count_threads, self.account = count_threads, account_for(elements)

    def __call__(self, dict arrays, options, bint check):
        """Run on arrays that are laid out as planned."""
        cdef Job job = self.job
        cdef Operand* operand
        cdef int i, argument
        for i in range(len(self.arrays)):
            operand = &job.operands[self.roles[i]]
            operand.data = cnp.PyArray_BYTES(<cnp.ndarray?>arrays[self.arrays[i]])
            operand.layout = &self.layouts[i]
            for argument in range(self.arguments if i >= self.arguments else 0):
                operand.is_in_place |= operand.data == job.operands[self.roles[argument]].data
            job.is_in_place |= operand.is_in_place
        for i in range(len(self.options)):
            job.options[i] = options[self.options[i]]
        if self.account is not None and self.account.allows_threads():
            job.threads = self.count_threads()
        with nogil:
            self.driver(&job)
        if job.threads > 1:
            self.account.record(job.seconds_saved, job.seconds_stalled)
        if check and job.fault.position != NO_FAULT.position:
            return job.fault.position, ROLE_NAMES[job.fault.role]
        return None


def layout_key(dict arrays):
    """The arrays' dtypes, shapes and strides as bytes, or None if any must be copied first."""
    cdef index[MAX_OPERANDS * (2 + 2 * NUMPY_MAX_AXES)] numbers
    cdef index used = 0, ndim, axis
    cdef cnp.ndarray array
    if len(arrays) > MAX_OPERANDS:
        raise ValueError("there are more arrays than a kernel has operands")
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
