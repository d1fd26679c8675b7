# Cross-entropy's coefficients apart from a class id's own: probabilities, and what smoothing
# spreads, times the class weights. They are made a part of a tile at a time.


cdef void screen_probabilities(
    const Job* job, Task* task, const Tile* part, const real* table, real* values
) noexcept nogil:
    cdef const Walk* walk = operand_in(job, TARGET).walk
    cdef real[LANES] weights
    cdef index line, lane, row, label
    if not any_outside(walk, values, part.lines * LANES):
        return
    to_lanes(part, table + ROW_WEIGHT, &weights[0])
    for line in range(part.lines):
        lane = poison_outside(walk, values, &weights[0], LANES, values)
        if lane >= 0:
            row = lane if part.across else 0
            label = line if part.across else line * LANES + lane
            report(task, TARGET, (part.row + row) * job.classes + part.first_class + label)
        values += LANES


cdef void load_coefficients(
    const Job* job, Task* task, const Tile* part, const real* table, bint screens, real* into
) noexcept nogil:
    cdef double smoothing = objective_of(job).smoothing
    cdef real kept = <real>(1 - smoothing), shared = <real>(smoothing / job.classes)
    cdef index i, size = part.lines * LANES, used = size if part.across else part.classes
    cdef real[BLOCK] weights
    if has_ids(job):
        fill(into, size, shared)
        fill(into + used, size - used, <real>0)
    else:
        load_tile(operand_in(job, TARGET), part, into, <real>0)
        if screens:
            screen_probabilities(job, task, part, table, into)
        for i in range(used if shared != 0 else 0):
            into[i] = into[i] * kept + shared
    if has(job, WEIGHT) and has_soft_targets(job):
        load_tile(operand_in(job, WEIGHT), part, &weights[0], <real>0)
        for i in range(size):
            into[i] = times(into[i], weights[i])
