// The driver of the elementwise losses.

// What a formula takes and returns, for one element. The order is that of Formula.trace.
typedef Strip<real, ARGUMENTS> Arguments;
typedef Strip<real, OPTIONS> Options;
struct Terms {
    real loss, hessian;
    Arguments grads;
};

template <int N> INLINE Strip<real, N> load_weights(const Items<N>& items) {
    if (!has(items.job, WEIGHT)) return items.load(SAMPLE_WEIGHT);
    auto weight = items.load(WEIGHT);
    if (!has(items.job, SAMPLE_WEIGHT)) return weight;
    auto factor = items.load(SAMPLE_WEIGHT);
    FOR_EACH(k, weight) weight.at[k] = factor.at[k] == 0 ? 0 : times(weight.at[k], factor.at[k]);
    return weight;
}

template <class Formula> INLINE void elementwise(const Job& job, Formula formula) {
    // The shuffle changes nothing, but keeps the compiler from converting again inside the loop.
    Options options = {};
    FOR_EACH(i, options) if (is_nonzero(job, Option(i)))
        options.at[i] = __shfl_xor_sync(~0u, real(job.options[i]), 0);
    bool has_derivatives = job.summed != VALUE || has(job, HESSIAN);
#pragma unroll
    for (int a = 0; a < ARGUMENTS; a++) has_derivatives |= has(job, Role(GRAD_0 + a));
    bool is_unreduced = !job.sums && !job.is_scaled;
    bool has_own_scales = has_derivatives && job.has_own_scales;
    // A scale for each element generally takes a division in float64, and a loop that needs one
    // takes its elements singly, not in packs. Without a denominator, the scale is grad_output
    // itself, which needs no float64 if it fits the computing type.
    bool has_real_scales = has_own_scales && is_unreduced &&
                           (sizeof(real) == 8 || job.operands[GRAD_OUTPUT].dtype != FLOAT64);
    bool divides_each = job.writes_value && !job.sums && job.is_scaled;
    bool takes_packs = has_own_scales == has_real_scales && !divides_each;
    for_each_slice(job, [&](const Job& job, const Slice& slice) {
        LongSum sum;
        for_each_strip(job, slice, ARGUMENT_0, takes_packs, [&](auto items) {
            constexpr int N = decltype(items)::size;
            Strip<Strip<real, N>, ARGUMENTS> given;
            FOR_EACH(a, given) given.at[a] = items.load(Role(ARGUMENT_0 + a));
            auto weight = load_weights(items);
            auto scales = repeated<N>(job.range_scale);
            if (has_real_scales) {
                auto incoming = items.load(GRAD_OUTPUT);
                FOR_EACH(k, weight) scales.at[k] = scale_for(incoming.at[k], real(1));
            } else if (N == 1 && has_own_scales) {
                scales.at[0] = grad_scale(job, items.first);
            }
            if (has(job, WEIGHT) || has(job, SAMPLE_WEIGHT))
                FOR_EACH(k, weight) scales.at[k] = scales.at[k].weighted(weight.at[k]);
            FOR_EACH(a, given)
                validate(job, Role(ARGUMENT_0 + a), items.first, given.at[a], weight);

            Strip<real, N> loss, grads[ARGUMENTS], hessian;
            FOR_EACH(k, weight) {
                Arguments arguments;
                FOR_EACH(a, given) arguments.at[a] = given.at[a].at[k];
                Terms terms = formula(options, arguments);
                loss.at[k] = times(weight.at[k], terms.loss);
                FOR_EACH(a, terms.grads) grads[a].at[k] = scales.at[k].of(terms.grads.at[a]);
                hessian.at[k] = scales.at[k].of(nan_if_nan(terms.grads.at[0], terms.hessian));
            }
            if (has(job, VECTOR)) {
                auto vector = items.load(VECTOR);
                FOR_EACH(k, vector) hessian.at[k] = times(hessian.at[k], vector.at[k]);
            }
            if (has(job, HESSIAN)) items.store(HESSIAN, hessian);
#pragma unroll
            for (int a = 0; a < ARGUMENTS; a++) {
                if (has(job, Role(GRAD_0 + a))) items.store(Role(GRAD_0 + a), grads[a]);
                if (job.summed == GRAD_0 + a) loss = grads[a];
            }
            if (!job.writes_value) return;
            if (job.sums) sum.add_all(loss);
            else if (is_unreduced) items.store(VALUE, loss);
            else if (N == 1) write_value(job, items.first, loss.at[0]);
        });
        return sum.value();
    });
}
