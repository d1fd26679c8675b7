// A compensated sum: `carry` collects what each addition rounds away.
template <class real> struct Sum {
    real total = 0, carry = 0;

    INLINE void add(real x) {
        real rounded = total + x, taken = rounded - total;
        carry += (total - (rounded - taken)) + (x - taken);
        total = rounded;
    }
    // The carry of an infinite total is NaN.
    INLINE double value() const { return carry == carry ? double(total) + carry : total; }
};
