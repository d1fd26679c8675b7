"""What a call borrows from the library that holds its arrays: NumPy's and CuPy's ways."""

import sys
from collections.abc import Collection, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from cylos._core.arrays.conversion import Array, cupy_module
from cylos._core.arrays.views import Shape, View, views_of
from cylos._core.library import Library
from cylos._core.plan import Allocation, public_name
from cylos.cpu import _backend as cpu
from cylos.gpu._backend import Backend, backend_on
from cylos.gpu._graphs import keep_for_graph
from cylos.gpu._library import CupyLibrary

# By the operands' names. A NumPy array stands for its own address, or on a GPU for its one value.
Addresses = dict[str, Any]


class Caller:
    """NumPy, whose ways the other callers start from."""

    backend: Any = cpu
    library = Library()

    def on_device(self) -> AbstractContextManager[object]:
        """Return a context in which the call's device is the current one."""
        return nullcontext()

    def may_wait(self) -> bool:
        """Whether the host may read what kernels write. It may not while a graph is captured."""
        return True

    def describe(self, operands: dict[str, Array]) -> tuple[Hashable, Addresses]:
        """Return a key for the operands' layouts, and their addresses.

        One that the kernels cannot read as it lies is replaced by a copy.
        """
        while (layouts := cpu.layout_key(operands)) is None:
            for name, array in operands.items():
                if not (array.dtype.isnative and array.flags.aligned):
                    operands[name] = array.astype(array.dtype.newbyteorder("="))
        return layouts, operands

    def views_of(self, operands: Mapping[str, Array], outs: Collection[str]) -> dict[str, View]:
        """Return their layouts in full, for planning. `outs` names the results among them."""
        return views_of(operands)

    def allocate(self, new: Allocation) -> tuple[Array, Any]:
        """Return a new array and its address."""
        array = np.empty(new.dense_shape, new.dtype)
        array = array.transpose(new.transposition) if new.transposition else array
        return array, array

    def zeros(self, count: int) -> tuple[Array, int]:
        """Return that many int64 zeros, and their address if they are on a GPU."""
        return np.zeros(count, np.int64), 0

    def element(self, operand: Array, index: Shape) -> object:
        """Return it for a message."""
        return operand[index]


class CupyCaller(Caller):
    """CuPy, on one GPU. It also has what `gpu._launcher.Host` asks for."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.library, self._cupy = backend, CupyLibrary(backend), cupy_module()
        self.stream = self._cupy.cuda.get_current_stream

    def on_device(self) -> AbstractContextManager[object]:
        return self.backend.device  # type: ignore[no-any-return]

    def describe(self, operands: dict[str, Array]) -> tuple[Hashable, Addresses]:
        layouts, addresses = [], {}
        for name, array in operands.items():
            if isinstance(array, np.ndarray):
                addresses[name], place = array, None
            else:
                addresses[name] = address = array.data.ptr
                place = array.data.device_id, address % array.itemsize
            layouts.append((array.dtype, array.shape, array.strides, place))
        return tuple(layouts), addresses

    def views_of(self, operands: Mapping[str, Array], outs: Collection[str]) -> dict[str, View]:
        # A scalar from the host travels in the kernel's argument, so it may join a GPU's arrays.
        on_host = {name: a for name, a in operands.items() if isinstance(a, np.ndarray)}
        on_gpu = {name: a for name, a in operands.items() if name not in on_host}
        require_one_place(
            {
                name: f"GPU {array.device.id}" if name in on_gpu else "the host"
                for name, array in operands.items()
                if array.ndim or name in outs or name in on_gpu
            }
        )
        for array in on_gpu.values():
            if array.size and any(n % array.itemsize for n in (array.data.ptr, *array.strides)):
                raise ValueError(
                    "a GPU array is unaligned, expected elements at multiples of their size"
                )
        return views_of(operands)

    def allocate(self, new: Allocation) -> tuple[Array, Any]:
        array = self._cupy.ndarray(new.dense_shape, new.dtype)
        return array.transpose(new.transposition) if new.transposition else array, array.data.ptr

    def working_memory(self, size: int) -> tuple[object, int]:
        memory = self._cupy.cuda.alloc(size)
        return memory, memory.ptr

    def zeros(self, count: int) -> tuple[Array, int]:
        words = self._cupy.zeros(count, np.int64)
        return words, words.data.ptr


class CapturingCaller(CupyCaller):
    """CuPy, for one call that is captured. The graph gets all that its kernels touch."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._kept: list[object] = []
        with self.on_device():
            keep_for_graph(self.stream().ptr, self._kept)

    def may_wait(self) -> bool:
        return False

    def describe(self, operands: dict[str, Array]) -> tuple[Hashable, Addresses]:
        self._kept += operands.values()
        return super().describe(operands)

    def allocate(self, new: Allocation) -> tuple[Array, Any]:
        self._kept.append(allocated := super().allocate(new))
        return allocated

    def working_memory(self, size: int) -> tuple[object, int]:
        self._kept.append(allocated := super().working_memory(size))
        return allocated


def require_one_place(places: Mapping[str, str]) -> None:
    if len(set(places.values())) > 1:
        found = ", ".join(f"{public_name(name)} on {place}" for name, place in places.items())
        raise TypeError(f"found {found}, expected all arrays on one device")


NUMPY, _cupy_caller = Caller(), cache(CupyCaller)


def caller_of(*operands: Array) -> Caller:
    """Return that of the first array that is on a GPU, or else NumPy."""
    if cupy := sys.modules.get("cupy"):
        for array in operands:
            if isinstance(array, cupy.ndarray):
                backend = backend_on(device_id := array.data.device_id)
                if cupy.cuda.get_current_stream(device_id).is_capturing():
                    return CapturingCaller(backend)
                return _cupy_caller(backend)
    return NUMPY
