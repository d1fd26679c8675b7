// CTC, with a block for each sequence and its lattice in scratch. _ops/ctc.py has the mathematics,
// and defines *wide* numbers, which are a mantissa and a power of 2.
//
// Position i of the lattice has blank i and one label. Forward in time that is label i, and paths
// come from position i - 1. Backward it is label i - 1, and they come from position i + 1. So one
// step function serves both directions.

struct Lattice {
    typedef Strip<real, 4> States;  // a blank and a label, as wide numbers

    struct Label {
        Index id;
        int next;       // the index of the next label with the same id, or -1
        bool is_first;  // whether no earlier label has this id
        real score;     // its log-probability in the current frame
    };

    const Job& job;
    Index number, frames, count;
    Label* labels;
    // Two frames' states serve in turn as the current and the next. For a gradient, the forward
    // states of every frame follow them.
    States* states;

    INLINE Lattice(const Job& job, Index number, Index frames, Index count)
        : job(job), number(number), frames(frames), count(count),
          labels((Label*)(job.scratch + blockIdx.x * job.scratch_per_block)),
          states((States*)(labels + count)) {}

    INLINE Index blank() const { return Index(job.options[BLANK]); }
    INLINE States* frame_at(Index i) const { return states + i * (count + 1); }

    INLINE Run frame_of(Role role, Index frame) const {
        Run row = row_of(job, role, number);
        row.data += frame * job.operands[role].dim_stride;
        return row;
    }

    // The two parts of a frame's lse: the max of its logits, and the log of their total. Both are 0
    // if the input already holds log-probabilities.
    INLINE Strip<real, 2> lse_parts(Run row) const {
        if (!job.options[FROM_LOGITS]) return {};
        RowPart part = part_of(job, row);
        Tally<1> tally = {all_reduce_max(job, part.largest())};
        part.for_each([&](auto, auto x) { tally.add_logits(0, x); });
        tally.sums = as_sums(all_reduce_sum(job, rounded(tally.sums)));
        return {tally.maxima.at[0], tally.softmax().log_total()};
    }

    INLINE real log_prob(Strip<real, 2> lse, real x) const {
        return -gap_below(lse.at[0], x) - lse.at[1];
    }

    INLINE void start_at_blank(Index position, States* into) const {
        for (Index i = threadIdx.x; i <= count; i += blockDim.x)
            into[i] = {1, i == position ? real(0) : -infinity(), 1, -infinity()};
        __syncthreads();
    }

    // Return the probabilities that arrive at position i's blank and label, and then its next
    // states, which are those times this frame's probabilities. `way` is 1 forward, -1 backward.
    INLINE Strip<real, 8> step(const States* from, Index i, int way, real blank, real label) const {
        bool has_previous = Bits(i - way) <= Bits(count);
        States own = from[i];
        States previous = has_previous ? from[i - way] : States{1, 0, 1, -infinity()};
        real repeats = i > 0 && i < count && labels[i].id == labels[i - 1].id;
        auto of_blank = wide_exp({blank}), of_label = wide_exp({label});
        return ctc_step({own.at[0], own.at[1], own.at[2], own.at[3], previous.at[2],
                               previous.at[3], repeats, of_blank.at[0], of_blank.at[1],
                               of_label.at[0], of_label.at[1]});
    }

    INLINE double forward(bool keeps) const {
        States* current = frame_at(0);
        start_at_blank(0, current);
        for (Index frame = 0; frame < frames; frame++) {
            Run row = frame_of(INPUT, frame);
            auto lse = lse_parts(row);
            real of_blank = log_prob(lse, row.at(blank()));
            States* following = frame_at(keeps ? frame + 2 : (frame + 1) % 2);
            for (Index i = threadIdx.x; i <= count; i += blockDim.x) {
                real score = i < count ? log_prob(lse, row.at(labels[i].id)) : -infinity();
                auto found = step(current, i, 1, of_blank, score);
                following[i] = bit_cast<Strip<States, 2>>(found).at[1];
            }
            __syncthreads();
            current = following;
        }
        auto last = step(current, count, 1, 0, 0);  // every path ends by arriving at the last blank
        __syncthreads();
        return 0 - (log(double(last.at[0])) + 0.6931471805599453 * last.at[1]);
    }

    // A class's gradient sums over all labels with its id. Atomic additions would round differently
    // from run to run, so link those labels into a list, which one thread then sums in order.
    INLINE void link_repeats() const {
        for (Index i = threadIdx.x; i < count; i += blockDim.x) {
            labels[i].next = -1, labels[i].is_first = true;
            for (Index j = count - 1; j >= 0; j--) {
                if (labels[j].id == labels[i].id && j > i) labels[i].next = int(j);
                if (labels[j].id == labels[i].id && j < i) labels[i].is_first = false;
            }
        }
    }

    INLINE void backward(Scale scale) const {
        link_repeats();
        start_at_blank(count, frame_at(frames % 2));
        for (Index frame = frames - 1; frame >= 0; frame--) {
            Run row = frame_of(INPUT, frame);
            auto lse = lse_parts(row);
            real of_blank = log_prob(lse, row.at(blank())), max_power = -infinity();
            // The forward states are multiplied in place by the backward arrivals, which makes them
            // the posteriors, up to a common factor.
            States* own = frame_at(frame + 2);
            for (Index i = threadIdx.x; i <= count; i += blockDim.x) {
                real score = i > 0 ? log_prob(lse, row.at(labels[i - 1].id)) : -infinity();
                auto found = step(frame_at((frame + 1) % 2), i, -1, of_blank, score);
                frame_at(frame % 2)[i] = bit_cast<Strip<States, 2>>(found).at[1];
                own[i].at[0] *= found.at[0];
                max_power = fmax(max_power, own[i].at[1] += found.at[1]);
                if (i == 0) continue;
                own[i - 1].at[2] *= found.at[2];
                max_power = fmax(max_power, own[i - 1].at[3] += found.at[3]);
                labels[i - 1].score = score;
            }
            max_power = all_reduce_max(job, max_power);
            Strip<real, 2> sums = {};  // of the blanks, and of the labels
            for (Index i = threadIdx.x; i <= count; i += blockDim.x) {
                sums.at[0] += own[i].at[0] * two_to(own[i].at[1] - max_power);
                if (i > 0) sums.at[1] += own[i - 1].at[2] *= two_to(own[i - 1].at[3] - max_power);
            }
            write_frame(frame, lse, of_blank, all_reduce_sum(job, sums), scale);
        }
    }

