// The soft cap of the logits, softcap * tanh(x / softcap).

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
// is a few eps of softcap, and not of x, which half logits allow for the usual caps.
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
    template <int N> INLINE Capped<N> of(Strip<real, N> x, bool masks = true) const {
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
        if (!IS_HALF) return apply(capped);
        return softcap >= 1 && softcap <= 128 ? apply(roughly_capped) : apply(seldom_capped);
    }

    // Its second derivative over its first, for the chain rule in the Hessian.
    INLINE real bend(real x) const { return -2 * tanh(x / softcap) / softcap; }
};
