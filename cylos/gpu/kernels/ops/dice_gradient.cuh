// The way back from the Dice loss's sums to the logits of a softmax.
//
// The gradient by a sample's probabilities is its *direction*. The softmax's Jacobian times that is
// the gradient by its logits.

template <bool HasIds> struct DiceRow : SoftmaxRow {
    static constexpr int stages = 2;
    Tally<1> tally;
    Strip<real, HasIds ? 2 : 3> later;  // a Projection, and then sum(w q) for the cross-entropy
    DiceSlopes slopes;
    real at_label = 0;  // the direction there

    INLINE DiceRow(const Job& job, Index row, Index begin, Index end)
        : SoftmaxRow(job, row, begin, end, HasIds), slopes(job, row) {
        if (sample.label >= 0) at_label = slopes.direction(Place<1>{sample.label, 0}, 0, 1);
    }

    INLINE real conclude() const { return 0; }

    INLINE void add(Tally<1>& totals) const {
        logits.part.for_each([&](auto, auto x) { totals.add_logits(0, x); });
    }

    template <int N> INLINE Strip<real, N> direction_at(Place<N> place) const {
        Strip<real, N> v = HasIds ? Strip<real, N>() : logits.target().load(place);
        int slot = place.slot_of(sample.label);
        FOR_EACH(k, v) {
            if (HasIds) v.at[k] = k == slot ? at_label : slopes.direction_of_absent(place, k);
            else v.at[k] = slopes.direction(place, k, v.at[k]);
        }
        return v;
    }

    template <int N> INLINE Strip<real, N> weighted_targets_at(Place<N> place) const {
        Strip<real, N> targets;
        int slot = place.slot_of(sample.label);
        FOR_EACH(k, targets) targets.at[k] = k == slot ? sample.label_weight : 0;
        return HasIds ? targets : weigh_classes(job, row, place, logits.target().load(place));
    }

    INLINE auto measure_later() {
        Strip<Sum<real>, decltype(later)::size> sums;
        logits.for_each([&](auto place, auto x) {
            Projection parts = project(tally.maxima.at[0], x, direction_at(place));
            FOR_EACH(i, parts) sums.at[i].add(parts.at[i]);
            if (!has(job, BY_CROSS_ENTROPY)) return;
            if constexpr (!HasIds) sums.at[2].add(total_of(weighted_targets_at(place)));
        });
        return rounded(sums);
    }

    INLINE void write() {
        Softmax s = tally.softmax();
        Result grads = result(INPUT_GRAD);
        real inverse = 1 / s.total(), factor = sample.factor() * inverse;
        real mass = sample.label_weight;
        if constexpr (!HasIds) mass = later.at[2];
        Projection parts = {later.at[0], later.at[1]};
        logits.for_each([&](auto place, auto x) {
            auto v = direction_at(place), targets = weighted_targets_at(place);
            FOR_EACH(k, v) {
                real e = exp_of_gap(-gap_below(s.row_max, x.at[k]));
                v.at[k] = factor * inverse * (e * centred(s, parts, v.at[k]));
                auto slope = softmax_entropy_slope({e, targets.at[k], mass, s.other_exps()});
                if (has(job, BY_CROSS_ENTROPY))
                    v.at[k] += factor * slopes.by_cross_entropy * slope.at[0];
            }
            grads.store(place, v);
        });
    }
};