    INLINE void write_frame(Index frame, Strip<real, 2> lse, real of_blank, Strip<real, 2> sums,
                            Scale scale) const {
        Run grad = frame_of(INPUT_GRAD, frame);
        bool from_logits = job.options[FROM_LOGITS];
        if (from_logits) {
            RowPart logits = part_of(job, frame_of(INPUT, frame));
            logits.for_each([&](auto place, auto x) {
                FOR_EACH(k, x) x.at[k] = scale.of(exp(log_prob(lse, x.at[k])));
                grad.store(place, x);
            });
        } else {
            fill(frame, 0);
        }
        __syncthreads();
        auto store = [&](Index id, real score, real share) {
            grad.set(id, scale.of((from_logits ? exp(score) : 0) - share / total_of(sums)));
        };
        if (threadIdx.x == 0) store(blank(), of_blank, sums.at[0]);
        for (Index i = threadIdx.x; i < count; i += blockDim.x) {
            if (!labels[i].is_first) continue;
            real share = 0;
            for (Index j = i; j >= 0; j = labels[j].next) share += frame_at(frame + 2)[j].at[2];
            store(labels[i].id, labels[i].score, share);
        }
        __syncthreads();
    }

    INLINE void fill(Index frame, real x) const {
        part_of(job, frame_of(INPUT_GRAD, frame)).fill(x);
    }
};

// Return where a sequence's labels start in its row of the targets. If all sequences are joined in
// one row, that is the sum of the earlier ones' lengths, or -1 if those are out of range.
INLINE Index first_label(const Job& job, Index number) {
    Index first = 0, is_bad = 0;
    Index joined = job.dims[DIM_JOINED], start = joined ? number - number % joined : number;
    for (Index i = start + threadIdx.x; i < number; i += blockDim.x) {
        Index length = item_of<Index>(job, TARGET_LENGTHS, i);
        if (Bits(length) > Bits(job.dims[DIM_LABELS])) is_bad = 1;
        else first += length;
    }
    first = all_reduce_sum(job, first), is_bad = all_reduce_sum(job, is_bad);
    return is_bad || first > job.dims[DIM_LABELS] ? -1 : first;
}

INLINE void ctc(const Job& job) {
    for_each_item(job, [&](const Job& job, Index number) {
        real weight = item_of<real>(job, SAMPLE_WEIGHT, number);
        Index frames = item_of<Index>(job, INPUT_LENGTHS, number), first = first_label(job, number);
        Index count = item_of<Index>(job, TARGET_LENGTHS, number);
        Index room = job.dims[DIM_LABELS] - first;
        Index joined = job.dims[DIM_JOINED];
        bool is_last = joined && (number + 1) % joined == 0;
        bool has_frames = Bits(frames) <= Bits(job.dims[DIM_FRAMES]);
        bool has_labels = first >= 0 && Bits(count) <= Bits(room) && (!is_last || count == room);
        if (!has_frames && weight != 0) report(job, INPUT_LENGTHS, number * job.classes);
        if (!has_labels && (weight != 0 || joined))
            report(job, TARGET_LENGTHS, number * job.classes);

        int is_bad = weight == 0 || !has_frames || !has_labels;
        bool fits = count <= frames;  // otherwise there is neither a path nor room for the lattice
        Lattice lattice(job, number, frames, is_bad || !fits ? 0 : count);
        Run targets = row_of(job, TARGET, number);
        targets.stride = job.operands[TARGET].dim_stride;
        for (Index i = threadIdx.x; !is_bad && i < count; i += blockDim.x) {
            Index id = read_any<Index>(targets.address(first + i), targets.dtype);
            is_bad = Bits(id) >= Bits(job.classes) || id == lattice.blank();
            if (is_bad) report(job, TARGET, number * job.dims[DIM_LABELS] + first + i);
            if (fits) lattice.labels[i].id = id;
        }
        is_bad = all_reduce_sum(job, is_bad);
        if (!job.has_results) return real(0);

        bool wants_grad = has(job, INPUT_GRAD);
        real loss = is_bad ? not_a_number() : fits ? real(lattice.forward(wants_grad)) : infinity();
        if (job.options[PER_LABEL] && !is_bad && count > 0) weight /= count;
        if (job.options[ZERO_INFINITY] && loss == infinity()) weight = 0;
        if (!wants_grad) return times(weight, loss);
        Scale scale = row_scale(job, number, weight);
        frames = scale.first == 0 ? 0 : is_bad ? job.dims[DIM_FRAMES] : frames;
        bool is_finite = fabs(loss) < infinity();
        if (frames && is_finite) lattice.backward(scale);
        for (Index frame = is_finite ? frames : 0; frame < job.dims[DIM_FRAMES]; frame++)
            lattice.fill(frame, frame < frames ? not_a_number() : 0);
        return times(weight, loss);
    });
}
