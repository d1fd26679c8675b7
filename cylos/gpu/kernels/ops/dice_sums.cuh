// The Dice loss's sums over all samples of a group. _ops/dice/kernels.py defines them.
//
// A softmax sums along a row, and Dice then sums down the classes' columns. So a block takes a
// *span* of rows in two phases. First the threads share out the rows, and leave a summary of each in
// shared memory. Then they share out the classes, and each adds up its own in registers.
//
// Atomic additions would round differently from run to run. So each block takes a section of a group
// and leaves its sums in scratch, and a second launch adds up those.

enum Targets { OF_IDS, OF_PROBABILITIES, OF_MASKS };  // The last go with a sigmoid.

struct RowSummary {
    real weight, row_max, other_exps, inverse_total, log_total;
    unsigned label;
};

// All of the row's threads must call this.
template <Targets Kind> INLINE RowSummary summary_of(const Job& job, Index row) {
    Sample sample = sample_at(job, row, Kind == OF_IDS);
    if (Kind == OF_MASKS || sample.weight == 0) return {sample.weight};
    RowPart part = part_of(job, row_of(job, INPUT, row));
    Tally<1> tally;
    tally.maxima.at[0] = all_reduce_max(job, part.largest());
    part.for_each([&](auto, auto x) { tally.add_logits(0, x); });
    tally.sums = as_sums(all_reduce_sum(job, rounded(tally.sums)));
    Softmax s = tally.softmax();
    real log_total = has(job, CROSS_ENTROPY) ? s.log_total() : 0;
    return {sample.factor(), s.row_max, s.other_exps(), 1 / s.total(), log_total,
            unsigned(sample.label)};
}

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

// A thread's sums in the second phase. Neighbouring threads take neighbouring classes, and each takes
// a few that are ClassThreads apart. The threads that have the same classes take the rows in turn.
template <Targets Kind, int ClassThreads> struct ClassSums {
    static constexpr int CLASSES = 4, AT_ONCE = CLASSES * ClassThreads;
    static constexpr int PLAIN_ADDS = 32;  // at most, before a compensated one takes their sum
    Strip<Strip<Sum<real>, 2>, CLASSES> of_classes;  // the overlap and the mismatch
    Strip<Sum<real>, 2> of_entropy;                  // and its count

    static INLINE unsigned row_threads() { return blockDim.x / ClassThreads; }
    static INLINE unsigned span() { return min(blockDim.x, PLAIN_ADDS * row_threads()); }
    static INLINE Index class_at(Index first_class, int k) {
        return first_class + threadIdx.x % ClassThreads + k * ClassThreads;
    }

    // Add the `count` rows from `first` on, for the AT_ONCE classes from `first_class` on.
    INLINE void add(const Job& job, const RowSummary* summaries, Index first, unsigned count,
                    Index first_class) {
        // An image's classes start in the same bank of a tile, so each starts at another row.
        unsigned apart = max(32 / ClassThreads, 1) * (sizeof(Element) == 2 ? 2 : 1);
        bool is_image = job.is_tiled && job.operands[INPUT].stride == sizeof(Element);
        unsigned ahead = is_image ? threadIdx.x % ClassThreads * apart % count : 0;
        real alpha = job.options[ALPHA], beta = job.options[BETA];
        auto class_weights = repeated<CLASSES>(real(1));
        FOR_EACH(k, class_weights)
            if (Index j = class_at(first_class, k); has(job, WEIGHT) && j < job.classes)
                class_weights.at[k] = row_of(job, WEIGHT, first).at(j);
        Strip<Strip<real, 2>, CLASSES> recent = {};
        Strip<real, 2> entropy = {};
#pragma unroll 1
        for (unsigned i = threadIdx.x / ClassThreads; i < count; i += row_threads()) {
            unsigned r = i + ahead < count ? i + ahead : i + ahead - count;
            RowSummary s = summaries[r];
            if (s.weight == 0) continue;
            Run logits = row_of(job, INPUT, first + r), targets = row_of(job, TARGET, first + r);
            FOR_EACH(k, recent) {
                Index j = class_at(first_class, k);
                if (j >= job.classes) continue;
                auto target = repeated<1>(Kind == OF_IDS ? real(j == s.label) : targets.at(j));
                if (Kind != OF_IDS)
                    validate(job, TARGET, (first + r) * job.classes + j, target, {real(1)});
                real x = logits.at(j), q = target.at[0], w = class_weights.at[k];
                Strip<real, 4> of_logit = sigmoid_terms({x, q});  // p, 1 - p and the cross-entropy
                if (Kind != OF_MASKS) {
                    // 1 - p would cancel where p is near 1.
                    real gap = gap_below(s.row_max, x), e = exp_of_gap(-gap);
                    of_logit = {e * s.inverse_total, ((1 - e) + s.other_exps) * s.inverse_total,
                                times(q, gap + s.log_total)};
                }
                auto terms = dice_terms({of_logit.at[0], of_logit.at[1], q, alpha, beta});
                FOR_EACH(t, terms) recent.at[k].at[t] += s.weight * terms.at[t];
                if (!has(job, CROSS_ENTROPY)) continue;
                entropy.at[0] += s.weight * (has(job, WEIGHT) ? times(w, of_logit.at[2]) : of_logit.at[2]);
                // A mean counts the labels' weights, or the samples, or the elements.
                entropy.at[1] += s.weight * (Kind == OF_IDS ? w * q : real(Kind == OF_MASKS || j == 0));
            }
        }
        FOR_EACH(k, recent) add_each(of_classes.at[k], recent.at[k]);
        if (has(job, CROSS_ENTROPY)) add_each(of_entropy, entropy);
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
    RowSummary* summaries = (RowSummary*)own_shared_memory();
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
                RowSummary summary = summary_of<Kind>(tile, first + r);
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
