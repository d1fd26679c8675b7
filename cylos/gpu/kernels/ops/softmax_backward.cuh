// The backward pass of softmax_output: (p - q) * G in one pass, for probabilities p, smoothed
// one-hot labels q, and the incoming gradient G, which is the operand ELEMENT_SCALE.

INLINE void softmax_backward(const Job& job) {
    double alpha = job.options[SMOOTH_ALPHA];
    real at_label = real(1 - alpha);
    real elsewhere = job.classes > 1 ? real(alpha / (job.classes - 1)) : real(0);
    for_each_item(job, [&](const Job& job, Index row) {
        Sample sample = sample_at(job, row, true);
        if (!job.has_results) return real(0);
        if (sample.weight == 0) return clear(job, RESULT, row), real(0);
        Scale scale = row_scale(job, row, sample.factor());
        Run grad = row_of(job, RESULT, row), scales = row_of(job, ELEMENT_SCALE, row);
        RowPart part = part_of(job, row_of(job, INPUT, row));
        part.for_each_ahead([&](auto place, auto p) {
            int label = place.slot_of(sample.label);
            FOR_EACH(k, p) p.at[k] -= k == label ? at_label : elsewhere;
            if (has(job, ELEMENT_SCALE)) {
                auto incoming = scales.load(place);
                FOR_EACH(k, p) p.at[k] *= incoming.at[k];
            }
            FOR_EACH(k, p) p.at[k] = scale.of(p.at[k]);
            grad.store(place, p);
        });
        return real(0);
    });
}
