// The way back from the Dice loss's sums to the logits of sigmoids, which each need only their own.

INLINE void sigmoid_dice_gradient(const Job& job) {
    for_each_item(job, [](const Job& job, Index row) INLINE_LAMBDA {
        real weight = sample_at(job, row, false).weight;
        if (weight == 0) return clear(job, INPUT_GRAD, row), real(0);
        DiceSlopes slopes(job, row);
        Run targets = row_of(job, TARGET, row), grads = row_of(job, INPUT_GRAD, row);
        part_of(job, row_of(job, INPUT, row)).for_each([&](auto place, auto x) {
            auto q = targets.load(place), of_entropy = q;
            FOR_EACH(k, x) {
                auto terms = sigmoid_terms({x.at[k], q.at[k]});
                x.at[k] = terms.at[0] * terms.at[1] * slopes.direction(place, k, q.at[k]);
                of_entropy.at[k] = terms.at[3];
            }
            of_entropy = weigh_classes(job, row, place, of_entropy);
            FOR_EACH(k, x) {
                if (has(job, BY_CROSS_ENTROPY))
                    x.at[k] += slopes.by_cross_entropy * of_entropy.at[k];
                x.at[k] *= weight;
            }
            grads.store(place, x);
        });
        return real(0);
    });
}
