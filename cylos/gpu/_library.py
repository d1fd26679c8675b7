"""What a linear head computes with on a GPU."""

import numpy as np

from cylos._core.arrays.conversion import Array, cupy_module
from cylos._core.arrays.dtypes import FLOAT32, Dtype
from cylos._core.library import Library
from cylos.gpu._backend import Backend


class GpuLibrary(Library):
    """What holds for any library there."""

    is_on_gpu = True
    multiplies_in_blocks = False
    alignment_of_halves = 64  # cuBLAS needs 8 for its tensor cores, and prefers 64.

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def asarray(self, operand: Array) -> Array:
        """A kernel writes a scalar from the host, since a copy could wait."""
        if isinstance(operand, np.ndarray):
            return self.full((), operand.item(), operand.dtype)
        return operand

    def multiplies_halves(self, dtype: Dtype) -> bool:
        return self._backend.has_tensor_cores_for(dtype)


class CupyLibrary(GpuLibrary):
    """Halves go straight to cuBLAS, since `cupy.matmul` would round their product to a half."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.module = cupy_module()

    def can_accumulate(self, factor: Array) -> bool:
        return bool(factor.itemsize == 2)

    def multiply_matrices(self, a: Array, b: Array, out: Array, accumulates: bool) -> None:
        if b.dtype == out.dtype == a.dtype:
            self.module.matmul(a, b, out=out)
        elif _has_dense_rows(out):
            _gemm(a, b, out, accumulates)
        else:
            _gemm(b.T, a.T, out.T, accumulates)


def _gemm(a: Array, b: Array, out: Array, accumulates: bool) -> None:
    """Multiply halves into float32. cuBLAS goes by columns, and so sees it all transposed."""
    from cupy_backends.cuda.libs import cublas

    runtime, orders = cupy_module().cuda.runtime, (cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N)
    half = runtime.CUDA_R_16F if a.dtype == np.float16 else runtime.CUDA_R_16BF
    alpha, beta = np.ones(1, FLOAT32), np.full(1, accumulates, FLOAT32)
    cublas.gemmEx(
        *(out.device.cublas_handle, orders[_has_dense_rows(b)], orders[_has_dense_rows(a)]),
        *(b.shape[1], *a.shape, alpha.ctypes.data),
        *(b.data.ptr, half, _pitch(b), a.data.ptr, half, _pitch(a), beta.ctypes.data),
        *(out.data.ptr, runtime.CUDA_R_32F, _pitch(out)),
        *(cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT),
    )


def _has_dense_rows(matrix: Array) -> bool:
    """If not, its columns are dense."""
    return bool(matrix.strides[1] == matrix.itemsize or matrix.shape[1] == 1)


def _pitch(matrix: Array) -> int:
    """Return how many elements apart its dense rows, or its dense columns, lie."""
    matrix = matrix if _has_dense_rows(matrix) else matrix.T
    return int(max(matrix.strides[0] // matrix.itemsize, matrix.shape[1]))
