// Reading and writing operands. Kernels are specialised on the input's dtype T, and reach
// operands of any other dtype through a switch at run time.

// A thread's N consecutive elements, in registers.
template <class real, int N> struct Strip {
    static constexpr int size = N;
    real at[N];
};

#define FOR_EACH(k, strip) _Pragma("unroll") for (int k = 0; k < (strip).size; k++)

template <class number> INLINE number convert(double x) { return number(x); }

// A float is a class id only if it is whole. The lowest Index is no class's id.
template <> INLINE Index convert<Index>(double x) {
    return fabs(x) < 9223372036854775808.0 && x == trunc(x) ? Index(x) : Index(1ull << 63);
}

// Of a complex number, these two see the part that `address` points to.
template <class number> INLINE number read_any(const char* address, int dtype) {
    switch (dtype) {
        case FLOAT16: return convert<number>(float(*(const __half*)address));
        case BFLOAT16: return convert<number>(float(*(const __nv_bfloat16*)address));
        case FLOAT32: case COMPLEX64: return convert<number>(*(const float*)address);
        case FLOAT64: case COMPLEX128: return convert<number>(*(const double*)address);
        case BOOL: return number(*(const unsigned char*)address != 0);
        case INT8: return number(*(const signed char*)address);
        case INT16: return number(*(const short*)address);
        case INT32: return number(*(const int*)address);
        case INT64: return number(*(const Index*)address);
        case UINT8: return number(*(const unsigned char*)address);
        case UINT16: return number(*(const unsigned short*)address);
        case UINT32: return number(*(const unsigned*)address);
        case UINT64: return number(*(const Bits*)address);
        case HOST_DOUBLE: return convert<number>(__longlong_as_double(Index(address)));
        case HOST_INT64: return number(Index(address));
        default: return number(Bits(address));
    }
}

template <class number> INLINE void write_any(char* address, int dtype, number x) {
    switch (dtype) {
        case FLOAT16: *(__half*)address = __half(float(x)); break;
        case BFLOAT16: *(__nv_bfloat16*)address = __nv_bfloat16(float(x)); break;
        case FLOAT32: case COMPLEX64: *(float*)address = float(x); break;
        case FLOAT64: case COMPLEX128: *(double*)address = double(x); break;
        case BOOL: case INT8: case UINT8: *(unsigned char*)address = (unsigned char)x; break;
        case INT16: case UINT16: *(unsigned short*)address = (unsigned short)x; break;
        case INT32: case UINT32: *(unsigned*)address = unsigned(x); break;
        default: *(Bits*)address = Bits(x);
    }
}

INLINE bool has(const Job& job, Role role) { return job.operands[role].ndim != 0; }

// Whether an operand is absent, or one item repeated.
INLINE bool is_uniform(const Job& job, Role role) {
    const Operand& operand = job.operands[role];
    const Axis& axis = job.axes[operand.first_axis];
    return operand.ndim == 0 || (operand.ndim == 1 && axis.stride == 0 && axis.length != 0);
}

// 64-bit division is a long subroutine, and rarely needed.
INLINE Index quotient(Index a, Index b) {
    return (a | b) >> 32 ? a / b : unsigned(a) / unsigned(b);
}

INLINE char* address_of(const Job& job, Role role, Index position) {
    const Operand& operand = job.operands[role];
    char* address = operand.data;
    const Axis* axis = job.axes + operand.first_axis;
#pragma unroll 1
    for (int left = operand.ndim; left > 1; left--, axis++) {
        Index outer = quotient(position, axis->length);
        address += (position - outer * axis->length) * axis->stride;
        position = outer;
    }
    return address + position * axis->stride;
}

// An absent operand is 1 throughout.
template <class number> INLINE number item_of(const Job& job, Role role, Index position) {
    if (!has(job, role)) return 1;
    return read_any<number>(address_of(job, role, position), job.operands[role].dtype);
}

