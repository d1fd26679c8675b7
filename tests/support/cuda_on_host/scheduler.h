// What a kernel asks of the scheduler.
#pragma once

struct dim3 {
    unsigned x;
};

// `const` lets the compiler keep these in registers, which each fiber has its own of.
[[gnu::const]] dim3 host_thread_index(), host_block_index(), host_block_size(), host_grid_size();
void host_block_barrier(int line);
unsigned long long host_shuffle(unsigned mask, unsigned long long value, int source_lane);
void host_warp_barrier(unsigned mask);
void host_atomic(const void* address, int size);
