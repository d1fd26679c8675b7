// The statistics of a row's softmax, or of a part of it.
//
// A logit's *gap* is row_max - x, and the row's *total* is sum(exp(-gap)) = 1 + other_exps. Adding
// tiny exponentials to the max's own 1 would round them away, and with them the loss and gradient
// of a confident prediction. So other_exps leaves that 1 out, and the total's log is its log1p.

// exp(x), for x = -gap. CUDA's exp spends instructions on a range reduction that is not needed
// here. The hardware's exp2 errs by 2 ulp, and rounding the gap, log2(e) and their product adds
// less than gap * eps, which is within the error bound for softmax.
INLINE float exp_of_gap(float x) { return exp2(x * LOG2_E); }
INLINE double exp_of_gap(double x) { return exp(x); }

// A high temperature allows gaps whose sums would overflow. So its inverse is split into a power
// of 2, which can shrink them first without rounding them, and the rest.
struct Temperature {
    real inverse = 1;
    real exact = power_of_two_below(fmin(nearest_normal(inverse), real(1))), rest = inverse / exact;
};

// Gaps that are clamped where their exponential is already 0. So a masked logit's is finite, and
// the NaN of an infinite max's own gap becomes 0. In a unit that makes that limit 1, a float32
// multiplication does both for free.
struct ClampedGaps {
    static constexpr real unit = sizeof(real) == 4 ? 128 : 1024, in_bits = unit * LOG2_E;
    real row_max;
    Temperature t;

    INLINE real of(real x) const {
        return saturated(fma(x, -t.exact, row_max * t.exact) * (t.rest / unit));
    }
    INLINE real exp_of(real gap) const {
        return sizeof(real) == 4 ? exp2(gap * -in_bits) : exp(gap * -unit);
    }
};

// An exponential that underflows may still matter, where thousands like it add up or z_loss
// multiplies it. So exponentials and their sums are kept *upscaled*: multiplied by this.
constexpr float UPSCALE = IS_HALF ? 0x1p16f : 0x1p32f;

template <class number> INLINE number downscaled(number x) { return x * (1 / UPSCALE); }

// factor * downscaled(x), in an order that underflows only if the result does.
INLINE real times_upscaled(real factor, real x) {
    bool is_large = fabs(factor) > 1;
    return (is_large ? downscaled(factor) : factor) * (x * (is_large ? 1 : 1 / UPSCALE));
}

// UPSCALE * exp(x * inverse_t). Far below the max, exp would underflow before it could be upscaled.
// So there, first add a whole number to the argument, which is exact, and divide its effect out of
// UPSCALE. For halves it is added everywhere, which is free, and costs under 3 eps.
INLINE float upscaled_exp(float x, float inverse_t = 1) {
    if (IS_HALF) return exp2(fma(x, inverse_t * LOG2_E, 16.0f));
    float power = x * inverse_t * LOG2_E;
    bool is_far = power < -64;
    return exp2(is_far ? power + 64 : power) * (is_far ? 0x1p-64f * UPSCALE : UPSCALE);
}
INLINE double upscaled_exp(double x, double inverse_t = 1) {
    constexpr double offset = 22, exp_of_minus_offset = 2.7894680928689246e-10;
    bool is_far = (x *= inverse_t) < -64;
    return exp(is_far ? x + offset : x) * (is_far ? UPSCALE * exp_of_minus_offset : UPSCALE);
}

struct Softmax {
    real row_max, upscaled_exps;  // the second is other_exps, upscaled

    INLINE real other_exps() const { return downscaled(upscaled_exps); }

    // other_exps, or NaN if several logits tie at an infinite max, where the softmax is undefined.
    // The lse is still defined there, and so uses other_exps() itself.
    INLINE real defined_other_exps() const {
        bool is_undefined = fabs(row_max) == infinity() && upscaled_exps != 0;
        return is_undefined ? real(not_a_number()) : other_exps();
    }
    INLINE real total() const { return 1 + defined_other_exps(); }
    INLINE real log_total() const { return log1p(defined_other_exps()); }
    INLINE real lse(real inverse_t = 1) const { return row_max * inverse_t + log1p(other_exps()); }
};

// How far a tally's max rises, after the temperature, and the total that it had before. Sums are
// rescaled in float64, or each of their terms would have several exponentials' errors.
struct Rise {
    double gap, total, upscaled_decay;

