// The Dice loss's sums over all samples of a group. _ops/dice/kernels.py defines them.
//
// A softmax sums along a row, and Dice then sums down the classes' columns. So a block takes a
// *span* of rows in two phases. First the threads share out the rows, and leave a summary of each
// in shared memory. Then they share out the classes, and each adds up its own in registers.
//
// Atomic additions would round differently from run to run. So each block takes a section of a
// group and leaves its sums in scratch, and a second launch adds up those.

enum Targets { OF_IDS, OF_PROBABILITIES, OF_MASKS };  // The last go with a sigmoid.

// The overlap and the mismatch, or else the cross-entropy and the count that its mean divides by.
typedef Strip<real, 2> TwoSums;

// All of the row's threads must call this.
INLINE Softmax softmax_of_row(const Job& job, Index row) {
    RowPart part = part_of(job, row_of(job, INPUT, row));
    Tally<1> tally;
    tally.maxima.at[0] = all_reduce_max(job, part.largest());
    part.for_each([&](auto, auto x) { tally.add_logits(0, x); });
    tally.sums = as_sums(all_reduce_sum(job, rounded(tally.sums)));
    return tally.softmax();
}

// p, 1 - p and -log p, in sigmoid_terms's order. 1 - p itself would cancel where p is near 1.
INLINE Strip<real, 3> softmax_terms(real gap, real other_exps, real inverse_total, real log_total) {
    real e = exp_of_gap(-gap);
    return {e * inverse_total, ((1 - e) + other_exps) * inverse_total, gap + log_total};
}

// A summary is made by all of its row's threads, in the first phase. In the second, `terms` gives
// those of one class. Either may add to the thread's `entropy`.
template <Targets Kind> struct RowSummary {
    real weight = 0, row_max = 0, other_exps = 0, inverse_total = 0, log_total = 0;

    INLINE RowSummary(const Job& job, Index row, TwoSums&) {
        Sample sample = sample_at(job, row, false);
        weight = check_signs(job, row, sample, sample.weight);
        if (Kind == OF_MASKS || is_masked()) return;
        Softmax s = softmax_of_row(job, row);
        row_max = s.row_max, other_exps = s.other_exps(), inverse_total = 1 / s.total();
        if (has(job, CROSS_ENTROPY)) log_total = s.log_total();
    }

    INLINE bool is_masked() const { return weight == 0; }

    INLINE TwoSums terms(const Job& job, Index row, Index j, TwoSums& entropy) const {
        auto target = repeated<1>(row_of(job, TARGET, row).at(j));
        validate(job, TARGET, row * job.classes + j, target, repeated<1>(real(1)));
        real x = row_of(job, INPUT, row).at(j), q = target.at[0];
        auto of_sigmoid = sigmoid_terms({x, q});
        real gap = gap_below(row_max, x);
        auto of_softmax = softmax_terms(gap, other_exps, inverse_total, log_total);
        real p = of_softmax.at[0], not_p = of_softmax.at[1], loss = of_softmax.at[2];
        if (Kind == OF_MASKS) p = of_sigmoid.at[0], not_p = of_sigmoid.at[1];
        loss = Kind == OF_MASKS ? of_sigmoid.at[2] : times(q, loss);
        if (has(job, WEIGHT)) loss = times(row_of(job, WEIGHT, row).at(j), loss);
        // The mean counts each element of masks, but each row of probabilities once.
        entropy = Plus()(entropy, {weight * loss, Kind == OF_MASKS || j == 0 ? weight : 0});
        real alpha = job.options[ALPHA], beta = job.options[BETA];
        return dice_terms({weight * p, weight * not_p, q, alpha, beta});
    }
};

