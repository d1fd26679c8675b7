# Copying a plan into the structures that the kernels read.


cdef int copy_layout(operand, Layout* layout) except -1:
    if not 1 <= len(operand.axes) <= MAX_AXES:
        raise ValueError(f"expected an array of at most {MAX_AXES} axes")
    layout.dtype, layout.itemsize = operand.code, operand.dtype.itemsize
    layout.class_stride, layout.ndim = operand.class_stride, len(operand.axes)
    layout.dim_stride, layout.offset = operand.dim_stride, operand.offset
    for axis, (length, stride) in enumerate(operand.axes):
        layout.shape[axis], layout.strides[axis] = length, stride
    layout.bounded = operand.bounds is not None
    if layout.bounded:
        layout.low, layout.high, layout.bounds_magnitude = operand.bounds
    return 0


cdef int copy_plan(plan, Job* job) except -1:
    job.is_double, job.has_results = plan.is_double, bool(plan.results)
    job.has_derivatives = plan.has_derivatives
    job.summed = ROLE_NAMES.index(plan.summed_grad or "value")
    job.groups, job.group_size, job.classes = plan.groups, plan.group_size, plan.classes
    job.columns, job.item_size = plan.columns, plan.item_size
    for dim in plan.kernel.dims:
        job.dims[DIM_NAMES.index(dim)] = plan.dims.get(dim, 0)
    job.items_per_scale = 1 if plan.scales_each_item else plan.group_size
    job.scale, job.divisor = plan.scale, plan.divisor
    job.has_ignored_label = plan.ignored_label is not None
    job.ignored_label = plan.ignored_label or 0
    job.threads, job.fault = 1, NO_FAULT
    return 0
