/* The memory limit: a threaded loop that only reads and writes a call's bytes. */
#include <stddef.h>
#include <stdint.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

/* Write `words` words to `out`, each made from the words of one to three inputs. */
void store(uint64_t *out, const uint64_t **in, int inputs, ptrdiff_t words) {
    const uint64_t *a = in[0], *b = in[inputs > 1], *c = in[inputs > 2 ? 2 : 0];
#pragma omp parallel for simd schedule(static) if (parallel : words > 8192)
    for (ptrdiff_t i = 0; i < words; i++) out[i] = inputs == 1 ? ~a[i] : a[i] ^ (b[i] | c[i]);
}

/* The same, with stores that pass the caches by. Only whole cache lines are written. */
void stream(uint64_t *out, const uint64_t **in, int inputs, ptrdiff_t words) {
#if defined(__x86_64__)
    const uint64_t *a = in[0], *b = in[inputs > 1], *c = in[inputs > 2 ? 2 : 0];
#pragma omp parallel for schedule(static) if (words > 8192)
    for (ptrdiff_t line = -(uintptr_t)out % 64 / 8; line <= words - 8; line += 8)
        for (ptrdiff_t i = line; i < line + 8; i += 2) {
            __m128i x = _mm_loadu_si128((const __m128i *)(a + i));
            if (inputs > 1)
                x ^= _mm_loadu_si128((const __m128i *)(b + i))
                     | _mm_loadu_si128((const __m128i *)(c + i));
            _mm_stream_si128((__m128i *)(out + i), x);
        }
#else
    store(out, in, inputs, words);
#endif
}

/* Read an argument whose size is not the result's, such as class ids. */
uint64_t scan(const uint64_t *in, ptrdiff_t words) {
    uint64_t seen = 0;
#pragma omp parallel for simd schedule(static) reduction(| : seen) if (parallel : words > 8192)
    for (ptrdiff_t i = 0; i < words; i++) seen |= in[i];
    return seen;
}