// With class ids, all but the label's class are false positives. So the first phase finds the
// label's terms and the cross-entropy, and leaves only an exponential for each class.
template <> struct RowSummary<OF_IDS> {
    real row_max = 0, mismatch_per_exp = 0;
    TwoSums of_label = {};
    Index label = -1;

    INLINE RowSummary(const Job& job, Index row, TwoSums& entropy) {
        Sample sample = weighted_sample_at(job, row, true);
        if (sample.weight == 0) return;
        Softmax s = softmax_of_row(job, row);
        row_max = s.row_max, label = sample.is_bad ? 0 : sample.label;
        real gap = gap_below(row_max, row_of(job, INPUT, row).at(label));
        real weight = check_signs(job, row, sample, sample.factor());
        real scale = weight / s.total(), alpha = job.options[ALPHA], beta = job.options[BETA];
        auto found = softmax_terms(gap, s.other_exps(), scale, s.log_total());
        of_label = dice_terms({found.at[0], found.at[1], 1, alpha, beta});
        mismatch_per_exp = alpha * scale;
        weight *= sample.label_weight;
        if (thread_in_item(job) == 0)
            entropy = Plus()(entropy, {times(weight, found.at[2]), weight});
    }

    INLINE bool is_masked() const { return label < 0; }

    INLINE TwoSums terms(const Job& job, Index row, Index j, TwoSums&) const {
        real e = exp_of_gap(-gap_below(row_max, row_of(job, INPUT, row).at(j)));
        return j == label ? of_label : TwoSums{0, mismatch_per_exp * e};
    }
};

// In scratch, each section has a pair of sums for the cross-entropy. After all of those, each
// *part* of a section has a pair for each class. A part is a warp, or all the warps that it takes
// to cover the classes.
typedef Strip<double, 2> Pair;

template <int ClassThreads> INLINE unsigned parts_of_section() {
    return blockDim.x / max(ClassThreads, 32);
}

INLINE Pair* class_pairs(const Job& job, Index part) {
    return (Pair*)job.scratch + job.groups * job.sections + part * job.classes;
}

// A thread's sums in the second phase. Neighbouring threads take neighbouring classes, and each
// takes a few that are ClassThreads apart. Threads with the same classes take the rows in turn.
template <Targets Kind, int ClassThreads> struct ClassSums {
    static constexpr int CLASSES = 4, AT_ONCE = CLASSES * ClassThreads;
    static constexpr int PLAIN_ADDS = 32;  // at most, before a compensated one takes their sum
    Strip<Strip<Sum<real>, 2>, CLASSES> of_classes;
    Strip<Sum<real>, 2> of_entropy;

    static INLINE unsigned row_threads() { return blockDim.x / ClassThreads; }
    static INLINE unsigned span() { return min(blockDim.x, PLAIN_ADDS * row_threads()); }
    static INLINE Index class_at(Index first_class, int k) {
        return first_class + threadIdx.x % ClassThreads + k * ClassThreads;
    }

    // Add the `count` rows from `first` on, for the AT_ONCE classes from `first_class` on.
    INLINE void add(const Job& job, const RowSummary<Kind>* summaries, Index first, unsigned count,
                    Index first_class) {
        // An image's classes start in the same bank of a tile, so each starts at another row.
        unsigned apart = max(32 / ClassThreads, 1) * (sizeof(Element) == 2 ? 2 : 1);
        bool is_image = job.is_tiled && job.operands[INPUT].stride == sizeof(Element);
        unsigned ahead = threadIdx.x % ClassThreads * apart % 64;
        if (!is_image || ahead >= count) ahead = 0;
        Strip<TwoSums, CLASSES> recent = {};
        TwoSums entropy = {};
#pragma unroll 1
        for (unsigned i = threadIdx.x / ClassThreads; i < count; i += row_threads()) {
            unsigned r = i + ahead < count ? i + ahead : i + ahead - count;
            RowSummary<Kind> summary = summaries[r];
            if (summary.is_masked()) continue;
            FOR_EACH(k, recent) if (Index j = class_at(first_class, k); j < job.classes)
                recent.at[k] = Plus()(recent.at[k], summary.terms(job, first + r, j, entropy));
        }
        FOR_EACH(k, recent) if (first_class + k * ClassThreads < job.classes)
            FOR_EACH(t, entropy) of_classes.at[k].at[t].add_quickly(recent.at[k].at[t]);
        if (Kind != OF_IDS) add_each(of_entropy, entropy);
    }

    // Move the classes' sums to the section's scratch, or add them to what is there.
    INLINE void save(const Job& job, Index section, Index first_class, bool adds) {
        unsigned threads = max(ClassThreads, 32);  // of a part
        Pair* saved =
            class_pairs(job, section * parts_of_section<ClassThreads>() + threadIdx.x / threads);
        FOR_EACH(k, of_classes) {
            auto sums = across_lanes(lanes_of(32), rounded(of_classes.at[k]), Plus(), ClassThreads);
            Index j = class_at(first_class, k);
            if (j < job.classes && threadIdx.x % threads < ClassThreads)
                saved[j] = Plus()(Pair{sums.at[0], sums.at[1]}, adds ? saved[j] : Pair{});
        }
        of_classes = {};
    }
};

