// (p - q) * G in one pass, for probabilities p, smoothed class ids q, and G in EXTRA.

template <class T> INLINE void softmax_backward(const Job& job) {
    typedef RealOf<T> real;
    real at_label = real(1 - job.options[0]);
    real elsewhere = job.classes > 1 ? real(job.options[0] / (job.classes - 1)) : real(0);
    for_each_item<real>(job, [&](Index row) {
        Sample<real> sample = sample_at<real>(job, row, true);
        if (!job.wants) return real(0);
        if (sample.weight == 0) return clear<T>(job, GRAD, row, 0, job.classes), real(0);
        Scale<real> scale = row_scale(job, row, sample.factor());
        Run<T> grad = row_of<T>(job, GRAD, row);
        for_each_score<FIRST_READ>(
            job, row_of<T>(job, INPUT, row), 0, job.classes, [&](Index j, auto p) {
                FOR_EACH(k, p) p.at[k] -= j + k == sample.label ? at_label : elsewhere;
                if (has(job, EXTRA)) {
                    auto incoming = row_of<T>(job, EXTRA, row).template load<decltype(p)::size>(j);
                    FOR_EACH(k, p) p.at[k] *= incoming.at[k];
                }
                FOR_EACH(k, p) p.at[k] = scale.of(p.at[k]);
                grad.store(j, p);
            });
        return real(0);
    });
}
