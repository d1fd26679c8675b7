# Divergences between a student's softmax and a teacher's. _ops/distillation.py has the formulas.
#
# Of the two distributions, the *minor* is the one with the smaller share of their mixture, and the
# other is the *major*. From a class's two probabilities and their log-ratio, the formulas give its
# part of the loss, a *gradient term* g for each distribution, and the excess, minor - major. Then
#
#     loss = sum(parts), less a correction for sum(excess), which only rounding keeps from 0
#     grad = (g - p * sum(g)) / temperature, by the logits of either distribution
#
# The first stage, exponentiate_both, measures the two softmaxes. The second, find_class_terms,
# needs their totals, and finds those sums. write_divergence then stores the gradients, and
# conclude_divergence finds the losses.

from libc.math cimport NAN, log

# What the formulas give for each class, in their order.
cdef enum:
    DIVERGENCE, MINOR_GRAD_TERM, MAJOR_GRAD_TERM, EXCESS, CLASS_TERMS

# The arguments of jsd_terms. The other formulas take the first few.
cdef enum:
    MINOR, MAJOR, LOG_RATIO, SHARE, LOG_SHARE, CLASS_KL, CLASS_EXCESS, LOG_MIXTURE, CLASS_ARGUMENTS

ctypedef struct DivergenceState:
    Softmax student, teacher
    Column sums[CLASS_TERMS]  # of each term, over the classes

# Both tiles of logits are overwritten by their exponentials, and then by their gradients.
cdef enum:
    TEACHER_LOGITS = OWN_TILES
    LOG_RATIOS
    STUDENT_GRAD_TERMS = LOG_RATIOS  # each overwrites the log-ratio that it was found from
    TEACHER_GRAD_TERMS = LOG_RATIOS + 1


cdef inline DivergenceState* divergence_state(const Visit* visit) noexcept nogil:
    return <DivergenceState*>visit.state


cdef inline bint teacher_is_minor(const Job* job) noexcept nogil:
    return job.options[BETA] <= 0.5


cdef inline double minor_share(const Job* job) noexcept nogil:
    return min(job.options[BETA], 1 - job.options[BETA])


cdef inline simd* tile_of(
    const Job* job, const Visit* visit, bint of_teacher, const simd* model
) noexcept nogil:
    return scratch_tile(job, visit.task, TEACHER_LOGITS if of_teacher else LOGITS, model)


cdef inline const Softmax* softmax_of(const Visit* visit, bint of_teacher) noexcept nogil:
    return &divergence_state(visit).teacher if of_teacher else &divergence_state(visit).student


# The first stage.


cdef void find_log_ratios(
    const Job* job, const Visit* visit, const simd* student, const simd* teacher
) noexcept nogil:
    """Find log(minor e / major e) for each class.

    Subtracting each logit's max first would round, and lose the difference between two close
    distributions. So the logits are subtracted from each other, which is then exact, and the
    difference of the maxima comes after. Only where the maxima lie far apart do they go first.
    """
    cdef const Tile* tile = &visit.tile
    cdef simd* ratios = scratch_tile(job, visit.task, LOG_RATIOS, student)
    cdef Strips strips = strips_of(tile, student)
    cdef simd inv_temp = inverse_temperature(job, student[0]), of_student, of_teacher, offset, apart
    cdef simd factor = inv_temp if teacher_is_minor(job) else -inv_temp
    cdef index strip, k, at
    for strip in range(strips.count):
        of_student = shift_of_strip(tile, softmax_of(visit, False), strip, student)
        of_teacher = shift_of_strip(tile, softmax_of(visit, True), strip, teacher)
        apart = simd_magnitude(of_teacher - of_student) * inv_temp
        offset = where(greater(apart, 1), 0, of_teacher - of_student)
        of_student = where(greater(apart, 1), of_student, 0)
        of_teacher = where(greater(apart, 1), of_teacher, 0)
        for k in range(strips.length):
            at = strip * strips.pitch + k * strips.stride
            ratios[at] = ((teacher[at] - of_teacher) - (student[at] - of_student)) - offset
            ratios[at] *= factor


