"""What Python cannot ask of the processor and of other runtimes. It loads on any processor."""

ctypedef int (*PendingCall)(void*) noexcept

cdef extern from "Python.h" nogil:
    int Py_IsInitialized()
    int Py_AddPendingCall(PendingCall function, void* argument)

cdef extern from "platform.h" nogil:
    bint cpu_has_avx2()
    bint cpu_has_avx512()

cdef extern from "system.h" nogil:
    void tolerate_other_openmp()
    void advise_huge_pages(size_t start, size_t size)
    int openmp_version()
    const char* openmp_library()
    int openmp_max_threads()
    int openmp_processors()
    void openmp_release_threads()

tolerate_other_openmp()


def simd_levels():
    """The levels that this processor runs, from worst to best."""
    return ["baseline"] + ["avx2"] * cpu_has_avx2() + ["avx512"] * cpu_has_avx512()


def prefer_huge_pages(size_t address, size_t size):
    """As NumPy asks for its own arrays. Faulting in small pages takes longer than a loss."""
    advise_huge_pages(address, size)


def openmp():
    """The OpenMP version as yyyymm and its library's path, or None for a serial build."""
    return (openmp_version(), <bytes>openmp_library()) if openmp_version() else None


def requested_threads():
    return openmp_max_threads()


def usable_processors():
    return openmp_processors()


def release_threads():
    openmp_release_threads()


cdef class Kept:
    cdef object value
    cdef bint is_released


cdef set all_kept = set()


cdef int drop_released(void* unused) noexcept:
    all_kept.difference_update([each for each in list(all_kept) if (<Kept>each).is_released])
    return 0


cdef void release(void* is_released) noexcept nogil:
    # Taking the GIL here could block the caller's thread, or crash it while Python exits.
    if Py_IsInitialized():
        (<bint*>is_released)[0] = True
        Py_AddPendingCall(drop_released, NULL)


def keep_until_called(value):
    """Keep `value` alive until C calls the function at the first address with the second.

    Any thread may make that call, and the main one then drops the reference.
    """
    cdef Kept kept = Kept()
    drop_released(NULL)  # The main thread may be blocked, as in joining this one.
    kept.value = value
    all_kept.add(kept)
    return <size_t>&release, <size_t>&kept.is_released
