// A token's statistics and their backward pass. Here a gap is also divided by the temperature.
// The CPU's ops/token_statistics.pxi derives the formulas.

template <bool HasArgmax> struct TokenRow : SoftmaxRow {
    // Its own sum is that of exp(-gap) * gap, upscaled.
    typedef Tally<1, 1, HasArgmax> Totals;
    Totals tally;

    INLINE TokenRow(const Job& job, Index row, Index begin, Index end)
        : SoftmaxRow(job, row, begin, end, true) {}

    INLINE void add(Totals& totals) const {
        real top = totals.maxima.at[0];
        logits.part.for_each([&](auto place, auto x) {
            real ties = totals.ties(0), sum = 0;
            totals.add_logits(0, x, temperature, [&](int, real gap, real e) {
                sum += e * at_most_finite(gap);
            });
            totals.own(0).add_quickly(sum * temperature.rest);
            // Only a pack that adds a tie or a NaN is searched for it.
            if (HasArgmax && (totals.ties(0) != ties || isnan(sum))) FOR_EACH(k, x) {
                Index j = place.index() + k - (isnan(x.at[k]) ? Totals::NONE : 0);
                if (!(x.at[k] < top)) totals.argmax = min(totals.argmax, j);
            }
        });
    }

    // Measured from the higher max, each gap is larger by the rise.
    INLINE void raise(Totals& totals, Strip<Rise, 1> rises) const {
        totals.own(0) = rises.at[0].shifted(totals.own(0), rises.at[0].gap);
    }

    INLINE real mean_gap() { return downscaled(tally.own(0).rounded()) / tally.softmax().total(); }

    INLINE real conclude() {
        if (!HasArgmax) return 0;
        auto store = [&](Role role, real x) {
            *(real*)address_of(job, role, row) = times(sample.factor(), x);
        };
        Softmax s = tally.softmax();
        store(LOG_PROB, -gap_below(s.row_max, label_logit) * inverse_t - s.log_total());
        store(ENTROPY, mean_gap() + s.log_total());
        store(LSE, s.lse(inverse_t));
        Index argmax = is_masked() ? -1 : tally.argmax & (Totals::NONE - 1);
        *(Index*)address_of(job, ARGMAX, row) = argmax;
        return 0;
    }

    INLINE real incoming(Role role) const {
        return has(job, role) ? item_of<real>(job, role, row) : real(0);
    }

    INLINE void write() {
        real of_log_prob = incoming(GRAD_LOG_PROB), of_entropy = incoming(GRAD_ENTROPY);
        real of_lse = incoming(GRAD_LOGSUMEXP);
        bool has_none = !sample.is_bad && of_log_prob == 0 && of_entropy == 0 && of_lse == 0;
        if (has_none) return clear();
        Softmax s = tally.softmax();
        Run grads = result(INPUT_GRAD);
        real factor = sample.factor() * inverse_t / s.total(), mean = mean_gap();
        // A class's gradient is exp(-gap) times a line in its gap.
        ClampedGaps gaps = {s.row_max, temperature};
        real slope = factor * of_entropy * gaps.unit;
        auto gradient = [&](real gap, real of_lse) {
            return gaps.exp_of(gap) * (slope * gap + factor * (of_lse - of_entropy * mean));
        };
        for_each_then(
            [&](auto place, auto x) {
                FOR_EACH(k, x) x.at[k] = gradient(gaps.of(x.at[k]), of_lse - of_log_prob);
                grads.store(place, x);
            },
            [&](Place<1> place, Strip<real, 1> x) {
                real gap = gaps.of(x.at[0]), rest = s.other_exps() - expm1(gap * -gaps.unit);
                grads.set(place.first, gradient(gap, of_lse) + factor * (of_log_prob * rest));
            });
    }
};
