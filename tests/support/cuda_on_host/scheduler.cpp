// Runs a kernel's clusters one after another, and each one's threads as fibers.
//
// A warp runs as far as it can before the next one starts, and so does a block, which is the
// widest skew that a missing barrier could allow.
#include "scheduler.h"

#include <pmmintrin.h>
#include <ucontext.h>

#include <cstdio>
#include <cstring>

#include "checker.h"
#include "sectors.h"

namespace {

// Stacks a power of 2 apart would all compete for the same sets of the cache.
constexpr size_t STACK_SIZE = (64 << 10) + 9 * 64;
constexpr size_t MOST_SHARED_BYTES = 228 << 10, ARGUMENT_BYTES = 4096;
enum State { DONE, AT_WARP_BARRIER, AT_BLOCK_BARRIER, AT_CLUSTER_BARRIER };

struct Span {
    char* begin;
    size_t size, bytes_read, sectors;
};

// runner.py mirrors this.
struct Launch {
    void (*entry)(char*);
    char* arguments;
    unsigned grid, block, cluster, shared_bytes;
    int flushes, counts_sectors, allocations;
    Span* spans;
    size_t block_barriers, cluster_barriers;  // that have been passed
};

struct Copy {
    char* to;
    uint4 bits;
};

struct Fiber {
    void* context[5];
    bool is_idle;  // it has been started, and waits between two kernels
    State state;
    int line, source_lane;
    unsigned mask;
    unsigned long long offered, received;
    std::vector<Copy> copies;  // that it has started
};

// The stacks lie apart from the rest, so that a look at a warp's lanes stays within one page.
Fiber fibers[MOST_RANKS][MOST_THREADS];
alignas(64) char stacks[MOST_RANKS][MOST_THREADS][STACK_SIZE];
uint4 shared[MOST_RANKS][MOST_SHARED_BYTES / sizeof(uint4)];
void* scheduler_context[5];
Launch launch;
Checker checker;
SectorCounter counter;
Thread current;
char error[200];

Fiber& running() { return fibers[current.rank][current.index]; }
char* running_stack() { return stacks[current.rank][current.index]; }

// Unlike swapcontext, this makes no system call. The jump needs a function of its own.
[[gnu::noipa]] void jump_to(void** context) { __builtin_longjmp(context, 1); }
[[gnu::noipa]] void switch_context(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump_to(to);
}

void wait_in(State state) {
    running().state = state;
    switch_context(running().context, scheduler_context);
}

void record(const char* fault) {
    snprintf(error, sizeof error, "%s in block %u, thread %u", fault, current.block, current.index);
}

void fail(const char* fault) {
    record(fault);
    wait_in(DONE);
}

void run_kernels() {
    for (;;) {
        running().is_idle = false;
        launch.entry(launch.arguments);
        running().is_idle = true;
        wait_in(DONE);
    }
}

[[gnu::noipa]] void start_fiber() {
    ucontext_t fresh;
    getcontext(&fresh);
    fresh.uc_stack = {running_stack(), 0, STACK_SIZE};
    makecontext(&fresh, run_kernels, 0);
    setcontext(&fresh);
}

[[gnu::noipa]] void resume(Fiber& fiber) {
    bool is_started = fiber.state != DONE || fiber.is_idle;
    if (is_started) switch_context(scheduler_context, fiber.context);
    else if (!__builtin_setjmp(scheduler_context)) start_fiber();
}

// Returns those of the lanes in `mask` that have given that very mask.
unsigned lanes_with(const Fiber* warp, unsigned mask) {
    unsigned lanes = 0;
    for (unsigned rest = mask; rest; rest &= rest - 1)
        lanes |= unsigned(warp[__builtin_ctz(rest)].mask == mask) << __builtin_ctz(rest);
    return lanes;
}

// Let go the lanes whose masks have all arrived. Returns their mask.
unsigned release_lanes(Fiber* warp, unsigned first) {
    unsigned waiting = 0, released = 0;
    for (int lane = 0; lane < 32; lane++)
        waiting |= unsigned(warp[lane].state == AT_WARP_BARRIER) << lane;
    // Comparing every lane's mask with every other's is slow. Neighbouring lanes mostly give the
    // same mask, so the lanes that share it are found again only when it changes.
    unsigned mask = 0, sharing = 0;
    for (int lane = 0; lane < 32; lane++) {
        Fiber& fiber = warp[lane];
        if (!(waiting >> lane & 1) || fiber.mask & ~waiting) continue;
        if (fiber.mask != mask) mask = fiber.mask, sharing = lanes_with(warp, mask);
        bool agrees = (mask >> fiber.source_lane & 1) && sharing == mask;
        released |= unsigned(agrees) << lane;
    }
    for (int lane = 0; lane < 32; lane++)
        if (released >> lane & 1) warp[lane].received = warp[warp[lane].source_lane].offered;
    if (waiting && !released) {
        current.index = first + __builtin_ctz(waiting);
        record("warp barrier with absent lanes");
    }
    return released;
}

void run_warp(unsigned first) {
    Fiber* warp = fibers[current.rank] + first;
    for (unsigned ready = ~0u; ready && !*error; ready = *error ? 0 : release_lanes(warp, first)) {
        counter.start_over();
        for (int lane = 0; lane < 32 && !*error; lane++)
            if (ready >> lane & 1) current.index = first + lane, resume(warp[lane]);
    }
}

// Whether the first `ranks` blocks from `first` on have all stopped at one place.
bool have_met(unsigned first, unsigned ranks) {
    const Fiber& leader = fibers[first][0];
    for (unsigned rank = first; rank < first + ranks; rank++)
        for (current.index = 0; current.index < launch.block; current.index++) {
            const Fiber& fiber = fibers[rank][current.index];
            if (fiber.state != leader.state || (fiber.state != DONE && fiber.line != leader.line))
                return false;
        }
    return true;
}

// Until it ends, or waits for its cluster.
void run_block() {
    for (;;) {
        for (unsigned first = 0; first < launch.block && !*error; first += 32) run_warp(first);
        if (*error) return;
        if (!have_met(current.rank, 1)) return record("divergent block barrier");
        State state = fibers[current.rank][0].state;
        checker.has_left[current.rank] = state == DONE;
        if (state != AT_BLOCK_BARRIER) return;
        checker.pass_block_barrier(current.rank), launch.block_barriers++;
    }
}

void run_cluster(unsigned first_block) {
    checker.start_cluster(first_block);
    for (;;) {
        for (unsigned rank = 0; rank < launch.cluster && !*error; rank++)
            current = {first_block + rank, 0, rank}, run_block();
        if (*error) return;
        if (!have_met(0, launch.cluster)) return record("divergent cluster barrier");
        if (fibers[0][0].state == DONE) return;
        checker.pass_cluster_barrier(), launch.cluster_barriers++;
    }
}

[[gnu::always_inline]] inline void touch(char* address, size_t size, Access access) {
    if (!launch.entry) return;  // arguments are being packed
    if (size_t(address - running_stack()) < STACK_SIZE) return;
    if (access == READ && size_t(address - launch.arguments) < ARGUMENT_BYTES) return;
    if (const char* fault = checker.check(current, address, size, access)) fail(fault);
    if (!launch.counts_sectors) return;
    // This function is inlined, so the return address is the place of the access in the kernel.
    if (Region* region = find(checker.allocations, address, size))
        region->sectors += counter.add(__builtin_return_address(0), current.index, address, size);
}

}  // namespace

