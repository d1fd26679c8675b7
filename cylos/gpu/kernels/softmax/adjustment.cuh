// From an array's numbers to the logits that a softmax sees: cap((x + bias) * scale), where the cap
// is softcap * tanh(x / softcap). A linear head has its kernel apply the bias and the scale, so
// that no pass of its own has to. Rows are kept as they were read, and adjusted at each visit.

// A logit after the cap, and the cap's slope there.
INLINE Strip<real, 2> capped(real x, real softcap) {
    // A tiny ratio may have underflowed. The cap changes no digit there, so keep x itself.
    real ratio = x / softcap;
    return {fabs(ratio) < real(1e-9) ? x : softcap * tanh(ratio), sech_squared(ratio)};
}

// Halves need that only for an unusual cap. Calling it spares their loops its registers.
__device__ __noinline__ Strip<real, 2> seldom_capped(real x, real softcap) {
    return capped(x, softcap);
}

// The same from one exponential and one reciprocal, as tanh(y) = 2 / (1 + exp(-2 y)) - 1. Its error
// is a few eps of softcap, and not of x, which halves allow for the usual caps.
INLINE Strip<real, 2> roughly_capped(float x, float softcap) {
    float u = exp2(x * (-2 * LOG2_E / softcap)), r = __fdividef(1, 1 + u);
    // Where u is infinite, r is 0, and fmin drops the NaN of their product.
    return {fma(2 * softcap, r, -softcap), 4 * r * fmin(u * r, 1.0f)};
}

template <int N> struct Capped {
    Strip<real, N> logits, slopes;
};

struct SoftCap {
    bool exists;
    real softcap;

    // The cap would turn a logit of -inf into -softcap, and so unmask its class. A caller that
    // multiplies by the slope, which is 0 there, need not have it masked again.
    template <int N>
    INLINE Capped<N> of(Strip<real, N> x, bool masks = true, bool is_rough = IS_HALF) const {
        Capped<N> result = {x, repeated<N>(real(1))};
        auto apply = [&](auto function) {
            FOR_EACH(k, x) {
                auto [y, slope] = function(x.at[k], softcap).at;
                result.logits.at[k] = masks && x.at[k] == real(-infinity()) ? x.at[k] : y;
                result.slopes.at[k] = slope;
            }
            return result;
        };
        if (!exists) return result;
        if (!is_rough) return apply(capped);
        return softcap >= 1 && softcap <= 128 ? apply(roughly_capped) : apply(seldom_capped);
    }

    // Its second derivative over its first, for the chain rule in the Hessian.
    INLINE real bend(real x) const { return -2 * tanh(x / softcap) / softcap; }
};

struct Adjustment {
    bool has_bias, has_scale;
    Run bias;
    real scale;
    SoftCap cap;

    // Return the logits of these classes, and their derivatives by x.
    template <int N>
    INLINE Capped<N> of(Place<N> place, Strip<real, N> x, bool masks = true,
                        bool is_rough = IS_HALF) const {
        if (has_bias) x = Plus()(x, bias.load(place));
        // A bare product could be fused into a subtraction from the row's max, and so give the max
        // itself a gap. Adding 0 has it rounded here.
        if (has_scale) FOR_EACH(k, x) x.at[k] = fma(x.at[k], scale, real(0));
        Capped<N> result = cap.of(x, masks, is_rough);
        if (has_scale) FOR_EACH(k, x) result.slopes.at[k] *= scale;
        return result;
    }

    // A label of -1 has no class, and so no bias.
    INLINE real logit_of(Index label, real x) const {
        Adjustment own = *this;
        own.has_bias &= label >= 0;
        return own.of(Place<1>{label, 0}, repeated<1>(x)).logits.at[0];
    }
    INLINE real without_bias(real x) const { return logit_of(-1, x); }

    // Turn a gradient by the logits into one by x.
    template <int N> INLINE Strip<real, N> chained(Strip<real, N> grad, Capped<N> at) const {
        if (has_scale || cap.exists) FOR_EACH(k, grad) grad.at[k] *= at.slopes.at[k];
        return grad;
    }
};

INLINE Adjustment adjustment_of(const Job& job, Index row, Role bias, Option scale, Option cap) {
    auto is_given = [&](Option option) { return is_declared(option) && is_nonzero(job, option); };
    return {is_declared(bias) && has(job, bias),
            is_given(scale),
            row_of(job, bias, row),
            nearest_normal(real(job.options[scale])),
            {is_given(cap), nearest_normal(real(job.options[cap]))}};
}