cdef void exponentiate_tempered(
    const Job* job, const Tile* tile, simd* x, const Softmax* softmax, Traffic* traffic, simd* sums
) noexcept nogil:
    cdef simd inv_temp = inverse_temperature(job, x[0])
    cdef int flags = STORES + COUNTS_TIES + TEMPERS
    walk_exponentials(tile, x, softmax, inv_temp, traffic, flags, sums, <simd*>NULL)


cdef void exponentiate_both(const Job* job, Visit* visit, simd* student, bint again) noexcept nogil:
    """Put both tiles' exponentials in scratch, and their log-ratios, and measure both softmaxes.

    When a segment is read `again`, the state has the whole rows' statistics, and keeps them.
    """
    cdef const Tile* tile = &visit.tile
    cdef DivergenceState* state = divergence_state(visit)
    cdef simd* teacher = tile_of(job, visit, True, student)
    cdef simd[CHUNK] discarded
    cdef simd* student_max = &discarded[0] if again else <simd*>&state.student.row_max
    cdef simd* teacher_max = &discarded[0] if again else <simd*>&state.teacher.row_max
    cdef simd* student_sums = &discarded[0] if again else <simd*>&state.student.other_exps
    cdef simd* teacher_sums = &discarded[0] if again else <simd*>&state.teacher.other_exps
    cdef Lookahead at_teacher = visit.traffic.ahead[2]
    cdef Traffic idle = no_traffic(state)
    read_logits(job, visit, student, student_max)
    read_logits_of(job, visit, TARGET, teacher, teacher_max)
    shift_infinite_rows(tile, &state.student, student)
    shift_infinite_rows(tile, &state.teacher, teacher)
    find_log_ratios(job, visit, student, teacher)
    visit.traffic.ahead[2] = idle.ahead[2]  # the second stage has more time to prefetch the teacher
    exponentiate_tempered(job, tile, student, &state.student, &visit.traffic, student_sums)
    exponentiate_tempered(job, tile, teacher, &state.teacher, &idle, teacher_sums)
    visit.traffic.ahead[2] = at_teacher


# The second stage.


cdef inline simd probability_factor(simd other_exps) noexcept nogil:
    """What turns an upscaled exponential into a probability."""
    return simd_downscaled(like(other_exps, 1) / (1 + other_exps))


cdef inline simd log_ratio_of_totals(simd above, simd below) noexcept nogil:
    """log((1 + above) / (1 + below)). Two logs would cancel if the totals were close."""
    cdef simd size = log1p_finite(simd_magnitude(above - below) / (1 + simd_at_most(above, below)))
    return where(less(above, below), -size, size)


