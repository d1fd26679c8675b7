// The driver of every operator on a softmax. An operator is a SoftmaxRow that also has:
//
//     tally                 the row's Tally, once the first stage has measured it
//     largest()             returns this thread's maxima in the segment at hand
//     add(tally)            adds the segment at hand
//     raise(tally, rises)   adjusts its own sums in the tally, if it has any, to higher maxima
//     measure_later()       in a second stage, returns this thread's part of the sums in `later`
//     conclude()            returns the loss, or stores the results that are one per row
//     conclude_ids()        has all of the row's threads store any results that are one per id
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
    Adjustment adjustment = adjustment_of(job, row, LINEAR_BIAS, LOGIT_SCALE, SOFTCAP);
    bool has_temperature = is_declared(TEMPERATURE);
    // This is clamped to half of the largest number, so that it stays finite times log2(e).
    real inverse_t = has_temperature ? nearest_normal(real(2 / job.options[TEMPERATURE])) / 2 : 1;
    Temperature temperature = {inverse_t};
    // What write_in_units has write() do with its results.
    enum { STORE, FIND_LARGEST, STORE_IN_UNITS } use = STORE;
    mutable real largest_result = 0;
    real per_unit = 1;

    INLINE SoftmaxRow(const Job& job, Index row, Index begin, Index end, bool has_ids,
                      Role output = INPUT_GRAD)
        : job(job), row(row), sample(weighted_sample_at(job, row, has_ids)),
          logits{job, row, begin, end, output} {}

    INLINE bool is_masked() const { return sample.weight == 0; }
    INLINE bool is_read() const { return job.has_results; }  // validating ids reads no logits
    INLINE bool has_output() const { return has(job, logits.output); }
    INLINE void conclude_ids() const {}

    // Without a bias, only the largest number needs adjusting. If the cap's rounding puts another
    // logit slightly higher, that one's gap is slightly negative. That does no harm, unless a low
    // temperature magnifies it.
    INLINE bool keeps_order(const Adjustment& by) const {
        return !by.has_bias && !(by.cap.exists && has_temperature);
    }

    INLINE real largest_logit(Run run, const Adjustment& by) const {
        const RowPart& part = logits.part;
        if (keeps_order(by)) return by.without_bias(part.largest<1>({run}).at[0]);
        real top = -infinity();
        part.for_each_place([&](auto place) {
            top = running_max(top, by.of(place, run.load(place)).logits);
        });
        return top;
    }
    INLINE Strip<real, 1> largest() const { return {largest_logit(logits.part.row, adjustment)}; }

    INLINE void read_label() {
        if (sample.label >= 0) label_logit = row_of(job, INPUT, row).at(sample.label);
    }

    struct Result {
        const SoftmaxRow& of;
        Run run;

        template <int N> INLINE void store(Place<N> place, Strip<real, N> x) const {
            FOR_EACH(k, x) {
                if (of.use == STORE_IN_UNITS) x.at[k] *= of.per_unit;
                if (of.use == FIND_LARGEST && fabs(x.at[k]) < infinity())
                    of.largest_result = fmax(of.largest_result, fabs(x.at[k]));
            }
            if (of.use != FIND_LARGEST) run.store(place, x);
        }
        INLINE void set(Index i, real x) const { store(Place<1>{i, 0}, repeated<1>(x)); }
    };

    // Outside a tile, the packs follow the alignment of the output.
    INLINE Result result(Role role) const {
        Run run = row_of(job, role, row);
        run.is_aligned = role == logits.output && run.is_dense() && !job.is_tiled;
        return {*this, run};
    }

    INLINE real store_unit(real largest_element) const {
        real unit = power_of_two_below(nearest_normal(largest_element * real(0x1p-14)));
        if (thread_in_item(job) == 0) *(real*)address_of(job, GRAD_UNIT, row) = unit;
        return unit;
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

// Write the row's gradient in a *unit* of its own: the power of 2 that brings its largest element
// near the top of float16's range. A first run of write() finds that element, from the row that is
// on chip anyway. A bound from each operator's formula would have to waste most of the range.
template <class Row> INLINE void write_in_units(Row& row) {
    row.use = row.FIND_LARGEST, row.write();
    real unit = row.store_unit(all_reduce_max(row.job, row.largest_result));
    row.use = row.STORE_IN_UNITS, row.per_unit = 1 / unit, row.write();
}

template <class Row, bool HasUnits = false> INLINE void whole_rows(const Job& job) {
#if IS_CLUSTERED
    // A block must have started before another writes into its shared memory.
    __cluster_barrier_arrive(), __cluster_barrier_wait();
#endif
    for_each_item(job, [](const Job& job, Index item) INLINE_LAMBDA {
        Row row(job, item, 0, job.classes);
        bool is_first = thread_in_item(job) == 0;
        if (row.is_masked()) {
            if constexpr (HasUnits) row.store_unit(0);
            return row.clear(), row.conclude_ids(), is_first ? row.conclude() : 0;
        }
        if (!row.is_read()) return real(0);
        row.read_label();
        row.tally = measure(row);
        if constexpr (Row::stages > 1) row.later = all_reduce_sum(job, row.measure_later());
        // Conclude first, so that what only the loss needs does not occupy registers in write().
        real loss = is_first ? row.conclude() : 0;
        row.conclude_ids();
        if constexpr (HasUnits) write_in_units(row);
        else if (row.has_output()) row.write();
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
    for_each_item(job, [&](const Job& job, Index item) INLINE_LAMBDA {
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
        bool concludes = job.round == 2 * Row::stages - 1;
        if (concludes) row.conclude_ids();
        if (!is_first || !merges) return real(0);
        wholes[item] = {row.tally, row.later, row.label_logit};
        return concludes ? row.conclude() : real(0);
    });
}
