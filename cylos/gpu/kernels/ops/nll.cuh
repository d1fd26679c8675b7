// The negative log-likelihood, which reads one element of each row.

INLINE void nll(const Job& job) {
    for_each_item(job, [&](const Job& job, Index row) {
        Sample sample = weighted_sample_at(job, row, true);
        real weight = times(sample.factor(), sample.label_weight);
        real loss = times(weight, -score_at_label(job, row, sample));
        if (!has(job, INPUT_GRAD)) return loss;
        real slope = row_scale(job, row, weight).of(-1);
        Run grad = row_of(job, INPUT_GRAD, row);
        part_of(job, grad).for_each_place([&](auto place) {
            Strip<real, decltype(place)::size> x;
            int label = place.slot_of(sample.label);
            FOR_EACH(k, x) x.at[k] = sample.is_bad || k == label ? slope : real(0);
            grad.store(place, x);
        });
        return loss;
    });
}
