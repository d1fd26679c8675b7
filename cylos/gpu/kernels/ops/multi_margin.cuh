// The multi-class margin loss: a hinge, or its square, between the label and each other class.

INLINE void multi_margin(const Job& job) {
    real margin = real(job.options[MARGIN]);
    bool squares = job.options[POWER] == 2, wants_grad = has(job, INPUT_GRAD);
    for_each_item(job, [&](const Job& job, Index row) {
        Sample sample = weighted_sample_at(job, row, true);
        real weight = times(sample.factor(), sample.label_weight);
        if (weight == 0) clear(job, INPUT_GRAD, row);
        if (weight == 0 || !job.has_results) return real(0);
        real own = score_at_label(job, row, sample);
        Scale scale = wants_grad ? row_scale(job, row, weight) : Scale{};
        Run scores = row_of(job, INPUT, row), grad = row_of(job, INPUT_GRAD, row);
        Sum<real> losses, slopes;
        part_of(job, scores).for_each_ahead([&](auto place, auto x) {
            int label = place.slot_of(sample.label);
            real loss = 0, slope = 0;
            FOR_EACH(k, x) {
                real hinge = at_least((x.at[k] - own) + margin, real(0));
                if (k == label) hinge = 0;
                x.at[k] = squares ? 2 * hinge : hinge > 0 ? 1 : hinge;
                loss += squares ? hinge * hinge : hinge, slope += x.at[k];
                x.at[k] = scale.of(x.at[k]);
            }
            losses.add(loss), slopes.add(slope);
            if (wants_grad) grad.store(place, x);
        });
        // The loop stored a 0 at the label, perhaps from another thread. This reduction is also a
        // barrier, so that store cannot land after the label's true gradient.
        real slope = all_reduce_sum(job, slopes.value());
        if (wants_grad && sample.label >= 0 && thread_in_item(job) == 0)
            grad.set(sample.label, scale.of(0 - slope));
        return weight * real(all_reduce_sum(job, losses.value()));
    });
}
