// The driver of the elementwise losses. A Plain job has no weights, `extra` or Hessian, and one
// scale for each span, so its kernel needs few registers.

// Read the input and the target, with both loads in flight at once where that can be.
template <class T, int N>
INLINE void load_pair(const Job& job, Index i, Strip<RealOf<T>, N>& x, Strip<RealOf<T>, N>& t) {
    if constexpr (N > 1) {
        Run<T> input = items_at<T, N>(job, INPUT, i), target = items_at<T, N>(job, TARGET, i);
        if (target.packs_at(0)) {
            uint4 inputs = input.pack_at(0), targets = target.pack_at(0);
            x = unpack<T>(inputs), t = unpack<T>(targets);
        } else {
            x = unpack<T>(input.pack_at(0)), t = target.template load<N>(0);
        }
    } else {
        x = load_items<T, N>(job, INPUT, i), t = load_items<T, N>(job, TARGET, i);
    }
}

template <class T, bool Plain, class Formula>
INLINE void elementwise(const Job& job, Formula formula) {
    typedef RealOf<T> real;
    bool is_unreduced = !job.sums && job.scale == 1 && job.divisor == 1 && !has(job, DENOMINATOR);
    bool has_own_scales = !Plain && job.group_size == 1 && job.wants & WANTS_GRAD &&
                          (has(job, GRAD_OUTPUT) || has(job, DENOMINATOR));
    bool divides_each = job.wants & WANTS_VALUE && !job.sums && !is_unreduced;
    bool takes_packs = has(job, INPUT) && all_are_runs(job) && !has_own_scales && !divides_each;
    for_each_share(job, [&](const Share& share) {
        Sum<double> sum;
        Scale<real> span_scale = {};
        if (job.wants & WANTS_GRAD) span_scale = grad_scale<real>(job, share.span);
        auto visit = [&](Index i, auto x) {
            constexpr int N = decltype(x)::size;
            decltype(x) t, extra, weight, loss, grad, hessian;
            load_pair<T>(job, i, x, t);
            if (!Plain) {
                extra = load_items<T, N>(job, EXTRA, i);
                weight = load_items<T, N>(job, WEIGHT, i);
                auto sample_weight = load_items<T, N>(job, SAMPLE_WEIGHT, i);
                FOR_EACH(k, x) {
                    real factor = sample_weight.at[k];
                    weight.at[k] = factor == 0 ? real(0) : times(weight.at[k], factor);
                }
            }
            FOR_EACH(k, x) {
                real w = Plain ? real(1) : weight.at[k];
                Scale<real> scale = span_scale;
                if (N == 1 && has_own_scales) scale = grad_scale<real>(job, i);
                Terms<real> terms = formula(Arguments<real>{
                    screened(job, INPUT, i + k, x.at[k], w != 0),
                    screened(job, TARGET, i + k, t.at[k], w != 0),
                    Plain ? real(1) : extra.at[k],
                    {real(job.options[0]), real(job.options[1]), real(job.options[2])},
                });
                loss.at[k] = times(w, terms.loss);
                grad.at[k] = scale.weighed(w).of(terms.grad);
                hessian.at[k] = scale.weighed(w).of(nan_if_nan(terms.grad, terms.hessian));
            }
            if (!Plain && job.wants & WANTS_HESSIAN) store_items<T>(job, HESSIAN, i, hessian);
            if (job.wants & WANTS_GRAD) store_items<T>(job, GRAD, i, grad);
            if (!(job.wants & WANTS_VALUE)) return;
            if (is_unreduced) return store_items<T>(job, VALUE, i, loss);
            if (N == 1 && divides_each) return write_value(job, i, loss.at[0]);
            double subtotal = 0;
            FOR_EACH(k, x) subtotal += loss.at[k];
            sum.add(subtotal);
        };
        for_each_strip(items_at<T, 1>(job, INPUT, 0), takes_packs, share, visit);
        return sum.value();
    });
}
