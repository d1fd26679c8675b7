// Runs a kernel's blocks one after another, and each block's threads as fibers.
//
// A warp runs as far as it can before the next one starts, which is the widest skew that
// a missing barrier could allow.
#include "scheduler.h"

#include <ucontext.h>

#include <cstdio>

#include "checker.h"

namespace {

constexpr size_t STACK_SIZE = 64 << 10;
enum State { DONE, AT_WARP_BARRIER, AT_BLOCK_BARRIER };

struct Fiber {
    void* context[5];
    bool is_idle;  // it has been started, and waits between two kernels
    State state;
    int line, source_lane;
    unsigned mask;
    unsigned long long offered, received;
    alignas(64) char stack[STACK_SIZE];
};

Fiber fibers[1024];
void* scheduler_context[5];
void (*kernel)(char*);
Region arguments;
Checker checker;
Thread current;
unsigned block_size, grid_size;
char error[200];

// Unlike swapcontext, this makes no system call. The jump needs a function of its own.
[[gnu::noipa]] void jump_to(void** context) { __builtin_longjmp(context, 1); }
[[gnu::noipa]] void switch_context(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump_to(to);
}

void wait_in(State state) {
    fibers[current.index].state = state;
    switch_context(fibers[current.index].context, scheduler_context);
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
        fibers[current.index].is_idle = false;
        kernel(arguments.begin);
        fibers[current.index].is_idle = true;
        wait_in(DONE);
    }
}

[[gnu::noipa]] void start_fiber(Fiber& fiber) {
    ucontext_t fresh;
    getcontext(&fresh);
    fresh.uc_stack = {fiber.stack, 0, STACK_SIZE};
    makecontext(&fresh, run_kernels, 0);
    setcontext(&fresh);
}

[[gnu::noipa]] void resume(Fiber& fiber) {
    bool is_started = fiber.state != DONE || fiber.is_idle;
    if (is_started) switch_context(scheduler_context, fiber.context);
    else if (!__builtin_setjmp(scheduler_context)) start_fiber(fiber);
}

// Let go the lanes whose masks have all arrived. Returns their mask.
unsigned release_lanes(Fiber* warp, unsigned first) {
    unsigned waiting = 0, released = 0;
    for (int lane = 0; lane < 32; lane++)
        waiting |= unsigned(warp[lane].state == AT_WARP_BARRIER) << lane;
    for (int lane = 0; lane < 32; lane++) {
        Fiber& fiber = warp[lane];
        if (!(waiting >> lane & 1) || fiber.mask & ~waiting) continue;
        bool agrees = fiber.mask >> fiber.source_lane & 1;
        for (int other = 0; other < 32; other++)
            agrees &= !(fiber.mask >> other & 1) || warp[other].mask == fiber.mask;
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
    Fiber* warp = fibers + first;
    for (unsigned ready = ~0u; ready && !*error; ready = *error ? 0 : release_lanes(warp, first))
        for (int lane = 0; lane < 32 && !*error; lane++)
            if (ready >> lane & 1) current.index = first + lane, resume(warp[lane]);
}

void run_block() {
    checker.start_block();
    for (;;) {
        for (unsigned first = 0; first < block_size && !*error; first += 32) run_warp(first);
        if (*error) return;
        for (current.index = 0; current.index < block_size; current.index++) {
            const Fiber& fiber = fibers[current.index];
            if (fiber.state != fibers[0].state ||
                (fiber.state != DONE && fiber.line != fibers[0].line))
                return record("divergent block barrier");
        }
        if (fibers[0].state == DONE) return;
        checker.pass_block_barrier();
    }
}

inline void touch(char* address, size_t size, Access access) {
    if (size_t(address - fibers[current.index].stack) < STACK_SIZE) return;
    if (access == READ && arguments.holds(address, size)) return;
    if (const char* fault = checker.check(current, address, size, access)) fail(fault);
}

}  // namespace

dim3 host_thread_index() { return {current.index}; }
dim3 host_block_index() { return {current.block}; }
dim3 host_block_size() { return {block_size}; }
dim3 host_grid_size() { return {grid_size}; }

void host_block_barrier(int line) {
    fibers[current.index].line = line;
    wait_in(AT_BLOCK_BARRIER);
}

unsigned long long host_shuffle(unsigned mask, unsigned long long value, int source_lane) {
    Fiber& fiber = fibers[current.index];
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

// `bounds` holds pairs of addresses: of the arguments, of shared memory, and of each allocation.
// Returns the first fault, or an empty string.
const char* host_launch(void (*entry)(char*), unsigned grid, unsigned block, char** bounds,
                        int pairs) {
    kernel = entry, grid_size = grid, block_size = block, *error = 0;
    arguments = {bounds[0], bounds[1]};
    checker.shared = {bounds[2], bounds[3]};
    for (int i = 2; i < pairs; i++)
        checker.allocations.push_back({bounds[2 * i], bounds[2 * i + 1]});
    for (current.block = 0; current.block < grid && !*error; current.block++) run_block();

    if (*error)  // fibers that stopped midway start afresh
        for (Fiber& fiber : fibers) fiber.state = DONE, fiber.is_idle = false;
    checker.shared.forget();
    for (Region& region : checker.allocations) region.forget();
    checker.allocations.clear();
    return error;
}
}
