"""Sharing memory and streams between PyTorch and the kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from cylos._arrays.conversion import Array, as_array, cupy_module, is_on_gpu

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


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its class runs the operators, so that its own memory may hold nothing."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def array_of(name: str, tensor: Tensor) -> Array:
    # Such a tensor's address is its offset from null. Detaching it would hide its class.
    if is_wrapper(tensor) and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize:
        raise TypeError(f"{name} has no data of its own, expected a plain tensor")
    return as_array(name, tensor.detach())


def allocate(layout: Tensor, device: torch.device) -> Tensor:
    """Return an unwritten tensor with the shape, strides and dtype of a dense meta tensor."""
    if _is_large_on_host(layout, device):
        # NumPy asks for huge pages. Faulting in PyTorch's small ones outlasts the kernel.
        return _over_memory(layout, torch.from_numpy(np.empty(layout.nbytes, np.uint8)))
    return torch.empty_strided(layout.shape, layout.stride(), dtype=layout.dtype, device=device)


def allocate_like(tensor: Tensor) -> Tensor:
    """`torch.empty_like`, for a tensor on the host."""
    if tensor.nbytes < _HUGE_PAGE_THRESHOLD:
        return torch.empty_like(tensor)
    return allocate(torch.empty_like(tensor, device="meta"), tensor.device)


def adopt(layout: Tensor, device: torch.device, result: Array) -> Tensor:
    """Return a tensor of this layout, with the values of an array that cylos allocated."""
    array = result if is_on_gpu(result) else np.asarray(result)
    if layout.dtype == torch.bfloat16:  # which NumPy cannot export
        source = from_dlpack(array.view(np.int16)).view(layout.dtype)
    else:
        source = from_dlpack(array)
    if _is_large_on_host(layout, device) and source.is_contiguous() and layout.is_contiguous():
        return _over_memory(layout, source)
    # On a GPU, PyTorch keeps only its own memory safe across streams.
    return allocate(layout, device).copy_(source)


def _over_memory(layout: Tensor, source: Tensor) -> Tensor:
    tensor = source.new_empty(0, dtype=layout.dtype)
    return tensor.set_(source.untyped_storage(), 0, layout.shape, layout.stride())


def _is_large_on_host(layout: Tensor, device: torch.device) -> bool:
    return layout.nbytes >= _HUGE_PAGE_THRESHOLD and device.type == "cpu"
