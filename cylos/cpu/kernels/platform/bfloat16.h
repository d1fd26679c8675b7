/* Dot products of bfloat16 pairs. Each lane of a vector of floats holds the bits of one pair. */
#ifndef CYLOS_BFLOAT16_H
#define CYLOS_BFLOAT16_H

#include "simd.h"

#if defined(__AVX512F__)
#include <cpuid.h>

/* AMD's instruction does twice the work of a float32 multiply-add. Intel's is the slower of the
   two. This asks the processor itself, since older compilers have no name for the feature. */
INLINE int has_fast_pair_products(void) {
    unsigned features, b, c, d;
    return __builtin_cpu_is("amd") && __get_cpuid_count(7, 1, &features, &b, &c, &d) &&
           features >> 5 & 1;
}

/* The intrinsic would need a compiler flag, and so a SIMD level of its own. */
INLINE floats add_pair_products(floats sums, floats a, floats b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}
#else
INLINE int has_fast_pair_products(void) { return 0; }

INLINE floats add_pair_products(floats sums, floats a, floats b) {
    floats_bits x = (floats_bits)a, y = (floats_bits)b;
    sums += (floats)(x >> 16 << 16) * (floats)(y >> 16 << 16);
    return sums + (floats)(x << 16) * (floats)(y << 16);
}
#endif

/* As a float, a pair may be a subnormal or a NaN, which arithmetic would change. */
INLINE floats repeated_pair(const uint32_t *pair) { return (floats)((floats_bits){0} | *pair); }

#endif
