// Exchanges between the threads of a warp, a block or a cluster of blocks.

// Neighbouring threads that share some work, and this one's index among them. If they lie within a
// warp, `mask` has their lanes.
struct Team {
    unsigned thread, size, mask;

    INLINE void sync() const {
        if (size > 1) __syncwarp(mask);
    }
};

// Those of `threads` neighbours that are in this thread's warp.
INLINE Team lanes_of(int threads) {
    unsigned lane = threadIdx.x % 32, size = min(threads, 32);
    return {lane & (size - 1), size, ~0u >> (32 - size) << (lane & -size)};
}

// Combine a value from each of the lanes by butterfly shuffles, and give all of them the result.
// With a `spacing`, a lane meets only those that are a multiple of it away.
template <class V, class Combine>
INLINE V across_lanes(Team lanes, V value, Combine combine, int spacing = 1) {
#pragma unroll
    for (int offset = spacing; offset < 32; offset *= 2) {
        if (offset >= lanes.size) break;
        auto words = bit_cast<Strip<unsigned, sizeof(V) / 4>>(value);
        FOR_EACH(k, words) words.at[k] = __shfl_xor_sync(lanes.mask, words.at[k], offset);
        value = combine(value, bit_cast<V>(words));
    }
    return value;
}

// Merge a value from each warp of `threads` neighbours, with one barrier for the block and one for
// the cluster. `merge(lanes, value)` merges one from each lane. Even the threads of a single warp
// meet at a barrier, since results may overwrite the input once all have read it.
template <class V, class Merge>
INLINE V across_warps(const Job& job, int threads, V value, Merge merge) {
    if (threads <= 32) return lanes_of(threads).sync(), value;
    static_assert(2 * (MOST_THREADS / 32 + MOST_CLUSTER) * sizeof(V) <= REDUCTION_BYTES);
    // Other threads may still be reading the last exchange's values, so two buffers take turns.
    V* of_warps = (V*)((char*)shared_memory + job.exchanges++ % 2 * (REDUCTION_BYTES / 2));
    unsigned warps = blockDim.x / 32, blocks = threads >> (__ffs(blockDim.x) - 1);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = merge(Team{0, warps, ~0u}, of_warps[threadIdx.x & (warps - 1)]);
#if IS_CLUSTERED
    // Each block writes into the others' shared memory. If it read from theirs instead, a second
    // barrier would have to keep them from leaving.
    V* of_blocks = of_warps + warps;
    V* own = of_blocks + (blockIdx.x & (blocks - 1));
    if (threadIdx.x < blocks) *(V*)__cluster_map_shared_rank(own, threadIdx.x) = value;
    __cluster_barrier_arrive(), __cluster_barrier_wait();
    value = merge(Team{0, blocks, ~0u}, of_blocks[threadIdx.x & (blocks - 1)]);
#endif
    return value;
}

// Combine a value from each of `threads` neighbours, and give all of them the result.
template <class V, class Combine>
INLINE V all_reduce(const Job& job, int threads, V value, Combine combine) {
    auto merge = [&](Team lanes, V own) { return across_lanes(lanes, own, combine); };
    return across_warps(job, threads, merge(lanes_of(threads), value), merge);
}

struct Plus {
    template <class V> INLINE V operator()(V a, V b) const { return a + b; }
    template <class V, int N> INLINE Strip<V, N> operator()(Strip<V, N> a, Strip<V, N> b) const {
        FOR_EACH(k, a) a.at[k] += b.at[k];
        return a;
    }
};
struct Greater {
    INLINE real operator()(real a, real b) const { return fmax(a, b); }
};
struct Lesser {
    INLINE Index operator()(Index a, Index b) const { return min(a, b); }
};

// These are over the threads of an item.
template <class V> INLINE V all_reduce_sum(const Job& job, V value) {
    return all_reduce(job, job.threads_per_item, value, Plus());
}
INLINE real all_reduce_max(const Job& job, real value) {
    return all_reduce(job, job.threads_per_item, value, Greater());
}
