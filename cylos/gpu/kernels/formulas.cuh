// The mathematics of each elementwise loss is in formulas/, under the names that the CPU's has.

template <class real> struct Arguments {
    real x, t, extra, options[3];
};
template <class real> struct Terms {
    real loss, grad, hessian;
};

#define FORMULA template <class real> INLINE Terms<real>

// Sums to the total weight: the denominator of a weighted mean.
FORMULA one(Arguments<real> a) { return {1, 0, 0}; }
