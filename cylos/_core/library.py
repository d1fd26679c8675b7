"""What a linear head computes with, between its kernels: one array library's own functions."""

from typing import Any

import numpy as np

from cylos._core.arrays.conversion import Array, address_of
from cylos._core.arrays.dtypes import Dtype


class Library:
    """NumPy. Another library's subclass offers its functions under NumPy's names."""

    module: Any = np
    is_on_gpu = False
    # Ctrl-C has to wait for a product, so on the CPU each takes only a block of the classes.
    multiplies_in_blocks = True
    # Products of halves are fastest if their lengths and strides are multiples of this.
    alignment_of_halves = 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def multiplies_halves(self, dtype: Dtype) -> bool:
        """Whether this is a half type that it multiplies into float32 without widening it."""
        return False

    def has_dtype(self, array: Array, dtype: Dtype) -> bool:
        return bool(array.dtype == dtype)

    def suits_blas(self, matrix: Array) -> bool:
        """Whether a product takes it as it lies, where any other would be copied each time."""
        is_aligned = not any(n % matrix.itemsize for n in (address_of(matrix), *matrix.strides))
        return is_aligned and bool(min(matrix.strides) == matrix.itemsize)

    def can_accumulate(self, factor: Array) -> bool:
        """Whether `multiply_matrices` can add a product of such factors to a total."""
        return False

    def multiply_matrices(self, a: Array, b: Array, out: Array, accumulates: bool) -> None:
        """Write a @ b to `out`, or add it."""
        self.module.matmul(a, b, out=out)

    def gather(self, array: Array, indices: tuple[Array, ...]) -> Array:
        return array[indices]

    def fill(self, array: Array, value: float) -> None:
        array[...] = value
