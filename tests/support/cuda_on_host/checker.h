// Decides whether each memory access of a kernel is in bounds and free of races.
//
// Every two bytes of memory remember who last wrote and read them, and when. Two accesses
// conflict if they come from different threads, one writes, and no barrier lies between them.
#pragma once
#include <cstdint>
#include <cstdlib>
#include <vector>

enum Access { READ, WRITE, ATOMIC };

struct Thread {
    uint32_t block, index;
    uint32_t rank;  // of its block in the cluster
};

constexpr unsigned MOST_THREADS = 512, MOST_RANKS = 8;

struct Use {
    uint32_t time;  // 0 for none
    uint32_t block : 21, index : 10, is_atomic : 1;
};

struct History {
    Use write, read, earlier_read;  // the two reads are by different threads
};

struct Region {
    char *begin, *end;
    History* histories[2] = {};  // for single bytes, and for pairs
    size_t bytes_read = 0, sectors = 0;

    bool holds(const char* address, size_t size) const {
        return begin <= address && address + size <= end;
    }
    History& history(const char* address, bool in_pairs) {
        History*& all = histories[in_pairs];
        if (!all) all = (History*)calloc(((end - begin) >> in_pairs) + 1, sizeof(History));
        return all[(address - begin) >> in_pairs];
    }
    void forget() {
        for (History*& all : histories) free(all), all = nullptr;
    }
};

template <class Regions> Region* find(Regions& regions, const char* address, size_t size) {
    for (Region& region : regions)
        if (region.holds(address, size)) return &region;
    return nullptr;
}

struct Checker {
    std::vector<Region> allocations;
    Region shared[MOST_RANKS];
    bool has_left[MOST_RANKS];
    uint32_t now, cluster_start, cluster_barrier, block_barrier[MOST_RANKS];
    // When each thread last met each lane of its warp.
    uint32_t warp_barrier[MOST_RANKS][MOST_THREADS][32];
    uint32_t first_block;  // of the cluster

    void start_cluster(uint32_t block) {
        first_block = block, cluster_start = cluster_barrier = ++now;
        for (bool& left : has_left) left = false;
    }
    void pass_cluster_barrier() { cluster_barrier = ++now; }
    void pass_block_barrier(uint32_t rank) { block_barrier[rank] = ++now; }
    void pass_warp_barrier(Thread thread, unsigned mask) {
        ++now;
        for (int lane = 0; lane < 32; lane++)
            if (mask >> lane & 1) warp_barrier[thread.rank][thread.index][lane] = now;
    }

    bool is_unordered(const Use& use, Thread thread) const {
        if (use.time == 0) return false;
        if (use.block < first_block) return true;
        if (use.time < cluster_barrier) return false;
        if (use.block != thread.block) return true;
        if (use.index == thread.index || use.time < block_barrier[thread.rank]) return false;
        bool same_warp = use.index / 32 == thread.index / 32;
        return !same_warp || use.time >= warp_barrier[thread.rank][thread.index][use.index % 32];
    }

    // Returns what is wrong, or null.
    [[gnu::always_inline]]
    const char* check(Thread thread, char* address, size_t size, Access access) {
        bool is_shared = shared[0].begin <= address && address < shared[MOST_RANKS - 1].end;
        Region* region = is_shared ? find(shared, address, size) : find(allocations, address, size);
        if (!region) return access == READ ? "out-of-bounds read" : "out-of-bounds write";
        if (is_shared && has_left[region - shared]) return "shared memory of a block that has left";
        if (is_shared && region != shared + thread.rank && cluster_barrier == cluster_start)
            return "shared memory of a block that may not have started";
        if (access == READ) region->bytes_read += size;

        Use use = {now, thread.block, thread.index, access == ATOMIC};
        History* first = &region->history(address, size > 1);
        for (size_t pair = 0; 2 * pair < size; pair++) {
            History& past = first[pair];
            if (is_shared && past.write.time < cluster_start) {
                if (access != WRITE) return "read of unset shared memory";
                past = {};
            }
            bool both_atomic = access == ATOMIC && past.write.is_atomic;
            if (!both_atomic && is_unordered(past.write, thread)) return "race after a write";
            if (access == READ) {
                if (past.read.index != use.index || past.read.block != use.block)
                    past.earlier_read = past.read;
                past.read = use;
            } else if (is_unordered(past.read, thread) || is_unordered(past.earlier_read, thread)) {
                return "race after a read";
            } else {
                past.write = use;
            }
        }
        return nullptr;
    }
};
