// Softmax and its cross-entropy. cross_entropy.pxi derives the formulas and names the terms.
//
// A team makes three passes over its row: for the peak, for the sums, and for the gradient.
// Only the first goes to device memory. The others find the row in shared memory, or in a cache.
// When rows are too few to fill the device they are split into segments, which takes three
// launches: measure each segment, merge each row's segments, and differentiate each segment.

// SOFTMAX's value is logsumexp. From ADJUSTED_IDS on, every option and the Hessian are served.
// LEARNED_PROBABILITIES has the target's gradient in place of the Hessian.
enum Goal { SOFTMAX, LOG_SOFTMAX, IDS, ADJUSTED_IDS, PROBABILITIES, LEARNED_PROBABILITIES };
enum Round { MEASURE, MERGE, DIFFERENTIATE };

// A lifted number is kept this many times too large. softmax.pxi says why.
constexpr float LIFT = 4294967296.0f;

template <class real> INLINE real lowered(real x) { return x * (1 / LIFT); }

// factor * lowered(x), in an order that underflows only if the result does.
template <class real> INLINE real times_lifted(real factor, real x) {
    return fabs(factor) > 1 ? lowered(factor) * x : factor * lowered(x);
}

// Far from the peak, a whole number can be taken off the gap exactly, before exp would underflow.
template <class real> INLINE real lifted_exp(real x) {
    constexpr real offset = 22, exp_of_minus_offset = 2.7894680928689246e-10;
    bool is_far = x < -64;
    return exp(is_far ? x + offset : x) * (is_far ? LIFT * exp_of_minus_offset : LIFT);
}

