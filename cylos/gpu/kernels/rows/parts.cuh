// Loops over one thread's part of a row. They visit a pack or a single class at a time.

template <int N> INLINE real running_max(real so_far, Strip<real, N> x) {
    FOR_EACH(k, x) so_far = fmax(so_far, x.at[k]);
    return so_far;
}

// The greater of each of two pairs of halves.
INLINE unsigned greater_halves(unsigned a, unsigned b) {
    if (ELEMENT_DTYPE == FLOAT16)
        return bit_cast<unsigned>(__hmax2(bit_cast<__half2>(a), bit_cast<__half2>(b)));
    return bit_cast<unsigned>(__hmax2(bit_cast<__nv_bfloat162>(a), bit_cast<__nv_bfloat162>(b)));
}

// One thread's classes among [begin, end). The team takes the packs in turn, and then likewise the
// single classes: the `head` before the packs, and those after them.
struct RowPart {
    Team team;
    Run row;
    Index begin, end;
    unsigned head, packs;  // 32 bits count the packs of a row of up to 64 GiB.

    INLINE Place<PACK> pack(unsigned p) const { return {begin + head, p}; }

    template <class Visit> INLINE void for_each_pack(Visit visit) const {
#pragma unroll 1
        for (unsigned p = team.thread; p < packs; p += team.size) visit(pack(p));
    }

    template <class Visit> INLINE void for_each_single(Visit visit) const {
        Index skip = Index(packs) * PACK;
#pragma unroll Job::row_unrolling
        for (Index i = team.thread; i < end - begin - skip; i += team.size)
            visit(Place<1>{begin + (i < head ? i : i + skip), 0});
    }

    template <class Visit> INLINE void for_each_place(Visit visit) const {
        for_each_pack(visit), for_each_single(visit);
    }

    // Each visit is `visit(place, scores)`.
    template <class Visit> INLINE void for_each(Visit visit) const {
        for_each_place([&](auto place) { visit(place, row.load(place)); });
    }

    // This keeps several loads in flight, for short visits to a row in global memory.
    template <class Visit> INLINE void for_each_ahead(Visit visit) const {
        if (!row.is_aligned) return for_each(visit);
        Strip<uint4, 4> bits = {};
        for (unsigned p = team.thread; p < packs; p += bits.size * team.size) {
            FOR_EACH(k, bits)
                if (unsigned q = p + k * team.size; q < packs) bits.at[k] = *row.packs_at(pack(q));
            FOR_EACH(k, bits)
                if (unsigned q = p + k * team.size; q < packs) visit(pack(q), unpack(bits.at[k]));
        }
        for_each_single([&](auto place) { visit(place, row.load(place)); });
    }

    // The max of this thread's classes in each of these rows. Halves are compared two at a time,
    // without being widened.
    template <int N> INLINE Strip<real, N> largest(Strip<Run, N> rows) const {
        auto tops = repeated<N>(real(-infinity()));
        auto pairs = repeated<N>(packed(repeated<PACK>(tops.at[0])).x);
        for_each_place([&](auto place) {
            FOR_EACH(i, rows) {
                if (IS_HALF && place.size > 1 && rows.at[i].is_aligned) {
                    auto words = bit_cast<Strip<unsigned, 4>>(uint4(*rows.at[i].packs_at(place)));
                    FOR_EACH(k, words) pairs.at[i] = greater_halves(pairs.at[i], words.at[k]);
                } else {
                    tops.at[i] = running_max(tops.at[i], rows.at[i].load(place));
                }
            }
        });
        FOR_EACH(i, rows) {
            unsigned pair = pairs.at[i];
            if (IS_HALF && rows.at[i].is_aligned)
                tops.at[i] = running_max(tops.at[i], unpack({pair, pair, pair, pair}));
        }
        return tops;
    }
    INLINE real largest() const { return largest<1>({row}).at[0]; }

    INLINE void fill(real x) const {
        for_each_place([&](auto place) { row.store(place, repeated<decltype(place)::size>(x)); });
    }
};

// The part of the classes [begin, end) that falls to this one of the item's threads.
INLINE RowPart part_of(const Job& job, Run row, Index begin, Index end) {
    int threads = job.threads_per_item;
    Team team = {thread_in_item(job), unsigned(threads), lanes_of(threads).mask};
    // The rows of a tile start at any alignment. Threads that have one each would diverge over
    // their heads, so they gather their packs from the start, as for classes that are not dense.
    bool gathers = job.is_tiled && (team.size == 1 || !row.is_dense());
    row.is_aligned = row.is_dense() && !gathers;
    unsigned head = 0;
    if (row.is_aligned) head = min(head_at(row.address(begin), alignment_in(job)), end - begin);
    unsigned packs = row.is_aligned || gathers ? Bits(end - begin - head) / PACK : 0;
    return {team, row, begin, end, head, packs};
}

INLINE RowPart part_of(const Job& job, Run row) { return part_of(job, row, 0, job.classes); }

// Zeros for a masked row, if the job has this result.
INLINE void clear(const Job& job, Role role, Index row) {
    if (has(job, role)) part_of(job, row_of(job, role, row)).fill(0);
}
