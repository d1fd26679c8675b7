"""Sharing memory and streams between PyTorch and the kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from cylos._arrays import Array, as_array, cupy_module, is_on_gpu

_HUGE_PAGE_THRESHOLD = 4 * 2**20  # NumPy's, in bytes


@contextmanager
def on_current_stream(device: torch.device) -> Iterator[None]:
    """Queue the kernels among PyTorch's own, so that each library may reuse what it frees."""
    if device.type != "cuda":
        yield
        return
    cuda, stream = cupy_module().cuda, torch.cuda.current_stream(device)
    with torch.cuda.device(device), cuda.Device(device.index), cuda.Stream.from_external(stream):
        yield


def array_of(name: str, tensor: Tensor) -> Array:
    return as_array(name, tensor.detach())


def as_out(blank: Tensor) -> Array:
    """Return an array through which a kernel can fill a new, dense tensor."""
    if _is_large_on_host(blank):
        # NumPy asks for huge pages. Faulting in PyTorch's small ones outlasts the kernel.
        _take_memory(blank, torch.from_numpy(np.empty(blank.nbytes, np.uint8)))
    return array_of("out", blank)


def fill(blank: Tensor, result: Array) -> None:
    """Give a new tensor the values of an array that cylos allocated."""
    array = result if is_on_gpu(result) else np.asarray(result)
    if blank.dtype == torch.bfloat16:  # which NumPy cannot export
        source = from_dlpack(array.view(np.int16)).view(blank.dtype)
    else:
        source = from_dlpack(array)
    if _is_large_on_host(blank) and source.stride() == blank.stride():
        _take_memory(blank, source)
    else:  # on a GPU, PyTorch keeps only its own memory safe across streams
        blank.copy_(source)


def _take_memory(blank: Tensor, source: Tensor) -> None:
    blank.set_(source.untyped_storage(), 0, blank.shape, blank.stride())


def _is_large_on_host(tensor: Tensor) -> bool:
    return bool(tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE_THRESHOLD)
