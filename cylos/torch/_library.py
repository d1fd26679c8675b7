# mypy: allow-untyped-calls
"""What a linear head computes with under PyTorch, whose threads, streams and settings it shares.

Each product is given its result, which keeps autocast from changing its type.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from cylos._core.arrays.conversion import Array
from cylos._core.arrays.dtypes import Dtype
from cylos._core.library import Library
from cylos._threads import get_num_threads
from cylos.cpu import _backend as cpu
from cylos.gpu._backend import Backend
from cylos.gpu._library import GpuLibrary
from cylos.torch._memory import torch_dtype

_LEAST = 128  # cylos's product pads lengths to multiples of 64, which costs shorter ones too much.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class HostLibrary(Library):
    """PyTorch multiplies NumPy's arrays, which have huge pages and cost less to index.

    On the CPU it would round a product of halves to a half. So cylos multiplies bfloat16 itself
    where the processor is fast at that, and otherwise halves are widened. On those processors it is
    also the faster at float32.
    """

    multiplies_in_blocks = False
    alignment_of_halves = 2

    def multiplies_halves(self, dtype: Dtype) -> bool:
        return _is_bfloat16(dtype) and cpu.has_fast_products()

    def can_accumulate(self, factor: Array) -> bool:
        return True

    def multiply_matrices(self, a: Array, b: Array, out: Array, accumulates: bool) -> None:
        if _is_bfloat16(a.dtype):
            cpu.multiply_matrices(a, b, out, accumulates, get_num_threads())
        elif (
            a.dtype == np.float32 and min(*a.shape, *b.shape) >= _LEAST and cpu.has_fast_products()
        ):
            cpu.multiply_matrices(a, b, out, accumulates, torch.get_num_threads())
        else:
            _multiply(from_dlpack(a), from_dlpack(b), from_dlpack(out), accumulates)


class CudaLibrary(GpuLibrary):
    """PyTorch's functions under NumPy's names, so that all of the memory is PyTorch's too."""

    module = torch

    def __init__(self, backend: Backend, device: torch.device) -> None:
        super().__init__(backend)
        self._device = device

    def empty(self, shape: Sequence[int], dtype: Any) -> Tensor:
        return torch.empty(shape, dtype=torch_dtype(dtype), device=self._device)

    def full(self, shape: Sequence[int], value: Any, dtype: Any) -> Tensor:
        return torch.full(shape, value, dtype=torch_dtype(dtype), device=self._device)

    def arange(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self._device)

    def astype(self, tensor: Tensor, dtype: Any, copy: bool = True) -> Tensor:
        return tensor.to(torch_dtype(dtype), copy=copy)

    def gather(self, array: Tensor, indices: tuple[Tensor, ...]) -> Tensor:
        """PyTorch cannot index its wider unsigned types on a GPU, so they pass for signed."""
        return array.view(_SIGNED.get(array.dtype, array.dtype))[indices].view(array.dtype)

    def fill(self, array: Tensor, value: float) -> None:
        """Assigning to a 0-d tensor would copy from the host, which waits and ends a capture."""
        array.fill_(value)

    def has_dtype(self, array: Tensor, dtype: Dtype) -> bool:
        return array.dtype == torch_dtype(dtype)

    def suits_blas(self, matrix: Tensor) -> bool:
        return min(matrix.stride()) == 1

    def can_accumulate(self, factor: Tensor) -> bool:
        return True

    def multiply_matrices(self, a: Tensor, b: Tensor, out: Tensor, accumulates: bool) -> None:
        _multiply(a, b, out, accumulates)


def _multiply(a: Tensor, b: Tensor, out: Tensor, accumulates: bool) -> None:
    wider: dict[str, Any] = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
    if accumulates:
        torch.addmm(out, a, b, out=out, **wider)
    else:
        torch.mm(a, b, out=out, **wider)


def _is_bfloat16(dtype: Dtype) -> bool:
    return dtype.type.__name__ == "bfloat16"
