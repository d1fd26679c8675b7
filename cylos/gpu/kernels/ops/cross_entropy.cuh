// Softmax and its cross-entropy. The CPU's ops/cross_entropy.pxi derives the formulas.
//
// Each class has a *coefficient* c: its smoothed target probability times its weight. With
// coef_sum = sum(c) and gap_sum = sum(c * gap), the loss is
//
//     coef_sum * log1p(other_exps) + gap_sum + z_loss * lse^2

// SOFTMAX returns the lse as its value. The goals from ADJUSTED_IDS on are *general*: they support
// smoothing, z-loss, the soft cap and the Hessian, except that LEARNED_PROBABILITIES writes the
// target's gradient in place of the Hessian.
enum Goal { SOFTMAX, LOG_SOFTMAX, IDS, FOCAL, ADJUSTED_IDS, PROBABILITIES, LEARNED_PROBABILITIES };

template <Goal Kind> struct EntropyRow : SoftmaxRow {
    static constexpr bool has_ids = IDS <= Kind && Kind <= ADJUSTED_IDS, is_general = Kind > FOCAL;
    static constexpr bool has_target_grad = Kind == LEARNED_PROBABILITIES;
    static constexpr Role output = Kind < IDS ? RESULT : INPUT_GRAD;
    static constexpr Role second_output = has_target_grad ? TARGET_GRAD : HESSIAN;

    // The tally's own sums leave out label_coefficient().
    enum { COEF_SUM, GAP_SUM };
    typedef Tally<1, is_general ? 2 : 0> Totals;
    Totals tally;
    bool is_smoothed = is_general && is_nonzero(job, LABEL_SMOOTHING);
    double smoothing = is_general ? job.options[LABEL_SMOOTHING] : 0;
    real unsmoothed = real(1 - smoothing), z_loss = is_general ? real(job.options[Z_LOSS]) : 0;
    real uniform = is_smoothed ? real(smoothing / job.classes) : 0;

    INLINE EntropyRow(const Job& job, Index row, Index begin, Index end)
        : SoftmaxRow(job, row, begin, end, has_ids, output) {}

    INLINE bool is_read() const { return job.has_results || Kind == PROBABILITIES; }
    INLINE bool has_output() const { return has_target_grad || has(job, output); }
    INLINE bool has_hessian() const { return is_general && !has_target_grad && has(job, HESSIAN); }
    // Whether coefficients() is the same for every class.
    INLINE bool is_uniform() const { return has_ids && !(is_smoothed && has(job, WEIGHT)); }

    // Each class's coefficient. For class ids this is only what smoothing gives to every class, and
    // the label has label_coefficient() on top.
    template <int N> INLINE Strip<real, N> coefficients(Place<N> place) const {
        auto c = repeated<N>(uniform);
        if constexpr (!has_ids) {
            c = logits.target().load(place);
            validate(job, TARGET, row * job.classes + place.index(), c, repeated<N>(real(1)));
            FOR_EACH(k, c) c.at[k] = c.at[k] * unsmoothed + uniform;
        }
        return is_uniform() ? c : weighted(place, c);
    }

    template <int N> INLINE Strip<real, N> weighted(Place<N> place, Strip<real, N> c) const {
        if (!has(job, WEIGHT)) return c;
        auto by = row_of(job, WEIGHT, row).load(place);
        FOR_EACH(k, c) c.at[k] = times(c.at[k], by.at[k]);
        return c;
    }

    INLINE real label_coefficient() const {
        return has_ids ? times(unsmoothed, sample.label_weight) : 0;
    }

    INLINE void add(Totals& totals) const {
        const RowPart& part = logits.part;
        real top = totals.maxima.at[0];
        part.for_each([&](auto place, auto x) {
            x = adjustment.of(place, x).logits;
            real gap_sum = 0;
            totals.add_logits(0, x, {}, [&](int, real gap, real) { gap_sum += uniform * gap; });
            if constexpr (is_general) {
                if (!is_uniform()) {
                    auto c = coefficients(place);
                    FOR_EACH(k, x) x.at[k] = times(c.at[k], gap_below(top, x.at[k]));
                    totals.own(COEF_SUM).add(total_of(c)), gap_sum = total_of(x);
                }
                if (!has_ids || is_smoothed) totals.own(GAP_SUM).add_quickly(gap_sum);
            }
        });
        if constexpr (is_general)
            if (is_uniform() && part.team.thread == 0)
                totals.own(COEF_SUM).add(uniform * real(part.end - part.begin));
    }

    INLINE void raise(Totals& totals, Strip<Rise, 1> rises) const {
        totals.own(GAP_SUM).add(times(totals.own(COEF_SUM).rounded(), real(rises.at[0].gap)));
    }

    INLINE real own_sum(int i) {
        if constexpr (is_general) return tally.own(i).rounded();
        else return 0;
    }
    INLINE real coef_sum() { return own_sum(COEF_SUM) + label_coefficient(); }
    INLINE real lse_grad() { return coef_sum() + times(2 * z_loss, tally.softmax().lse()); }
    INLINE real label_gap() const {
        return gap_below(tally.maxima.at[0], adjustment.logit_of(sample.label, label_logit));
    }

    // The factors by which the focal loss multiplies the cross-entropy, and its gradient.
    INLINE Strip<real, 2> focal() {
        if (Kind != FOCAL) return {1, 1};
        real log_loss = label_gap() + tally.softmax().log_total();
        return focal_factors({log_loss, real(job.options[GAMMA])});
    }

    INLINE real conclude() {
        Softmax s = tally.softmax();
        if (Kind < IDS) return s.lse();
        real log_total = s.log_total(), lse = s.row_max + log_total;
        real gap_sum = own_sum(GAP_SUM) + times(label_coefficient(), label_gap());
        real log_loss = coef_sum() * log_total + gap_sum;
        return times(sample.factor(), focal().at[0] * (log_loss + times(z_loss, lse * lse)));
    }

    INLINE void write() {
        Softmax s = tally.softmax();
        Result results = result(output);
        if constexpr (Kind == LOG_SOFTMAX) {
            real log_total = s.log_total();
            return logits.for_each([&](auto place, auto x) {
                FOR_EACH(k, x) x.at[k] = -gap_below(s.row_max, x.at[k]) - log_total;
                results.store(place, x);
            });
        }
        Scale scale = row_scale(job, row, sample.factor());
        if (scale.first == 0) return clear();

        // The gradient is lse_grad * p - c. The exponentials are at most 1, so the scale's two
        // factors can be merged here. Where their product underflows, so would the results.
        real slope = Kind < IDS ? real(1) : lse_grad() * focal().at[1];
        real factor = scale.of(slope) / s.total(), offset = uniform ? scale.of(uniform) : 0;
        // A NaN logit's gap is clamped to 0, but then `factor` is already NaN.
        ClampedGaps gaps = {s.row_max, temperature};
        auto exp_at = [&](real x) {
            return adjustment.cap.exists ? exp_of_gap(x - s.row_max) : gaps.exp_of(gaps.of(x));
        };
        bool is_rough = IS_HALF || results.run.is_half();
        bool is_plain = !is_general || (is_rough && is_uniform() && !has_hessian());
        Derivatives derivatives = {*this, s, scale, lse_grad()};
        auto at_every_class = [&](auto place, auto x) {
            if (!is_plain) return derivatives.store(place, x, coefficients(place));
            auto [y, slopes] = adjustment.of(place, x, false, is_rough);
            FOR_EACH(k, x) x.at[k] = (factor * exp_at(y.at[k]) - offset) * slopes.at[k];
            results.store(place, x);
        };
        for_each_then(at_every_class, [&](Place<1> place, Strip<real, 1> x) {
            real c = coefficients(place).at[0] + label_coefficient();
            if (is_general) return derivatives.store(place, x, {c});
            real e = exp_at(adjustment.logit_of(place.first, x.at[0]));
            results.set(place.first, times(factor, (e - 1) - s.other_exps()));
        });
    }

    // All that a general goal writes, with the digits of a class whose p is near 1 or near 0.
    struct Derivatives {
        const EntropyRow& of;
        Softmax s;
        Scale scale;
        real lse_grad;
        Scale over_total = scale.and_then(1 / s.total());
        real log_total = nan_if_nan(lse_grad, s.log_total());

        template <int N>
        INLINE void store(Place<N> place, Strip<real, N> x, Strip<real, N> c) const {
            const SoftCap& cap = of.adjustment.cap;
            auto [gaps, slopes] = of.adjustment.of(place, x);
            auto e = x, grad = x;
            Run second = row_of(of.job, second_output, of.row);
            FOR_EACH(k, x) gaps.at[k] = gap_below(s.row_max, gaps.at[k]);
            if constexpr (has_target_grad) {
                // The target's gradient is (1 - smoothing) * weight * -log(p). Since p may
                // underflow, -log(p) is taken as gap + log_total.
                auto g = of.weighted(place, repeated<N>(of.unsmoothed));
                FOR_EACH(k, x) g.at[k] = scale.of(times(g.at[k], gaps.at[k] + log_total));
                second.store(place, g);
                if (!has(of.job, output)) return;
            }
            // lse_grad * p - c would cancel where p is near 1. So compute it times the total, as
            // (lse_grad * e - c) - c * other_exps, and divide when storing. The Hessian's diagonal
            // carries the same factor.
            FOR_EACH(k, x) {
                e.at[k] = upscaled_exp(-gaps.at[k]);
                grad.at[k] = times_upscaled(lse_grad, e.at[k]) - c.at[k];
                grad.at[k] -= c.at[k] * s.other_exps();
            }
            if (of.has_hessian()) {
                FOR_EACH(k, x) {
                    real h = curvature(e.at[k]), slope = slopes.at[k];
                    if (cap.exists) h = (h * slope + grad.at[k] * cap.bend(x.at[k])) * slope;
                    c.at[k] = over_total.of(h);
                }
                second.store(place, c);
            }
            FOR_EACH(k, x) grad.at[k] = over_total.of(grad.at[k] * slopes.at[k]);
            of.result(output).store(place, grad);
        }

        // The Hessian's diagonal, p * (lse_grad * (1 - p) + 2 * z_loss * p), times the total. 1 - p
        // would cancel, so it comes from the other classes' exponentials. `e` is upscaled.
        INLINE real curvature(real e) const {
            real p = e / (1 + s.other_exps()), others = (UPSCALE - e) + s.upscaled_exps;
            return times_upscaled(lse_grad, downscaled(p * others)) +
                   times_upscaled(2 * of.z_loss, downscaled(p * e));
        }
    };
};
