// Softmax and its cross-entropy. cross_entropy.pxi derives the formulas and names the terms.
//
// A row's threads make three passes over it: for the peak, for the sums, and for the gradient.
// Only the first goes to device memory. The others find the row in shared memory, or in a cache.
// When rows are too few to fill the device they are split into segments, which takes three
// launches: measure each segment, merge each row's segments, and differentiate each segment.

// SOFTMAX's value is logsumexp. From ADJUSTED_IDS on, every option and the Hessian are served.
// LEARNED_PROBABILITIES has the target's gradient in place of the Hessian.
enum Goal { SOFTMAX, LOG_SOFTMAX, IDS, ADJUSTED_IDS, PROBABILITIES, LEARNED_PROBABILITIES };
enum Round { MEASURE, MERGE, DIFFERENTIATE };

// An upscaled number is kept this many times too large. softmax.pxi says why.
constexpr float UPSCALE = 4294967296.0f;

template <class real> INLINE real downscaled(real x) { return x * (1 / UPSCALE); }

// factor * downscaled(x), in an order that underflows only if the result does.
template <class real> INLINE real times_upscaled(real factor, real x) {
    return fabs(factor) > 1 ? downscaled(factor) * x : factor * downscaled(x);
}

// Far from the peak, a whole number can be taken off the gap exactly, before exp would underflow.
template <class real> INLINE real upscaled_exp(real x) {
    constexpr real offset = 22, exp_of_minus_offset = 2.7894680928689246e-10;
    bool is_far = x < -64;
    return exp(is_far ? x + offset : x) * (is_far ? UPSCALE * exp_of_minus_offset : UPSCALE);
}

// Once they are summed, only the Hessian needs the other exponentials upscaled. Kernels without one
// would spill registers to keep them so.
template <class real, bool StaysUpscaled> struct RowStatistics {
    real peak, kept_exps, coef_sum, gap_sum;

    INLINE static RowStatistics of(real peak, real upscaled_exps, real coef_sum, real gap_sum) {
        return {peak, StaysUpscaled ? upscaled_exps : downscaled(upscaled_exps), coef_sum, gap_sum};
    }
    INLINE real other_exps() const { return StaysUpscaled ? downscaled(kept_exps) : kept_exps; }
    INLINE real upscaled_exps() const { return StaysUpscaled ? kept_exps : UPSCALE * kept_exps; }

    // Infinite logits that tie have no softmax.
    INLINE real defined_other_exps() const {
        return fabs(peak) == infinity() && kept_exps != 0 ? real(not_a_number()) : other_exps();
    }
    INLINE real log_sum_exp() const { return peak + log1p(other_exps()); }
};

