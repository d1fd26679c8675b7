// The divergences of half logits, from their log-probabilities as they stand. The formulas in
// ops/distillation.cuh keep digits of a close student that halves lack, at four times the cost.
// As there, p is the minor distribution and q the major. Logarithms in loops are to base 2.

// The function from a logit to its log-probability, which is finite even for a masked class.
INLINE auto log2_softmax(Softmax s, Temperature temperature) {
    ClampedGaps gaps = {s.row_max, temperature};
    return [=, of_total = s.log_total() * LOG2_E](real x) {
        return fma(gaps.of(x), -gaps.in_bits, -of_total);
    };
}

// KL(p || q) = sum(p * (q's gap - p's gap)) + log(q's total) - log(p's total). That sum is linear
// in p's exponentials, so it can be taken in the same stage as the totals. The tally's own sum is
// sum(upscaled exp(-p's gap) * (q's gap - p's gap)), with the gaps of Tally::gap_of.
struct HalfKlRow : PairRow<1> {
    using PairRow::PairRow;

    INLINE void add(Totals& totals) const {
        for_each_pair([&](auto, auto x, auto y) {
            totals.add_logits(1, y, temperature);
            // This turns the NaN of an infinite max's own gap into 0.
            FOR_EACH(k, y) y.at[k] = fmax(totals.gap_of(1, y.at[k], temperature), real(0));
            real sum = 0;
            totals.add_logits<true>(0, x, temperature, [&](int k, real gap, real e) {
                if (e != 0) sum += e * (y.at[k] - gap);
            });
            totals.own(0).add_quickly(sum);
        });
    }

    INLINE void raise(Totals& totals, Strip<Rise, 2> rises) const {
        auto [minor, major] = rises.at;
        totals.own(0) = minor.shifted(totals.own(0), (major.gap - minor.gap) / temperature.rest);
    }

    INLINE real of_totals() { return tally.softmax(1).log_total() - tally.softmax(0).log_total(); }
    INLINE real mean() {
        return downscaled(tally.own(0).rounded()) * temperature.rest / tally.softmax(0).total();
    }
    INLINE real conclude() { return times(sample.weight, at_least(mean() + of_totals(), real(0))); }

    INLINE void write() {
        auto log_p = log2_softmax(tally.softmax(0), temperature);
        auto log_q = log2_softmax(tally.softmax(1), temperature);
        real centre = nan_if_infinite(nan_if_nan(of_totals(), mean()));
        write_each([&](Scale scale, auto x, auto y) {
            return [&, x, y, factor = scale.of(1)](bool of_minor) {
                auto grad = x;
                FOR_EACH(k, grad) {
                    real p = exp2(log_p(x.at[k])), q = exp2(log_q(y.at[k]));
                    real difference = gap_below(tally.maxima.at[1], y.at[k]);
                    difference = (difference - gap_below(tally.maxima.at[0], x.at[k])) * inverse_t;
                    grad.at[k] = factor * (of_minor ? times(p, difference) - p * centre : q - p);
                }
                return grad;
            };
        });
    }
};

// The second stage sums the two distributions' divergences from their mixture. They are weighed
// alike, so the teacher may always stand for the minor one.
struct HalfJsdRow : PairRow<0> {
    static constexpr int stages = 2;
    Strip<real, 2> later;

    INLINE HalfJsdRow(const Job& job, Index row, Index begin, Index end)
        : PairRow(job, row, begin, end) {
        teacher_is_minor = true, share = real(job.options[BETA]);
    }

    struct OfClass {
        real p, q, log_p, log_q, log_mixture;
    };

    // Return the function from a class's two logits to its OfClass.
    INLINE auto formula() {
        auto of_minor = log2_softmax(tally.softmax(0), temperature);
        auto of_major = log2_softmax(tally.softmax(1), temperature);
        return [=, share = share](real x, real y) {
            real log_p = of_minor(x), log_q = of_major(y), p = exp2(log_p), q = exp2(log_q);
            real mixture = fma(share, p, fma(1 - share, q, 0x1p-126f));
            return OfClass{p, q, log_p, log_q, __log2f(mixture)};
        };
    }

    INLINE Strip<real, 2> measure_later() {
        Strip<Sum<real>, 2> sums;
        auto of_class = formula();
        real bend = share * (1 - share) * (0.5f / LOG2_E);
        logits.for_each_segment([&] {
            for_each_pair([&](auto, auto x, auto y) {
                Strip<real, 2> terms = {};
                FOR_EACH(k, x) {
                    OfClass c = of_class(x.at[k], y.at[k]);
                    // The hardware's logarithm of a number near 1 has an absolute error, which
                    // would swamp a confident row's loss. So where p is near q, the mixture's comes
                    // from a series in log(p / q).
                    real ratio = c.log_p - c.log_q;
                    if (fabs(ratio) < 0x1p-6f)
                        c.log_mixture = fma(ratio, fma(bend, ratio, share), c.log_q);
                    terms.at[0] += c.p * (c.log_p - c.log_mixture);
                    terms.at[1] += c.q * (c.log_q - c.log_mixture);
                }
                add_each(sums, terms);
            });
        });
        return rounded(sums);
    }

    INLINE real conclude() const {
        if (is_masked()) return 0;
        real loss = (share * later.at[0] + (1 - share) * later.at[1]) / LOG2_E;
        return sample.weight * at_least(loss, real(0));
    }

    INLINE void write() {
        auto of_class = formula();
        write_each([&](Scale scale, auto x, auto y) {
            return [&, scale, x, y](bool of_minor) {
                real factor = scale.of((of_minor ? share : 1 - share) / LOG2_E);
                real centre = factor * (of_minor ? later.at[0] : later.at[1]);
                auto grad = x;
                FOR_EACH(k, grad) {
                    OfClass c = of_class(x.at[k], y.at[k]);
                    real ratio = (of_minor ? c.log_p : c.log_q) - c.log_mixture;
                    grad.at[k] = (of_minor ? c.p : c.q) * (factor * ratio - centre);
                }
                return grad;
            };
        });
    }
};
