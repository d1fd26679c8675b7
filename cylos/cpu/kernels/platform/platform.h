/* What differs by processor: its features, control registers, cache hints and half precision. */
#ifndef CYLOS_PLATFORM_H
#define CYLOS_PLATFORM_H

#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define FUSES_MULTIPLY_ADD 1
#else
#define FUSES_MULTIPLY_ADD 0
#endif

#if defined(__x86_64__)
/* These match the flags in setup.py. Every processor with AVX2 also has F16C. */
static inline int cpu_has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
static inline int cpu_has_avx512(void) {
    return cpu_has_avx2() && __builtin_cpu_supports("avx512f") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl");
}
#else
static inline int cpu_has_avx2(void) { return 0; }
static inline int cpu_has_avx512(void) { return 0; }
#endif

/* Set this thread's floating-point mode, and return the old one. Setting all of it
   keeps results independent of which thread runs a task. `flush` turns subnormal
   results, which cost an x86 core over 100 cycles each, into zeros. */
static inline unsigned enter_float_mode(int flush) {
#if defined(__x86_64__)
    unsigned saved = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK | _MM_ROUND_NEAREST | (flush ? _MM_FLUSH_ZERO_ON : 0));
    return saved;
#else
    return 0;
#endif
}

static inline void leave_float_mode(unsigned saved) {
#if defined(__x86_64__)
    _mm_setcsr(saved);
#endif
}

static inline ptrdiff_t fetch_add(ptrdiff_t *counter, ptrdiff_t amount) {
    return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
}

static inline ptrdiff_t load_counter(const ptrdiff_t *counter) {
    return __atomic_load_n(counter, __ATOMIC_RELAXED);
}

/* These take integers, since the address may lie beyond the end of its array. */
static inline void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address); }
static inline void prefetch_to_l2(uintptr_t address) {
    __builtin_prefetch((const void *)address, 0, 2);
}

/* Make the compiler finish its stores, and read memory afresh. */
static inline void keep_stores(const void *address) { __asm__("" : : "r"(address) : "memory"); }

/* These convert as many whole vectors as the hardware can, and return the elements done. */
static inline ptrdiff_t widen_halves(const uint16_t *from, float *to, ptrdiff_t count) {
    ptrdiff_t i = 0;
#if defined(__AVX512F__)
    for (; i + 16 <= count; i += 16)
        _mm512_storeu_ps(to + i, _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(from + i))));
#elif defined(__F16C__)
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from + i))));
#endif
    return i;
}

static inline ptrdiff_t narrow_to_halves(const float *from, uint16_t *to, ptrdiff_t count) {
    ptrdiff_t i = 0;
#if defined(__AVX512F__)
    for (; i + 16 <= count; i += 16)
        _mm256_storeu_si256((__m256i *)(to + i), _mm512_cvtps_ph(_mm512_loadu_ps(from + i), 0));
#elif defined(__F16C__)
    for (; i + 8 <= count; i += 8)
        _mm_storeu_si128((__m128i *)(to + i), _mm256_cvtps_ph(_mm256_loadu_ps(from + i), 0));
#endif
    return i;
}

#endif
