# The kernels' inline helpers, as loops over contiguous arrays.

cdef extern from "platform.h" nogil:
    unsigned enter_float_mode(bint flush)
    void leave_float_mode(unsigned saved)


cdef inline simd exp_by_upscaling(simd x) noexcept nogil:
    return simd_downscaled(upscaled_exp(x))


cdef inline simd quick_exp_by_upscaling(simd x) noexcept nogil:
    return simd_downscaled(quick_exp(x, bias_for(x, UPSCALE_BITS)))


cdef inline simd log_normal_alone(simd x) noexcept nogil:
    return log_normal(x, like(x, 0))


cdef inline void loop(
    simd (*helper)(simd) noexcept nogil, const simd* x, simd* out, index count
) noexcept nogil:
    cdef unsigned saved = enter_float_mode(True)
    cdef index i
    for i in range(count):
        out[i] = helper(x[i])
    leave_float_mode(saved)


cdef int choose_loop(str name, const simd* x, simd* out, index count) except -1:
    if name == "exp_nonpositive":
        loop(exp_nonpositive[simd], x, out, count)
    elif name == "upscaled_exp":
        loop(exp_by_upscaling[simd], x, out, count)
    elif name == "quick_exp":
        loop(quick_exp_by_upscaling[simd], x, out, count)
    elif name == "expm1_nonpositive":
        loop(expm1_nonpositive[simd], x, out, count)
    elif name == "exp_any":
        loop(exp_any[simd], x, out, count)
    elif name == "tanh_any":
        loop(tanh_any[simd], x, out, count)
    elif name == "sech_squared":
        loop(sech_squared[simd], x, out, count)
    elif name == "log1p_near_zero":
        loop(log1p_near_zero[simd], x, out, count)
    elif name == "log1p_to_one":
        loop(log1p_to_one[simd], x, out, count)
    elif name == "log1p_from_minus_half":
        loop(log1p_from_minus_half[simd], x, out, count)
    elif name == "log1p_finite":
        loop(log1p_finite[simd], x, out, count)
    elif name == "log_normal":
        loop(log_normal_alone[simd], x, out, count)
    elif name == "log_any":
        loop(log_any[simd], x, out, count)
    else:
        raise KeyError(name)
    return 0


def apply(str name, cnp.ndarray x):
    """A math helper's results for a flat float32 or float64 array."""
    cdef cnp.ndarray padded = np.pad(x, (0, whole_chunks(x.size) - x.size))
    cdef cnp.ndarray out = np.empty_like(padded)
    cdef index count = padded.nbytes // VECTOR_BYTES
    if x.itemsize == sizeof(float):
        choose_loop(name, <const floats*>padded.data, <floats*>out.data, count)
    else:
        choose_loop(name, <const doubles*>padded.data, <doubles*>out.data, count)
    return out[: x.size]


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
