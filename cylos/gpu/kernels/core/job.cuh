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
    double imaginary;  // of a scalar from the host
    Index class_stride;
    Index dim_stride;  // along its other named dimension
    Index stride;      // of its innermost axis
    double low, high;
    signed char has_bounds, bounds_magnitude, dtype;
    signed char loads_tile, stores_tile;  // See core/tiles.cuh.
    unsigned char ndim, first_axis;  // in Job::axes, innermost first. ndim is 0 if it is absent.
    unsigned tile_start, tile_class_stride;
};

// Items are numbered as in _core/plan.py, and cut into ranges. Each group is a range, unless no
// items are summed together, and then they all form one range. Each range is cut into pieces.
// An item or a piece is given 1, 2, 4, ... or 32 threads, a whole block, or a cluster of blocks.
struct Fields {
    Operand operands[ROLES];
    Index groups, group_size, classes;
    Index dims[MAX_DIMS];  // the lengths of the other named dimensions
    double scale, divisor;
    double options[OPTIONS];
    Index ignored_label;
    int has_ignored_label, has_results, writes_value;
    int nonzero_options;  // a bit for each
    int is_scaled;       // by `scale`, `divisor` or a denominator
    int has_own_scales;  // whether the gradient's scale differs between the items of a range
    int summed;          // what is summed into the value: VALUE for losses, or a gradient's role

    Index ranges, range_size, pieces, blocks;
    int threads_per_item, threads_per_piece;
    int sums, round;
    int is_tiled, tile_items;
    Index piece_items;  // With tiles, each piece is a span of this many items.
    Index run_items;    // A tile ends at each multiple, where some operand's next axis begins.
    Index sections, section_size;  // of a row that is split
    int kept_packs, keeps_target, is_streamed;  // See softmax/kept.cuh.
    Index scratch_per_block;
    Index lists_start;  // in scratch. See ops/token_lists.cuh.
    double* piece_sums;
    char* scratch;
    Bits* fault;  // the complement of ROLES * position + role for the first bad value, or null

    // How far to unroll a loop over a row's single classes. It is raised for the shortest rows.
    static constexpr int row_unrolling = 1;
};

struct Argument {
    Fields job;
    Axis axes[MAX_AXES];
};

// The derivatives' scale, grad_output / denominator, can overflow or underflow although the
// derivatives do not. So an extreme scale is split into two factors. `first` multiplies the weights
// and the formula's result, and `rest`, which is nearly always 1, is applied last.
struct Scale {
    real first, rest;

    INLINE Scale weighted(real weight) const { return {times(weight, first), rest}; }
    INLINE Scale and_then(real factor) const { return {times(first, factor), rest}; }
    INLINE real of(real x) const { return times(first, x) * rest; }
};

// A job with its constants. CONSTANT_FIELDS declares static members that hide those of Fields,
// which spares the optimiser much dead code. The entry point assigns the operands' constants.
// The axes are indexed at run time, which registers do not allow, so they stay in the argument.
struct Job : Fields {
    CONSTANT_FIELDS
    const Axis* axes;
    Scale range_scale;           // of the range at hand, unless its items have their own
    mutable unsigned exchanges;  // how many this thread has made with other warps
};

// The first REDUCTION_BYTES serve exchanges, and the rest belongs to each kernel.
extern __shared__ uint4 shared_memory[];
INLINE uint4* own_shared_memory() { return shared_memory + REDUCTION_BYTES / sizeof(uint4); }

// A role or an option that the kernel does not declare has the last place.
INLINE bool is_declared(Role role) { return role < ROLES - 1; }
INLINE bool is_declared(Option option) { return option < OPTIONS - 1; }

INLINE bool is_nonzero(const Job& job, Option option) { return job.nonzero_options >> option & 1; }

// Record a bad value. Of the complements, atomicMax keeps that of the lowest position.
INLINE void report(const Job& job, Role role, Index position) {
    if (job.fault) atomicMax(job.fault, ~Bits(position * ROLES + role));
}