cdef inline void sum_class_terms(
    const Job* job, const Visit* visit, Column* sums, bint is_mixed, const simd* model
) noexcept nogil:
    """Keep the gradient terms in scratch. Store each term's sum, unless `sums` is NULL."""
    cdef const Tile* tile = &visit.tile
    cdef Strips strips = strips_of(tile, model)
    cdef bint is_forward = teacher_is_minor(job), keeps_both = has(job, TARGET_GRAD)
    cdef const simd* ratios = scratch_tile(job, visit.task, LOG_RATIOS, model)
    cdef simd* student_terms = scratch_tile(job, visit.task, STUDENT_GRAD_TERMS, model)
    cdef simd* teacher_terms = scratch_tile(job, visit.task, TEACHER_GRAD_TERMS, model)
    cdef const simd* minors = tile_of(job, visit, is_forward, model)
    cdef const simd* majors = tile_of(job, visit, not is_forward, model)
    cdef simd[CHUNK] minor_others, major_others
    cdef simd[PLAIN_ADDS][CLASS_ARGUMENTS] given
    cdef simd[CLASS_TERMS] terms, recent, total, carry
    cdef simd zero = like(ratios[0], 0), per_minor, per_major, of_totals
    cdef simd share = nearest_normal(zero, minor_share(job))
    cdef simd log_share = like(zero, log(first_lane(share)))
    cdef Lookahead ahead
    cdef index strip, left, count, at, i, k
    for i in range(row_vectors(tile, model)):
        minor_others[i] = other_exps_of(softmax_of(visit, is_forward), i, model)
        major_others[i] = other_exps_of(softmax_of(visit, not is_forward), i, model)
    if is_mixed:
        for k in range(PLAIN_ADDS):
            given[k][SHARE] = share
            given[k][LOG_SHARE] = log_share
    for strip in range(strips.count):
        per_minor = of_strip(tile, &minor_others[0], strip)
        per_major = of_strip(tile, &major_others[0], strip)
        of_totals = log_ratio_of_totals(per_minor, per_major)
        per_minor, per_major = probability_factor(per_minor), probability_factor(per_major)
        at, left = strip * strips.pitch, strips.length
        ahead = from_vector(visit.traffic.ahead[2], at, strips.stride, lanes_of(model))
        for i in range(CLASS_TERMS):
            total[i] = carry[i] = zero
        while left > 0:
            for i in range(CLASS_TERMS):
                recent[i] = zero
            # In one loop, a vector's chain of operations would be too long for the processor to
            # overlap with the next one's. So a few vectors go through three short loops.
            count = min(left, <index>PLAIN_ADDS)
            for k in range(count):
                request_distant(&ahead, VECTOR_BYTES)
                given[k][MINOR] = minors[at + k * strips.stride] * per_minor
                given[k][MAJOR] = majors[at + k * strips.stride] * per_major
                given[k][LOG_RATIO] = ratios[at + k * strips.stride] - of_totals
                if is_mixed:
                    mixture_terms(&given[k][0], &given[k][CLASS_KL])
            if is_mixed:
                for k in range(count):  # mixture_terms gives the last of its results before the log
                    given[k][LOG_MIXTURE] = log1p_finite(given[k][LOG_MIXTURE])
            for k in range(count):
                if is_mixed:
                    jsd_terms(&given[k][0], &terms[0])
                else:
                    kl_terms(&given[k][0], &terms[0])
                for i in range(CLASS_TERMS):
                    recent[i] += terms[i]
                student_terms[at] = terms[MAJOR_GRAD_TERM] if is_forward else terms[MINOR_GRAD_TERM]
                if keeps_both:
                    teacher_terms[at] = (
                        terms[MINOR_GRAD_TERM] if is_forward else terms[MAJOR_GRAD_TERM]
                    )
                at += strips.stride
            for i in range(CLASS_TERMS):
                simd_add_compensated(&total[i], &carry[i], recent[i])
            left -= PLAIN_ADDS
        if sums != NULL:
            for i in range(CLASS_TERMS):
                store_sums(tile, <simd*>&sums[i], strip, simd_settle(total[i], carry[i]))


cdef void find_class_terms(
    const Job* job, Visit* visit, simd* student, Column* sums
) noexcept nogil:
    if visit.is_split:
        exponentiate_both(job, visit, student, True)
    if minor_share(job) == 0:
        sum_class_terms(job, visit, sums, False, student)
    else:
        sum_class_terms(job, visit, sums, True, student)


# The steps.


cdef void measure_divergence(const Job* job, Visit* visit, simd* student) noexcept nogil:
    if visit.stage == 0:
        exponentiate_both(job, visit, student, False)
    else:
        find_class_terms(job, visit, student, divergence_state(visit).sums)


cdef void merge_divergence(const Job* job, Visit* visit, const real* model) noexcept nogil:
    cdef DivergenceState* state = divergence_state(visit)
    cdef real inv_temp = first_lane(inverse_temperature(job, splat(<real>0)))
    cdef index i
    if visit.stage == 0:
        merge_softmax(job, visit, &state.student, inv_temp)
        merge_softmax(job, visit, &state.teacher, inv_temp)
    else:
        for i in range(CLASS_TERMS):
            add_segments(job, visit, <real*>&state.sums[i])


