/* The memory limit: a threaded loop that only reads and writes a call's bytes. */
#include <stddef.h>
#include <stdint.h>

/* Write `words` words to `out`, each made from the words of one to three inputs. */
void stream(uint64_t *out, const uint64_t **in, int inputs, ptrdiff_t words) {
    const uint64_t *a = in[0], *b = in[inputs > 1], *c = in[inputs > 2 ? 2 : 0];
#pragma omp parallel for simd schedule(static) if (parallel : words > 8192)
    for (ptrdiff_t i = 0; i < words; i++) out[i] = inputs == 1 ? ~a[i] : a[i] ^ (b[i] | c[i]);
}

/* Read an argument whose size is not the result's, such as class ids. */
uint64_t scan(const uint64_t *in, ptrdiff_t words) {
    uint64_t seen = 0;
#pragma omp parallel for simd schedule(static) reduction(| : seen) if (parallel : words > 8192)
    for (ptrdiff_t i = 0; i < words; i++) seen |= in[i];
    return seen;
}
