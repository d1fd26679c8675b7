# mypy: allow-untyped-calls
"""Sharing memory and streams between PyTorch and the kernels."""

from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cylos._core.arrays.conversion import bfloat16, cupy_module
from cylos._core.arrays.views import View, view_of

_HUGE_PAGE_THRESHOLD = 4 * 2**20  # NumPy's, in bytes


@cache
def torch_dtype(dtype: Any) -> torch.dtype:
    """Take NumPy's or PyTorch's. NumPy takes microseconds to find a dtype's name."""
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, np.dtype(dtype).name)


@lru_cache(maxsize=256)
def stream_at(address: int) -> Any:
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, address))
    return cupy_module().cuda.Stream.from_external(stream)


def layout_of(name: str, operand: Any) -> View:
    if not isinstance(operand, Tensor):
        return view_of(name, operand)
    dtype = str(operand.dtype).removeprefix("torch.")
    strides = tuple(step * operand.itemsize for step in operand.stride())
    numpy_dtype = np.dtype(bfloat16() if dtype == "bfloat16" else dtype)
    return View(name, numpy_dtype, tuple(operand.shape), strides, tuple(range(operand.ndim)))


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Return it on that device. Unlike `Tensor.to`, this does not wait for a GPU to take it."""
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device)
    if not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "an argument is on the host while a CUDA graph is captured, expected it on the GPU: "
            "a replay would copy it from memory that has been freed"
        )
    # CUDA reads a clone at once, whereas pinned memory could change before it was read.
    return tensor.clone().to(device, non_blocking=True)


def allocate(layout: Tensor, device: torch.device) -> Tensor:
    """Return an unwritten tensor with the shape, strides and dtype of a dense meta tensor."""
    if layout.nbytes < _HUGE_PAGE_THRESHOLD or device.type != "cpu":
        return torch.empty_strided(layout.shape, layout.stride(), dtype=layout.dtype, device=device)
    # NumPy asks for huge pages. Faulting in PyTorch's small ones would outlast the kernel.
    memory = torch.from_numpy(np.empty(layout.nbytes, np.uint8))
    tensor = memory.new_empty(0, dtype=layout.dtype)
    return tensor.set_(memory.untyped_storage(), 0, layout.shape, layout.stride())


def allocate_like(tensor: Tensor) -> Tensor:
    if tensor.is_cuda or tensor.nbytes < _HUGE_PAGE_THRESHOLD:
        return torch.empty_like(tensor)
    return allocate(torch.empty_like(tensor, device="meta"), tensor.device)
