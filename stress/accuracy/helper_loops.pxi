# The kernels' inline helpers, as loops over contiguous arrays.

cdef extern from "platform.h" nogil:
    unsigned enter_float_mode(bint flush)
    void leave_float_mode(unsigned saved)


cdef inline real exp_by_upscaling(real x) noexcept nogil:
    return downscaled(upscaled_exp(x))


cdef inline real log_normal_alone(real x) noexcept nogil:
    return log_normal(x, <real>0)


cdef inline void loop(
    real (*helper)(real) noexcept nogil, const real* x, real* out, index count
) noexcept nogil:
    cdef unsigned saved = enter_float_mode(True)
    cdef index i
    for i in range(count):
        out[i] = helper(x[i])
    leave_float_mode(saved)


cdef int choose_loop(str name, const real* x, real* out, index count) except -1:
    if name == "exp_nonpositive":
        loop(exp_nonpositive[real], x, out, count)
    elif name == "upscaled_exp":
        loop(exp_by_upscaling[real], x, out, count)
    elif name == "expm1_nonpositive":
        loop(expm1_nonpositive[real], x, out, count)
    elif name == "exp_any":
        loop(exp_any[real], x, out, count)
    elif name == "tanh_any":
        loop(tanh_any[real], x, out, count)
    elif name == "sech_squared":
        loop(sech_squared[real], x, out, count)
    elif name == "log1p_near_zero":
        loop(log1p_near_zero[real], x, out, count)
    elif name == "log1p_to_one":
        loop(log1p_to_one[real], x, out, count)
    elif name == "log1p_from_minus_half":
        loop(log1p_from_minus_half[real], x, out, count)
    elif name == "log1p_finite":
        loop(log1p_finite[real], x, out, count)
    elif name == "log_normal":
        loop(log_normal_alone[real], x, out, count)
    elif name == "log_any":
        loop(log_any[real], x, out, count)
    else:
        raise KeyError(name)
    return 0


def apply(str name, cnp.ndarray x):
    """A math helper's results for a contiguous float32 or float64 array."""
    cdef cnp.ndarray out = cnp.PyArray_EMPTY(1, x.shape, cnp.PyArray_TYPE(x), False)
    if x.itemsize == sizeof(float):
        choose_loop(name, <const float*>x.data, <float*>out.data, x.size)
    else:
        choose_loop(name, <const double*>x.data, <double*>out.data, x.size)
    return out


def narrow(cnp.ndarray x, bint is_bfloat16):
    """The bits of a contiguous float32 array, rounded to a half type."""
    cdef cnp.ndarray out = cnp.PyArray_EMPTY(1, x.shape, cnp.NPY_UINT16, False)
    cdef const float* floats = <const float*>x.data
    cdef uint16_t* halves = <uint16_t*>out.data
    cdef index i, count = x.size
    cdef unsigned saved = enter_float_mode(True)
    if is_bfloat16:
        for i in range(count):
            halves[i] = to_bfloat16(floats[i])
    else:
        for i in range(count):
            halves[i] = to_float16(floats[i])
    leave_float_mode(saved)
    return out