template <class T> INLINE Strip<RealOf<T>, Stored<T>::pack> unpack(uint4 bits) {
    Strip<T, Stored<T>::pack> stored;
    Strip<RealOf<T>, Stored<T>::pack> strip;
    memcpy(&stored, &bits, sizeof bits);
    FOR_EACH(k, strip) strip.at[k] = RealOf<T>(stored.at[k]);
    return strip;
}

// Evenly spaced elements: a row, or an operand that has one axis.
template <class T> struct Run {
    typedef RealOf<T> real;
    char* data;
    Index stride;
    int dtype;

    INLINE bool is_dense() const { return dtype == Stored<T>::code && stride == sizeof(T); }
    INLINE bool packs_at(Index i) const { return is_dense() && Bits(data + i * stride) % 16 == 0; }
    INLINE uint4 pack_at(Index i) const { return *(const uint4*)(data + i * sizeof(T)); }

    // How many of `count` elements from i on come before the first whole, aligned pack.
    INLINE Index head(Index i, Index count) const {
        return is_dense() ? min(count, Index(-Bits(data + i * stride) % 16 / sizeof(T))) : count;
    }

    template <int N> INLINE Strip<real, N> load(Index i) const {
        if constexpr (N > 1)
            if (packs_at(i)) return unpack<T>(pack_at(i));
        Strip<real, N> strip;
        const char* address = data + i * stride;
        if (dtype == Stored<T>::code) {
            FOR_EACH(k, strip) strip.at[k] = real(*(const T*)(address + k * stride));
        } else {
            FOR_EACH(k, strip) strip.at[k] = read_any<real>(address + k * stride, dtype);
        }
        return strip;
    }

    template <int N> INLINE void store(Index i, const Strip<real, N>& strip) const {
        char* address = data + i * stride;
        if (dtype != Stored<T>::code) {
            FOR_EACH(k, strip) write_any(address + k * stride, dtype, strip.at[k]);
            return;
        }
        Strip<T, N> stored;
        FOR_EACH(k, strip) stored.at[k] = T(strip.at[k]);
        if constexpr (N > 1)
            if (packs_at(i)) {
                uint4 bits;
                memcpy(&bits, &stored, sizeof bits);
                *(uint4*)address = bits;
                return;
            }
        FOR_EACH(k, strip) *(T*)(address + k * stride) = stored.at[k];
    }
};

template <class T> INLINE Run<T> row_of(const Job& job, Role role, Index row) {
    const Operand& operand = job.operands[role];
    return {address_of(job, role, row), operand.class_stride, operand.dtype};
}

// Whether each operand's items are evenly spaced, so that threads can take several at a time.
INLINE bool all_are_runs(const Job& job) {
    bool all = true;
#pragma unroll
    for (int role = 0; role < ROLES; role++) all &= job.operands[role].ndim <= 1;
    return all;
}

// N above 1 needs all_are_runs.
template <class T, int N> INLINE Run<T> items_at(const Job& job, Role role, Index i) {
    const Operand& operand = job.operands[role];
    Index stride = job.axes[operand.first_axis].stride;
    return {N == 1 ? address_of(job, role, i) : operand.data + i * stride, stride, operand.dtype};
}

template <class T, int N>
INLINE Strip<RealOf<T>, N> load_items(const Job& job, Role role, Index i) {
    if (has(job, role)) return items_at<T, N>(job, role, i).template load<N>(0);
    Strip<RealOf<T>, N> ones;
    FOR_EACH(k, ones) ones.at[k] = 1;
    return ones;
}

template <class T, int N>
INLINE void store_items(const Job& job, Role role, Index i, const Strip<RealOf<T>, N>& strip) {
    items_at<T, N>(job, role, i).store(0, strip);
}

// A value out of range becomes NaN, which the formulas then propagate.
template <class real>
INLINE real validated(const Job& job, Role role, Index position, real x, bool has_weight) {
    if (!(x < real(job.operands[role].low) || x > real(job.operands[role].high))) return x;
    if (has_weight) report(job, role, position);
    return not_a_number();
}
