// The one argument of every kernel: a plan, and how its work is divided. _job.py mirrors it.
// _source.py makes the constants for its roles and options from the kernel's declaration.

typedef long long Index;
typedef unsigned long long Bits;

// A scalar from the host travels as the bits of its "address", which its strides of 0 keep.
// Pointing into the Job instead would crash NVRTC 13.0.
enum { HOST_DOUBLE = DTYPES, HOST_INT64, HOST_UINT64 };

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

// Items are numbered as in plan.py, and cut into ranges: the groups, or all items as one range
// if none are summed together. Each range is cut into pieces. An item, and a piece, has a power of
// two of threads up to 32, or the whole block.
struct Job {
    Operand operands[ROLES];
    Index groups, group_size, classes;
    double scale, divisor, least_value;
    double options[MAX_OPTIONS];
    Index ignored_label;
    int has_ignored_label, has_results, writes_value;
    int summed;  // into the value: the role of a gradient, or else VALUE for the losses

    Index ranges, range_size, pieces, blocks;
    int threads_per_item, threads_per_piece;
    int sums, round;
    Index segments, segment_size;  // of a row that is split
    unsigned cached_packs;         // of its row, that each thread keeps in shared memory
    Index scratch_per_block;
    double* piece_sums;
    char* scratch;
    Bits* fault;  // the complement of ROLES * position + role for the first bad value, or null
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

INLINE void report(const Job& job, Role role, Index position) {
    if (job.fault) atomicMax(job.fault, ~Bits(position * ROLES + role));
}
