// A softmax's Jacobian times a vector v, which is p * (v - sum(p * v)).
//
// For a class whose p is near 1, that difference would cancel. So the sum is kept in two parts:
// the first sums v over the classes at the row's max, and the second sums exp(x - row_max) * v over
// the rest. If one class is at the max, its v less the first part is then exactly 0.
typedef Strip<real, 2> Projection;

// The two parts, for these classes.
template <int N> INLINE Projection project(real row_max, Strip<real, N> x, Strip<real, N> v) {
    auto own = v;
    FOR_EACH(k, x) {
        own.at[k] = x.at[k] == row_max ? v.at[k] : real(0);
        v.at[k] = x.at[k] == row_max ? real(0) : exp_of_gap(x.at[k] - row_max) * v.at[k];
    }
    return {total_of(own), total_of(v)};
}

// v - sum(p v), times the total.
INLINE real centred(const Softmax& s, Projection parts, real v) {
    return (v - parts.at[0]) + (v * s.other_exps() - parts.at[1]);
}
