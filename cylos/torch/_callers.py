# mypy: allow-untyped-calls
"""PyTorch as the caller of a prepared call: its tensors, memory, stream and products."""

from collections.abc import Collection, Hashable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cylos._core.arrays.conversion import Array, as_array
from cylos._core.arrays.views import Shape, View
from cylos._core.calls.callers import Addresses, Caller, require_one_place
from cylos._core.calls.evaluation import checked_denominator
from cylos._core.calls.prepared import Call
from cylos._core.plan import Allocation
from cylos.gpu._backend import Backend, backend_on
from cylos.torch import _private
from cylos.torch._library import CudaLibrary, HostLibrary
from cylos.torch._memory import layout_of, stream_at, torch_dtype

# An empty tensor's address is null, which to the CPU's kernels would mean that there is no operand.
_NEVER_READ = 64


class HostCaller(Caller):
    """Its operands are tensors, and NumPy arrays for what `operands_of` has converted."""

    def describe(self, operands: dict[str, Any]) -> tuple[Hashable, Addresses]:
        layouts: list[Hashable] = []
        addresses: Addresses = {}
        for name, operand in operands.items():
            if type(operand) is np.ndarray:
                addresses[name] = operand
                layouts += operand.dtype, operand.shape, operand.strides, None
                continue
            if (address := operand.data_ptr()) % operand.itemsize:  # as torch.frombuffer can give
                operand = operands[name] = operand.clone()
                address = operand.data_ptr()
            addresses[name] = address or _NEVER_READ
            layouts += operand.dtype, operand.shape, operand.stride(), operand.get_device()
        return tuple(layouts), addresses

    def views_of(self, operands: Mapping[str, Any], outs: Collection[str]) -> dict[str, View]:
        # A scalar from the host travels in a GPU kernel's argument, so it may join any tensors.
        require_one_place(
            {
                name: f"GPU {a.get_device()}" if isinstance(a, Tensor) and a.is_cuda else "the host"
                for name, a in operands.items()
                if a.ndim or isinstance(a, Tensor)
            }
        )
        return {name: layout_of(name, operand) for name, operand in operands.items()}

    def element(self, operand: Any, index: Shape) -> object:
        """As NumPy's scalar it is printed with no more digits than its dtype has."""
        return layout_of("", operand).dtype.type(operand[index].item())


class CudaCaller(HostCaller):
    """It also has what `gpu._launcher.Host` asks for. CuPy only compiles and launches.

    PyTorch's allocator keeps what a captured call frees for the graph, so nothing is kept here.
    """

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.backend, self.library = backend, CudaLibrary(backend, device)
        self._device, self._index = device, backend.device.id

    def on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self._index)

    def may_wait(self) -> bool:
        return not torch.cuda.is_current_stream_capturing()

    def allocate(self, new: Allocation) -> tuple[Tensor, int]:
        tensor = torch.empty(new.dense_shape, dtype=torch_dtype(new.dtype), device=self._device)
        return tensor.permute(new.transposition) if new.transposition else tensor, tensor.data_ptr()

    def zeros(self, count: int) -> tuple[Tensor, int]:
        words = torch.zeros(count, dtype=torch.int64, device=self._device)
        return words, words.data_ptr()

    def working_memory(self, size: int) -> tuple[object, int]:
        memory = torch.empty(size, dtype=torch.uint8, device=self._device)
        return memory, memory.data_ptr()

    def stream(self) -> Any:
        return stream_at(_private.raw_stream(self._index))


class HostHeadCaller(Caller):
    """Its operands are NumPy arrays over the tensors of a linear head."""

    library = HostLibrary()


_HOST, _HOST_HEAD, _cuda_caller = HostCaller(), HostHeadCaller(), cache(CudaCaller)


def caller_of(first: Tensor) -> Caller:
    return _cuda_caller(backend_on(first.get_device()), first.device) if first.is_cuda else _HOST


def with_caller(call: Call, first: Tensor) -> tuple[Caller, Call]:
    """Return the caller for any operator, and the call with the arrays that it takes."""
    if first.is_cuda or not call.query.declaration.head:
        return caller_of(first), call
    _HOST.views_of(call.arrays, ())  # It refuses a tensor that is on a GPU.
    arrays, outs = ({n: _array_of(a) for n, a in each.items()} for each in (call.arrays, call.outs))
    return _HOST_HEAD, call._replace(arrays=arrays, outs=outs)


def operands_of(tensors: Mapping[str, Tensor], on_gpu: bool) -> dict[str, Any]:
    """Make NumPy arrays of the tensors whose values the host has to read."""
    operands: dict[str, Any] = dict(tensors)
    for name, tensor in tensors.items():
        if name == "denominator" and not tensor.is_cuda:
            operands[name] = checked_denominator(_array_of(tensor))
        elif on_gpu and not (tensor.is_cuda or tensor.ndim):
            operands[name] = _array_of(tensor)
    return operands


def _array_of(operand: Any) -> Array:
    return as_array("a tensor", operand.detach()) if isinstance(operand, Tensor) else operand