template <Targets Kind, int ClassThreads> INLINE void sum_section(const Job& job, Index section) {
    ClassSums<Kind, ClassThreads> sums;
    auto summaries = (RowSummary<Kind>*)own_shared_memory();
    Index group = quotient(section, job.sections);
    Index begin = group * job.group_size + (section - group * job.sections) * job.section_size;
    Index end = min((group + 1) * job.group_size, begin + job.section_size);
    // Where the registers hold all classes, the sums stay there until the section ends.
    bool holds_all = job.classes <= sums.AT_ONCE;
    for_each_tile(job, begin, end, [&](const Job& tile, Index first, Index last) INLINE_LAMBDA {
#pragma unroll 1
        for (; first < last; first += sums.span()) {
            unsigned count = min(last - first, Index(sums.span()));
            __syncthreads();  // Other threads may still be reading the last span's summaries.
#pragma unroll 1
            for (unsigned r = threadIdx.x / job.threads_per_item; r < count;
                 r += blockDim.x / job.threads_per_item) {
                TwoSums entropy = {};
                RowSummary<Kind> summary(tile, first + r, entropy);
                if (Kind == OF_IDS) add_each(sums.of_entropy, entropy);
                if (thread_in_item(job) == 0) summaries[r] = summary;
            }
            __syncthreads();
#pragma unroll 1
            for (Index first_class = 0; first_class < job.classes; first_class += sums.AT_ONCE) {
                sums.add(tile, summaries, first, count, first_class);
                if (!holds_all) sums.save(job, section, first_class, first > begin);
            }
        }
    });
    if (holds_all) sums.save(job, section, 0, false);
    if (!has(job, CROSS_ENTROPY)) return;
    Pair own = {sums.of_entropy.at[0].value(), sums.of_entropy.at[1].value()};
    Pair total = all_reduce(job, blockDim.x, own, Plus());
    if (threadIdx.x == 0) ((Pair*)job.scratch)[section] = total;
}

template <Targets Kind, int ClassThreads> INLINE void dice_sums(const Job& job) {
    for (Index section = blockIdx.x; section < job.groups * job.sections; section += gridDim.x)
        sum_section<Kind, ClassThreads>(job, section);
}

// Have an item's threads add up pairs that are `stride` apart, and store them as the group's k-th.
INLINE void write_pair(const Job& job, const Pair* pairs, Index count, Index stride, Role first,
                       Role second, Index group, Index k) {
    Strip<Sum<double>, 2> sums;
    for (Index i = thread_in_item(job); i < count; i += job.threads_per_item) {
        Pair pair = pairs[i * stride];
        FOR_EACH(t, sums) sums.at[t].add(pair.at[t]);
    }
    Pair total = all_reduce_sum(job, Pair{sums.at[0].value(), sums.at[1].value()});
    if (thread_in_item(job) != 0) return;
    ((real*)address_of(job, first, group))[k] = total.at[0];
    ((real*)address_of(job, second, group))[k] = total.at[1];
}

// The second launch. A group has an item for each class that is scored, and one for the
// cross-entropy, whose sums run over all of an example's images even where each is a group.
template <int ClassThreads> INLINE void add_dice_sections(const Job& job) {
    Index scored = job.dims[DIM_SCORED], images = job.dims[DIM_IMAGES];
    Index parts = job.sections * parts_of_section<ClassThreads>();
    Index at_once = blockDim.x / job.threads_per_item;
    for (Index item = blockIdx.x * at_once + threadIdx.x / job.threads_per_item;
         item < job.groups * (scored + 1); item += gridDim.x * at_once) {
        Index group = quotient(item, scored + 1), k = item - group * (scored + 1);
        if (k < scored) {
            const Pair* pairs = class_pairs(job, group * parts) + (job.classes - scored + k);
            write_pair(job, pairs, parts, job.classes, OVERLAP, MISMATCH, group, k);
        } else if (has(job, CROSS_ENTROPY) && group % images == 0) {
            const Pair* pairs = (Pair*)job.scratch + group * job.sections;
            write_pair(job, pairs, images * job.sections, 1, CROSS_ENTROPY, COUNT, group, 0);
        }
    }
}