// Once it is summed, only the Hessian needs the excess lifted. Kernels without one would spill
// registers to keep it so.
template <class real, bool KeepsLift> struct RowStatistics {
    real peak, kept_excess, mass, spread;

    INLINE static RowStatistics of(real peak, real lifted_excess, real mass, real spread) {
        return {peak, KeepsLift ? lifted_excess : lowered(lifted_excess), mass, spread};
    }
    INLINE real excess() const { return KeepsLift ? lowered(kept_excess) : kept_excess; }
    INLINE real lifted_excess() const { return KeepsLift ? kept_excess : LIFT * kept_excess; }

    // Infinite logits that tie have no softmax.
    INLINE real defined_excess() const {
        return fabs(peak) == infinity() && kept_excess != 0 ? real(not_a_number()) : excess();
    }
    INLINE real log_sum_exp() const { return peak + log1p(excess()); }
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

    INLINE Statistics measure() const {
        Run<T> logits = row_of<T>(job, INPUT, row);
        bool has_label = Kind == IDS && begin <= sample.label && sample.label < end;
        real picked = has_label ? logits.template load<1>(sample.label).at[0] : real(0);
        real peak = -infinity();
        for_each_score<FIRST_READ>(job, logits, begin, end, [&](Index, auto x) {
            FOR_EACH(k, x) peak = fmax(peak, x.at[k]);
        });
        peak = across(job.team, peak, [](real a, real b) { return fmax(a, b); });
        if (has_cap()) {  // rounding may not keep the order of the logits
            peak = -infinity();
            for_each_score<REREAD>(job, logits, begin, end, [&](Index, auto x) {
                FOR_EACH(k, x) peak = fmax(peak, capped(x.at[k]));
            });
            peak = across(job.team, peak, [](real a, real b) { return fmax(a, b); });
        }

        // The peak's own 1 is counted apart, which preserves a tiny excess.
        Sum<real> lesser, mass, spread;
        real ties = 0;
        for_each_score<REREAD>(job, logits, begin, end, [&](Index j, auto x) {
            real subtotal = 0;
            FOR_EACH(k, x) {
                x.at[k] = capped(x.at[k]);
                real gap = gap_below(peak, x.at[k]);
                subtotal += gap == 0 ? real(0) : lifted_exp(-gap);
                ties += gap == 0;
            }
            lesser.add(subtotal);
            if constexpr (is_dense) {
                auto c = coefficients<decltype(x)::size>(j);
                FOR_EACH(k, x) {
                    mass.add(c.at[k]);
                    spread.add(times(c.at[k], gap_below(peak, x.at[k])));
                }
            }
        });
        real excess = sum_across(job.team, lesser.value());
        excess += LIFT * (sum_across(job.team, ties) - 1);
        if (is_dense) {
            real total_mass = sum_across(job.team, mass.value());
            return Statistics::of(peak, excess, total_mass, sum_across(job.team, spread.value()));
        }
        real weight = has_label ? sample.label_weight : real(0);
        return Statistics::of(peak, excess, weight, times(weight, gap_below(peak, picked)));
    }

    // Replace x by its gradient, and c by its curvature, each times the total.
    INLINE void differentiate_one(const Statistics& s, real pull, real& x, real& c) const {
        real e = lifted_exp(-gap_below(s.peak, capped(x)));
        real grad = (times_lifted(pull, e) - c) - c * s.excess();
        if (has_hessian()) {
            real p = e / (1 + s.excess()), others = (LIFT - e) + s.lifted_excess();
            c = times_lifted(pull, lowered(p * others));
            c += times_lifted(2 * z_loss(), lowered(p * e));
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
            real surprisal = gap_below(s.peak, capped(x.at[k])) + nan_if_nan(s.mass, log_total);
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
        real total = 1 + s.defined_excess();
        // One factor is enough for numerators of at most 1, and spares the light kernels a spill.
        real factor = scale.first == 0 ? real(0) : scale.of(Kind == IDS ? s.mass : real(1)) / total;
        Scale<real> over_total = scale.and_then(1 / total);
        real pull = s.mass + times(2 * z_loss(), s.log_sum_exp());
        real log_total = log1p(s.defined_excess());
        for_each_score<How>(job, row_of<T>(job, INPUT, row), begin, end, [&](Index j, auto x) {
            if constexpr (is_dense) {
                auto c = coefficients<decltype(x)::size>(j);
                if (has_target_grad) write_target_grad(s, scale, log_total, j, x);
                if (!has_output) return;
                FOR_EACH(k, x) {
                    differentiate_one(s, pull, x.at[k], c.at[k]);
                    x.at[k] = over_total.of(x.at[k]), c.at[k] = over_total.of(c.at[k]);
                }
                if (has_hessian()) row_of<T>(job, HESSIAN, row).store(j, c);
            } else if constexpr (Kind == LOG_SOFTMAX) {
                FOR_EACH(k, x) x.at[k] = -gap_below(s.peak, x.at[k]) - log_total;
            } else {
                int place = Bits(sample.label - j) < x.size ? int(sample.label - j) : -1;
                FOR_EACH(k, x) {
                    real e = exp(-gap_below(s.peak, x.at[k]));
                    x.at[k] = times(factor, k == place ? (e - 1) - s.excess() : e);
                }
            }
            grad.store(j, x);
        });
    }

    INLINE real loss(const Statistics& s) const {
        if (Kind < IDS) return s.log_sum_exp();
        real log_total = log1p(s.defined_excess()), normaliser = s.peak + log_total;
        real penalty = times(z_loss(), normaliser * normaliser);
        return times(sample.factor(), s.mass * log_total + s.spread + penalty);
    }
};

template <class T, Goal Kind> INLINE void whole_rows(const Job& job) {
    for_each_item<RealOf<T>>(job, [&](Index item) {
        ClassRow<T, Kind> row(job, item, 0, job.classes);
        typename ClassRow<T, Kind>::Statistics statistics = {};
        bool is_read = !row.is_masked() && (job.has_results || Kind == PROBABILITIES);
        if (is_read) statistics = row.measure();
        if (row.has_target_grad || has(job, row.output))
            row.template differentiate<REREAD>(statistics);
        return row.loss(statistics);
    });
}

template <class Statistics>
INLINE Statistics merge(const Statistics* parts, Index count, Index step) {
    typedef decltype(parts->peak) real;
    Index top = 0;
    for (Index s = 1; s < count; s++)
        if (parts[s * step].peak > parts[top * step].peak) top = s;
    real peak = parts[top * step].peak;
    Sum<real> excess, mass, spread;
    for (Index s = 0; s < count; s++) {
        Statistics part = parts[s * step];
        real gap = gap_below(peak, part.peak);
        excess.add(s == top ? part.lifted_excess() : (1 + part.excess()) * lifted_exp(-gap));
        mass.add(part.mass);
        spread.add(part.spread + times(part.mass, gap));
    }
    return Statistics::of(peak, excess.value(), mass.value(), spread.value());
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
            if (lane_in_team(job) == 0) saved[item] = statistics;
        }
        return real(0);
    });
}
