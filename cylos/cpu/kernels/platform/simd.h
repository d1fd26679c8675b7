/* Vectors of floats and of doubles, in the vector extensions that GCC and Clang share.

   Their operators work lane by lane. Intrinsics appear only where no operator would do. */
#ifndef CYLOS_SIMD_H
#define CYLOS_SIMD_H

#include <math.h>

#include "platform.h"

#define INLINE static inline __attribute__((always_inline))
/* They are aligned as their lanes are, so that any array can be read as vectors. */
#define VECTOR_OF(lane) lane __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(lane))))
#define WIDTH_OF(x) (sizeof(x) / sizeof(x[0]))
#define EACH_LANE(x) for (size_t i = 0; i < WIDTH_OF(x); i++)

typedef VECTOR_OF(float) floats;
typedef VECTOR_OF(double) doubles;
typedef VECTOR_OF(uint32_t) floats_bits;
typedef VECTOR_OF(uint64_t) doubles_bits;

/* A vector, from either a number or a vector. Subtracting 0 changes nothing, not even -0. */
#define splat_floats(x) ((x) - (floats){0})
#define splat_doubles(x) ((x) - (doubles){0})

#define where_floats(mask, a, b) blend_floats(mask, splat_floats(a), splat_floats(b))
#define where_doubles(mask, a, b) blend_doubles(mask, splat_doubles(a), splat_doubles(b))

#if VECTOR_BYTES == 64
#define X86(name) _mm512_##name
#elif VECTOR_BYTES == 32
#define X86(name) _mm256_##name
#elif defined(__x86_64__)
#define X86(name) _mm_##name
#endif

/* From C's own comparisons, GCC would move AVX-512's masks into whole registers. */
#if VECTOR_BYTES == 64
typedef __mmask16 floats_mask;
typedef __mmask8 doubles_mask;
#define COMPARE(kind, a, operator, predicate, b) _mm512_cmp_##kind##_mask(a, b, _CMP_##predicate)
#define BLEND(type, kind, mask, a, b) _mm512_mask_blend_##kind(mask, b, a)
#else
typedef VECTOR_OF(int32_t) floats_mask;
typedef VECTOR_OF(int64_t) doubles_mask;
#define COMPARE(kind, a, operator, predicate, b) (a operator b)
#define BLEND(type, kind, mask, a, b) (type)((mask & (type##_mask)a) | (~mask & (type##_mask)b))
#endif

#define DEFINE_COMPARISON(name, operator, predicate)                  \
    INLINE floats_mask name##_floats(floats a, floats b) {            \
        return (floats_mask)COMPARE(ps, a, operator, predicate, b);   \
    }                                                                 \
    INLINE doubles_mask name##_doubles(doubles a, doubles b) {        \
        return (doubles_mask)COMPARE(pd, a, operator, predicate, b);  \
    }
DEFINE_COMPARISON(less, <, LT_OQ)
DEFINE_COMPARISON(less_equal, <=, LE_OQ)
DEFINE_COMPARISON(equal, ==, EQ_OQ)
DEFINE_COMPARISON(not_equal, !=, NEQ_UQ)

