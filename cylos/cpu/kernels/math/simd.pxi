# SIMD vectors. Cython takes them for single numbers, and C applies their operators lane by lane.
#
# A comparison gives a condition for each lane, which only `where` may take. C mixes a vector only
# with a number that its lanes hold exactly, and never converts an argument to a vector.
# So other constants are written like(model, x), which is a vector of the model's type.

from libc.stdint cimport uint32_t, uint64_t

# Each has a C name of its own for either type, so Cython overloads them, if with a warning.
cdef extern from "simd.h" nogil:
    const index VECTOR_BYTES
    void finish_streams()
    const bint FUSES_MULTIPLY_ADD
    const bint SPLITS_NUMBERS

    # These compare a vector of either type with another, or with a number.
    bint less(double a, double b)
    bint less_equal(double a, double b)
    bint greater(double a, double b)
    bint greater_equal(double a, double b)
    bint equal(double a, double b)
    bint not_equal(double a, double b)

    ctypedef float floats
    ctypedef uint32_t floats_bits
    floats* vectors_of "as_floats"(const float* address)
    float* lanes_of "lanes_of_floats"(const floats* address)
    floats load_once "load_floats"(const floats* address)  # stops a reload for each use
    floats splat "splat_floats"(float x)
    floats like "like_floats"(floats model, double x)
    floats lane_numbers "numbered_floats"(floats model)  # 0, 1, 2 and so on
    floats_bits bits_of "bits_of_floats"(floats x)
    floats from_bits "floats_from"(floats_bits bits)
    floats where "where_floats"(bint condition, floats a, floats b)
    floats simd_at_least "at_least_floats"(floats x, floats floor)  # a NaN x is kept
    floats simd_at_most "at_most_floats"(floats x, floats ceiling)
    floats significand_of "significand_floats"(floats x)
    floats exponent_of "exponent_floats"(floats x)
    floats times_2_to "times_2_to_floats"(floats x, floats n)
    floats square_root "square_root_floats"(floats x)
    floats multiply_add "multiply_add_floats"(floats a, floats b, floats c)  # rounded once
    floats rounded_product "rounded_product_floats"(floats a, floats b)  # never fused with a sum
    float first_lane "first_of_floats"(floats x)
    float sum_of_lanes "sum_of_floats"(floats x)  # pairwise
    float max_of_lanes "max_of_floats"(floats x)
    void stream "stream_floats"(floats* address, floats x)

    ctypedef double doubles
    ctypedef uint64_t doubles_bits
    doubles* vectors_of "as_doubles"(const double* address)
    double* lanes_of "lanes_of_doubles"(const doubles* address)
    doubles load_once "load_doubles"(const doubles* address)
    doubles splat "splat_doubles"(double x)
    doubles like "like_doubles"(doubles model, double x)
    doubles lane_numbers "numbered_doubles"(doubles model)
    doubles_bits bits_of "bits_of_doubles"(doubles x)
    doubles from_bits "doubles_from"(doubles_bits bits)
    doubles where "where_doubles"(bint condition, doubles a, doubles b)
    doubles simd_at_least "at_least_doubles"(doubles x, doubles floor)
    doubles simd_at_most "at_most_doubles"(doubles x, doubles ceiling)
    doubles significand_of "significand_doubles"(doubles x)
    doubles exponent_of "exponent_doubles"(doubles x)
    doubles times_2_to "times_2_to_doubles"(doubles x, doubles n)
    doubles square_root "square_root_doubles"(doubles x)
    doubles multiply_add "multiply_add_doubles"(doubles a, doubles b, doubles c)
    doubles rounded_product "rounded_product_doubles"(doubles a, doubles b)
    double first_lane "first_of_doubles"(doubles x)
    double sum_of_lanes "sum_of_doubles"(doubles x)
    double max_of_lanes "max_of_doubles"(doubles x)
    void stream "stream_doubles"(doubles* address, doubles x)

ctypedef fused simd:
    floats
    doubles

cdef enum:
    # Vectors that a loop works on at once, so that their polynomials hide each other's latency.
    # Loops spell out all four.
    INTERLEAVED = 4


cdef inline size_t lane_size(const simd* model) noexcept nogil:
    return sizeof(float) if simd is floats else sizeof(double)


cdef inline index width_of(const real* model) noexcept nogil:
    """How many lanes a vector has."""
    return VECTOR_BYTES // <index>sizeof(real)


cdef inline simd simd_magnitude(simd x) noexcept nogil:
    return from_bits(bits_of(x) & ~bits_of(like(x, -0.0)))


cdef inline simd simd_times(simd coefficient, simd x) noexcept nogil:
    """The product, where a zero coefficient cancels even an infinity or a NaN."""
    return where(equal(coefficient, 0), 0, coefficient * x)


cdef inline simd simd_downscaled(simd x) noexcept nogil:
    return x * downscaled(<float>1)


cdef inline void store_or_stream(simd* into, simd x, bint streams) noexcept nogil:
    if streams:
        stream(into, x)
    else:
        into[0] = x


cdef inline bint any_lane(simd flags) noexcept nogil:
    """Whether any lane is 1. Each must be 0 or 1."""
    return max_of_lanes(flags) != 0


cdef inline simd nan_if_nan(simd x, simd result) noexcept nogil:
    return where(equal(x, x), result, x)
