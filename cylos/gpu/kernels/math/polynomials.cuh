// Written by tools/fit_polynomials.py.

// (exp(x) - 1 - x) / x^2 for |x| <= log(2) / 2.
INLINE float exp_remainder(float x) {
    float p = 0.0013814559f;
    p = fma(p, x, 0.008368735f);
    p = fma(p, x, 0.04166839f);
    p = fma(p, x, 0.16666521f);
    p = fma(p, x, 0.49999994f);
    return p;
}

// (exp(x) - 1 - x) / x^2 for |x| <= 1.
INLINE float exp_remainder_to_one(float x) {
    float p = 2.772293e-06f;
    p = fma(p, x, 2.5354828e-05f);
    p = fma(p, x, 0.00019844022f);
    p = fma(p, x, 0.0013885451f);
    p = fma(p, x, 0.0083333105f);
    p = fma(p, x, 0.041666735f);
    p = fma(p, x, 0.16666667f);
    p = fma(p, x, 0.5f);
    return p;
}

// (exp(x) - 1 - x) / x^2 for |x| <= 1.
INLINE double exp_remainder_to_one(double x) {
    double p = 7.679727238560205e-13;
    p = fma(p, x, 1.1638481209994791e-11);
    p = fma(p, x, 1.6059833826648609e-10);
    p = fma(p, x, 2.087445692512288e-09);
    p = fma(p, x, 2.5052090850137062e-08);
    p = fma(p, x, 2.7557334829268217e-07);
    p = fma(p, x, 2.7557319351858963e-06);
    p = fma(p, x, 2.4801587247336288e-05);
    p = fma(p, x, 0.00019841269840858305);
    p = fma(p, x, 0.001388888888897851);
    p = fma(p, x, 0.008333333333333878);
    p = fma(p, x, 0.041666666666666116);
    p = fma(p, x, 0.16666666666666666);
    p = fma(p, x, 0.5);
    return p;
}

// (log1p(x) - x) / x^2 for x in [0, 1].
INLINE float log1p_remainder_to_one(float x) {
    float p = 0.0053648325f;
    p = fma(p, x, -0.030065825f);
    p = fma(p, x, 0.0792046f);
    p = fma(p, x, -0.13753808f);
    p = fma(p, x, 0.19153658f);
    p = fma(p, x, -0.24857165f);
    p = fma(p, x, 0.33321324f);
    p = fma(p, x, -0.49999648f);
    return p;
}

// (log1p(x) - x) / x^2 for x in [-1/2, 0].
INLINE float log1p_remainder_from_minus_half(float x) {
    float p = 1.4145555f;
    p = fma(p, x, 1.6396046f);
    p = fma(p, x, 1.208725f);
    p = fma(p, x, 0.18095624f);
    p = fma(p, x, 0.2636916f);
    p = fma(p, x, -0.24368258f);
    p = fma(p, x, 0.3336321f);
    p = fma(p, x, -0.49999523f);
    return p;
}

// log(Gamma(2 + x)) / x for |x| <= 1/2.
INLINE float log_gamma_near_two(float x) {
    float p = -0.00026984917f;
    p = fma(p, x, 0.0005698213f);
    p = fma(p, x, -0.0011778431f);
    p = fma(p, x, 0.0028790568f);
    p = fma(p, x, -0.007387427f);
    p = fma(p, x, 0.020581601f);
    p = fma(p, x, -0.06735222f);
    p = fma(p, x, 0.32246703f);
    p = fma(p, x, 0.42278433f);
    return p;
}

// log(Gamma(2 + x)) / x for |x| <= 1/2.
INLINE double log_gamma_near_two(double x) {
    double p = -1.432876548643923e-07;
    p = fma(p, x, 2.784910230773446e-07);
    p = fma(p, x, -4.2005126511431947e-07);
    p = fma(p, x, 9.203182121513562e-07);
    p = fma(p, x, -2.049750544267701e-06);
    p = fma(p, x, 4.3845882681680316e-06);
    p = fma(p, x, -9.437237669522329e-06);
    p = fma(p, x, 2.0505617719565092e-05);
    p = fma(p, x, -4.492653099458176e-05);
    p = fma(p, x, 9.945766999280404e-05);
    p = fma(p, x, -0.00022315473517738353);
    p = fma(p, x, 0.0005096695156789848);
    p = fma(p, x, -0.0011927539127578038);
    p = fma(p, x, 0.002890510331023629);
    p = fma(p, x, -0.007385551028649726);
    p = fma(p, x, 0.02058080842778057);
    p = fma(p, x, -0.06735230105319831);
    p = fma(p, x, 0.32246703342411326);
    p = fma(p, x, 0.42278433509846713);
    return p;
}

// (y + 3) E[Z - y | Z > y] for a standard normal Z, at x = (y - 3) / (y + 3) for y >= 0.
INLINE float normal_excess_fit(float x) {
    float p = 6.079384e-06f;
    p = fma(p, x, 0.0008535891f);
    p = fma(p, x, 9.915217e-05f);
    p = fma(p, x, -0.005117298f);
    p = fma(p, x, -0.0014708696f);
    p = fma(p, x, 0.017751954f);
    p = fma(p, x, 0.007910703f);
    p = fma(p, x, -0.05445511f);
    p = fma(p, x, -0.025476454f);
    p = fma(p, x, 0.18567817f);
    p = fma(p, x, 0.017166313f);
    p = fma(p, x, -0.8415381f);
    p = fma(p, x, 1.698592f);
    return p;
}

// (y + 3) E[Z - y | Z > y] for a standard normal Z, at x = (y - 3) / (y + 3) for y >= 0.
INLINE double normal_excess_fit(double x) {
    double p = 3.451709594262875e-08;
    p = fma(p, x, 7.966384343634279e-08);
    p = fma(p, x, -2.176048240024381e-07);
    p = fma(p, x, -8.57837523443177e-07);
    p = fma(p, x, 3.936764505664126e-08);
    p = fma(p, x, 4.195941628181535e-06);
    p = fma(p, x, 5.243129205347194e-06);
    p = fma(p, x, -1.0955006238870031e-05);
    p = fma(p, x, -3.302144360754146e-05);
    p = fma(p, x, 5.700871645015024e-06);
    p = fma(p, x, 0.0001223500425011446);
    p = fma(p, x, 9.172629329013162e-05);
    p = fma(p, x, -0.0003229228346597289);
    p = fma(p, x, -0.0005421087100485254);
    p = fma(p, x, 0.0006121385224541738);
    p = fma(p, x, 0.002043515598283286);
    p = fma(p, x, -0.0006340050314806997);
    p = fma(p, x, -0.006371542158279066);
    p = fma(p, x, -0.0009428854611262774);
    p = fma(p, x, 0.01843122484449201);
    p = fma(p, x, 0.00769976228451906);
    p = fma(p, x, -0.05463860593606237);
    p = fma(p, x, -0.025434750640334906);
    p = fma(p, x, 0.18569957991770375);
    p = fma(p, x, 0.017163146774291472);
    p = fma(p, x, -0.8415387946870316);
    p = fma(p, x, 1.698591929582619);
    return p;
}
