// The sparsemax loss. cpu/kernels/ops/sparsemax.pxi explains the method, and its words: the label's
// rivals, and the depth, the shortfall and the miss.
//
// Each of a row's threads passes over its own part of the row. all_reduce then gives all of them
// the same bits, so they agree on when the iteration ends, and none is left waiting for the others.

// Mask the label's logit, if it is among these. Assigning to that one slot would index the strip at
// run time, and so move it from registers to local memory. So every slot is assigned.
template <int N> INLINE Strip<real, N> rivals_among(Strip<real, N> x, int label_slot) {
    FOR_EACH(k, x) x.at[k] = k == label_slot ? -infinity() : x.at[k];
    return x;
}

INLINE real find_rival_max(const Job& job, const RowPart& part, Index label) {
    real rival_max = -infinity();
    part.for_each_ahead([&](auto place, auto x) {
        rival_max = running_max(rival_max, rivals_among(x, place.slot_of(label)));
    });
    return all_reduce_max(job, rival_max);
}

// A lead near 1 would be rounded by more than it falls short, so this sum is compensated.
INLINE real shortfall_of(real label_logit, real rival_max) {
    Sum<real> sum = {rival_max};
    sum.add(-label_logit), sum.add(1);
    return at_least(sum.rounded(), real(0));
}

// The depth at which `count` rivals' depth - gap add up to the miss.
INLINE real depth_for(real count, real gap_sum, real shortfall) {
    real without_label = (gap_sum + 1) / count, with_label = (gap_sum + shortfall) / (count + 1);
    return without_label < with_label ? without_label : with_label;
}

// Michelot's iteration: solve for the depth with the rivals that are within it, until none drops
// out. The cutoff lies 8 eps short of the depth, or rounding could keep many equal gaps in.
INLINE real find_depth(const Job& job, const RowPart& part, Index label, real rival_max,
                       real shortfall) {
    constexpr real shrink = 1 - 8 * (sizeof(real) == 8 ? 0x1p-52 : 0x1p-23);
    real depth = depth_for(1, 0, shortfall);  // as if only the best rival had any p
    while (true) {
        Index count = 0;
        Sum<real> gap_sum;
        part.for_each([&](auto place, auto x) {
            x = rivals_among(x, place.slot_of(label));
            FOR_EACH(k, x) {
                real gap = gap_below(rival_max, x.at[k]);
                bool drops_out = gap > shrink * depth;  // A NaN stays, and so reaches the depth.
                count += !drops_out, x.at[k] = drops_out ? 0 : gap;
            }
            gap_sum.add(total_of(x));
        });
        Strip<double, 2> sums = {double(count), gap_sum.value()};
        sums = all_reduce_sum(job, sums);
        // Two logits of +inf have no limit.
        if (rival_max == infinity() && sums.at[0] > 1) return not_a_number();
        real lower = depth_for(sums.at[0], sums.at[1], shortfall);
        if (!(lower < depth)) return nan_if_nan(lower, depth);
        depth = lower;
    }
}

INLINE void sparsemax(const Job& job) {
    bool wants_grad = has(job, INPUT_GRAD);
    for_each_item(job, [&](const Job& job, Index row) {
        Sample sample = sample_at(job, row, true);
        real weight = sample.factor();
        if (weight == 0) clear(job, INPUT_GRAD, row);
        if (weight == 0 || !job.has_results) return real(0);

        RowPart part = part_of(job, row_of(job, INPUT, row));
        real label_logit = score_at_label(job, row, sample);
        // A lone class is sure, even at -inf.
        if (job.classes == 1) label_logit = at_least(label_logit, real(0));
        real rival_max = find_rival_max(job, part, sample.label);
        real shortfall = shortfall_of(label_logit, rival_max);
        real depth = find_depth(job, part, sample.label, rival_max, shortfall);
        real miss = shortfall - depth > 1 ? 1 : shortfall - depth;

        Scale scale = wants_grad ? row_scale(job, row, weight) : Scale{};
        Run grad = row_of(job, INPUT_GRAD, row);
        Sum<real> squares;
        part.for_each([&](auto place, auto x) {
            int label_slot = place.slot_of(sample.label);
            x = rivals_among(x, label_slot);
            real subtotal = 0;
            FOR_EACH(k, x) {
                real p = at_least(depth - gap_below(rival_max, x.at[k]), real(0));
                subtotal += p * p;
                x.at[k] = scale.of(k == label_slot ? 0 - miss : p);
            }
            squares.add(subtotal);
            if (wants_grad) grad.store(place, x);
        });
        real square_sum = all_reduce_sum(job, squares.value());
        return weight * ((miss * miss + square_sum) / 2 + ((shortfall - depth) - miss));
    });
}
