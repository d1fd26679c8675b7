# The screen's one pass over every result.

from libc.math cimport INFINITY, fabs, isfinite
from libc.stdint cimport int64_t


cdef double from_cubic(const float* found, int length, const double* cubic) noexcept nogil:
    cdef double c0 = cubic[0], c1 = cubic[1], c2 = cubic[2], c3 = cubic[3], k, fitted
    cdef int64_t largest = 0  # as bits, whose maximum vectorises and keeps a NaN
    cdef int i
    for i in range(length):
        k = i
        fitted = ((c3 * k + c2) * k + c1) * k + c0
        largest = max(largest, <int64_t>double_bits(fabs(fitted - found[i])))
    return double_from(largest)


cdef double from_special(const float* found, int length, float special) noexcept nogil:
    cdef int i, matches = 0
    cdef bint wants_nan = special != special
    for i in range(length):
        matches += (found[i] == special) | (wants_nan & (found[i] != found[i]))
    return 0 if matches == length else INFINITY


def find_deviations(cnp.ndarray found, cnp.ndarray cubics, cnp.ndarray out):
    """Store how far each run of float32 results strays from its cubic in 0, 1, 2...

    A cubic that starts at an infinity or a NaN stands for that constant. All are contiguous.
    """
    cdef Py_ssize_t run, runs = out.size
    cdef int length = found.size // runs
    cdef const float* results = <const float*>found.data
    cdef const double* cubic = <const double*>cubics.data
    for run in range(runs):
        if isfinite(cubic[0]):
            (<double*>out.data)[run] = from_cubic(results, length, cubic)
        else:
            (<double*>out.data)[run] = from_special(results, length, <float>cubic[0])
        results += length
        cubic += 4
