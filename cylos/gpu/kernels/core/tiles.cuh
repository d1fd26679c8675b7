// Copies between global and shared memory, in which neighbouring threads move neighbouring packs.
//
// A thread that took a short row of its own straight from global memory would use a fraction of
// each sector. So would packs that straddle an array's alignment. Instead a block copies a *tile*,
// a span of items, to shared memory. The kernel runs there unchanged, and its results are copied
// back. gpu/_tiles.py chooses the operands, and lays them out.

// Copy `count` elements from global memory, or else to it. A load may still be in flight on return.
template <bool Loads>
INLINE void copy_line(Team team, char* in_shared, char* in_global, unsigned count) {
    Element *near = (Element*)in_shared, *far = (Element*)in_global;
    unsigned head = min(head_at(far), Index(count)), packs = (count - head) / (2 * PACK) * 2;
    uint4* far_packs = (uint4*)(far + head);
    if (Bits(near + head) % 16 == 0) {
        // An asynchronous copy bypasses the registers, so that all loads are in flight at once.
        uint4* near_packs = (uint4*)(near + head);
#pragma unroll 1
        for (unsigned p = team.thread; p < packs; p += team.size) {
            if (Loads) __pipeline_memcpy_async(near_packs + p, far_packs + p, sizeof(uint4));
            else far_packs[p] = near_packs[p];
        }
    } else {
        // The two sides are aligned differently, so shared memory's goes by single elements.
        typedef Strip<Element, PACK> Loose;
        Loose* loose = (Loose*)(near + head);
#pragma unroll 1
        for (unsigned p = team.thread; p < packs; p += 4 * team.size) {
            Strip<uint4, 4> bits = {};  // Four loads are in flight at once.
            FOR_EACH(k, bits) if (unsigned q = p + k * team.size; q < packs)
                bits.at[k] = Loads ? far_packs[q] : bit_cast<uint4>(Loose(loose[q]));
            FOR_EACH(k, bits) if (unsigned q = p + k * team.size; q < packs) {
                if (Loads) loose[q] = bit_cast<Loose>(bits.at[k]);
                else far_packs[q] = bits.at[k];
            }
        }
    }
#pragma unroll 1
    for (unsigned i = team.thread; i < count - packs * PACK; i += team.size) {
        unsigned j = i < head ? i : i + packs * PACK;
        (Loads ? near : far)[j] = (Loads ? far : near)[j];
    }
}

INLINE void finish_loading() {
    __pipeline_commit();
    __pipeline_wait_prior(0);
}

// Load the tile's arguments, or else store its results. Dense rows make one line. Where the classes
// are the outer axis, as in an image, each class is a line, and a warp copies it.
template <bool Loads> INLINE void copy_tile(const Job& job, Index first, unsigned items) {
    __syncthreads();
#pragma unroll
    for (int role = 0; role < OWN_ROLES; role++) {
        const Operand& operand = job.operands[role];
        if (!(Loads ? operand.loads_tile : operand.stores_tile)) continue;
        char* near = (char*)own_shared_memory() + operand.tile_start;
        char* far = address_of(job, Role(role), first);
        unsigned count = items * unsigned(operand.stride) / sizeof(Element);
        bool by_class = operand.tile_class_stride > operand.stride;
        Team team = by_class ? lanes_of(32) : Team{threadIdx.x, blockDim.x};
        unsigned line = by_class ? threadIdx.x / 32 : 0, lines = by_class ? job.classes : 1;
#pragma unroll 1
        for (; line < lines; line += blockDim.x / 32)
            copy_line<Loads>(team, near + line * operand.tile_class_stride,
                             far + line * operand.class_stride, count);
    }
    if (Loads) finish_loading(), __syncthreads();
}

// Call `work(tile, first, last)` on spans of the items [first, end). `tile` is the job, with its
// operands in shared memory. All of a block's threads must call this with the same items.
// If the job is not tiled, there is one call, on the operands where they are.
template <class Work> INLINE void for_each_tile(const Job& job, Index first, Index end, Work work) {
    do {
        Job tile = job;
        Index last = end;
        if (job.is_tiled) {
            Index end_of_run = (quotient(first, job.run_items) + 1) * job.run_items;
            last = min(min(first + job.tile_items, end_of_run), end);
            copy_tile<true>(job, first, last - first);
#pragma unroll
            for (int role = 0; role < OWN_ROLES; role++) {
                Operand& operand = tile.operands[role];
                if (!operand.loads_tile && !operand.stores_tile) continue;
                operand.data = (char*)own_shared_memory() + operand.tile_start;
                operand.data -= first * operand.stride;
                operand.class_stride = operand.tile_class_stride, operand.ndim = 1;
            }
        }
        work(tile, first, last);
        if (job.is_tiled) copy_tile<false>(job, first, last - first);
        job.exchanges = tile.exchanges, first = last;
    } while (job.is_tiled && first < end);
}
