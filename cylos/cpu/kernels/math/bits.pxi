# Floating-point numbers as bit patterns. No branches here survive compilation,
# so loops that call these functions vectorise.

from libc.stdint cimport int32_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy


cdef inline uint32_t float_bits(float x) noexcept nogil:
    cdef uint32_t bits
    memcpy(&bits, &x, sizeof(x))
    return bits


cdef inline float float_from(uint32_t bits) noexcept nogil:
    cdef float x
    memcpy(&x, &bits, sizeof(x))
    return x


cdef inline uint64_t double_bits(double x) noexcept nogil:
    cdef uint64_t bits
    memcpy(&bits, &x, sizeof(x))
    return bits


cdef inline double double_from(uint64_t bits) noexcept nogil:
    cdef double x
    memcpy(&x, &bits, sizeof(x))
    return x


cdef inline float from_float16(uint16_t half) noexcept nogil:
    cdef uint32_t sign = <uint32_t>(half & 0x8000U) << 16
    cdef int32_t size = half & 0x7FFF
    cdef uint32_t normal = (<uint32_t>size << 13) + ((127U - 15U) << 23)
    cdef uint32_t special = normal | 0x7F800000U
    cdef uint32_t subnormal = float_bits(<float>size * <float>(1.0 / 2**24))
    normal = special if size >= 0x7C00 else normal
    return float_from(sign | (subnormal if size < 0x0400 else normal))


cdef inline uint16_t to_float16(float x) noexcept nogil:
    """Round to nearest, ties to even."""
    cdef uint32_t sign = (float_bits(x) >> 16) & 0x8000U
    cdef int32_t size = float_bits(x) & 0x7FFFFFFFU
    cdef uint32_t rebased = <uint32_t>size - ((127U - 15U) << 23)
    cdef uint32_t half = (rebased + 0x0FFFU + ((rebased >> 13) & 1U)) >> 13
    # Floats near 1/2 are spaced as float16's subnormals are, so this sum does the rounding.
    cdef uint32_t subnormal = float_bits(float_from(size) + <float>0.5) - float_bits(0.5)
    half = subnormal if size < 0x38800000 else half  # below 2^-14
    half = 0x7C00U if size >= 0x47800000 else half  # 2^16 and above
    half = 0x7E00U if size > 0x7F800000 else half  # NaN
    return sign | half


cdef inline float from_bfloat16(uint16_t half) noexcept nogil:
    return float_from(<uint32_t>half << 16)


cdef inline uint16_t to_bfloat16(float x) noexcept nogil:
    """Round to nearest, ties to even."""
    cdef uint32_t bits = float_bits(x)
    cdef uint32_t rounded = bits + 0x7FFFU + ((bits >> 16) & 1U)
    return (rounded if x == x else 0x7FC00000U) >> 16
