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
    if blank.is_cpu and blank.nbytes >= _HUGE_PAGE_THRESHOLD:
        # NumPy asks for huge pages. Faulting in PyTorch's small ones outlasts the kernel.
        storage = torch.from_numpy(np.empty(blank.nbytes, np.uint8)).untyped_storage()
        blank.set_(storage, 0, blank.shape, blank.stride())
    return array_of("out", blank)


def copy_into(blank: Tensor, result: Array) -> None:
    """Copy a result that cylos allocated. Only PyTorch's own memory is safe in its streams."""
    blank.copy_(from_dlpack(result if is_on_gpu(result) else np.asarray(result)))
