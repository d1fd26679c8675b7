template <class real, int N> INLINE real total_of(const Strip<real, N>& strip) {
    real total = strip.at[0];
    FOR_EACH(k, strip) if (k) total += strip.at[k];
    return total;
}

// A compensated sum: `carry` collects what each addition rounds away.
template <class real> struct Sum {
    real total = 0, carry = 0;

    INLINE void add(real x) {
        real next = total + x, taken = next - total;
        carry += (total - (next - taken)) + (x - taken);
        total = next;
    }
    // This may miss the rounding of a term that outweighs the total. Such errors add up to at most
    // one eps of the terms' sizes.
    INLINE void add_quickly(real x) {
        real next = total + x;
        carry += x - (next - total);
        total = next;
    }
    // Once the total is infinite the carry is NaN, and must be left out.
    INLINE double value() const { return carry == carry ? double(total) + carry : total; }
    INLINE real rounded() const { return carry == carry ? total + carry : total; }
};

template <int N> INLINE void add_each(Strip<Sum<real>, N>& sums, const Strip<real, N>& values) {
    FOR_EACH(k, sums) sums.at[k].add(values.at[k]);
}

template <int N> INLINE Strip<real, N> rounded(const Strip<Sum<real>, N>& sums) {
    Strip<real, N> values;
    FOR_EACH(k, sums) values.at[k] = sums.at[k].rounded();
    return values;
}

template <int N> INLINE Strip<Sum<real>, N> as_sums(const Strip<real, N>& values) {
    Strip<Sum<real>, N> sums;
    FOR_EACH(k, sums) sums.at[k].total = values.at[k];
    return sums;
}

// The fallback for a strip whose float32 sum overflows. If it were inlined, the compiler would
// compute it for every strip and select the result, rather than branch.
template <int N> __device__ __noinline__ double total_in_float64(Strip<float, N> strip) {
    double total = 0;
    FOR_EACH(k, strip) total += strip.at[k];
    return total;
}

// A long sum would overflow or drift in float32, but adding each element in float64 is slow. So
// each strip is summed in its own type, and only that subtotal is added in float64.
struct LongSum : Sum<double> {
    template <int N> INLINE void add_all(const Strip<double, N>& strip) { add(total_of(strip)); }
    template <int N> INLINE void add_all(const Strip<float, N>& strip) {
        float subtotal = total_of(strip);
        total += N > 1 && fabs(subtotal) == infinity() ? total_in_float64(strip) : subtotal;
    }
};
