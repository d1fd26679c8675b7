/* What Cython cannot say: control registers, cache hints and half-precision instructions. */
#ifndef CYLOS_PLATFORM_H
#define CYLOS_PLATFORM_H

#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__)
#include <immintrin.h>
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

/* Takes an integer, since the address may lie beyond the end of its array. */
static inline void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address); }

/* Stores that must happen are what GCC builds straight-line vector code around. */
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

/* line[i] = table[indices[i]] for 64 floats or doubles. Compilers avoid the gather instruction. */
static inline void gather_line(const void *table, const int *indices, void *line, size_t itemsize) {
    int i = 0;
#if defined(__AVX512F__)
    for (; itemsize == sizeof(float) && i < 64; i += 16)
        _mm512_storeu_ps((float *)line + i,
                         _mm512_i32gather_ps(_mm512_loadu_si512(indices + i), table, 4));
#endif
    for (; i < 64; i++)
        if (itemsize == sizeof(float)) ((float *)line)[i] = ((const float *)table)[indices[i]];
        else ((double *)line)[i] = ((const double *)table)[indices[i]];
}

#if defined(__AVX2__)
/* Transpose the two 4 x 4 blocks that lie side by side in four vectors. */
static inline void transpose_quads(__m256 v[4]) {
    __m256 a = _mm256_unpacklo_ps(v[0], v[1]), b = _mm256_unpackhi_ps(v[0], v[1]);
    __m256 c = _mm256_unpacklo_ps(v[2], v[3]), d = _mm256_unpackhi_ps(v[2], v[3]);
    v[0] = _mm256_shuffle_ps(a, c, 0x44);
    v[1] = _mm256_shuffle_ps(a, c, 0xEE);
    v[2] = _mm256_shuffle_ps(b, d, 0x44);
    v[3] = _mm256_shuffle_ps(b, d, 0xEE);
}
#endif

/* Copy between rows of `width` floats, `pitch` apart, and `width` lines of 64 floats, one
   lane to a row. The last four columns may repeat earlier ones. Returns the rows done. */
static inline ptrdiff_t transpose_rows(float *rows, ptrdiff_t pitch, ptrdiff_t count, float *lines,
                                       ptrdiff_t width, int to_lines) {
    ptrdiff_t row = 0;
#if defined(__AVX2__)
    for (; width >= 4 && row + 8 <= count; row += 8)
        for (ptrdiff_t next = 0; next < width; next += 4) {
            ptrdiff_t column = next + 4 <= width ? next : width - 4;
            float *low = rows + row * pitch + column, *high = low + 4 * pitch;
            float *line = lines + column * 64 + row;
            __m256 v[4];
            for (int k = 0; k < 4; k++)
                v[k] = to_lines ? _mm256_loadu2_m128(high + k * pitch, low + k * pitch)
                                : _mm256_loadu_ps(line + k * 64);
            transpose_quads(v);
            for (int k = 0; k < 4; k++)
                if (to_lines) _mm256_storeu_ps(line + k * 64, v[k]);
                else _mm256_storeu2_m128(high + k * pitch, low + k * pitch, v[k]);
        }
#endif
    return row;
}

#endif
