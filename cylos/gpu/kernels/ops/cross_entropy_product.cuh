// Cross-entropy's whole Hessian, times a vector v. Without a soft cap, that is
//
//     lse_grad * p * (v - sum(p * v)) + 2 * z_loss * p * sum(p * v)
//
// where lse_grad is the loss's derivative by the lse. The sum needs the row's max, and so is a
// second stage.

template <Goal Kind> struct ProductRow : EntropyRow<Kind> {
    typedef EntropyRow<Kind> Base;
    using Base::job, Base::row, Base::logits, Base::tally;
    static constexpr int stages = 2;
    Projection later;
    SoftCap cap = this->adjustment.cap;  // Only a linear head has more, and it has no Hessian.

    INLINE ProductRow(const Job& job, Index row, Index begin, Index end)
        : Base(job, row, begin, end) {
        logits.output = HESSIAN;
    }

    INLINE bool has_output() const { return true; }

    INLINE Projection measure_later() {
        Strip<Sum<real>, 2> sums;
        logits.for_each([&](auto place, auto x) {
            auto v = row_of(job, VECTOR, row).load(place);
            auto [y, slopes] = cap.of(x);
            FOR_EACH(k, v) v.at[k] *= slopes.at[k];
            add_each(sums, project(tally.maxima.at[0], y, v));
        });
        return rounded(sums);
    }

    INLINE void write() {
        Softmax s = tally.softmax();
        Run vector = row_of(job, VECTOR, row);
        auto products = this->result(HESSIAN);
        real inverse = 1 / s.total(), lse_grad = this->lse_grad();
        Scale over_total = row_scale(job, row, this->sample.factor()).and_then(inverse);
        real shift = times(2 * this->z_loss, total_of(later) * inverse);
        auto store = [&](auto place, auto x, real own) {
            auto v = vector.load(place), c = cap.exists ? this->coefficients(place) : x;
            auto [y, slopes] = cap.of(x);
            FOR_EACH(k, x) {
                real e = exp_of_gap(-gap_below(s.row_max, y.at[k])), slope = slopes.at[k];
                real of_softmax = lse_grad * inverse * centred(s, later, slope * v.at[k]);
                real product = e * (of_softmax + shift);
                if (cap.exists) {
                    real coefficient = c.at[k] + own;
                    real grad = (lse_grad * e - coefficient) - coefficient * s.other_exps();
                    product = (product + grad * cap.bend(x.at[k]) * v.at[k]) * slope;
                }
                v.at[k] = over_total.of(product);
            }
            products.store(place, v);
        };
        this->for_each_then([&](auto at, auto x) { store(at, x, 0); },
                            [&](auto at, auto x) { store(at, x, this->label_coefficient()); });
    }
};
