// The one argument of every kernel: a plan, and how its work is spread. _job.py mirrors it.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define INLINE __device__ __forceinline__

typedef long long Index;
typedef unsigned long long Bits;

enum Slot {
    INPUT,
    TARGET,
    WEIGHT,
    EXTRA,
    SAMPLE_WEIGHT,
    GRAD_OUTPUT,
    DENOMINATOR,
    VALUE,
    GRAD,
    HESSIAN,
    SLOTS
};
enum Wants { WANTS_VALUE = 1, WANTS_GRAD = 2, WANTS_HESSIAN = 4 };
enum Dtype {
    FLOAT16, BFLOAT16, FLOAT32, FLOAT64, LONG_DOUBLE, BOOL,
    INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, COMPLEX64, COMPLEX128,
    // A scalar from the host travels as the bits of its "address", which its strides of 0 keep.
    // Pointing into the Job instead would crash NVRTC 13.0.
    HOST_DOUBLE, HOST_INT64, HOST_UINT64
};

struct Axis {
    Index length, stride;
};

struct Operand {
    char* data;
    double imaginary;     // of a scalar from the host
    Index class_stride;
    double low, high;     // infinite if there are no bounds
    int dtype, itemsize;
    int ndim, first_axis; // of Job::axes, innermost first. An absent operand has no axes.
};

// Items are numbered as in _plan.py, and cut into spans: the groups, or all items as one span
// if none are summed together. A *team* of threads works on an item, and a *crew* of teams on
// one of a span's pieces. Both have a power of two of threads up to 32, or the whole block.
struct Job {
    Operand operands[SLOTS];
    Index groups, group_size, classes;
    double scale, divisor, least_value;
    double options[4];
    Index ignored_label;
    int has_ignored_label, wants;

    Index spans, span_size, pieces, blocks;
    int team, crew;
    int sums, round;
    Index segments, segment_size;  // of a row that is split among teams
    unsigned cached_packs;         // of its row, that each thread keeps in shared memory
    Index scratch_per_block;
    double* piece_sums;
    char* scratch;
    Bits* fault;  // the complement of SLOTS * position + slot for the first bad value, or null
    Axis axes[192];
};

// The first 256 bytes serve reductions, and the rest belongs to each kernel.
extern __shared__ uint4 shared_memory[];
INLINE uint4* own_shared_memory() { return shared_memory + 256 / sizeof(uint4); }

// For each stored type: its code, the type it is computed in, and how many fill 128 bits.
template <class T, int Code, class Real> struct Traits {
    typedef Real real;
    static constexpr int code = Code, pack = 16 / sizeof(T);
};
template <class T> struct Stored;
template <> struct Stored<__half> : Traits<__half, FLOAT16, float> {};
template <> struct Stored<__nv_bfloat16> : Traits<__nv_bfloat16, BFLOAT16, float> {};
template <> struct Stored<float> : Traits<float, FLOAT32, float> {};
template <> struct Stored<double> : Traits<double, FLOAT64, double> {};
template <class T> using RealOf = typename Stored<T>::real;

INLINE float infinity() { return __uint_as_float(0x7f800000u); }
INLINE float not_a_number() { return __uint_as_float(0x7fc00000u); }

// Of a positive x.
INLINE float nearest_normal(float x) { return fmin(fmax(x, 0x1p-126f), 0x1.fffffep127f); }
INLINE double nearest_normal(double x) { return fmax(x, 0x1p-1022); }

// max(x, floor), with a NaN x kept.
template <class real> INLINE real at_least(real x, real floor) { return x < floor ? floor : x; }

// The product, where a zero coefficient cancels even an infinity or a NaN.
template <class real> INLINE real times(real coefficient, real x) {
    return coefficient == 0 ? real(0) : coefficient * x;
}

template <class real> INLINE real nan_if_nan(real x, real result) { return x == x ? result : x; }

// peak - x, which is 0 for the peak itself even if that is infinite.
template <class real> INLINE real gap_below(real peak, real x) {
    return x == peak ? real(0) : peak - x;
}

// tanh(x). Also stores 1 - tanh(x)^2, without subtracting.
template <class real> INLINE real tanh_and_slope(real x, real& slope) {
    real e = exp(-2 * fabs(x)), inverse = 1 / (1 + e);
    slope = 4 * e * inverse * inverse;
    return tanh(x);
}

INLINE void report(const Job& job, Slot slot, Index position) {
    if (job.fault) atomicMax(job.fault, ~Bits(position * SLOTS + slot));
}