    INLINE Sum<real> rescaled(double downscaled_sum) const {
        double sum = downscaled_sum * upscaled_decay;
        return {real(sum), isinf(real(sum)) ? 0 : real(sum - real(sum))};
    }

    // Rescale a sum of exp(-gap) * y, whose every y grows by `shift`.
    INLINE Sum<real> shifted(Sum<real> sum, double shift) const {
        if (upscaled_decay == 0) return {};  // The shift may then be infinite.
        return rescaled(downscaled(sum.value()) + times(total, shift));
    }
};

// The sums over some of a row's classes, relative to their own max, for one softmax or two. Each
// logit that equals the max would add a 1 that rounds tiny exponentials away. So those are counted
// as `ties`, and the rest are summed as `lesser`. An operator may have `Own` more sums.
template <int Softmaxes, int Own = 0, bool HasArgmax = false> struct Tally {
    typedef Strip<real, Softmaxes> Maxima;
    static constexpr Index NONE = 1ll << 62;
    Maxima maxima = repeated<Softmaxes>(real(-infinity()));
    Strip<Sum<real>, 2 * Softmaxes + Own> sums;
    // The first class at the max. A NaN's class comes before any other, and is stored less NONE.
    Index argmax = NONE;

    INLINE Sum<real>& lesser(int m) { return sums.at[2 * m]; }
    INLINE real& ties(int m) { return sums.at[2 * m + 1].total; }
    INLINE Sum<real>& own(int i) { return sums.at[2 * Softmaxes + i]; }

    INLINE Softmax softmax(int m = 0) {
        return {maxima.at[m], lesser(m).rounded() + UPSCALE * (ties(m) - 1)};
    }

    // A logit's gap, times t.exact.
    INLINE real gap_of(int m, real x, Temperature t) const {
        return fma(x, -t.exact, maxima.at[m] * t.exact);
    }

    // Add these logits. Call `also(k, gap_of(), upscaled exp)` for each that is below the max, or
    // for all if `WithTies`.
    template <bool WithTies = false, int N, class Also>
    INLINE void add_logits(int m, Strip<real, N> x, Temperature t, Also also) {
        real sum = 0;
        FOR_EACH(k, x) {
            bool is_tie = x.at[k] == maxima.at[m];
            real gap = WithTies && is_tie ? 0 : gap_of(m, x.at[k], t);
            real e = upscaled_exp(-gap, t.rest);
            if (is_tie) ties(m) += 1;
            else sum = k ? sum + e : e;
            if (WithTies || !is_tie) also(k, gap, e);
        }
        lesser(m).add_quickly(sum);
    }
    template <int N> INLINE void add_logits(int m, Strip<real, N> x, Temperature t = {}) {
        add_logits(m, x, t, [](int, real, real) {});
    }

    // Make the sums relative to maxima that may be higher. The row adjusts its own sums.
    template <class Row> INLINE void raise(const Row& row, Maxima higher) {
        Strip<Rise, Softmaxes> rises;
        FOR_EACH(m, rises) {
            double gap = gap_below<double>(higher.at[m], maxima.at[m]) * row.inverse_t;
            double total = ties(m) + downscaled(lesser(m).value());
            rises.at[m] = {gap, total, upscaled_exp(-gap)};
            if (higher.at[m] == maxima.at[m]) continue;
            lesser(m) = rises.at[m].rescaled(total), sums.at[2 * m + 1] = {};
            if (argmax >= 0) argmax = NONE;
        }
        if constexpr (Own > 0) row.raise(*this, rises);
        maxima = higher;
    }

    template <class Row> INLINE void add_tally(const Row& row, Tally other) {
        raise(row, highest(Team{0, 1}, other.maxima)), other.raise(row, maxima);
        add_each(sums, rounded(other.sums));
        argmax = min(argmax, other.argmax);
    }

    // The greater of its maxima and these others, over all the lanes.
    INLINE Maxima highest(Team lanes, Maxima others) const {
        FOR_EACH(m, others)
            others.at[m] = across_lanes(lanes, fmax(maxima.at[m], others.at[m]), Greater());
        return others;
    }

    // Give each lane the sums of all, whose maxima must agree.
    INLINE void add_across(Team lanes) {
        sums = as_sums(across_lanes(lanes, rounded(sums), Plus()));
        if (HasArgmax) argmax = across_lanes(lanes, argmax, Lesser());
    }
};
