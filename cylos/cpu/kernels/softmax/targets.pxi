# For an operator that takes class ids and probabilities alike, as a tile of the input's shape.


cdef void load_targets(const Job* job, const Visit* visit, simd* targets) noexcept nogil:
    """Class ids become one-hot rows."""
    cdef const Tile* tile = &visit.tile
    cdef simd[CHUNK] minus_ones
    cdef index k
    if not row_job(job).op.has_labels:
        load_tile(operand_in(job, TARGET), tile, lanes_of(targets), 0)
        validate_probabilities(job, visit.task, tile, visit.rows, lanes_of(targets))
        return
    for k in range(vectors_in(tile, targets)):
        targets[k] = like(targets[0], 0)
    for k in range(row_vectors(tile, targets)):
        minus_ones[k] = like(targets[0], -1)
    subtract_at_labels(tile, visit.labels, visit.rows, targets, &minus_ones[0])


cdef inline bint needs_class_values(const Job* job, const Visit* visit) noexcept nogil:
    """Whether to load the tiles of what is the same for all rows of a group, such as class weights.

    While a task stays in one group, those of its first tile serve for all, since that is its largest.
    """
    cdef const Task* task = visit.task
    return visit.is_first or task.stop > (task.group + 1) * job.group_size


cdef inline void weigh_classes(
    const Job* job, const Tile* tile, const simd* class_weights, simd* values
) noexcept nogil:
    """Multiply by a tile of the class weights, if the job has any."""
    cdef index i
    if has(job, WEIGHT):
        for i in range(vectors_in(tile, values)):
            values[i] = simd_times(class_weights[i], values[i])