template <class T, Goal Kind> struct ClassRow {
    typedef RealOf<T> real;
    static constexpr bool has_ids = Kind == IDS || Kind == ADJUSTED_IDS, is_dense = Kind > IDS;
    static constexpr bool has_target_grad = Kind == LEARNED_PROBABILITIES;
    static constexpr Role output = Kind < IDS ? RESULT : INPUT_GRAD;
    typedef RowStatistics<real, is_dense> Statistics;
    const Job& job;
    Index row, begin, end;
    Sample<real> sample;

    INLINE ClassRow(const Job& job, Index row, Index begin, Index end)
        : job(job), row(row), begin(begin), end(end),
          sample(weighed_sample_at<real>(job, row, has_ids)) {}

    INLINE bool is_masked() const { return sample.weight == 0; }

    INLINE bool has_hessian() const { return is_dense && !has_target_grad && has(job, HESSIAN); }
    INLINE real z_loss() const { return is_dense ? real(job.options[Z_LOSS]) : real(0); }
    INLINE bool has_cap() const { return is_dense && job.options[SOFTCAP] != 0; }
    INLINE real softcap() const { return nearest_normal(real(job.options[SOFTCAP])); }

    INLINE real capped(real x) const {
        if (!has_cap()) return x;
        real ratio = x / softcap();  // which may underflow where tanh would change no digit
        return fabs(ratio) < real(1e-9) ? x : softcap() * tanh(ratio);
    }

    // Each class's smoothed target probability times its weight.
    template <int N> INLINE Strip<real, N> coefficients(Index j) const {
        double smoothing = job.options[LABEL_SMOOTHING];
        real kept = real(1 - smoothing), shared = real(smoothing / job.classes);
        Strip<real, N> c;
        if (!has_ids) c = row_of<T>(job, TARGET, row).template load<N>(j);
        FOR_EACH(k, c) {
            real q = has_ids ? real(j + k == sample.label)
                             : validated(job, TARGET, row * job.classes + j + k, c.at[k], true);
            c.at[k] = q * kept + shared;
        }
        return weighed(j, c);
    }

    template <int N> INLINE Strip<real, N> weighed(Index j, Strip<real, N> c) const {
        if (has(job, WEIGHT)) {
            auto weights = row_of<T>(job, WEIGHT, row).template load<N>(j);
            FOR_EACH(k, c) c.at[k] = times(c.at[k], weights.at[k]);
        }
        return c;
    }

    INLINE double sum_over_row(double x) const { return all_reduce_sum(job.threads_per_item, x); }
    INLINE real max_over_row(real x) const {
        return all_reduce(job.threads_per_item, x, [](real a, real b) { return fmax(a, b); });
    }

    INLINE Statistics measure() const {
        Run<T> logits = row_of<T>(job, INPUT, row);
        bool has_label = Kind == IDS && begin <= sample.label && sample.label < end;
        real picked = has_label ? logits.template load<1>(sample.label).at[0] : real(0);
        real peak = -infinity();
        for_each_score<FIRST_READ>(job, logits, begin, end, [&](Index, auto x) {
            FOR_EACH(k, x) peak = fmax(peak, x.at[k]);
        });
        peak = max_over_row(peak);
        if (has_cap()) {  // rounding may not keep the order of the logits
            peak = -infinity();
            for_each_score<REREAD>(job, logits, begin, end, [&](Index, auto x) {
                FOR_EACH(k, x) peak = fmax(peak, capped(x.at[k]));
            });
            peak = max_over_row(peak);
        }

        // The peak's own 1 is counted apart, so that tiny others keep their digits.
        Sum<real> lesser, coef_sum, gap_sum;
        real ties = 0;
        for_each_score<REREAD>(job, logits, begin, end, [&](Index j, auto x) {
            real subtotal = 0;
            FOR_EACH(k, x) {
                x.at[k] = capped(x.at[k]);
                real gap = gap_below(peak, x.at[k]);
                subtotal += gap == 0 ? real(0) : upscaled_exp(-gap);
                ties += gap == 0;
            }
            lesser.add(subtotal);
            if constexpr (is_dense) {
                auto c = coefficients<decltype(x)::size>(j);
                FOR_EACH(k, x) {
                    coef_sum.add(c.at[k]);
                    gap_sum.add(times(c.at[k], gap_below(peak, x.at[k])));
                }
            }
        });
        real other_exps = sum_over_row(lesser.value());
        other_exps += UPSCALE * (sum_over_row(ties) - 1);
        if (is_dense) {
            real total_coef_sum = sum_over_row(coef_sum.value());
            return Statistics::of(peak, other_exps, total_coef_sum, sum_over_row(gap_sum.value()));
        }
        real weight = has_label ? sample.label_weight : real(0);
        return Statistics::of(peak, other_exps, weight, times(weight, gap_below(peak, picked)));
    }

    // Replace x by its gradient, and c by its curvature, each times the total.
    INLINE void differentiate_one(const Statistics& s, real lse_grad, real& x, real& c) const {
        real e = upscaled_exp(-gap_below(s.peak, capped(x)));
        real grad = (times_upscaled(lse_grad, e) - c) - c * s.other_exps();
        if (has_hessian()) {
            real p = e / (1 + s.other_exps()), others = (UPSCALE - e) + s.upscaled_exps();
            c = times_upscaled(lse_grad, downscaled(p * others));
            c += times_upscaled(2 * z_loss(), downscaled(p * e));
        }
        if (has_cap()) {
            real slope = sech_squared(x / softcap()), bend = -2 * tanh(x / softcap()) / softcap();
            c = (c * slope + grad * bend) * slope, grad *= slope;
        }
        x = grad;
    }

    // target_grad.pxi has the formula.
    template <int N>
    INLINE void write_target_grad(const Statistics& s, Scale<real> scale, real log_total, Index j,
                                  Strip<real, N> x) const {
        Strip<real, N> rates;
        FOR_EACH(k, x) rates.at[k] = real(1 - job.options[LABEL_SMOOTHING]);
        rates = weighed(j, rates);
        FOR_EACH(k, x) {
            real surprisal = gap_below(s.peak, capped(x.at[k])) + nan_if_nan(s.coef_sum, log_total);
            x.at[k] = scale.of(times(rates.at[k], surprisal));
        }
        row_of<T>(job, TARGET_GRAD, row).store(j, x);
    }

    template <Reading How> INLINE void differentiate(const Statistics& s) const {
        bool has_output = !has_target_grad || has(job, output);
        if (is_masked()) {
            if (has_hessian()) clear<T>(job, HESSIAN, row, begin, end);
            if (has_target_grad) clear<T>(job, TARGET_GRAD, row, begin, end);
            if (has_output) clear<T>(job, output, row, begin, end);
            return;
        }
        Run<T> grad = row_of<T>(job, output, row);
        Scale<real> scale = row_scale(job, row, sample.factor());
        real total = 1 + s.defined_other_exps();
        // One factor is enough for numerators of at most 1, and spares the light kernels a spill.
        real factor =
            scale.first == 0 ? real(0) : scale.of(Kind == IDS ? s.coef_sum : real(1)) / total;
        Scale<real> over_total = scale.and_then(1 / total);
        real lse_grad = s.coef_sum + times(2 * z_loss(), s.log_sum_exp());
        real log_total = log1p(s.defined_other_exps());
        for_each_score<How>(job, row_of<T>(job, INPUT, row), begin, end, [&](Index j, auto x) {
            if constexpr (is_dense) {
                auto c = coefficients<decltype(x)::size>(j);
                if (has_target_grad) write_target_grad(s, scale, log_total, j, x);
                if (!has_output) return;
                FOR_EACH(k, x) {
                    differentiate_one(s, lse_grad, x.at[k], c.at[k]);
                    x.at[k] = over_total.of(x.at[k]), c.at[k] = over_total.of(c.at[k]);
                }
                if (has_hessian()) row_of<T>(job, HESSIAN, row).store(j, c);
            } else if constexpr (Kind == LOG_SOFTMAX) {
                FOR_EACH(k, x) x.at[k] = -gap_below(s.peak, x.at[k]) - log_total;
            } else {
                int place = Bits(sample.label - j) < x.size ? int(sample.label - j) : -1;
                FOR_EACH(k, x) {
                    real e = exp(-gap_below(s.peak, x.at[k]));
                    x.at[k] = times(factor, k == place ? (e - 1) - s.other_exps() : e);
                }
            }
            grad.store(j, x);
        });
    }

    INLINE real loss(const Statistics& s) const {
        if (Kind < IDS) return s.log_sum_exp();
        real log_total = log1p(s.defined_other_exps()), normaliser = s.peak + log_total;
        real penalty = times(z_loss(), normaliser * normaliser);
        return times(sample.factor(), s.coef_sum * log_total + s.gap_sum + penalty);
    }
};

