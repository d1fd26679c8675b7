// Finding an operand's elements, and converting them from and to any dtype.

template <class number> INLINE number convert(double x) { return number(x); }

// A plain cast would turn a label of 1.5 into class 1. So a float that is not a whole number in
// range becomes the lowest Index, which no class has, and which the range check then reports.
template <> INLINE Index convert<Index>(double x) {
    return fabs(x) < 9223372036854775808.0 && x == trunc(x) ? Index(x) : Index(1ull << 63);
}

template <class U, class number, int N>
INLINE Strip<number, N> gather(const char* address, Index stride) {
    Strip<number, N> strip;
    FOR_EACH(k, strip) {
        U x = *(const U*)(address + k * stride);
        if constexpr (!Stored<U>::is_float) strip.at[k] = number(x);
        else strip.at[k] = convert<number>(typename Stored<U>::real(x));
    }
    return strip;
}

template <class U, class number, int N>
INLINE void scatter(char* address, Index stride, const Strip<number, N>& strip) {
    FOR_EACH(k, strip) *(U*)(address + k * stride) = U(typename Stored<U>::real(strip.at[k]));
}

// The switch is outside the loop, so that a strip's loads are in flight together.
// For a complex dtype, this reads only the component that `address` points to.
template <class number, int N>
INLINE Strip<number, N> gather_any(const char* address, Index stride, int dtype) {
    switch (dtype) {
        case FLOAT16: return gather<__half, number, N>(address, stride);
        case BFLOAT16: return gather<__nv_bfloat16, number, N>(address, stride);
        case FLOAT32: case COMPLEX64: return gather<float, number, N>(address, stride);
        case FLOAT64: case COMPLEX128: return gather<double, number, N>(address, stride);
        case INT8: return gather<signed char, number, N>(address, stride);
        case INT16: return gather<short, number, N>(address, stride);
        case INT32: return gather<int, number, N>(address, stride);
        case INT64: return gather<Index, number, N>(address, stride);
        case UINT16: return gather<unsigned short, number, N>(address, stride);
        case UINT32: return gather<unsigned, number, N>(address, stride);
        case UINT64: return gather<Bits, number, N>(address, stride);
        case HOST_DOUBLE: return repeated<N>(convert<number>(__longlong_as_double(Index(address))));
        case HOST_INT64: return repeated<N>(number(Index(address)));
        case HOST_UINT64: return repeated<N>(number(Bits(address)));
    }
    auto bytes = gather<unsigned char, number, N>(address, stride);
    if (dtype == BOOL) FOR_EACH(k, bytes) bytes.at[k] = bytes.at[k] != 0;
    return bytes;
}

template <class number, int N>
INLINE void scatter_any(char* address, Index stride, int dtype, const Strip<number, N>& strip) {
    switch (dtype) {
        case FLOAT16: return scatter<__half>(address, stride, strip);
        case BFLOAT16: return scatter<__nv_bfloat16>(address, stride, strip);
        case FLOAT32: return scatter<float>(address, stride, strip);
        default: return scatter<double>(address, stride, strip);
    }
}

template <class number> INLINE number read_any(const char* address, int dtype) {
    return gather_any<number, 1>(address, 0, dtype).at[0];
}

INLINE bool has(const Job& job, Role role) { return job.operands[role].ndim != 0; }

// A 64-bit division is a long subroutine on a GPU, so divide in 32 bits when both numbers fit.
INLINE Index quotient(Index a, Index b) {
    return (a | b) >> 32 ? a / b : unsigned(a) / unsigned(b);
}

INLINE char* address_of(const Job& job, Role role, Index position) {
    const Operand& operand = job.operands[role];
    const Axis* axis = job.axes + operand.first_axis;
    char* address = operand.data;
    Index stride = operand.stride;
#pragma unroll 1
    for (int left = operand.ndim; left > 1; left--) {
        Index outer = quotient(position, axis->length);
        address += (position - outer * axis->length) * stride;
        position = outer, stride = (++axis)->stride;
    }
    return address + position * stride;
}

// An absent operand is 1 throughout.
template <class number> INLINE number item_of(const Job& job, Role role, Index position) {
    if (!has(job, role)) return 1;
    return read_any<number>(address_of(job, role, position), job.operands[role].dtype);
}

// Set each value that is out of range to NaN, which the formulas then propagate. Report the first
// of them, unless its weight is 0.
template <int N>
INLINE void validate(const Job& job, Role role, Index position, Strip<real, N>& x,
                     const Strip<real, N>& weight) {
    if (!job.operands[role].has_bounds) return;
    real low = real(job.operands[role].low), high = real(job.operands[role].high);
    Strip<real, N> bounded = x;
    if (job.operands[role].bounds_magnitude) FOR_EACH(k, x) bounded.at[k] = fabs(x.at[k]);
    real least = bounded.at[0], most = least;
    FOR_EACH(k, x) if (k) least = fmin(least, bounded.at[k]), most = fmax(most, bounded.at[k]);
    if (!(least < low || most > high)) return;
    int first = N;
    FOR_EACH(k, x) {
        bool is_bad = bounded.at[k] < low || bounded.at[k] > high;
        if (is_bad && weight.at[k] != 0) first = min(first, k);
        if (is_bad) x.at[k] = not_a_number();
    }
    if (first < N) report(job, role, position + first);
}
