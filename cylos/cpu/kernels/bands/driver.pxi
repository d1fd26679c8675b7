# The driver of kernels that have a number for each class, as well as for each row.
#
# It hands the operator one band at a time: 64 rows across, or one whole row along. Either way the
# band is a list of chunks, so the operator's loops all run over chunks and then over a chunk's
# vectors, whose number the compiler knows. What belongs to a row is a chunk too, with a copy in
# each of the row's lanes, and so stays in registers. The softmax driver's loops, which serve many
# more needs, cost up to twice as much on images of few classes.

from libc.math cimport INFINITY, NAN

cdef enum:
    # In scratch, after a Rows. Class ids become one-hot targets, and the last is class_weighted's.
    BAND_LOGITS, BAND_TARGETS, BAND_CLASS_WEIGHTS, BAND_WEIGHTED, OWN_BANDS

cdef enum:
    MOST_CLASSES_ACROSS = 2048  # More would push a band out of the L2 cache.
    LEAST_CLASSES_ALONG = 192  # Fewer cost less to transpose than to sum a row at a time.
    LEAST_BANDS = 32  # of a task, over which it spreads the cost of loading what its classes have

ctypedef struct BandJob:
    Tiling tiling
    bint has_labels
    bint is_sigmoid  # This and `own` are for the operator's use.
    void* own

ctypedef struct Band:
    Task* task
    Tile tile
    index number  # within its task
    bint has_new_group  # If not, whatever was loaded for the classes of the last band still holds.
    Lookahead ahead[2]  # at the input, and at a target of its shape


cdef inline const BandJob* band_job(const Job* job) noexcept nogil:
    return <const BandJob*>job.shared


cdef inline index chunk_vectors(const simd* model) noexcept nogil:
    return vectors_for(CHUNK, lanes_of(model))


cdef inline simd* scratch_band(
    const Job* job, const Task* task, int which, const simd* model
) noexcept nogil:
    cdef simd* bands = <simd*>(<Rows*>task.scratch + 1)
    return vectors_of(lanes_of(bands) + which * tile_elements(&band_job(job).tiling))


cdef Tiling band_tiling(const Job* job) noexcept nogil:
    cdef bint across = goes_across(job, INPUT) and job.classes <= MOST_CLASSES_ACROSS
    across |= job.classes < LEAST_CLASSES_ALONG and job.groups * job.group_size >= CHUNK
    return Tiling(across, CHUNK if across else 1, 1, job.classes)


cdef inline index rows_per_band_task(const Tiling* tiling) noexcept nogil:
    return max(rows_per_task(tiling), LEAST_BANDS * tiling.rows)


cdef inline size_t bands_size(const Job* job, int bands, int chunks) noexcept nogil:
    """The bytes of scratch for that many bands, and then that many single chunks."""
    # A store that starts inside a row may read a vector past the last band.
    cdef size_t elements = bands * tile_elements(&band_job(job).tiling) + (chunks + 1) * CHUNK
    return sizeof(Rows) + elements * real_size(job)


cdef inline Lookahead fetch_band(
    const Operand* operand, const Tile* tile, real* buffer, real padding
) noexcept nogil:
    """Load a band, and return where the next one is likely to be."""
    cdef index pitch, chunk, i
    cdef const real* chunks = NULL
    cdef Lookahead ahead
    if tile.across:
        chunks = chunks_in_place(operand, tile, &pitch, buffer)
    if chunks == NULL:
        load_tile(operand, tile, buffer, padding)
        ahead = lookahead_at_tile(operand, tile)
        return Lookahead(ahead.address + tile.rows * operand.layout.strides[0], ahead.pitch)
    for chunk in range(tile.chunks):
        for i in range(vectors_for(CHUNK, buffer)):
            vectors_of(buffer + chunk * CHUNK)[i] = vectors_of(chunks + chunk * pitch)[i]
    return lookahead_at(chunks + CHUNK, pitch * sizeof(real))


cdef inline void write_one_hot(
    const Tile* tile, const int64_t* labels, const Rows* rows, simd* targets
) noexcept nogil:
    cdef const simd* of_lanes = <simd*>&rows.label_as_real
    cdef simd here = like(of_lanes[0], 0), one = like(here, 1)
    cdef index _chunk, i
    if not tile.across:
        fill(lanes_of(targets), size_of(tile), 0)
        if labels[0] >= 0:
            lanes_of(targets)[labels[0]] = 1
        return
    for _chunk in range(tile.chunks):
        for i in range(chunk_vectors(targets)):
            targets[i] = where(equal(of_lanes[i], here), one, 0)
        targets, here = targets + chunk_vectors(targets), here + 1


cdef inline void zero_masked_rows(
    const Tile* tile, const simd* weights, simd* values
) noexcept nogil:
    cdef index width = chunk_vectors(values), chunk, i
    for chunk in range(tile.chunks):
        for i in range(width):
            values[chunk * width + i] = where(equal(weights[i], 0), 0, values[chunk * width + i])


