// What kernels over a class axis share: a row's weight and label, and its threads' way through it.

// Packs of a row's scores are read from memory, kept, read again from where they were kept,
// or not read at all.
enum Reading { FIRST_READ, REREAD, NO_READ };

// Call `visit(j, strip)` on this thread's part of classes [begin, end). Each call with the same
// row gives a thread the same classes, so its slots in shared memory need no barrier.
template <Reading How, class T, class Visit>
INLINE void for_each_score(const Job& job, const Run<T>& row, Index begin, Index end, Visit visit) {
    constexpr int N = Stored<T>::pack;
    constexpr int IN_FLIGHT = How == FIRST_READ ? 4 : 1;
    Index head = row.head(begin, end - begin);
    unsigned packs = (end - begin - head) / N;  // enough for 64 GiB
    unsigned lane = thread_in_item(job);
    const int& threads = job.threads_per_item;  // a copy would take a register
    uint4* kept = own_shared_memory() + threadIdx.x;

    unsigned turn = 0;
    for (unsigned first = lane; first < packs; first += IN_FLIGHT * threads, turn += IN_FLIGHT) {
        uint4 bits[IN_FLIGHT] = {};
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) {
            unsigned p = first + k * threads;
            if (How == REREAD && turn < job.cached_packs) bits[k] = kept[turn * blockDim.x];
            else if (How != NO_READ && p < packs)
                bits[k] = row.pack_at(begin + head + Index(p) * N);
        }
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) {
            unsigned p = first + k * threads;
            if (p >= packs) break;
            if (How == FIRST_READ && turn + k < job.cached_packs)
                kept[(turn + k) * blockDim.x] = bits[k];
            visit(begin + head + Index(p) * N, unpack<T>(bits[k]));
        }
    }
    for (Index i = lane; i < end - begin - Index(packs) * N; i += threads) {
        Index j = begin + (i < head ? i : i + Index(packs) * N);
        visit(j, How == NO_READ ? Strip<RealOf<T>, 1>() : row.template load<1>(j));
    }
}

// Zeros for a masked row, which is not read.
template <class T> INLINE void clear(const Job& job, Role role, Index row, Index begin, Index end) {
    Run<T> result = row_of<T>(job, role, row);
    for_each_score<NO_READ>(job, result, begin, end,
                            [&](Index j, auto zeros) { result.store(j, zeros); });
}

template <class real> struct Sample {
    real weight;        // 0 if it is masked
    real label_weight;  // the class weight of its label, or 1
    Index label;        // -1 if it has none
    bool is_bad;

    INLINE real factor() const { return is_bad ? real(not_a_number()) : weight; }
};

template <class real> INLINE Sample<real> sample_at(const Job& job, Index row, bool has_ids) {
    Sample<real> sample = {item_of<real>(job, SAMPLE_WEIGHT, row), 1, -1, false};
    if (!has_ids || sample.weight == 0) return sample;
    Index label = item_of<Index>(job, TARGET, row);
    if (job.has_ignored_label && label == job.ignored_label) {
        sample.weight = 0;
    } else if (Bits(label) >= Bits(job.classes)) {
        sample.is_bad = true;
        report(job, TARGET, row * job.classes);
    } else {
        sample.label = label;
    }
    return sample;
}

template <class real>
INLINE Sample<real> weighed_sample_at(const Job& job, Index row, bool has_ids) {
    Sample<real> sample = sample_at<real>(job, row, has_ids);
    if (sample.label >= 0 && has(job, WEIGHT))
        sample.label_weight = row_of<real>(job, WEIGHT, row).template load<1>(sample.label).at[0];
    return sample;
}

// Or 0, if it has no label. All of the row's threads call this, and may then overwrite it.
template <class T>
INLINE RealOf<T> score_at_label(const Job& job, Index row, const Sample<RealOf<T>>& sample) {
    RealOf<T> score = 0;
    if (sample.label >= 0) score = row_of<T>(job, INPUT, row).template load<1>(sample.label).at[0];
    finish_reading(job);
    return score;
}

template <class real> INLINE Scale<real> row_scale(const Job& job, Index row, real weight) {
    return grad_scale<real>(job, quotient(row, job.group_size)).weighed(weight);
}

// Sum the labels' weights: the denominator of a mean over class ids.
template <class real> INLINE void label_weights(const Job& job) {
    for_each_item<double>(job, [&](Index row) {
        Sample<real> sample = weighed_sample_at<real>(job, row, true);
        return sample.weight * sample.label_weight;
    });
}
