// The driver of the elementwise losses.

// Each variant serves more calls than the one before it, with more registers and instructions.
enum Variant {
    PLAIN,     // two arguments, the first's gradient, and one scale for each range
    WEIGHTED,  // also weights, any scales, the Hessian, and a third argument that has no bounds
    GENERAL,   // also those bounds, and the other gradients
};

// What a formula takes and returns, for one element. The order is that of Formula.trace.
template <class real> using Arguments = Strip<real, MAX_ARGUMENTS>;
template <class real> struct Terms {
    real loss, grads[MAX_ARGUMENTS], hessian;
};

// Read the first two arguments, with both loads in flight at once where that can be.
template <class T, int N>
INLINE void load_pair(const Job& job, Index i, Strip<RealOf<T>, N>& x, Strip<RealOf<T>, N>& y) {
    if constexpr (N > 1) {
        Run<T> first = items_at<T, N>(job, ARGUMENT_0, i);
        Run<T> second = items_at<T, N>(job, ARGUMENT_1, i);
        if (second.packs_at(0)) {
            uint4 firsts = first.pack_at(0), seconds = second.pack_at(0);
            x = unpack<T>(firsts), y = unpack<T>(seconds);
        } else {
            x = unpack<T>(first.pack_at(0)), y = second.template load<N>(0);
        }
    } else {
        x = load_items<T, N>(job, ARGUMENT_0, i), y = load_items<T, N>(job, ARGUMENT_1, i);
    }
}

template <class T, int N> INLINE Strip<RealOf<T>, N> load_weights(const Job& job, Index i) {
    auto weight = load_items<T, N>(job, WEIGHT, i);
    auto factor = load_items<T, N>(job, SAMPLE_WEIGHT, i);
    FOR_EACH(k, weight) weight.at[k] = factor.at[k] == 0 ? 0 : times(weight.at[k], factor.at[k]);
    return weight;
}

template <class real, int N> INLINE double total_of(const Strip<real, N>& strip) {
    double total = 0;
    FOR_EACH(k, strip) total += strip.at[k];
    return total;
}

template <class T, Variant Kind, class Formula>
INLINE void elementwise(const Job& job, Formula formula) {
    typedef RealOf<T> real;
    constexpr bool is_plain = Kind == PLAIN, is_general = Kind == GENERAL;
    bool sums_grad = is_general && job.summed != VALUE, has_loss = job.writes_value && !sums_grad;
    bool has_derivatives =
        has(job, GRAD_0) || sums_grad || (is_general && (has(job, GRAD_1) || has(job, GRAD_2)));
    bool is_unreduced = !job.sums && job.scale == 1 && job.divisor == 1 && !has(job, DENOMINATOR);
    bool has_own_scales = !is_plain && has_derivatives && (job.group_size == 1 || sums_grad) &&
                          !(is_uniform(job, GRAD_OUTPUT) && is_uniform(job, DENOMINATOR));
    bool divides_each = has_loss && !job.sums && !is_unreduced;
    bool takes_packs =
        has(job, ARGUMENT_0) && all_are_runs(job) && !has_own_scales && !divides_each;
    for_each_slice(job, [&](const Slice& slice) {
        Sum<double> sum;
        Scale<real> range_scale = {};
        if (has_derivatives && !has_own_scales) range_scale = grad_scale<real>(job, slice.range);
        auto visit = [&](Index i, auto x) {
            constexpr int N = decltype(x)::size;
            decltype(x) y, z, weight, loss, grad, hessian;
            load_pair<T>(job, i, x, y);
            if (!is_plain) z = load_items<T, N>(job, ARGUMENT_2, i);
            if (!is_plain) weight = load_weights<T, N>(job, i);
            Scale<real> scale = N == 1 && has_own_scales ? grad_scale<real>(job, i) : range_scale;
            FOR_EACH(k, x) {
                real w = is_plain ? real(1) : weight.at[k];
                x.at[k] = validated(job, ARGUMENT_0, i + k, x.at[k], w != 0);
                y.at[k] = validated(job, ARGUMENT_1, i + k, y.at[k], w != 0);
                if (is_plain) z.at[k] = 1;
                if (is_general) z.at[k] = validated(job, ARGUMENT_2, i + k, z.at[k], w != 0);
                Terms<real> terms = formula(job, Arguments<real>{x.at[k], y.at[k], z.at[k]});
                loss.at[k] = times(w, terms.loss);
                grad.at[k] = scale.weighed(w).of(terms.grads[0]);
                hessian.at[k] = scale.weighed(w).of(nan_if_nan(terms.grads[0], terms.hessian));
            }
            if (!is_plain && has(job, HESSIAN)) store_items<T>(job, HESSIAN, i, hessian);
            if (has(job, GRAD_0)) store_items<T>(job, GRAD_0, i, grad);
            if (has_loss && is_unreduced) store_items<T>(job, VALUE, i, loss);
            else if (N == 1 && divides_each) write_value(job, i, loss.at[0]);
            else if (has_loss) sum.add(total_of(loss));

            // Each other gradient keeps only its own part of the formula, and only if it is wanted.
#pragma unroll
            for (int other = 1; other < (is_general ? MAX_ARGUMENTS : 1); other++) {
                Role role = Role(GRAD_0 + other);
                if (!has(job, role) && job.summed != role) continue;
                FOR_EACH(k, x) {
                    Terms<real> terms = formula(job, Arguments<real>{x.at[k], y.at[k], z.at[k]});
                    grad.at[k] = scale.weighed(weight.at[k]).of(terms.grads[other]);
                }
                if (sums_grad) sum.add(total_of(grad));
                else store_items<T>(job, role, i, grad);
            }
        };
        for_each_strip(items_at<T, 1>(job, ARGUMENT_0, 0), takes_packs, slice, visit);
        return sum.value();
    });
}
