// Rows that have several class ids each, for ops/token_statistics.cuh.
//
// Every warp of a row needs to know all of its list: whether the row is masked, and what the
// incoming gradients of each id add up to. So a first launch finds that once, with a warp for each
// row, and leaves it in scratch memory. It also saves the ids' logits, which may be overwritten.

struct ListedId {
    Index label;  // -1 if it is ignored or bad
    real logit;
    // The gradient by its log_prob. Then that of all ids with this label, and that of the rest.
    real incoming, of_label, of_rest;
    bool is_repeat;
};

struct ListSummary {
    real incoming;  // of all the ids
    bool is_masked, is_bad, has_gradient;
};

// Scratch has a place for each of a row's ids, and before those one for its summary.
static_assert(sizeof(ListedId) <= LISTED_REALS * sizeof(real));

INLINE ListedId* list_of(const Job& job, Index row) {
    return (ListedId*)(job.scratch + job.lists_start) + row * (job.dims[DIM_IDS] + 1) + 1;
}

INLINE ListSummary& summary_of(const Job& job, Index row) {
    return *(ListSummary*)(list_of(job, row) - 1);
}

INLINE char* address_in_list(const Job& job, Role role, Index row, Index k) {
    return address_of(job, role, row) + k * job.operands[role].dim_stride;
}

template <class number> INLINE number read_in_list(const Job& job, Role role, Index row, Index k) {
    if (!has(job, role)) return 0;
    return read_any<number>(address_in_list(job, role, row, k), job.operands[role].dtype);
}

// Comparing all pairs adds repeats in a fixed order, which atomic additions would not.
INLINE void add_repeats(ListedId* list, Index count, Index k) {
    Index label = list[k].label;
    double of_label = 0, of_rest = 0;
    bool is_repeat = false;
#pragma unroll 4
    for (Index other = 0; other < count; other++) {
        bool is_same = list[other].label == label;
        double incoming = list[other].incoming;
        of_label += is_same ? incoming : 0, of_rest += is_same ? 0 : incoming;
        is_repeat |= is_same && other < k;
    }
    list[k].of_label = real(of_label), list[k].of_rest = real(of_rest);
    list[k].is_repeat = is_repeat;
}

INLINE void read_lists(const Job& job) {
    for_each_item(job, [](const Job& job, Index row) {
        enum { INCOMING, NONZERO, KEPT, BAD, SUMS };
        Strip<double, SUMS> sums = {};
        ListedId* list = list_of(job, row);
        Index count = job.dims[DIM_IDS], first = thread_in_item(job);
        for (Index k = first; k < count; k += job.threads_per_item) {
            Sample sample = {1, 1, -1, false};
            sample.take_label(job, read_in_list<Index>(job, TARGET, row, k), row * count + k);
            bool is_read = sample.label >= 0 && job.has_results;
            real logit = is_read ? row_of(job, INPUT, row).at(sample.label) : 0;
            real incoming = is_read ? read_in_list<real>(job, GRAD_LOG_PROB, row, k) : 0;
            list[k] = {sample.label, logit, incoming};
            sums.at[INCOMING] += incoming, sums.at[NONZERO] += incoming != 0;
            sums.at[KEPT] += sample.weight, sums.at[BAD] += sample.is_bad;
        }
        sums = all_reduce_sum(job, sums);  // Its barrier lets each lane read the others' ids.
        if (first == 0)
            summary_of(job, row) = {real(sums.at[INCOMING]), sums.at[KEPT] == 0, sums.at[BAD] != 0,
                                    sums.at[NONZERO] != 0};
        if (has(job, INPUT_GRAD))
            for (Index k = first; k < count; k += job.threads_per_item)
                if (list[k].label >= 0) add_repeats(list, count, k);
        return real(0);
    });
}
