// addcmul and addcdiv. x, a, b and value arrive as INPUT, TARGET, EXTRA and WEIGHT.

template <class T, bool Divides> INLINE void combine_reals(const Job& job) {
    RealOf<T> value = item_of<RealOf<T>>(job, WEIGHT, 0);
    for_each_share(job, [&](const Share& share) {
        auto visit = [&](Index i, auto x) {
            constexpr int N = decltype(x)::size;
            x = load_items<T, N>(job, INPUT, i);
            auto a = load_items<T, N>(job, TARGET, i), b = load_items<T, N>(job, EXTRA, i);
            FOR_EACH(k, x) {
                x.at[k] += Divides ? (value * a.at[k]) / b.at[k] : (value * a.at[k]) * b.at[k];
            }
            store_items<T>(job, VALUE, i, x);
        };
        for_each_strip(items_at<T, 1>(job, VALUE, 0), all_are_runs(job), share, visit);
        return 0.0;
    });
}

template <class Combine> INLINE void for_each_result(const Job& job, Combine combine) {
    for_each_share(job, [&](const Share& share) {
        for (Index i = share.begin + share.worker; i < share.end; i += share.workers)
            combine(i, address_of(job, VALUE, i), job.operands[VALUE].dtype);
        return 0.0;
    });
}

INLINE void combine_integers(const Job& job) {
    for_each_result(job, [&](Index i, char* result, int dtype) {
        // Unsigned arithmetic wraps.
        auto at = [&](Slot slot) { return Bits(item_of<Index>(job, slot, i)); };
        write_any(result, dtype, at(INPUT) + at(WEIGHT) * at(TARGET) * at(EXTRA));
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
        real crossed = (second - first * ratio) / size;
        return {(first + second * ratio) / size, mostly_real ? crossed : -crossed};
    }
};

template <class real, bool Divides> INLINE void combine_complexes(const Job& job) {
    for_each_result(job, [&](Index i, char* result, int dtype) {
        auto at = [&](Slot slot) {
            const Operand& operand = job.operands[slot];
            const char* address = address_of(job, slot, i);
            Complex<real> z = {read_any<real>(address, operand.dtype), real(operand.imaginary)};
            if (operand.dtype == COMPLEX64 || operand.dtype == COMPLEX128)
                z.im = read_any<real>(address + operand.itemsize / 2, operand.dtype);
            return z;
        };
        Complex<real> x = at(INPUT), scaled = at(WEIGHT) * at(TARGET), b = at(EXTRA);
        Complex<real> term = Divides ? scaled / b : scaled * b;
        write_any(result, dtype, x.re + term.re);
        write_any(result + sizeof(real), dtype, x.im + term.im);
    });
}
