// What the threads of a warp, or of a block, do together.

// Combine a value from each of `size` neighbouring threads, and give all of them the result.
template <class V, class Combine> INLINE V all_reduce(int size, V value, Combine combine) {
    if (size == 1) return value;
    int lane = threadIdx.x % 32, lanes = min(size, 32);
    unsigned mask = ~0u >> (32 - lanes) << (lane & -lanes);
    __syncwarp(mask);  // so that all have read before any writes in place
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

INLINE double all_reduce_sum(int size, double value) {
    return all_reduce(size, value, [](double a, double b) { return a + b; });
}

// What an item's threads have read before this stays read, whatever they then write in place.
INLINE void finish_reading(const Job& job) {
    all_reduce(job.threads_per_item, 0, [](int a, int) { return a; });
}