dim3 host_thread_index() { return {current.index}; }
dim3 host_block_index() { return {current.block}; }
dim3 host_block_size() { return {launch.block}; }
dim3 host_grid_size() { return {launch.grid}; }
uint4 (*host_shared_memory())[] { return (uint4(*)[])shared[current.rank]; }

void* host_map_shared(const void* address, unsigned rank) {
    if (rank >= launch.cluster) fail("rank outside the cluster");
    return (char*)shared[rank] + ((const char*)address - (char*)shared[current.rank]);
}

void host_block_barrier(int line) {
    running().line = line;
    wait_in(AT_BLOCK_BARRIER);
}

void host_cluster_barrier(int line) {
    running().line = line;
    wait_in(AT_CLUSTER_BARRIER);
}

void host_start_copy(void* to, const void* from, unsigned long size) {
    if (size != sizeof(uint4) || (size_t(to) | size_t(from)) % size) fail("misaligned copy");
    touch((char*)from, size, READ);
    running().copies.push_back({(char*)to, *(const uint4*)from});
}

void host_finish_copies() {
    for (Copy& copy : running().copies)
        touch(copy.to, sizeof copy.bits, WRITE), memcpy(copy.to, &copy.bits, sizeof copy.bits);
    running().copies.clear();
}

unsigned long long host_shuffle(unsigned mask, unsigned long long value, int source_lane) {
    Fiber& fiber = running();
    fiber.mask = mask, fiber.offered = value, fiber.source_lane = source_lane;
    wait_in(AT_WARP_BARRIER);
    return fiber.received;
}

