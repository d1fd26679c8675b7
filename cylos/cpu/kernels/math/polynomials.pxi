# Written by tools/fit_polynomials.py.


cdef inline simd exp_remainder(simd x) noexcept nogil:
    """(exp(x) - 1 - x) / x^2 for |x| <= log(2) / 2."""
    cdef simd p, square = x * x
    if simd is floats:
        # Adds up to 0.03 eps.
        p = like(x, 0.0013814559)
        p = p * square + (<float>0.008368735 * x + <float>0.04166839)
        p = p * square + (<float>0.16666521 * x + <float>0.49999994)
    else:
        # Adds up to 0.02 eps.
        p = <double>2.5000033791041796e-08 * x + <double>2.763028693120554e-07
        p = p * square + (<double>2.755758666005635e-06 * x + <double>2.4801492999394213e-05)
        p = p * square + (<double>0.0001984126950603745 * x + <double>0.0013888888943716714)
        p = p * square + (<double>0.008333333333494812 * x + <double>0.04166666666652987)
        p = p * square + (<double>0.16666666666666413 * x + <double>0.5000000000000011)
    return p


cdef inline floats short_exp_remainder(floats x) noexcept nogil:
    """As exp_remainder, in fewer steps and registers."""
    cdef floats p
    # Adds up to 0.88 eps.
    p = like(x, 0.008312508)
    p = p * x + <float>0.04189027
    p = p * x + <float>0.16667116
    p = p * x + <float>0.4999923
    return p


cdef inline simd exp_remainder_to_one(simd x) noexcept nogil:
    """(exp(x) - 1 - x) / x^2 for |x| <= 1."""
    cdef simd p, square = x * x
    if simd is floats:
        # Adds up to 0.04 eps.
        p = <float>2.772293e-06 * x + <float>2.5354828e-05
        p = p * square + (<float>0.00019844022 * x + <float>0.0013885451)
        p = p * square + (<float>0.0083333105 * x + <float>0.041666735)
        p = p * square + (<float>0.16666667 * x + <float>0.5)
    else:
        # Adds up to 0.05 eps.
        p = <double>7.679727238560205e-13 * x + <double>1.1638481209994791e-11
        p = p * square + (<double>1.6059833826648609e-10 * x + <double>2.087445692512288e-09)
        p = p * square + (<double>2.5052090850137062e-08 * x + <double>2.7557334829268217e-07)
        p = p * square + (<double>2.7557319351858963e-06 * x + <double>2.4801587247336288e-05)
        p = p * square + (<double>0.00019841269840858305 * x + <double>0.001388888888897851)
        p = p * square + (<double>0.008333333333333878 * x + <double>0.041666666666666116)
        p = p * square + (<double>0.16666666666666666 * x + <double>0.5)
    return p


cdef inline floats log1p_remainder_near_zero(floats x) noexcept nogil:
    """(log1p(x) - x) / x^2 for 1 + x in [sqrt(1/2), sqrt(2)]."""
    cdef floats p, square = x * x
    # Adds up to 0.25 eps.
    p = <float>0.0873675 * x + <float>-0.1430962
    p = p * square + (<float>0.1491825 * x + <float>-0.16570263)
    p = p * square + (<float>0.19962026 * x + <float>-0.25001764)
    p = p * square + (<float>0.3333395 * x + <float>-0.4999999)
    return p


cdef inline floats log1p_remainder_to_one(floats x) noexcept nogil:
    """(log1p(x) - x) / x^2 for x in [0, 1]."""
    cdef floats p, square = x * x
    # Adds up to 0.28 eps.
    p = <float>0.0053648325 * x + <float>-0.030065825
    p = p * square + (<float>0.0792046 * x + <float>-0.13753808)
    p = p * square + (<float>0.19153658 * x + <float>-0.24857165)
    p = p * x + <float>0.33321324
    p = p * x + <float>-0.49999648
    return p


cdef inline floats log1p_remainder_from_minus_half(floats x) noexcept nogil:
    """(log1p(x) - x) / x^2 for x in [-1/2, 0]."""
    cdef floats p, square = x * x
    # Adds up to 0.20 eps.
    p = <float>1.4145555 * x + <float>1.6396046
    p = p * square + (<float>1.208725 * x + <float>0.18095624)
    p = p * square + (<float>0.2636916 * x + <float>-0.24368258)
    p = p * square + (<float>0.3336321 * x + <float>-0.49999523)
    return p


cdef inline doubles atanh_remainder_near_zero(doubles x) noexcept nogil:
    """(2 atanh(s) - 2 s) / s^3 at x = s^2, for |s| <= 3 - 2 sqrt(2)."""
    cdef doubles p, square = x * x
    # Adds up to 0.01 eps.
    p = like(x, 0.14796621798990833)
    p = p * square + (<double>0.15313987024044629 * x + <double>0.18183566660488365)
    p = p * square + (<double>0.22222198531270707 * x + <double>0.2857142874276514)
    p = p * square + (<double>0.3999999999941313 * x + <double>0.6666666666666735)
    return p