cdef void find_logit_grads(
    const Job* job, const Visit* visit, bint of_teacher, simd* exps
) noexcept nogil:
    """Overwrite one distribution's exponentials with g - p * sum(g), and find the grad_factor."""
    cdef const Tile* tile = &visit.tile
    cdef Strips strips = strips_of(tile, exps)
    cdef int which_tile = TEACHER_GRAD_TERMS if of_teacher else STUDENT_GRAD_TERMS
    cdef int which_sum = MINOR_GRAD_TERM if of_teacher == teacher_is_minor(job) else MAJOR_GRAD_TERM
    cdef const simd* terms = scratch_tile(job, visit.task, which_tile, exps)
    cdef const simd* sums = <simd*>&divergence_state(visit).sums[which_sum]
    cdef simd[CHUNK] exp_factors
    cdef simd inv_temp = inverse_temperature(job, exps[0]), exp_factor
    cdef index strip, k, at
    for k in range(row_vectors(tile, exps)):
        # An infinite divergence has no gradient by its first distribution.
        exp_factors[k] = unless_infinite(sums[k], sums[k], like(sums[k], NAN))
        exp_factors[k] /= 1 + other_exps_of(softmax_of(visit, of_teacher), k, exps)
        (<simd*>&visit.rows.grad_factor)[k] = weighted_scale(visit.rows, k, exps) * inv_temp
    for strip in range(strips.count):
        exp_factor = of_strip(tile, &exp_factors[0], strip)
        for k in range(strips.length):
            at = strip * strips.pitch + k * strips.stride
            exps[at] = terms[at] - simd_downscaled(exps[at]) * exp_factor


cdef void write_divergence(const Job* job, Visit* visit, simd* student) noexcept nogil:
    cdef simd* teacher = tile_of(job, visit, True, student)
    if visit.is_split:
        find_class_terms(job, visit, student, <Column*>NULL)
    if has(job, INPUT_GRAD):
        find_logit_grads(job, visit, False, student)
        store_input_grad(job, visit, student)
    if has(job, TARGET_GRAD):
        find_logit_grads(job, visit, True, teacher)
        apply_chain_rule(job, visit, TARGET, teacher)
        store_derivatives(operand_in(job, TARGET_GRAD), &visit.tile, lanes_of(teacher), visit.rows)


cdef void conclude_divergence(const Job* job, Visit* visit, simd* losses) noexcept nogil:
    cdef const Column* sums = divergence_state(visit).sums
    cdef double share = minor_share(job)
    cdef double half_curvature = share * (1 - share) / 2 if share != 0 else 0.5
    cdef simd excess, loss
    cdef index k
    for k in range(row_vectors(&visit.tile, losses)):
        excess = (<simd*>&sums[EXCESS])[k]
        loss = (<simd*>&sums[DIVERGENCE])[k] - like(excess, half_curvature) * excess * excess
        losses[k] = weighted(visit.rows, k, simd_at_least(loss, like(loss, 0)))


cdef int run_distillation(Job* job) except -1 nogil:
    cdef RowOperator op = RowOperator(
        measure=Step(measure_divergence[floats], measure_divergence[doubles]),
        merge=ScalarStep(merge_divergence[float], merge_divergence[double]),
        write=Step(write_divergence[floats], write_divergence[doubles]),
        conclude=Step(conclude_divergence[floats], conclude_divergence[doubles]),
        shortcut=NO_SHORTCUT,
        stages=2,
        state_size=sizeof(DivergenceState),
        tiles=TEACHER_GRAD_TERMS + has(job, TARGET_GRAD),
        has_labels=False,
        has_id_lists=False,
        writes_early=False,
    )
    return run_over_softmax(job, op)
