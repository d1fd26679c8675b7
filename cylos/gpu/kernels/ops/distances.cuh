// The losses of embeddings. _ops/distances.py has the mathematics.
//
// Each element yields three *parts*: the two vectors' own values for the cosine, and the three
// differences for a triplet. Rows are not kept in shared memory, since the passes after the first
// find them in cache.

enum Measure { COSINE, EUCLIDEAN, ANY_NORM };

// With a copy of pow for each element, the row's code would be too long for the compiler to inline.
__device__ __noinline__ real called_power(real base, real exponent) {
    return power_any(base, exponent);
}

template <Measure Kind> struct Embeddings {
    typedef Strip<real, 3> Three;
    static constexpr int arrays = Kind == COSINE ? 2 : 3;
    const Job& job;
    Index row;
    Three units = {1, 1, 1};  // They rescale each part, so that its sum stays in range.

    // Each visit is `visit(place, parts)`, with three parts for each element.
    template <class Visit> INLINE void for_each(Visit visit) const {
        Run second = row_of(job, ARGUMENT_1, row), third = row_of(job, ARGUMENT_2, row);
        RowPart part = part_of(job, row_of(job, ARGUMENT_0, row));
        real eps = real(job.options[EPS]);
        part.for_each([&](auto place, auto x) {
            auto y = second.load(place), z = Kind == COSINE ? y : third.load(place);
            Strip<Three, decltype(x)::size> parts;
            FOR_EACH(k, x) {
                real a = x.at[k], b = y.at[k], c = z.at[k];
                parts.at[k] = {(a - b) + eps, (a - c) + eps, (b - c) + eps};
                if (Kind == COSINE) parts.at[k] = {a, b, 0};
            }
            visit(place, parts);
        });
    }

    INLINE real scaled(Three parts, int i) const {
        return Kind == ANY_NORM ? parts.at[i] / units.at[i] : parts.at[i] * units.at[i];
    }

    INLINE real slope(real ratio) const {
        if (Kind != ANY_NORM || !(fabs(ratio) > 0)) return ratio;
        real p = real(job.options[POWER]);
        return copysign(p == 1 ? real(1) : called_power(fabs(ratio), p - 1), ratio);
    }

    INLINE Three sums() const {
        Strip<Sum<real>, 3> own;
        for_each([&](auto, auto parts) {
            FOR_EACH(i, own) {
                real total = 0;
                FOR_EACH(k, parts) {
                    bool is_cross = Kind == COSINE && i == 2;
                    real part = scaled(parts.at[k], is_cross ? 0 : i);
                    total += part * (is_cross ? scaled(parts.at[k], 1) : slope(part));
                }
                own.at[i].add(total);
            }
        });
        return all_reduce_sum(job, rounded(own));
    }

    // Whether a sum of squares may have overflowed or underflowed, so that its row needs rescaling.
    // Underflow does not matter to the cosine, whose epsilon is far larger than what is lost.
    INLINE bool is_unsafe(real total) const {
        constexpr real limit = sizeof(real) == 8 ? 0x1p800 : 0x1p80;
        return !(total < limit) || (Kind != COSINE && total < 1 / limit);
    }

    INLINE void choose_units(Three totals) {
        constexpr real limit = sizeof(real) == 8 ? 0x1p1000 : 0x1p120;
        Three maxima = {};
        for_each([&](auto, auto parts) {
            FOR_EACH(k, parts)
                FOR_EACH(i, maxima) maxima.at[i] = fmax(maxima.at[i], fabs(parts.at[k].at[i]));
        });
#pragma unroll
        for (int i = 0; i < arrays; i++) {
            real row_max = all_reduce_max(job, maxima.at[i]);
            if (Kind == ANY_NORM) units.at[i] = row_max == 0 ? real(1) : row_max;
            else if (is_unsafe(totals.at[i]))
                units.at[i] = 1 / fmin(fmax(row_max, 1 / limit), limit);
        }
    }

    // Return the loss, and the factors of its gradients. Finding the maxima costs a pass, so
    // squares are first summed unscaled, and are rescaled only if that proves unsafe. Other powers
    // leave the range too easily, and are always rescaled.
    INLINE auto terms() {
        Three totals = {};
#pragma unroll 1
        for (bool needs_maxima = Kind == ANY_NORM;; needs_maxima = true) {
            if (needs_maxima) choose_units(totals);
            totals = sums();
            bool is_safe = !is_unsafe(totals.at[0]) && !is_unsafe(totals.at[1]);
            if (needs_maxima || (is_safe && (Kind == COSINE || !is_unsafe(totals.at[2])))) break;
        }
        real margin = real(job.options[MARGIN]);
        auto [a, b, c] = totals.at;
        Three sizes = units;
        if (Kind == EUCLIDEAN) FOR_EACH(i, sizes) sizes.at[i] = 1 / units.at[i];
        auto [u, v, w] = sizes.at;
        if constexpr (Kind == COSINE) {
            auto sign = repeated<1>(item_of<real>(job, ARGUMENT_2, row));
            validate(job, ARGUMENT_2, row * job.classes, sign, repeated<1>(real(1)));
            return cosine_terms({a, b, c, u, v, sign.at[0], margin});
        } else {
            real p = Kind == EUCLIDEAN ? real(2) : real(job.options[POWER]);
            return triplet_terms({a, b, c, u, v, w, margin, p, real(job.options[SWAP])});
        }
    }

    template <class Terms> INLINE real gradient(int argument, Terms terms, Three parts) const {
        Three slopes;
        FOR_EACH(i, slopes) slopes.at[i] = slope(scaled(parts, i));
        if constexpr (Kind == COSINE) {
            const real* factors = terms.at + 1 + 2 * argument;
            return (factors[0] * slopes.at[0] + factors[1] * slopes.at[1]) * units.at[argument];
        } else {
            FOR_EACH(i, slopes) slopes.at[i] *= terms.at[1 + i];
            auto [near, far, other] = slopes.at;
            return argument == 0 ? near + far : argument == 1 ? other - near : -(far + other);
        }
    }
};

template <Measure Kind> INLINE void distances(const Job& job) {
    constexpr int arrays = Embeddings<Kind>::arrays;
    for_each_item(job, [&](const Job& job, Index row) {
        real weight = item_of<real>(job, SAMPLE_WEIGHT, row);
        bool has_grads = false;
#pragma unroll
        for (int i = 0; i < arrays; i++) {
            has_grads |= has(job, Role(GRAD_0 + i));
            if (weight == 0) clear(job, Role(GRAD_0 + i), row);
        }
        if (weight == 0) return real(0);
        Embeddings<Kind> rows = {job, row};
        auto terms = rows.terms();
        if (!has_grads) return weight * terms.at[0];
        Scale scale = row_scale(job, row, weight);
        rows.for_each([&](auto place, auto parts) {
#pragma unroll
            for (int i = 0; i < arrays; i++) {
                if (!has(job, Role(GRAD_0 + i))) continue;
                Strip<real, decltype(parts)::size> grad;
                FOR_EACH(k, grad) grad.at[k] = scale.of(rows.gradient(i, terms, parts.at[k]));
                row_of(job, Role(GRAD_0 + i), row).store(place, grad);
            }
        });
        return weight * terms.at[0];
    });
}
