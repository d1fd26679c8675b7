// CUDA's keywords and intrinsics in plain C++. This is included before a kernel's source.
#include <math.h>
#include <stddef.h>
#include <string.h>

#include <tuple>

#include "functions.h"
#include "scheduler.h"

#define __CUDA_ARCH__ 900
#define __global__
#define __device__
#define __shared__
#define shared_memory (*host_shared_memory())  // which makes its declaration that of a function
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define threadIdx host_thread_index()
#define blockIdx host_block_index()
#define blockDim host_block_size()
#define gridDim host_grid_size()
#define __syncthreads() host_block_barrier(__LINE__)
#define __syncwarp host_warp_barrier
#define __cluster_barrier_arrive() void()
#define __cluster_barrier_wait() host_cluster_barrier(__LINE__)
#define __cluster_map_shared_rank host_map_shared
#define __ffs __builtin_ffs
#define UNCHECKED __attribute__((no_sanitize_thread, noinline))

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
template <class A, class B> inline auto min(A a, B b) -> decltype(a + b) { return a < b ? a : b; }
template <class A, class B> inline auto max(A a, B b) -> decltype(a + b) { return a > b ? a : b; }
inline float __saturatef(float x) { return x > 0 ? fminf(x, 1) : 0; }

template <class T> UNCHECKED T __shfl_xor_sync(unsigned mask, T value, int offset) {
    unsigned long long bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = host_shuffle(mask, bits, (threadIdx.x % 32) ^ offset);
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T> UNCHECKED void atomicAdd(T* address, T value) {
    host_atomic(address, sizeof value);
    *address += value;
}

template <class T> UNCHECKED void atomicMax(T* address, T value) {
    host_atomic(address, sizeof value);
    if (value > *address) *address = value;
}

int host_choice();  // of a formula

// For the runner: a kernel's parameter types, and their kinds as NumPy spells them.
template <class... Parameters> std::tuple<Parameters...> host_parameters(void (*)(Parameters...));
template <class Tuple> void host_copy(void** given, Tuple& arguments) {
    std::apply([&](auto&... each) { (memcpy(&each, *given++, sizeof each), ...); }, arguments);
}
template <class T>
constexpr char host_kind = std::is_floating_point_v<T> ? 'f' : std::is_signed_v<T> ? 'i'
                           : std::is_class_v<T> ? 'V' : 'u';