cdef inline doubles atanh_remainder_to_third(doubles x) noexcept nogil:
    """(2 atanh(s) - 2 s) / s^3 at x = s^2, for |s| <= 1/3."""
    cdef doubles p, square = x * x
    # Adds up to 0.01 eps.
    p = <double>0.17019378250624329 * x + <double>0.08339680227714324
    p = p * square + (<double>0.12106179800418965 * x + <double>0.13300962144946316)
    p = p * square + (<double>0.15386560763108212 * x + <double>0.18181743887095164)
    p = p * square + (<double>0.22222223970754437 * x + <double>0.28571428547838346)
    p = p * square + (<double>0.4000000000015736 * x + <double>0.6666666666666631)
    return p


cdef inline simd log_gamma_near_two(simd x) noexcept nogil:
    """log(Gamma(2 + x)) / x for |x| <= 1/2."""
    cdef simd p, square = x * x
    if simd is floats:
        # Adds up to 0.02 eps.
        p = like(x, -0.00026984917)
        p = p * square + (<float>0.0005698213 * x + <float>-0.0011778431)
        p = p * square + (<float>0.0028790568 * x + <float>-0.007387427)
        p = p * square + (<float>0.020581601 * x + <float>-0.06735222)
        p = p * square + (<float>0.32246703 * x + <float>0.42278433)
    else:
        # Adds up to 0.01 eps.
        p = like(x, -1.432876548643923e-07)
        p = p * square + (<double>2.784910230773446e-07 * x + <double>-4.2005126511431947e-07)
        p = p * square + (<double>9.203182121513562e-07 * x + <double>-2.049750544267701e-06)
        p = p * square + (<double>4.3845882681680316e-06 * x + <double>-9.437237669522329e-06)
        p = p * square + (<double>2.0505617719565092e-05 * x + <double>-4.492653099458176e-05)
        p = p * square + (<double>9.945766999280404e-05 * x + <double>-0.00022315473517738353)
        p = p * square + (<double>0.0005096695156789848 * x + <double>-0.0011927539127578038)
        p = p * square + (<double>0.002890510331023629 * x + <double>-0.007385551028649726)
        p = p * square + (<double>0.02058080842778057 * x + <double>-0.06735230105319831)
        p = p * square + (<double>0.32246703342411326 * x + <double>0.42278433509846713)
    return p


cdef inline simd normal_excess_fit(simd x) noexcept nogil:
    """(y + 3) E[Z - y | Z > y] for a standard normal Z, at x = (y - 3) / (y + 3) for y >= 0."""
    cdef simd p, square = x * x
    if simd is floats:
        # Adds up to 0.33 eps.
        p = <float>6.079384e-06 * x + <float>0.0008535891
        p = p * square + (<float>9.915217e-05 * x + <float>-0.005117298)
        p = p * square + (<float>-0.0014708696 * x + <float>0.017751954)
        p = p * square + (<float>0.007910703 * x + <float>-0.05445511)
        p = p * square + (<float>-0.025476454 * x + <float>0.18567817)
        p = p * x + <float>0.017166313
        p = p * x + <float>-0.8415381
        p = p * x + <float>1.698592
    else:
        # Adds up to 0.34 eps.
        p = <double>3.451709594262875e-08 * x + <double>7.966384343634279e-08
        p = p * square + (<double>-2.176048240024381e-07 * x + <double>-8.57837523443177e-07)
        p = p * square + (<double>3.936764505664126e-08 * x + <double>4.195941628181535e-06)
        p = p * square + (<double>5.243129205347194e-06 * x + <double>-1.0955006238870031e-05)
        p = p * square + (<double>-3.302144360754146e-05 * x + <double>5.700871645015024e-06)
        p = p * square + (<double>0.0001223500425011446 * x + <double>9.172629329013162e-05)
        p = p * square + (<double>-0.0003229228346597289 * x + <double>-0.0005421087100485254)
        p = p * square + (<double>0.0006121385224541738 * x + <double>0.002043515598283286)
        p = p * square + (<double>-0.0006340050314806997 * x + <double>-0.006371542158279066)
        p = p * square + (<double>-0.0009428854611262774 * x + <double>0.01843122484449201)
        p = p * square + (<double>0.00769976228451906 * x + <double>-0.05463860593606237)
        p = p * square + (<double>-0.025434750640334906 * x + <double>0.18569957991770375)
        p = p * x + <double>0.017163146774291472
        p = p * x + <double>-0.8415387946870316
        p = p * x + <double>1.698591929582619
    return p
