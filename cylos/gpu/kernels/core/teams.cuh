// Handing items to teams, and summing each group's losses in two fixed stages.

// A compensated sum: `carry` collects what each addition rounds away.
template <class real> struct Sum {
    real total = 0, carry = 0;

    INLINE void add(real x) {
        real rounded = total + x, taken = rounded - total;
        carry += (total - (rounded - taken)) + (x - taken);
        total = rounded;
    }
    // The carry of an infinite total is NaN.
    INLINE double value() const { return carry == carry ? double(total) + carry : total; }
};

// Combine a value from each of `size` neighbouring threads, and give all of them the result.
template <class V, class Combine> INLINE V across(int size, V value, Combine combine) {
    if (size == 1) return value;
    int lane = threadIdx.x % 32, lanes = min(size, 32);
    unsigned mask = ~0u >> (32 - lanes) << (lane & -lanes);
    __syncwarp(mask);  // what a team has read stays read before any of it writes in place
    for (int offset = lanes / 2; offset; offset /= 2)
        value = combine(value, __shfl_xor_sync(mask, value, offset));
    if (size <= 32) return value;

    V* by_warp = (V*)shared_memory;
    int warps = size / 32;
    __syncthreads();  // the last reduction may still be reading these
    if (lane == 0) by_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = by_warp[lane & (warps - 1)];
    for (int offset = warps / 2; offset; offset /= 2)
        value = combine(value, __shfl_xor_sync(~0u, value, offset));
    return value;
}

INLINE double sum_across(int size, double value) {
    return across(size, value, [](double a, double b) { return a + b; });
}

// What a team has read before this stays read, whatever it then writes in place.
INLINE void finish_reading(const Job& job) {
    across(job.team, 0, [](int a, int) { return a; });
}

INLINE int lane_in_team(const Job& job) { return threadIdx.x & (job.team - 1); }

INLINE double denominator_of(const Job& job, Index group) {
    return job.divisor * item_of<double>(job, DENOMINATOR, group);
}

// What derivatives are multiplied by, in two factors. scales.pxi says why.
template <class real> struct Scale {
    real first, rest;

    INLINE Scale weighed(real weight) const { return {times(weight, first), rest}; }
    INLINE Scale and_then(real factor) const { return {times(first, factor), rest}; }
    INLINE real of(real x) const { return times(first, x) * rest; }
};

// A group's, apart from weights.
template <class real> INLINE Scale<real> grad_scale(const Job& job, Index group) {
    constexpr double limit = sizeof(real) == 8 ? 0x1p768 : 0x1p96;
    double denominator = denominator_of(job, group);
    if (denominator == 0) return {0, 1};
    double numerator = item_of<double>(job, GRAD_OUTPUT, group) * job.scale;
    double size = fabs(numerator), by = fabs(denominator), first = 1;
    if (size > by * limit && size < infinity()) first = limit;
    if (size < by * (1 / limit) && size > 0 && by < infinity()) first = 1 / limit;
    real quotient = real(numerator / (denominator * first));
    return first == 1 ? Scale<real>{quotient, 1} : Scale<real>{real(first), quotient};
}

INLINE void write_value(const Job& job, Index group, double value) {
    if (job.summed == VALUE) {  // a gradient's terms have been scaled one by one
        double denominator = denominator_of(job, group);
        value = denominator == 0 ? not_a_number() : value * job.scale / denominator;
    }
    write_any(address_of(job, VALUE, group), job.operands[VALUE].dtype,
              at_least(value, job.least_value));
}

// A team's share of a span: it is number `worker` of `workers` on the items [begin, end).
struct Share {
    Index span, begin, end, worker, workers;
};

// `work` takes a Share and returns this thread's part of its summed losses.
template <class Work> INLINE void for_each_share(const Job& job, Work work) {
    int teams = job.crew / job.team, in_crew = threadIdx.x & (job.crew - 1);
    for (Index block = blockIdx.x; block < job.blocks; block += gridDim.x) {
        Index crew = block * (blockDim.x / job.crew) + threadIdx.x / job.crew;
        Index span = quotient(crew, job.pieces), piece = crew - span * job.pieces;
        if (span >= job.spans) return;  // only crews within a warp get here, and whole
        Index begin = span * job.span_size, worker = piece * teams + in_crew / job.team;
        double total = work(Share{span, begin, begin + job.span_size, worker, job.pieces * teams});
        if (!job.sums) continue;
        total = sum_across(job.crew, total);
        if (in_crew == 0 && job.pieces > 1) job.piece_sums[crew] = total;
        if (in_crew == 0 && job.pieces == 1) write_value(job, span, total);
    }
}

// `loss_of` takes an item, and returns its loss to at least the team's first thread.
template <class real, class Loss> INLINE void for_each_item(const Job& job, Loss loss_of) {
    for_each_share(job, [&](const Share& share) {
        Sum<real> sum;
        for (Index item = share.begin + share.worker; item < share.end; item += share.workers) {
            real loss = loss_of(item);
            if (lane_in_team(job) != 0 || !job.writes_value) continue;
            if (job.sums) sum.add(loss);
            else write_value(job, item, loss);
        }
        return sum.value();
    });
}

// Call `visit(i, strip)` on a team's part of [begin, end): whole packs where `run` is dense
// and aligned, and single elements elsewhere. `strip` only conveys the size.
template <class T, class Visit>
INLINE void for_each_strip(const Run<T>& run, bool takes_packs, const Share& share, Visit visit) {
    constexpr int N = Stored<T>::pack;
    Index count = share.end - share.begin,
          head = takes_packs ? run.head(share.begin, count) : count;
    Index packs = (count - head) / N;
    for (Index p = share.worker; p < packs; p += share.workers)
        visit(share.begin + head + p * N, Strip<RealOf<T>, N>());
    for (Index i = share.worker; i < count - packs * N; i += share.workers)
        visit(share.begin + (i < head ? i : i + packs * N), Strip<RealOf<T>, 1>());
}

// The second stage: a block for each group.
INLINE void add_pieces(const Job& job) {
    Sum<double> sum;
    for (Index piece = threadIdx.x; piece < job.pieces; piece += blockDim.x)
        sum.add(job.piece_sums[blockIdx.x * job.pieces + piece]);
    double total = sum_across(blockDim.x, sum.value());
    if (threadIdx.x == 0) write_value(job, blockIdx.x, total);
}
