// Handing items to threads, and summing each group's losses in two fixed stages.

INLINE int thread_in_item(const Job& job) { return threadIdx.x & (job.threads_per_item - 1); }

INLINE void write_value(const Job& job, Index group, double value) {
    if (job.summed == VALUE) {  // a gradient's terms have been scaled one by one
        double denominator = denominator_of(job, group);
        value = denominator == 0 ? not_a_number() : value * job.scale / denominator;
    }
    write_any(address_of(job, VALUE, group), job.operands[VALUE].dtype,
              at_least(value, job.least_value));
}

// A thread's part in a grid-stride loop over a range: items begin + offset + n * step, below end.
struct Slice {
    Index range, begin, end, offset, step;
};

// `work` takes a Slice and returns this thread's part of its summed losses.
template <class Work> INLINE void for_each_slice(const Job& job, Work work) {
    int threads = job.threads_per_piece, thread = threadIdx.x & (threads - 1);
    int items_at_once = threads / job.threads_per_item;
    for (Index block = blockIdx.x; block < job.blocks; block += gridDim.x) {
        Index number = block * (blockDim.x / threads) + threadIdx.x / threads;  // among all pieces
        Index range = quotient(number, job.pieces), piece = number - range * job.pieces;
        if (range >= job.ranges) return;  // only pieces within a warp get here, with every thread
        Index begin = range * job.range_size, end = begin + job.range_size;
        Index offset = piece * items_at_once + thread / job.threads_per_item;
        double total = work(Slice{range, begin, end, offset, job.pieces * items_at_once});
        if (!job.sums) continue;
        total = all_reduce_sum(threads, total);
        if (thread == 0 && job.pieces > 1) job.piece_sums[number] = total;
        if (thread == 0 && job.pieces == 1) write_value(job, range, total);
    }
}

// `loss_of` takes an item, and returns its loss to at least the first of its threads.
template <class real, class Loss> INLINE void for_each_item(const Job& job, Loss loss_of) {
    for_each_slice(job, [&](const Slice& slice) {
        Sum<real> sum;
        for (Index item = slice.begin + slice.offset; item < slice.end; item += slice.step) {
            real loss = loss_of(item);
            if (thread_in_item(job) != 0 || !job.writes_value) continue;
            if (job.sums) sum.add(loss);
            else write_value(job, item, loss);
        }
        return sum.value();
    });
}

// Call `visit(i, strip)` on a slice's items: whole packs where `run` is dense
// and aligned, and single elements elsewhere. `strip` only conveys the size.
template <class T, class Visit>
INLINE void for_each_strip(const Run<T>& run, bool takes_packs, const Slice& slice, Visit visit) {
    constexpr int N = Stored<T>::pack;
    Index count = slice.end - slice.begin,
          head = takes_packs ? run.head(slice.begin, count) : count;
    Index packs = (count - head) / N;
    for (Index p = slice.offset; p < packs; p += slice.step)
        visit(slice.begin + head + p * N, Strip<RealOf<T>, N>());
    for (Index i = slice.offset; i < count - packs * N; i += slice.step)
        visit(slice.begin + (i < head ? i : i + packs * N), Strip<RealOf<T>, 1>());
}

// The second stage: a block for each group.
INLINE void add_pieces(const Job& job) {
    Sum<double> sum;
    for (Index piece = threadIdx.x; piece < job.pieces; piece += blockDim.x)
        sum.add(job.piece_sums[blockIdx.x * job.pieces + piece]);
    double total = all_reduce_sum(blockDim.x, sum.value());
    if (threadIdx.x == 0) write_value(job, blockIdx.x, total);
}
