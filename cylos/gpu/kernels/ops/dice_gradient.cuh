// The backward pass from the Dice loss's sums to the logits. _ops/dice.py defines the sums.
//
// The gradient by a sample's probabilities is the vector
// by_mismatch + q * (by_overlap - 2 * by_mismatch), for its targets q. The softmax's Jacobian times
// that vector is the gradient by its logits.

template <bool HasIds> struct DiceRow : SoftmaxRow {
    static constexpr int stages = 2;
    Tally<1> tally;
    Projection later;

    INLINE DiceRow(const Job& job, Index row, Index begin, Index end)
        : SoftmaxRow(job, row, begin, end, HasIds) {}

    INLINE real conclude() const { return 0; }

    INLINE void add(Tally<1>& totals) const {
        logits.part.for_each([&](auto, auto x) { totals.add_logits(0, x); });
    }

    template <int N> INLINE Strip<real, N> vector_at(Place<N> place) const {
        auto v = row_of(job, BY_MISMATCH, row).load(place), q = v;
        auto by_overlap = row_of(job, BY_OVERLAP, row).load(place);
        if (HasIds) FOR_EACH(k, q) q.at[k] = k == place.slot_of(sample.label);
        else q = logits.target().load(place);
        FOR_EACH(k, v) v.at[k] += q.at[k] * (by_overlap.at[k] - 2 * v.at[k]);
        return v;
    }

    INLINE Projection measure_later() {
        Strip<Sum<real>, 2> sums;
        logits.for_each([&](auto place, auto x) {
            add_each(sums, project(tally.maxima.at[0], x, vector_at(place)));
        });
        return rounded(sums);
    }

    INLINE void write() {
        Softmax s = tally.softmax();
        Result grads = result(INPUT_GRAD);
        real inverse = 1 / s.total(), factor = sample.factor() * inverse * inverse;
        logits.for_each([&](auto place, auto x) {
            auto v = vector_at(place);
            FOR_EACH(k, v) {
                real e = exp_of_gap(-gap_below(s.row_max, x.at[k]));
                v.at[k] = factor * (e * centred(s, later, v.at[k]));
            }
            grads.store(place, v);
        });
    }
};
