// The Dice loss's sums over all samples, for each class.
//
// Atomic additions would round differently from run to run, so there are two rounds. In the first,
// each block takes a section of a group, with a row for each thread, and each warp adds its rows'
// terms to its own sums in scratch. In the second, each thread adds up those sums for one class.

// Add the terms of the warp's rows to `sums`. A lane without a row must still join the reductions.
template <bool HasIds> INLINE void add_rows(const Job& job, Index row, bool exists, double* sums) {
    Sample sample = exists ? sample_at(job, row, HasIds) : Sample{};
    Run logits = row_of(job, INPUT, row), targets = row_of(job, TARGET, row);
    Index classes = sample.weight != 0 ? job.classes : 0;
    Tally<1> tally;
    for (Index j = 0; j < classes; j++) tally.maxima.at[0] = fmax(tally.maxima.at[0], logits.at(j));
    for (Index j = 0; j < classes; j++) tally.add_logits(0, repeated<1>(logits.at(j)));
    Softmax s = tally.softmax();
    real factor = sample.factor() / s.total();
    for (Index j = 0; j < job.classes; j++) {
        Strip<real, 2> terms = {};
        if (classes) {
            real e = exp_of_gap(-gap_below(s.row_max, logits.at(j)));
            auto target = repeated<1>(HasIds ? real(j == sample.label) : targets.at(j));
            if (!HasIds) validate(job, TARGET, row * classes + j, target, repeated<1>(real(1)));
            real q = target.at[0];
            terms = {factor * (e * q), factor * (e * (1 - q) + q * ((1 - e) + s.other_exps()))};
        }
        terms = across_lanes(lanes_of(32), terms, Plus());
        if (threadIdx.x % 32 == j % 32) FOR_EACH(k, terms) sums[2 * j + k] += terms.at[k];
    }
}

template <bool HasIds> INLINE void dice_sums(const Job& job) {
    Index warps = blockDim.x / 32, lane = threadIdx.x % 32;
    double* scratch = (double*)job.scratch;
    if (job.round == 0) {
        for (Index number = blockIdx.x; number < job.groups * job.sections; number += gridDim.x) {
            double* sums = scratch + 2 * job.classes * (number * warps + threadIdx.x / 32);
            for (Index j = lane; j < job.classes; j += 32) sums[2 * j] = sums[2 * j + 1] = 0;
            Index group = quotient(number, job.sections), section = number - group * job.sections;
            Index begin = group * job.group_size + section * job.section_size;
            Index end = min((group + 1) * job.group_size, begin + job.section_size);
            for_each_tile(job, begin, end, [&](const Job& tile, Index first, Index last) {
                for (Index row = first + threadIdx.x; row - lane < last; row += blockDim.x)
                    add_rows<HasIds>(tile, row, row < last, sums);
            });
        }
        return;
    }
    Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x, parts = job.sections * warps;
    for (Index item = thread; item < job.groups * job.classes; item += gridDim.x * blockDim.x) {
        Index group = quotient(item, job.classes), j = item - group * job.classes;
        const double* sums = scratch + 2 * (group * parts * job.classes + j);
        Sum<double> overlap, mismatch;
        for (Index part = 0; part < parts; part++, sums += 2 * job.classes)
            overlap.add(sums[0]), mismatch.add(sums[1]);
        row_of(job, OVERLAP, group).set(j, overlap.value());
        row_of(job, MISMATCH, group).set(j, mismatch.value());
    }
}
