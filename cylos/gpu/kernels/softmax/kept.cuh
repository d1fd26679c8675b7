// A row that is visited several times, and so is kept in shared memory.
//
// The row is cut into *segments*, which its warps take in turn. A warp has room for one, of
// job.kept_packs for each lane, and needs no barrier with other warps to load it or to use it.
// A row that has more segments than warps is *streamed*. Each pass then loads them again, and
// starts from the end where the last pass stopped: with the one that is still here, and next with
// those that the L2 cache is likeliest to hold. The rows of a tile are in shared memory already.

struct KeptRow {
    const Job& job;
    Index row, begin, end;
    Role output;
    RowPart part = {};  // of the segment at hand
    int passes = 0;

    // The packs of a team's shared memory for each array. The first few are for the row's head.
    static constexpr int HEAD_PACKS = SECTOR_BYTES / sizeof(uint4);
    INLINE unsigned room() const {
        return HEAD_PACKS + job.kept_packs * min(job.threads_per_item, 32);
    }

    // With job.keeps_target, a segment of the target is kept after that of the logits.
    INLINE unsigned target_offset() const { return room() * sizeof(uint4); }
    INLINE Run target() const {
        if (!job.keeps_target) return row_of(job, TARGET, row);
        return {part.row.data + target_offset(), sizeof(Element), ELEMENT_DTYPE, true};
    }

    // Call `visit()` with each of this warp's segments at hand.
    template <class Visit> INLINE void for_each_segment(Visit visit) {
        if (job.is_tiled) {
            part = part_of(job, row_of(job, INPUT, row));
            return visit();
        }
        // The packs follow the alignment of the output, and the loads adapt to it.
        Run leader = row_of(job, output, row);
        if (!leader.is_dense()) leader = row_of(job, INPUT, row);
        unsigned head = leader.is_dense() ? min(head_at(leader.address(begin)), end - begin) : 0;
        unsigned size = job.kept_packs * PACK * lanes_of(job.threads_per_item).size;
        Index step = Index(job.kept_packs * PACK) * job.threads_per_item;
        Index first = begin + head + thread_in_item(job) / 32 * size;
        int count = job.is_streamed && first < end ? 1 + quotient(end - 1 - first, step) : 1;
#pragma unroll 1
        for (int n = 0; n < count; n++) {
            Index start = first + (passes % 2 ? n : count - 1 - n) * step;
            if (n > 0 || passes == 0) load(start, size, start == begin + head ? head : 0);
            visit();
        }
        passes++;
    }

    // Each visit is `visit(place, logits)`.
    template <class Visit> INLINE void for_each(Visit visit) {
        for_each_segment([&] { part.for_each(visit); });
    }

    // Bring in the classes from start - head up to start + size, as far as the row has them.
    INLINE void load(Index start, unsigned size, unsigned head) {
        Team lanes = lanes_of(job.threads_per_item);
        Index first = min(start - head, end), last = min(start + size, end);
        // An odd distance in packs between the teams of a warp puts them in different banks.
        unsigned offset = threadIdx.x / lanes.size * (room() * (1 + job.keeps_target) | 1);
        Element* kept = (Element*)(own_shared_memory() + offset + HEAD_PACKS) - start;
        part = {lanes, {(char*)kept, sizeof(Element), ELEMENT_DTYPE, true}, first, last, head,
                (unsigned(last - first) - head) / PACK};
        auto copy = [&](Run to, Run from) {
            if (from.is_dense())
                return copy_line<true>(lanes, to.address(first), from.address(first), last - first);
#pragma unroll 8
            for (Index j = first + lanes.thread; j < last; j += lanes.size) to.set(j, from.at(j));
        };
        lanes.sync();  // Other lanes may still be reading the last segment.
        copy(part.row, row_of(job, INPUT, row));
        if (job.keeps_target) copy(target(), row_of(job, TARGET, row));
        finish_loading(), lanes.sync();
    }
};
