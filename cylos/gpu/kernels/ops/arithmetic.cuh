// addcmul and addcdiv: x + (value * a) * b and x + (value * a) / b.

template <bool Divides> INLINE void combine_reals(const Job& job) {
    real value = item_of<real>(job, COEFFICIENT, 0);
    for_each_slice(job, [&](const Job& job, const Slice& slice) {
        for_each_strip(job, slice, RESULT, true, [&](auto items) {
            auto x = items.load(INPUT), a = items.load(TENSOR1), b = items.load(TENSOR2);
            FOR_EACH(k, x) {
                x.at[k] += Divides ? (value * a.at[k]) / b.at[k] : (value * a.at[k]) * b.at[k];
            }
            items.store(RESULT, x);
        });
        return 0.0;
    });
}

template <class Combine> INLINE void for_each_result(const Job& job, Combine combine) {
    for_each_slice(job, [&](const Job& job, const Slice& slice) {
        for (Index i = slice.begin + slice.offset; i < slice.end; i += slice.step)
            combine(i, address_of(job, RESULT, i), job.operands[RESULT].dtype);
        return 0.0;
    });
}

INLINE void combine_integers(const Job& job) {
    for_each_result(job, [&](Index i, char* result, int dtype) {
        // Signed overflow is undefined in C++, so compute in unsigned integers, which wrap.
        auto at = [&](Role role) { return Bits(item_of<Index>(job, role, i)); };
        Bits x = at(INPUT) + at(COEFFICIENT) * at(TENSOR1) * at(TENSOR2);
        switch (dtype) {
            case BOOL: case INT8: case UINT8: *(unsigned char*)result = (unsigned char)x; break;
            case INT16: case UINT16: *(unsigned short*)result = (unsigned short)x; break;
            case INT32: case UINT32: *(unsigned*)result = unsigned(x); break;
            default: *(Bits*)result = x;
        }
    });
}

struct Complex {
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

template <bool Divides> INLINE void combine_complexes(const Job& job) {
    for_each_result(job, [&](Index i, char* result, int) {
        auto at = [&](Role role) {
            const Operand& operand = job.operands[role];
            const char* address = address_of(job, role, i);
            Complex z = {read_any<real>(address, operand.dtype), real(operand.imaginary)};
            if (operand.dtype == COMPLEX64) z.im = real(((const float*)address)[1]);
            if (operand.dtype == COMPLEX128) z.im = real(((const double*)address)[1]);
            return z;
        };
        Complex x = at(INPUT), scaled = at(COEFFICIENT) * at(TENSOR1), b = at(TENSOR2);
        Complex term = Divides ? scaled / b : scaled * b;
        *(Complex*)result = {x.re + term.re, x.im + term.im};
    });
}