template <class T, Goal Kind> INLINE void whole_rows(const Job& job) {
    for_each_item<RealOf<T>>(job, [&](Index item) {
        ClassRow<T, Kind> row(job, item, 0, job.classes);
        typename ClassRow<T, Kind>::Statistics statistics = {};
        bool is_read = !row.is_masked() && (job.has_results || Kind == PROBABILITIES);
        if (is_read) statistics = row.measure();
        RealOf<T> loss = row.loss(statistics);  // now, so that the last pass has more registers
        if (row.has_target_grad || has(job, row.output))
            row.template differentiate<REREAD>(statistics);
        return loss;
    });
}

template <class Statistics>
INLINE Statistics merge(const Statistics* parts, Index count, Index step) {
    typedef decltype(parts->peak) real;
    Index top = 0;
    for (Index s = 1; s < count; s++)
        if (parts[s * step].peak > parts[top * step].peak) top = s;
    real peak = parts[top * step].peak;
    Sum<real> other_exps, coef_sum, gap_sum;
    for (Index s = 0; s < count; s++) {
        Statistics part = parts[s * step];
        real gap = gap_below(peak, part.peak);
        other_exps.add(s == top ? part.upscaled_exps()
                                : (1 + part.other_exps()) * upscaled_exp(-gap));
        coef_sum.add(part.coef_sum);
        gap_sum.add(part.gap_sum + times(part.coef_sum, gap));
    }
    return Statistics::of(peak, other_exps.value(), coef_sum.value(), gap_sum.value());
}

// An item is a row when merging. Otherwise it is a segment of one, with rows varying fastest.
template <class T, Goal Kind> INLINE void split_rows(const Job& job) {
    typedef RealOf<T> real;
    typedef typename ClassRow<T, Kind>::Statistics Statistics;
    Statistics* saved = (Statistics*)job.scratch;
    Index rows = job.groups * job.group_size;
    for_each_item<real>(job, [&](Index item) {
        Index segment = quotient(item, rows), begin = segment * job.segment_size;
        ClassRow<T, Kind> row(job, item - segment * rows, begin,
                              min(begin + job.segment_size, job.classes));
        if (job.round == MERGE)
            return row.loss(saved[item] = merge(saved + item, job.segments, rows));
        if (job.round == DIFFERENTIATE) {
            row.template differentiate<FIRST_READ>(saved[row.row]);
        } else {
            Statistics statistics = row.is_masked() ? Statistics{} : row.measure();
            if (thread_in_item(job) == 0) saved[item] = statistics;
        }
        return real(0);
    });
}
