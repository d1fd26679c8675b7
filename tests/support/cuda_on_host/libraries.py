"""NumPy's values for what cannot run on the host: CuPy's own kernels, and cuBLAS.

CuPy's function is still called, so that it judges the arguments and lays out the result.
"""

import sys
from collections import deque
from functools import cache, wraps
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.support.cuda_on_host import driver as driver_module

FUNCTIONS = """add amax amin any arange ascontiguousarray asarray copyto cumsum divide exp
    floor_divide full isfinite isinf isnan log log1p logical_and logical_or matmul max maximum min
    multiply negative not_equal ones remainder searchsorted sign sum where"""
FUNCTIONS = FUNCTIONS.split()
OPERATORS = ["abs", "add", "eq", "gt", "imul", "isub", "lt", "mul", "truediv"]
METHODS = ["__getitem__", "__setitem__", "any", "astype", "get", "max", "reshape", "sum"]
METHODS += [f"__{name}__" for name in OPERATORS]


def _view(address, shape, strides, dtype):
    layout = {"shape": shape, "strides": strides, "typestr": f"V{np.dtype(dtype).itemsize}"}
    interface = {"data": (address or 1, False), "version": 3, **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)


def on_host(value):
    if isinstance(value, tuple):
        return tuple(map(on_host, value))
    if isinstance(value, sys.modules["cupy"].ndarray):
        return _view(value.data.ptr, value.shape, value.strides, value.dtype)
    return value


def _with_values(driver, cupys, numpys):
    @wraps(cupys)
    def both(*args, **kwargs):
        if driver.skipped is not None:  # one of CuPy's functions has called another
            return cupys(*args, **kwargs)
        driver.skipped = 0
        try:
            result = cupys(*args, **kwargs)
            if driver.skipped:
                with np.errstate(all="ignore"):
                    values = numpys(*on_host(args), **{k: on_host(v) for k, v in kwargs.items()})
                    if result is not None:
                        on_host(result)[...] = values
        finally:
            driver.skipped = None
        return result

    return both


class Cublas:
    """The calls that CuPy and cylos make, with the checks that cuBLAS documents."""

    CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
    CUBLAS_POINTER_MODE_HOST, CUBLAS_POINTER_MODE_DEVICE = 0, 1
    CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_PEDANTIC, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 69, 77
    CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_64F_PEDANTIC = 70, 71
    CUBLAS_GEMM_DEFAULT, CUBLAS_GEMM_DEFAULT_TENSOR_OP = -1, 99
    _DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}  # noqa: RUF012

    def __init__(self, driver):
        self._driver, self._mode = driver, self.CUBLAS_POINTER_MODE_HOST
        self.products = deque(maxlen=100)  # the three matrices of each

    def create(self):
        return 1

    def destroy(self, handle):
        pass

    def getPointerMode(self, handle):
        return self._mode

    def setPointerMode(self, handle, mode):
        self._mode = mode

    def _is_on_device(self, address, size):
        sizes = ((at, n) for at, (_, n) in self._driver.allocations.copy().items())
        return any(at <= address and address + size <= at + n for at, n in sizes)

    def _matrix(self, address, kind, pitch, shape, order=CUBLAS_OP_N):
        (rows, columns), dtype = shape[::-1] if order else shape, np.dtype(self._DTYPES[kind])
        assert pitch >= max(rows, 1)
        assert self._is_on_device(address, (pitch * (columns - 1) + rows) * dtype.itemsize)
        matrix = _view(address, (rows, columns), (dtype.itemsize, pitch * dtype.itemsize), dtype)
        return matrix.T if order else matrix

    def gemmEx(self, handle, a_order, b_order, m, n, k, alpha, *rest):
        a, b = self._matrix(*rest[:3], (m, k), a_order), self._matrix(*rest[3:6], (k, n), b_order)
        beta, c, computing = rest[6], self._matrix(*rest[7:10], (m, n)), rest[10]
        real = np.float64 if computing == self.CUBLAS_COMPUTE_64F else np.float32
        assert a.dtype == b.dtype
        assert c.dtype in (a.dtype, real)
        assert self._is_on_device(alpha, 4) == self._is_on_device(beta, 4) == self._mode
        alpha, beta = (_view(address, (), (), real)[()] for address in (alpha, beta))
        with np.errstate(all="ignore"):
            c[...] = alpha * (a.astype(real) @ b.astype(real)) + (beta * c if beta else 0)
        self.products.append((a, b, c))


@cache
def cupy_on_host():
    """Return CuPy, ready to run cylos on the host."""
    driver = driver_module.install()
    import cupy
    from cupy_backends.cuda import libs

    libs.cublas = sys.modules[f"{libs.__name__}.cublas"] = Cublas(driver)
    for name in FUNCTIONS:
        setattr(cupy, name, _with_values(driver, getattr(cupy, name), getattr(np, name)))
    for name in METHODS:
        numpys = getattr(np.ndarray, name, lambda array, **_: array)
        setattr(cupy.ndarray, name, _with_values(driver, getattr(cupy.ndarray, name), numpys))
    return cupy