cdef inline bint masks_any_row(const simd* weights) noexcept nogil:
    cdef simd found = like(weights[0], 0)
    cdef index i
    for i in range(chunk_vectors(weights)):
        found = where(equal(weights[i], 0), like(found, 1), found)
    return any_lane(found)


cdef inline const simd* class_weighted(
    const Job* job, const Band* band, const simd* values
) noexcept nogil:
    """Return a band times the class weights. If the job has none, that costs nothing."""
    cdef const simd* class_weights = scratch_band(job, band.task, BAND_CLASS_WEIGHTS, values)
    cdef simd* products = scratch_band(job, band.task, BAND_WEIGHTED, values)
    cdef index at
    if not has(job, WEIGHT):
        return values
    for at in range(band.tile.chunks * chunk_vectors(values)):
        products[at] = simd_times(class_weights[at], values[at])
    return products


cdef inline void load_band(
    const Job* job, Band* band, const int64_t* labels, const Rows* rows, simd* weights, simd* logits
) noexcept nogil:
    cdef const Tile* tile = &band.tile
    cdef simd* targets = scratch_band(job, band.task, BAND_TARGETS, logits)
    cdef simd* class_weights = scratch_band(job, band.task, BAND_CLASS_WEIGHTS, logits)
    band.ahead[0] = fetch_band(operand_in(job, INPUT), tile, lanes_of(logits), -INFINITY)
    if band_job(job).has_labels:
        band.ahead[1] = no_lookahead(band)
        write_one_hot(tile, labels, rows, targets)
    else:
        band.ahead[1] = fetch_band(operand_in(job, TARGET), tile, lanes_of(targets), 0)
        validate_probabilities(job, band.task, tile, rows, lanes_of(targets))
    if band.has_new_group and has(job, WEIGHT):
        load_tile(operand_in(job, WEIGHT), tile, lanes_of(class_weights), 0)
    of_band(tile, lanes_of(<simd*>&rows.weight), lanes_of(weights))
    if masks_any_row(weights):
        zero_masked_rows(tile, weights, logits)
        zero_masked_rows(tile, weights, targets)


cdef inline void read_weights_and_labels(
    const Job* job, Task* task, index start, index count, int64_t* labels, const real* model
) noexcept nogil:
    """Read the weights and labels of some rows. A row with a fault gets a weight of NaN."""
    cdef Rows* rows = <Rows*>task.scratch
    cdef real* weights = <real*>&rows.weight
    cdef real* label_weights = <real*>&rows.label_weight
    read_row_weights(job, start, count, rows, start == task.start, model)
    fill(weights + count, CHUNK - count, 0)
    if band_job(job).has_labels:
        read_labels(job, task, start, count, rows, labels, <real>NAN)
        if is_bounded(job, WEIGHT):
            read_label_weights(job, start, count, labels, label_weights)
            check_signs(job, task, WEIGHT, start, count, labels, label_weights, weights)
    check_signs(job, task, SAMPLE_WEIGHT, start, count, labels, weights, weights)


cdef inline void run_bands(
    void (*visit)(const Job*, Band*, simd*, simd*) noexcept nogil,
    const Job* job,
    Task* task,
    const simd* model,
) noexcept nogil:
    """Load each of the task's bands, and call visit(job, band, weights, logits).

    `weights` is a chunk of the rows' weights, with 0 in any lane that has no row. Wherever it is 0
    the logits and the targets are too, so that no loop has to keep a masked NaN out of its sums.
    """
    cdef const Tiling* tiling = &band_job(job).tiling
    cdef Rows* batch = <Rows*>task.scratch
    cdef const Rows* rows
    cdef simd* logits = scratch_band(job, task, BAND_LOGITS, model)
    cdef bint has_one_group = task.stop <= (task.group + 1) * job.group_size
    cdef int64_t[CHUNK] labels
    cdef simd[CHUNK] weights
    cdef index start = task.start, count, r
    cdef Band band
    band.task, band.number = task, 0
    # Masks and probabilities have no labels to read, but check_signs places a fault by them.
    fill(&labels[0], CHUNK, <int64_t>NO_LABEL)
    while start < task.stop:
        count, r = min(<index>CHUNK, task.stop - start), 0
        read_weights_and_labels(job, task, start, count, labels, lanes_of(model))
        while r < count:
            rows = <Rows*>from_row(batch, r, lanes_of(model))
            band.tile = tile_at(job, tiling, start + r, start + count, 0)
            band.has_new_group = band.number == 0 or not has_one_group
            load_band(job, &band, labels + r, rows, &weights[0], logits)
            visit(job, &band, &weights[0], logits)
            band.number, r = band.number + 1, r + band.tile.rows
        start += count
