// The divergence of two softmaxes. _ops/distillation.py has the mathematics, and names the terms.

// The tally's first softmax is the minor distribution, and its second the major.
template <int Own> struct PairRow : SoftmaxRow {
    typedef Tally<2, Own> Totals;
    Totals tally;
    Adjustment teachers =
        adjustment_of(job, row, TEACHER_BIAS, TEACHER_LOGIT_SCALE, TEACHER_SOFTCAP);
    bool teacher_is_minor = job.options[BETA] <= 0.5;
    real share = nearest_normal(real(fmin(job.options[BETA], 1 - job.options[BETA])));

    INLINE PairRow(const Job& job, Index row, Index begin, Index end)
        : SoftmaxRow(job, row, begin, end, false) {}

    INLINE bool has_output() const { return has(job, INPUT_GRAD) || has(job, TARGET_GRAD); }

    // The logits of the minor distribution, or else of the major.
    INLINE Run row_of_pair(bool is_minor) const {
        Run student = logits.part.row, teacher = logits.target();
        if (job.is_tiled) return is_minor == teacher_is_minor ? teacher : student;
        // With a choice between two pointers, the compiler may forget that both are shared.
        student.data += is_minor == teacher_is_minor ? logits.target_offset() : 0;
        return student;
    }

    INLINE Adjustment adjustment_in_pair(bool is_minor) const {
        Adjustment of_student = adjustment, of_teacher = teachers;
        return is_minor == teacher_is_minor ? of_teacher : of_student;
    }

    INLINE Strip<real, 2> largest() const {
        Run minor = row_of_pair(true), major = row_of_pair(false);
        Adjustment of_minor = adjustment_in_pair(true), of_major = adjustment_in_pair(false);
        if (!keeps_order(adjustment) || !keeps_order(teachers))
            return {largest_logit(minor, of_minor), largest_logit(major, of_major)};
        auto [x, y] = logits.part.largest<2>({minor, major}).at;
        return {of_minor.without_bias(x), of_major.without_bias(y)};
    }

    // Each visit is `visit(place, minor, major)`, of the segment at hand's logits and their slopes.
    template <class Visit> INLINE void for_each_adjusted(Visit visit) const {
        Run minor = row_of_pair(true), major = row_of_pair(false);
        Adjustment of_minor = adjustment_in_pair(true), of_major = adjustment_in_pair(false);
        logits.part.for_each_place([&](auto at) {
            visit(at, of_minor.of(at, minor.load(at)), of_major.of(at, major.load(at)));
        });
    }

    // The same, of the logits alone.
    template <class Visit> INLINE void for_each_pair(Visit visit) const {
        for_each_adjusted([&](auto at, auto x, auto y) { visit(at, x.logits, y.logits); });
    }

    INLINE void add(Totals& totals) const {
        for_each_pair([&](auto, auto x, auto y) {
            totals.add_logits(0, x, temperature), totals.add_logits(1, y, temperature);
        });
    }

    // `gradients(minor, major)` returns a function of whether the minor's are wanted.
    template <class Gradients> INLINE void write_each(Gradients gradients) {
        Scale scale = row_scale(job, row, sample.weight).and_then(inverse_t);
        if (scale.first == 0) return clear();
        Result of_student = result(INPUT_GRAD), of_teacher = result(TARGET_GRAD);
        logits.for_each_segment([&] {
            for_each_adjusted([&](auto place, auto x, auto y) {
                auto gradient = gradients(scale, x.logits, y.logits);
                auto store = [&](const Result& into, const Adjustment& by, bool is_minor) {
                    into.store(place, by.chained(gradient(is_minor), is_minor ? x : y));
                };
                if (has(job, INPUT_GRAD)) store(of_student, adjustment, !teacher_is_minor);
                if (has(job, TARGET_GRAD)) store(of_teacher, teachers, teacher_is_minor);
            });
        });
    }
};

// If KL(p || q) is infinite, it has no gradient by p's logits.
INLINE real nan_if_infinite(real x) { return fabs(x) == infinity() ? real(not_a_number()) : x; }