// The second meeting keeps a lane from running ahead before the others have noted the time.
void host_warp_barrier(unsigned mask) {
    host_shuffle(mask, 0, current.index % 32);
    checker.pass_warp_barrier(current, mask);
    host_shuffle(mask, 0, current.index % 32);
}

void host_atomic(const void* address, int size) { touch((char*)address, size, ATOMIC); }

// The calls that g++ inserts under -fsanitize. No sanitizer library is linked.
extern "C" {
#define ON_ACCESS(size)                                                    \
    void __tsan_read##size(char* address) { touch(address, size, READ); } \
    void __tsan_write##size(char* address) { touch(address, size, WRITE); }
ON_ACCESS(1) ON_ACCESS(2) ON_ACCESS(4) ON_ACCESS(8) ON_ACCESS(16)
void __tsan_read_range(char* address, size_t size) { touch(address, size, READ); }
void __tsan_write_range(char* address, size_t size) { touch(address, size, WRITE); }
void __tsan_init() {}
void __ubsan_handle_type_mismatch_v1() { fail("misaligned access"); }
void __ubsan_handle_add_overflow() { fail("integer overflow"); }
void __ubsan_handle_sub_overflow() { fail("integer overflow"); }
void __ubsan_handle_mul_overflow() { fail("integer overflow"); }
void __ubsan_handle_negate_overflow() { fail("integer overflow"); }
void __ubsan_handle_divrem_overflow() { fail("integer overflow"); }

// Returns the first fault, or an empty string.
const char* host_launch(Launch* given) {
    launch = *given, *error = 0;
    for (unsigned rank = 0; rank < MOST_RANKS; rank++) {
        char* begin = (char*)shared[rank];
        checker.shared[rank] = {begin, begin + (rank < launch.cluster ? launch.shared_bytes : 0)};
    }
    for (Span* span = launch.spans; span < launch.spans + launch.allocations; span++)
        checker.allocations.push_back({span->begin, span->begin + span->size});

    unsigned mode = _mm_getcsr();
    if (launch.flushes) _mm_setcsr(mode | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
    for (unsigned block = 0; block < launch.grid && !*error; block += launch.cluster)
        run_cluster(block);
    _mm_setcsr(mode), launch.entry = nullptr;

    for (unsigned rank = 0; rank < launch.cluster; rank++) {
        checker.shared[rank].forget();
        for (unsigned index = 0; index < launch.block; index++) {
            Fiber& fiber = fibers[rank][index];
            fiber.copies.clear();
            if (*error) fiber.state = DONE, fiber.is_idle = false;  // and so starts afresh
        }
    }
    for (int i = 0; i < launch.allocations; i++) {
        launch.spans[i].bytes_read = checker.allocations[i].bytes_read;
        launch.spans[i].sectors = checker.allocations[i].sectors;
        checker.allocations[i].forget();
    }
    checker.allocations.clear();
    *given = launch;
    return error;
}
}
