// Handing items to threads, and summing each group's losses. Atomic additions would round
// differently from run to run, so the sum has two stages, each in a fixed order.

// This thread's index among `threads` neighbours, which is a power of two. They may span a cluster,
// since a block's size is a power of two as well, and a cluster's blocks are consecutive.
INLINE unsigned thread_among(unsigned threads) {
    return (blockIdx.x * blockDim.x + threadIdx.x) & (threads - 1);
}

INLINE unsigned thread_in_item(const Job& job) { return thread_among(job.threads_per_item); }

INLINE void write_value(const Job& job, Index group, double value) {
    if (job.summed == VALUE) {  // Otherwise this sums a gradient, whose terms are already scaled.
        double denominator = denominator_of(job, group);
        value = denominator == 0 ? not_a_number() : value * job.scale / denominator;
    }
    scatter_any(address_of(job, VALUE, group), 0, job.operands[VALUE].dtype, repeated<1>(value));
}

// A thread's part in a grid-stride loop over a range: items begin + offset + n * step, below end.
struct Slice {
    Index begin, end, offset, step;
};

// Call `work(job, slice)` on each of this thread's slices, and sum what it returns for each group.
// It returns the sum of the slice's losses in the first thread of an item, and 0 in the others.
template <class Work> INLINE void for_each_slice(const Job& job, Work work) {
    int threads = job.threads_per_piece, thread = thread_among(threads), bits = __ffs(threads) - 1;
    int item_bits = __ffs(job.threads_per_item) - 1, items_at_once = threads >> item_bits;
    for (Index block = blockIdx.x; block < job.blocks; block += gridDim.x) {
        Index number = (block * blockDim.x + threadIdx.x) >> bits;  // of its piece
        Index range = quotient(number, job.pieces), piece = number - range * job.pieces;
        // Only a piece that fits in a warp can lie past the end. All its threads leave together,
        // so none is left waiting in a reduction. With tiles, they stay to help with the copies.
        bool exists = range < job.ranges;
        if (!exists && !job.is_tiled) return;
        Index begin = range * job.range_size, end = begin + job.range_size;
        Slice slice = {begin, end, thread >> item_bits, items_at_once};
        if (job.is_tiled) {
            // The block has a span of one range, or the whole of several short ones.
            Index first_range = range - (threadIdx.x >> bits);
            begin = first_range * job.range_size + piece * job.piece_items;
            end = min(first_range + (blockDim.x >> bits), job.ranges) * job.range_size;
            if (job.pieces > 1) end = min(end, begin + job.piece_items);
        } else {
            // The pieces of a range take its items in turn.
            slice.offset += piece * items_at_once, slice.step *= job.pieces;
        }
        // An empty range may have no grad_output or denominator to read.
        Scale scale = {};
        if (exists && job.range_size && !job.has_own_scales) scale = grad_scale(job, range);
        Sum<double> sum;
        for_each_tile(job, begin, end, [&](Job& tile, Index first, Index last) INLINE_LAMBDA {
            Slice part = slice;
            if (job.is_tiled) part.begin = max(part.begin, first);
            if (job.is_tiled) part.end = max(min(part.end, last), part.begin);
            tile.range_scale = scale;
            sum.add(work(tile, part));
        });
        if (!job.sums || !exists) continue;
        double total = sum.value();
        if (items_at_once > 1) total = all_reduce(job, threads, total, Plus());
        if (thread == 0 && job.pieces > 1) job.piece_sums[number] = total;
        if (thread == 0 && job.pieces == 1) write_value(job, range, total);
    }
}

// `loss_of(job, item)` returns the item's loss to at least the first of its threads.
template <class number = real, class Loss> INLINE void for_each_item(const Job& job, Loss loss_of) {
    for_each_slice(job, [&](const Job& job, const Slice& slice) INLINE_LAMBDA {
        Sum<number> sum;
        for (Index item = slice.begin + slice.offset; item < slice.end; item += slice.step) {
            number loss = loss_of(job, item);
            if (thread_in_item(job) != 0 || !job.writes_value) continue;
            if (job.sums) sum.add(loss);
            else write_value(job, item, loss);
        }
        return sum.value();
    });
}

// The second stage of the sum, in which each block adds up the pieces of one group.
INLINE void add_pieces(const Job& job) {
    const double* piece_sums = job.piece_sums + blockIdx.x * job.pieces;
    Sum<double> sum;
    // The block has little to do but wait for memory, so each thread keeps several loads in flight.
    Strip<double, 16> loaded;
    for (Index first = threadIdx.x; first < job.pieces; first += loaded.size * blockDim.x) {
        FOR_EACH(k, loaded) {
            Index piece = first + k * blockDim.x;
            loaded.at[k] = piece < job.pieces ? piece_sums[piece] : 0;
        }
        FOR_EACH(k, loaded) sum.add(loaded.at[k]);
    }
    double total = all_reduce(job, blockDim.x, sum.value(), Plus());
    if (threadIdx.x == 0) write_value(job, blockIdx.x, total);
}