// This keeps every digit of a student that is close to its teacher. A second stage sums the terms.
template <bool IsMixed> struct DistillationRow : PairRow<0> {
    using PairRow::PairRow;
    static constexpr int stages = 2;
    enum Term { DIVERGENCE, MINOR_GRAD, MAJOR_GRAD, EXCESS, TERMS };
    Strip<real, TERMS> later;

    struct OfClass {
        real minor, major;  // its probabilities
        Strip<real, TERMS> terms;
    };

    // Return the function from a class's two logits to its OfClass.
    INLINE auto formula() {
        Softmax minor = tally.softmax(0), major = tally.softmax(1);
        // of_totals is log(minor's total / major's total). A difference of two logs would cancel
        // where they are close, so take the log1p of the totals' relative difference.
        real above = minor.defined_other_exps(), below = major.defined_other_exps();
        real of_totals = log1p(fabs(above - below) / (1 + fmin(above, below)));
        of_totals = copysign(of_totals, above - below);
        real per_minor = downscaled(1 / minor.total()), per_major = downscaled(1 / major.total());
        // log_ratio needs the difference of a class's two gaps, but each gap is rounded. Where the
        // maxima are close, subtract the two logits instead, which is exact if they are close too,
        // and then the difference of the maxima.
        real offset = minor.row_max - major.row_max, from_minor = 0, from_major = 0;
        if (!(fabs(offset) * inverse_t <= 1))
            offset = 0, from_minor = minor.row_max, from_major = major.row_max;
        return [=, inverse_t = inverse_t, share = share, log_share = log(share)](real x, real y) {
            real log_ratio = (gap_below(from_major, y) - gap_below(from_minor, x)) - offset;
            log_ratio = log_ratio * inverse_t - of_totals;
            real p = upscaled_exp(-gap_below(minor.row_max, x), inverse_t) * per_minor;
            real q = upscaled_exp(-gap_below(major.row_max, y), inverse_t) * per_major;
            if (!IsMixed) return OfClass{p, q, kl_terms({p, q, log_ratio})};
            auto [kl, excess, delta] = mixture_terms({p, q, log_ratio, share, log_share}).at;
            return OfClass{p, q, jsd_terms({p, q, log_ratio, share, log_share, kl, excess,
                                            log1p_finite(delta)})};
        };
    }

    INLINE Strip<real, TERMS> measure_later() {
        Strip<Sum<real>, TERMS> sums;
        auto of_class = formula();
        logits.for_each_segment([&] {
            for_each_pair([&](auto, auto x, auto y) {
                auto terms = of_class(x.at[0], y.at[0]).terms;
                FOR_EACH(k, x) if (k) terms = Plus()(terms, of_class(x.at[k], y.at[k]).terms);
                add_each(sums, terms);
            });
        });
        return rounded(sums);
    }

    INLINE real conclude() const {
        if (is_masked()) return 0;
        // Subtract the error that the rounding of the two totals has added to the loss.
        real curvature = IsMixed ? share * (1 - share) : 1;
        real loss = later.at[DIVERGENCE] - curvature / 2 * later.at[EXCESS] * later.at[EXCESS];
        return sample.weight * at_least(loss, real(0));
    }

    INLINE void write() {
        auto of_class = formula();
        write_each([&](Scale scale, auto x, auto y) {
            Strip<OfClass, decltype(x)::size> classes;
            FOR_EACH(k, x) classes.at[k] = of_class(x.at[k], y.at[k]);
            return [=](bool of_minor) {
                real total = of_minor ? later.at[MINOR_GRAD] : later.at[MAJOR_GRAD];
                auto grad = x;
                FOR_EACH(k, grad) {
                    auto [p, q, terms] = classes.at[k];
                    real term = of_minor ? terms.at[MINOR_GRAD] : terms.at[MAJOR_GRAD];
                    grad.at[k] = scale.of(term - (of_minor ? p : q) * nan_if_infinite(total));
                }
                return grad;
            };
        });
    }
};
