// The argument of every kernel: a plan, and how its work is divided. gpu/_job.py mirrors its
// layout. gpu/_source.py makes the enums of roles, options and dimensions from the declaration.
//
// Kernels are written for any job, and so test fields such as which operands there are, and their
// dtypes. To spare its loops those tests, each form of call gets its own copy of the kernel, in
// which those fields are constants that the kernel is specialised on.

typedef long long Index;
typedef unsigned long long Bits;

// A scalar from the host has no address on the device, and pointing at a copy inside the Job would
// crash NVRTC 13.0. So its bits are stored in place of the address, under one of these dtypes.
// Its strides are 0, so indexing leaves those bits unchanged.
enum { HOST_DOUBLE = DTYPES, HOST_INT64, HOST_UINT64 };

struct Axis {
    Index length, stride;
};

struct Operand {
    char* data;
    double imaginary;     // of a scalar from the host
    Index class_stride;
    Index dim_stride;     // along its other named dimension
    Index stride;         // of its innermost axis
    double low, high;
    short has_bounds, bounds_magnitude;
    int dtype;
    int ndim, first_axis; // its axes in Job::axes, innermost first. ndim is 0 if it is absent.
};

// Items are numbered as in _core/plan.py, and cut into ranges. Each group is a range, unless no
// items are summed together, and then they all form one range. Each range is cut into pieces.
// An item or a piece is given 1, 2, 4, ... or 32 threads, a whole block, or a cluster of blocks.
struct Job {
    Operand operands[ROLES];
    Index groups, group_size, classes;
    Index dims[MAX_DIMS];  // the lengths of the other named dimensions
    double scale, divisor;
    double options[OPTIONS];
    Index ignored_label;
    int has_ignored_label, has_results, writes_value;
    int is_scaled;       // by `scale`, `divisor` or a denominator
    int has_own_scales;  // whether the gradient's scale differs between the items of a range
    int summed;          // what is summed into the value: VALUE for losses, or a gradient's role

    Index ranges, range_size, pieces, blocks;
    int threads_per_item, threads_per_piece;
    int sums, round;
    Index segments, segment_size;  // of a row that is split
    unsigned kept_packs;           // of its row, that each thread keeps in shared memory
    Index scratch_per_block;
    double* piece_sums;
    char* scratch;
    Bits* fault;  // the complement of ROLES * position + role for the first bad value, or null
    const Axis* axes;
};

// The entry point copies the job to a local variable, so that it can replace fields by constants.
// The axes are indexed at run time, which registers do not allow, so they stay in the argument.
struct Argument {
    Job job;
    Axis axes[MAX_AXES];
};

// The first bytes serve reductions, and the rest belongs to each kernel.
extern __shared__ uint4 shared_memory[];
INLINE uint4* own_shared_memory() { return shared_memory + REDUCTION_BYTES / sizeof(uint4); }

// For each stored float type: its code, the type it is computed in, and how many fill a *pack*,
// which is the 128 bits that one instruction can load or store.
template <class T, int Code, class Real> struct Traits {
    typedef Real real;
    static constexpr bool is_float = true;
    static constexpr int code = Code, pack = 16 / sizeof(T);
};
template <class T> struct Stored {
    static constexpr bool is_float = false;
};
template <> struct Stored<__half> : Traits<__half, FLOAT16, float> {};
template <> struct Stored<__nv_bfloat16> : Traits<__nv_bfloat16, BFLOAT16, float> {};
template <> struct Stored<float> : Traits<float, FLOAT32, float> {};
template <> struct Stored<double> : Traits<double, FLOAT64, double> {};
template <class T> using RealOf = typename Stored<T>::real;

// Record a bad value. Of the complements, atomicMax keeps that of the lowest position.
INLINE void report(const Job& job, Role role, Index position) {
    if (job.fault) atomicMax(job.fault, ~Bits(position * ROLES + role));
}
