// Counts the 32-byte sectors of device memory that each of a warp's instructions touches.
//
// A warp's lanes run here one after another. On a GPU they would make their n-th access at one
// place in the code together, so those accesses count as one instruction.
#pragma once
#include <map>
#include <set>
#include <tuple>

struct SectorCounter {
    std::map<std::pair<const void*, unsigned>, unsigned> accesses;  // by place and lane
    std::set<std::tuple<const void*, unsigned, size_t>> touched;    // place, n and sector

    // Return how many sectors this access adds to those of its instruction.
    size_t add(const void* place, unsigned lane, const char* address, size_t size) {
        unsigned n = accesses[{place, lane}]++;
        size_t before = touched.size(), first = size_t(address);
        for (size_t sector = first / 32; sector <= (first + size - 1) / 32; sector++)
            touched.emplace(place, n, sector);
        return touched.size() - before;
    }

    // Lanes whose loops had different lengths are in step again after a barrier.
    void start_over() { accesses.clear(), touched.clear(); }
};
