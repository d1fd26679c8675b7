// The Dice loss's derivatives by the sums that one row adds to. _ops/dice/kernels.py defines those.

struct DiceSlopes {
    // The classes that are scored are the last ones, and the earlier part lays them out densely.
    Index unscored;
    const real *by_overlap, *by_mismatch;
    real alpha, beta, by_cross_entropy;

    INLINE DiceSlopes(const Job& job, Index row)
        : unscored(job.classes - job.dims[DIM_SCORED]),
          by_overlap((const real*)address_of(job, BY_OVERLAP, row) - unscored),
          by_mismatch((const real*)address_of(job, BY_MISMATCH, row) - unscored),
          alpha(job.options[ALPHA]), beta(job.options[BETA]),
          by_cross_entropy(item_of<real>(job, BY_CROSS_ENTROPY, row)) {}

    // The gradient by the probability of a place's k-th class, whose target is q.
    template <int N> INLINE real direction(Place<N> place, int k, real q) const {
        Index j = place.index() + k;
        if (k == 0 && j < unscored) return 0;
        return dice_direction({q, by_overlap[j], by_mismatch[j], alpha, beta}).at[0];
    }

    // As that, for a target of 0, which needs one load less.
    template <int N> INLINE real direction_of_absent(Place<N> place, int k) const {
        Index j = place.index() + k;
        return k == 0 && j < unscored ? 0 : alpha * by_mismatch[j];
    }
};

// Multiply by the class weights, if the job has any.
template <int N>
INLINE Strip<real, N> weigh_classes(const Job& job, Index row, Place<N> place, Strip<real, N> x) {
    if (!has(job, WEIGHT)) return x;
    auto weights = row_of(job, WEIGHT, row).load(place);
    FOR_EACH(k, x) x.at[k] = times(weights.at[k], x.at[k]);
    return x;
}
