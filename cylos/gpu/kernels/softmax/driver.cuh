// The driver of every operator on a softmax. An operator is a SoftmaxRow that also has:
//
//     tally                 the row's Tally, once the first stage has measured it
//     largest()             returns this thread's maxima in the segment at hand
//     add(tally)            adds the segment at hand
//     raise(tally, rises)   adjusts its own sums in the tally, if it has any, to higher maxima
//     measure_later()       in a second stage, returns this thread's part of the sums in `later`
//     conclude()            returns the loss, or stores the results that are one per row
//     write()               stores the results that have the input's shape
//
// Each warp measures its classes from their own max, so a stage needs only one exchange.

struct SoftmaxRow {
    static constexpr int stages = 1;
    const Job& job;
    Index row;
    Sample sample;
    KeptRow logits;
    real label_logit = 0;
    Strip<real, 1> later;
    // An option that the kernel does not declare has the last place.
    bool has_temperature = TEMPERATURE < OPTIONS - 1;
    // This is clamped to half of the largest number, so that it stays finite times log2(e).
    real inverse_t = has_temperature ? nearest_normal(real(2 / job.options[TEMPERATURE])) / 2 : 1;
    Temperature temperature = {inverse_t};

    INLINE SoftmaxRow(const Job& job, Index row, Index begin, Index end, bool has_ids,
                      Role output = INPUT_GRAD)
        : job(job), row(row), sample(weighted_sample_at(job, row, has_ids)),
          logits{job, row, begin, end, output} {}

    INLINE bool is_masked() const { return sample.weight == 0; }
    INLINE bool is_read() const { return job.has_results; }  // validating ids reads no logits
    INLINE bool has_output() const { return has(job, logits.output); }
    INLINE Strip<real, 1> largest() const { return {logits.part.largest()}; }

    INLINE void read_label() {
        if (sample.label >= 0) label_logit = row_of(job, INPUT, row).at(sample.label);
    }

    // Outside a tile, the packs follow the alignment of the output.
    INLINE Run result(Role role) const {
        Run run = row_of(job, role, row);
        run.is_aligned = role == logits.output && run.is_dense() && !job.is_tiled;
        return run;
    }

    INLINE void clear() const {
        auto fill = [&](Role role) {
            if (!has(job, role)) return;
            part_of(job, row_of(job, role, row), logits.begin, logits.end).fill(0);
        };
        fill(RESULT), fill(INPUT_GRAD), fill(TARGET_GRAD), fill(HESSIAN);
    }

    // Testing every class for being the label would slow the loop. So visit them all alike, and
    // then call `correct(place, logit)` to overwrite that one result.
    template <class Visit, class Correct> INLINE void for_each_then(Visit visit, Correct correct) {
        logits.for_each_segment([&] {
            const RowPart& part = logits.part;
            part.for_each(visit);
            if (sample.label < part.begin || sample.label >= part.end) return;
            part.team.sync();
            if (part.team.thread == 0) correct(Place<1>{sample.label, 0}, repeated<1>(label_logit));
        });
    }
};

// Return the tally of all the lanes' classes.
template <class Row, class Totals> INLINE Totals merged(const Row& row, Team lanes, Totals tally) {
    tally.raise(row, tally.highest(lanes, tally.maxima));
    tally.add_across(lanes);
    return tally;
}

// Return the tally of the row, from that of each of its warps.
template <class Row, class Totals> INLINE Totals row_tally(const Row& row, Totals tally) {
    auto merge = [&](Team lanes, Totals own) { return merged(row, lanes, own); };
    return across_warps(row.job, row.job.threads_per_item, tally, merge);
}

template <class Row> INLINE auto measure(Row& row) {
    Team lanes = lanes_of(row.job.threads_per_item);
    decltype(row.tally) tally;
    bool is_first = true;
    row.logits.for_each_segment([&] {
        auto maxima = tally.highest(lanes, row.largest());
        if (!is_first) tally.raise(row, maxima);
        tally.maxima = maxima, is_first = false;
        row.add(tally);
    });
    tally.add_across(lanes);
    return row_tally(row, tally);
}

template <class Row> INLINE void whole_rows(const Job& job) {
#if IS_CLUSTERED
    // A block must have started before another writes into its shared memory.
    __cluster_barrier_arrive(), __cluster_barrier_wait();
#endif
    for_each_item(job, [](const Job& job, Index item) {
        Row row(job, item, 0, job.classes);
        bool is_first = thread_in_item(job) == 0;
        if (row.is_masked()) return row.clear(), is_first ? row.conclude() : 0;
        if (!row.is_read()) return real(0);
        row.read_label();
        row.tally = measure(row);
        if constexpr (Row::stages > 1) row.later = all_reduce_sum(job, row.measure_later());
        // Conclude first, so that what only the loss needs does not occupy registers in write().
        real loss = is_first ? row.conclude() : 0;
        if (row.has_output()) row.write();
        return loss;
    });
}

// One launch over rows that are too long for their threads, and so are split into *sections*.
// Round 2 k measures stage k, round 2 k + 1 merges it, and a last round writes. When merging, an
// item is a row. Otherwise it is a section of one, with rows varying fastest.
template <class Row> INLINE void split_rows(const Job& job) {
    typedef decltype(Row::tally) Totals;
    typedef decltype(Row::later) Later;
    struct Whole {
        Totals tally;
        Later later;
        real label_logit;
    };
    static_assert(sizeof(Totals) <= TALLY_REALS * sizeof(real));
    static_assert(sizeof(Whole) <= 2 * TALLY_REALS * sizeof(real));
    Index rows = job.groups * job.group_size;
    Whole* wholes = (Whole*)job.scratch;
    Totals* tallies = (Totals*)(wholes + rows);
    Later* laters = (Later*)tallies;
    for_each_item(job, [&](const Job& job, Index item) {
        Index section = quotient(item, rows), begin = section * job.section_size;
        Row row(job, item - section * rows, begin, min(begin + job.section_size, job.classes));
        bool is_first = thread_in_item(job) == 0, merges = job.round % 2;
        if (job.round > 1 && !row.is_masked()) {
            Whole whole = wholes[row.row];
            row.tally = whole.tally, row.later = whole.later, row.label_logit = whole.label_logit;
        }
        auto for_each_section = [&](auto visit) {
            for (Index s = thread_in_item(job); s < job.sections; s += job.threads_per_item)
                visit(s * rows + item);
        };
        if (row.is_masked()) {
            if (job.round == 2 * Row::stages) row.clear();
        } else if (job.round == 2 * Row::stages) {
            row.write();
        } else if (job.round == 0) {
            Totals tally = measure(row);
            if (is_first) tallies[item] = tally;
        } else if (job.round == 1) {
            for_each_section([&](Index i) { row.tally.add_tally(row, tallies[i]); });
            row.tally = row_tally(row, merged(row, lanes_of(job.threads_per_item), row.tally));
            row.read_label();
        } else if constexpr (Row::stages > 1) {
            Strip<Sum<real>, Later::size> sums;
            if (merges) for_each_section([&](Index i) { add_each(sums, laters[i]); });
            row.later = all_reduce_sum(job, merges ? rounded(sums) : row.measure_later());
            if (is_first && !merges) laters[item] = row.later;
        }
        if (!is_first || !merges) return real(0);
        wholes[item] = {row.tally, row.later, row.label_logit};
        return job.round == 2 * Row::stages - 1 ? row.conclude() : real(0);
    });
}
