# What an operator on each row's softmax gives the driver, and what the driver gives it.
#
# A row that fits one tile takes these steps, while it stays in cache:
#
#     measure    reads the tile's logits, and fills in the operator's state for its rows
#     write      turns the tile into the results that have the input's shape, and stores them
#     conclude   finds each row's value from its state, for a whole batch at once
#
# An operator whose sums need the softmax first has a second *stage*, and so measures twice.
#
# A row that is split has each segment measured as if it were a whole row. Then `merge` finds the
# row's state from its segments' states, and `write` must read each segment again.
#
# An operator may also have a *shortcut*, which is tried first on each batch of whole rows. It finds
# the results of all the rows that it can, and only the rest take the steps above.

from libc.math cimport NAN

# The rows that a step is to work on. Index 0 of `labels`, and of every column, is the first.
ctypedef struct Visit:
    Task* task
    Tile tile
    const int64_t* labels
    Rows* rows
    void* state  # the operator's own struct of Columns
    int stage
    # Whether the tile is a segment. Otherwise each step finds scratch as the last one left it.
    bint is_split
    bint is_loaded  # whether the exchange has read its logits already
    bint is_first  # of the tiles that the task measures
    Traffic traffic
    uint64_t rows_to_redo  # a bit for each of the batch's rows that the shortcut has not done

# A struct cannot point to a fused function, so a step lists its two specialisations.
ctypedef struct Step:
    void (*of_floats)(const Job*, Visit*, floats*) noexcept nogil
    void (*of_doubles)(const Job*, Visit*, doubles*) noexcept nogil

cdef Step NO_SHORTCUT = Step(NULL, NULL)

ctypedef struct ScalarStep:
    void (*of_floats)(const Job*, Visit*, const float*) noexcept nogil
    void (*of_doubles)(const Job*, Visit*, const double*) noexcept nogil

ctypedef struct RowOperator:
    Step measure  # (job, visit, logits), where `logits` is the tile's buffer in scratch
    ScalarStep merge  # (job, visit, model), for one row
    Step write  # (job, visit, logits)
    Step conclude  # (job, visit, values)
    Step shortcut  # (job, visit, values), or NO_SHORTCUT
    int stages
    size_t state_size
    int tiles  # how many buffers it needs in scratch, counting LOGITS and SPARE
    bint has_labels  # if not, any target has the input's shape
    bint has_id_lists  # in place of one label for each row. It reads them itself.
    bint writes_early  # measuring a segment also writes to the output: see segments.pxi

# What the tasks of a job share.
ctypedef struct RowJob:
    RowOperator op
    void* own  # for the operator's use
    Tiling tiling
    const Operand* output  # the first result of the input's shape
    int stage  # that split rows are at
    void* saved_states  # of split rows: see segments.pxi

# Scratch holds a Rows, the operator's state, room for a row's lists, and then buffers of a tile
# each. The first two are those of exchange.pxi, and change places after each row. An operator's own
# start at OWN_TILES.
cdef enum:
    LOGITS, SPARE, OWN_TILES


cdef inline void take_step(Step step, const Job* job, Visit* visit, simd* buffer) noexcept nogil:
    if simd is floats:
        step.of_floats(job, visit, buffer)
    else:
        step.of_doubles(job, visit, buffer)


cdef void no_step(const Job* job, Visit* visit, simd* buffer) noexcept nogil:
    pass


cdef inline const RowJob* row_job(const Job* job) noexcept nogil:
    return <const RowJob*>job.shared


cdef inline const Operand* output_of(const Job* job) noexcept nogil:
    return row_job(job).output


cdef inline bint has_output(const Job* job) noexcept nogil:
    return output_of(job).data != NULL


cdef inline int64_t* scratch_lists(const Job* job, const Task* task) noexcept nogil:
    """Room for one row's ids, and after them for a number for each."""
    return <int64_t*>(<char*>task.scratch + sizeof(Rows) + row_job(job).op.state_size)


cdef inline size_t lists_size(const Job* job) noexcept nogil:
    return whole_cache_lines(2 * list_length(job) * sizeof(int64_t))


cdef inline simd* scratch_tile(
    const Job* job, const Task* task, int which, const simd* model
) noexcept nogil:
    cdef simd* tiles = <simd*>(<char*>scratch_lists(job, task) + lists_size(job))
    if which <= SPARE:
        which ^= task.has_swapped_tiles
    return vectors_of(lanes_of(tiles) + which * tile_elements(&row_job(job).tiling))


cdef inline void start_batch(Visit* visit, Tile tile, const int64_t* labels) noexcept nogil:
    visit.tile, visit.labels = tile, labels
    visit.rows = <Rows*>visit.task.scratch
    visit.state = visit.rows + 1


cdef inline Visit first_visit(const Job* job, Task* task) noexcept nogil:
    cdef Visit visit
    visit.task, visit.stage, visit.traffic = task, 0, no_traffic(job)
    visit.is_split, visit.is_loaded, visit.is_first = row_job(job).tiling.segments > 1, False, True
    return visit


cdef inline void skip_rows(Visit* visit, index count, const real* model) noexcept nogil:
    visit.labels += count
    visit.rows = <Rows*>from_row(visit.rows, count, model)
    visit.state = from_row(visit.state, count, model)


cdef void read_batch(
    const Job* job, Visit* visit, Tile batch, int64_t* labels, bint is_first, const real* model
) noexcept nogil:
    """Read the weights, scales and labels of the batch's rows, and point the visit at them."""
    start_batch(visit, batch, labels)
    cdef Rows* rows = visit.rows
    if is_first:
        clear_state(visit.state, row_job(job).op.state_size, model)
    read_row_weights(job, batch.row, batch.rows, rows, is_first, model)
    if row_job(job).op.has_id_lists:
        check_id_lists(job, visit.task, &batch, scratch_lists(job, visit.task), <real*>&rows.weight)
    elif row_job(job).op.has_labels:
        read_labels(job, visit.task, batch.row, batch.rows, rows, labels, <real>NAN)
        read_label_weights(job, batch.row, batch.rows, labels, <real*>&rows.label_weight)
    elif is_first:
        fill(labels, CHUNK, <int64_t>NO_LABEL)


cdef inline Lookahead lookahead_at_target(const Job* job, const Tile* tile) noexcept nogil:
    if has(job, VECTOR):
        return lookahead_at_tile(operand_in(job, VECTOR), tile)
    if row_job(job).op.has_labels:
        return no_lookahead(job)
    return lookahead_at_tile(operand_in(job, TARGET), tile)


cdef inline bint is_masked(const Tile* tile, const real* weights) noexcept nogil:
    """Whether the tile is a single masked row, which need not be read at all."""
    return tile.rows == 1 and weights[0] == 0


cdef inline void measure_tile(const Job* job, Visit* visit, int stage, simd* logits) noexcept nogil:
    if not is_masked(&visit.tile, lanes_of(<simd*>&visit.rows.weight)):
        visit.stage = stage
        take_step(row_job(job).op.measure, job, visit, logits)
        visit.is_first = False


cdef void write_tile(const Job* job, Visit* visit, simd* logits) noexcept nogil:
    cdef Role[4] outputs = [RESULT, INPUT_GRAD, TARGET_GRAD, HESSIAN]
    cdef Role role
    if not is_masked(&visit.tile, lanes_of(<simd*>&visit.rows.weight)):
        take_step(row_job(job).op.write, job, visit, logits)
        return
    for role in outputs:
        if has(job, role):
            clear_tile(operand_in(job, role), &visit.tile)
