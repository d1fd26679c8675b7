// What kernels over a class axis know of each row: its weight, its label and its scale.

struct Sample {
    real weight;        // 0 if it is masked
    real label_weight;  // the class weight of its label, or 1
    Index label;        // -1 if it has none
    bool is_bad;        // if its class id is out of range, which sets its results to NaN

    INLINE real factor() const { return is_bad ? real(not_a_number()) : weight; }

    // A bad id is reported at that position in the target.
    INLINE void take_label(const Job& job, Index id, Index position) {
        if (job.has_ignored_label && id == job.ignored_label) {
            weight = 0;
        } else if (Bits(id) >= Bits(job.classes)) {
            is_bad = true;
            report(job, TARGET, position);
        } else {
            label = id;
        }
    }
};

INLINE Sample sample_at(const Job& job, Index row, bool has_ids) {
    Sample sample = {item_of<real>(job, SAMPLE_WEIGHT, row), 1, -1, false};
    if (has_ids && sample.weight != 0)
        sample.take_label(job, item_of<Index>(job, TARGET, row), row * job.classes);
    return sample;
}

INLINE Sample weighted_sample_at(const Job& job, Index row, bool has_ids) {
    Sample sample = sample_at(job, row, has_ids);
    if (sample.label >= 0 && has(job, WEIGHT))
        sample.label_weight = row_of(job, WEIGHT, row).at(sample.label);
    return sample;
}

// Return the label's score, or 0 if the row has no label. All of the row's threads must call this,
// since it ends in a barrier, after which they may overwrite the row.
INLINE real score_at_label(const Job& job, Index row, const Sample& sample) {
    real score = 0;
    if (sample.label >= 0) score = row_of(job, INPUT, row).at(sample.label);
    all_reduce_sum(job, 0);
    return score;
}

INLINE Scale row_scale(const Job& job, Index row, real weight) {
    if (!job.has_own_scales) return job.range_scale.weighted(weight);
    return grad_scale(job, quotient(row, job.group_size)).weighted(weight);
}

// Return `product`, or NaN if it counts and holds a negative weight that a mean would divide by.
INLINE real check_signs(const Job& job, Index row, const Sample& sample, real product) {
    auto check = [&](Role role, real weight) {
        if (!(job.operands[role].has_bounds && weight < 0 && product != 0)) return;
        report(job, role, row * job.classes + (sample.label < 0 ? 0 : sample.label));
        product = not_a_number();
    };
    check(SAMPLE_WEIGHT, sample.weight);
    check(WEIGHT, sample.label_weight);
    return product;
}

// Sum the labels' weights: the denominator of a mean over class ids.
INLINE void label_weights(const Job& job) {
    for_each_item<double>(job, [&](const Job& job, Index row) {
        Sample sample = weighted_sample_at(job, row, true);
        return check_signs(job, row, sample, sample.weight * sample.label_weight);
    });
}
