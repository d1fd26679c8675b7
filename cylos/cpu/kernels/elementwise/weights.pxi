# Weights and scales of the elementwise losses.


cdef const real* fetch_weights(
    const Job* job, index start, index count, real* scratch
) noexcept nogil:
    """The product of the element weights and the sample weights."""
    cdef Role first = WEIGHT if has(job, WEIGHT) else SAMPLE_WEIGHT
    cdef real* product = buffer_at(scratch, WEIGHT_BUFFER)
    cdef const real* weights = fetch(operand_in(job, first), start, count, product)
    if first == SAMPLE_WEIGHT or not has(job, SAMPLE_WEIGHT):
        return weights
    cdef const real* sample_weights = fetch(
        operand_in(job, SAMPLE_WEIGHT), start, count, buffer_at(scratch, SAMPLE_WEIGHT_BUFFER)
    )
    cdef real weight, sample_weight, both
    cdef index i
    for i in range(whole_chunks(count)):
        weight, sample_weight = weights[i], sample_weights[i]
        both = times(weight, sample_weight)
        product[i] = <real>0 if sample_weight == 0 else both
    return product


cdef bint find_scales(
    const Job* job, index start, index count, real* scratch, Block* block
) noexcept nogil:
    """Give the block its scales. Return whether apply_rests has anything to do."""
    cdef real* scales = buffer_at(scratch, SCALE_BUFFER)
    cdef Scale scale = Scale(1, 1)
    cdef bint has_rests = False
    block.weights = block.scales = NULL
    if job.has_derivatives and has_one_scale(job, start, count):
        scale = grad_scale(job, start)
    elif job.has_derivatives:
        has_rests, block.scales = gather_grad_scales(job, start, count, scales), scales
    block.scale = scale.first
    return has_rests or scale.rest != 1


cdef inline bint needs_weights(const Job* job, const Block* block) noexcept nogil:
    """Whether the sweep must take its weighted path, if only with weights of 1.

    No other path gives each element a scale of its own, or lets a zero scale cancel an infinity.
    """
    if has(job, WEIGHT) or has(job, SAMPLE_WEIGHT):
        return True
    return block.scales != NULL or <float>block.scale == 0


cdef inline index start_run(
    const Job* job, index start, index count, real* scratch, Block* run, double* common
) noexcept nogil:
    """Give `run` the weights of its first elements, and return how many those are.

    Contiguous weights are read where they lie. One weight that many elements share, as a long
    sample's do, goes into the scale, and into `common` for the total. Any others are copied.
    """
    cdef const Operand* weights = operand_in(job, WEIGHT if has(job, WEIGHT) else SAMPLE_WEIGHT)
    cdef bint stores_losses = run.results[LOSS_TERM] != NULL and not run.sums
    cdef Lookahead* ahead = &run.ahead[AHEAD_WEIGHTS]
    cdef index size = min(count, <index>LONG_BLOCK), whole
    cdef Patch patch
    cdef real weight
    common[0] = 1
    if has(job, WEIGHT) != has(job, SAMPLE_WEIGHT) and weights.layout.shape[0] >= 2 * LONG_RUN:
        patch = locate(weights, start, count)
        whole = patch.length - patch.length % CHUNK
        if whole and patch.stride == sizeof(real) and holds(weights, scratch):
            run.weights = patch.data
            ahead[0] = lookahead_from(weights, start, whole, patch.data, scratch)
            return whole
        if whole and patch.stride == 0 and run.scales == NULL and not stores_losses:
            weight = <real>item_of(weights, start)
            if weight * <real>run.scale != 0:
                run.weights, run.scale, common[0] = NULL, weight * <real>run.scale, weight
                return whole
        size = min(size, whole or CHUNK)  # The chunk where two runs meet is copied by itself.
    run.weights, ahead[0] = fetch_weights(job, start, size, scratch), no_lookahead(run)
    if has(job, WEIGHT):
        ahead[0] = lookahead_from(weights, start, size, NULL, scratch)
    return size


cdef void sweep_weighted(
    const Job* job, index start, index count, real* scratch, Block* block
) noexcept nogil:
    """Sweep a block in *runs*, so that weights which lie in long ones need no copy."""
    cdef Block run = block[0]
    cdef Sum running = Sum(0, 0)
    cdef double common
    cdef index size
    while count > 0:
        run.scale, run.total = block.scale, 0
        size = start_run(job, start, count, scratch, &run, &common)
        run.chunks = ceil_div(size, CHUNK)
        (<Sweep>job.formula)(&run)
        add(&running, common * run.total)
        skip_vectors(&run, size // width_of(scratch))
        start, count = start + size, count - size
    block.total = total_of(&running)
