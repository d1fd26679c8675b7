// addcmul and addcdiv: x + (value * a) * b and x + (value * a) / b.

template <class T, bool Divides> INLINE void combine_reals(const Job& job) {
    RealOf<T> value = item_of<RealOf<T>>(job, COEFFICIENT, 0);
    for_each_slice(job, [&](const Slice& slice) {
        auto visit = [&](Index i, auto x) {
            constexpr int N = decltype(x)::size;
            x = load_items<T, N>(job, INPUT, i);
            auto a = load_items<T, N>(job, TENSOR1, i), b = load_items<T, N>(job, TENSOR2, i);
            FOR_EACH(k, x) {
                x.at[k] += Divides ? (value * a.at[k]) / b.at[k] : (value * a.at[k]) * b.at[k];
            }
            store_items<T>(job, RESULT, i, x);
        };
        for_each_strip(items_at<T, 1>(job, RESULT, 0), all_are_runs(job), slice, visit);
        return 0.0;
    });
}

template <class Combine> INLINE void for_each_result(const Job& job, Combine combine) {
    for_each_slice(job, [&](const Slice& slice) {
        for (Index i = slice.begin + slice.offset; i < slice.end; i += slice.step)
            combine(i, address_of(job, RESULT, i), job.operands[RESULT].dtype);
        return 0.0;
    });
}

INLINE void combine_integers(const Job& job) {
    for_each_result(job, [&](Index i, char* result, int dtype) {
        // Unsigned arithmetic wraps.
        auto at = [&](Role role) { return Bits(item_of<Index>(job, role, i)); };
        write_any(result, dtype, at(INPUT) + at(COEFFICIENT) * at(TENSOR1) * at(TENSOR2));
    });
}

template <class real> struct Complex {
    real re, im;

    INLINE Complex operator*(Complex z) const {
        return {re * z.re - im * z.im, re * z.im + im * z.re};
    }

    // Smith's method, which never squares a part, and so does not overflow needlessly.
    INLINE Complex operator/(Complex z) const {
        bool mostly_real = fabs(z.re) >= fabs(z.im);
        real large = mostly_real ? z.re : z.im, small = mostly_real ? z.im : z.re;
        real ratio = small == 0 ? real(0) : small / large;
        real size = large == 0 ? real(0) : large + small * ratio;
        real first = mostly_real ? re : im, second = mostly_real ? im : re;
        real cross_term = (second - first * ratio) / size;
        return {(first + second * ratio) / size, mostly_real ? cross_term : -cross_term};
    }
};

template <class real, bool Divides> INLINE void combine_complexes(const Job& job) {
    for_each_result(job, [&](Index i, char* result, int dtype) {
        auto at = [&](Role role) {
            const Operand& operand = job.operands[role];
            const char* address = address_of(job, role, i);
            Complex<real> z = {read_any<real>(address, operand.dtype), real(operand.imaginary)};
            if (operand.dtype == COMPLEX64 || operand.dtype == COMPLEX128)
                z.im = read_any<real>(address + operand.itemsize / 2, operand.dtype);
            return z;
        };
        Complex<real> x = at(INPUT), scaled = at(COEFFICIENT) * at(TENSOR1), b = at(TENSOR2);
        Complex<real> term = Divides ? scaled / b : scaled * b;
        write_any(result, dtype, x.re + term.re);
        write_any(result + sizeof(real), dtype, x.im + term.im);
    });
}