/* The first must be a vector, and the second may be a number. */
#define COMPARED(name, a, b) \
    _Generic(a, floats: name##_floats, doubles: name##_doubles)(a, (b) - (__typeof__(a)){0})
#define less(a, b) COMPARED(less, a, b)
#define less_equal(a, b) COMPARED(less_equal, a, b)
#define greater(a, b) less((b) - (__typeof__(a)){0}, a)
#define greater_equal(a, b) less_equal((b) - (__typeof__(a)){0}, a)
#define equal(a, b) COMPARED(equal, a, b)
#define not_equal(a, b) COMPARED(not_equal, a, b)

#if defined(X86)
#define HOLD(x) __asm__("" : "+v"(x))
#define AT_LEAST(type, kind, x, floor) return X86(max_##kind)(floor, x)
#define AT_MOST(type, kind, x, ceiling) return X86(min_##kind)(ceiling, x)
#define SQUARE_ROOT(kind, function, x) return X86(sqrt_##kind)(x)
#else
#define HOLD(x)
#define AT_LEAST(type, kind, x, floor) return where_##type(less(x, floor), floor, x)
#define AT_MOST(type, kind, x, ceiling) return where_##type(greater(x, ceiling), ceiling, x)
#define SQUARE_ROOT(kind, function, x) EACH_LANE(x) x[i] = function(x[i]); return x
#endif

/* Hides where a value came from, so that the compiler cannot fuse its product with a later sum. */
#if defined(X86)
#define ROUND_NOW(x) HOLD(x)
#elif defined(__aarch64__)
#define ROUND_NOW(x) __asm__("" : "+w"(x))
#else
#define ROUND_NOW(x) __asm__("" : "+m"(x))
#endif

#if defined(X86) && FUSES_MULTIPLY_ADD
#define MULTIPLY_ADD(kind, f, a, b, c) return X86(fmadd_##kind)(a, b, c)
#else
#define MULTIPLY_ADD(kind, f, a, b, c) EACH_LANE(a) a[i] = f(a[i], b[i], c[i]); return a
#endif

/* AVX-512 takes any number apart, and scales one, in an instruction. Others must not call these.
   The significand is in [1, 2), or NaN for a negative number. */
#define SPLITS_NUMBERS (VECTOR_BYTES == 64)
#if SPLITS_NUMBERS
#define SIGNIFICAND(kind, x) \
    return X86(getmant_##kind)(x, _MM_MANT_NORM_1_2, _MM_MANT_SIGN_zero | _MM_MANT_SIGN_nan)
#define EXPONENT(kind, x) return X86(getexp_##kind)(x)
#define TIMES_2_TO(kind, x, n) return X86(scalef_##kind)(x, n)
#else
#define SIGNIFICAND(kind, x) __builtin_trap()
#define EXPONENT(kind, x) __builtin_trap()
#define TIMES_2_TO(kind, x, n) __builtin_trap()
#endif

/* Each lane's partner in one step of a pairwise reduction. Compilers find the shuffle. */
#define SWAPPED(x, distance) \
    ({ __typeof__(x) other = x; EACH_LANE(x) other[i] = x[i ^ distance % WIDTH_OF(x)]; other; })
#define STEP(combine, x, distance) if (distance < WIDTH_OF(x)) x = combine(x, SWAPPED(x, distance))
#define REDUCE(combine, x) \
    STEP(combine, x, 8); STEP(combine, x, 4); STEP(combine, x, 2); STEP(combine, x, 1); return x[0]
#define PLUS(a, b) ((a) + (b))

/* Store past the caches. The address must be a multiple of 16, which is all that malloc gives. */
INLINE void stream_vector(void *address, floats x) {
#if defined(X86)
    if ((uintptr_t)address % VECTOR_BYTES == 0) return X86(stream_ps)(address, x);
    for (int i = 0; i < VECTOR_BYTES / 4; i += 4)
        _mm_stream_ps((float *)address + i, (__m128){x[i], x[i + 1], x[i + 2], x[i + 3]});
#else
    *(floats *)address = x;
#endif
}

/* Before another thread may read what was streamed. */
INLINE void finish_streams(void) {
#if defined(X86)
    _mm_sfence();
#endif
}

#define DEFINE_PRIMITIVES(type, lane, kind, suffix)                                               \
    INLINE type *as_##type(const lane *address) { return (type *)address; }                       \
    INLINE lane *lanes_of_##type(const type *address) { return (lane *)address; }                 \
    INLINE type load_##type(const type *address) { type x = *address; HOLD(x); return x; }        \
    INLINE type like_##type(type model, double x) { return splat_##type((lane)x); }               \
    INLINE type numbered_##type(type x) { EACH_LANE(x) x[i] = i; return x; }                      \
    INLINE type##_bits bits_of_##type(type x) { return (type##_bits)x; }                          \
    INLINE type type##_from(type##_bits bits) { return (type)bits; }                              \
    INLINE type blend_##type(type##_mask m, type a, type b) { return BLEND(type, kind, m, a, b); }\
    INLINE type at_least_##type(type x, type floor) { AT_LEAST(type, kind, x, floor); }           \
    INLINE type at_most_##type(type x, type ceiling) { AT_MOST(type, kind, x, ceiling); }         \
    INLINE type square_root_##type(type x) { SQUARE_ROOT(kind, sqrt##suffix, x); }                \
    INLINE type multiply_add_##type(type a, type b, type c) {                                     \
        MULTIPLY_ADD(kind, fma##suffix, a, b, c);                                                 \
    }                                                                                             \
    INLINE type rounded_product_##type(type a, type b) { a *= b; ROUND_NOW(a); return a; }        \
    INLINE type significand_##type(type x) { SIGNIFICAND(kind, x); }                              \
    INLINE type exponent_##type(type x) { EXPONENT(kind, x); }                                    \
    INLINE type times_2_to_##type(type x, type n) { TIMES_2_TO(kind, x, n); }                     \
    INLINE lane first_of_##type(type x) { return x[0]; }                                          \
    INLINE lane sum_of_##type(type x) { REDUCE(PLUS, x); }                                        \
    INLINE lane max_of_##type(type x) { REDUCE(at_least_##type, x); }                             \
    INLINE void stream_##type(type *address, type x) { stream_vector(address, (floats)x); }

DEFINE_PRIMITIVES(floats, float, ps, f)
DEFINE_PRIMITIVES(doubles, double, pd, )

#endif
