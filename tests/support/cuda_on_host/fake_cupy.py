"""The parts of CuPy that cylos and its tests use, on host memory.

Arrays have no operators and refuse conversion, so a shortcut around the kernels would fail.
"""

import weakref
from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tests.support.cuda_on_host import runner
from tests.support.cuda_on_host.formula_switch import share_among_formulas

events = Counter()  # of waits for the device
_allocations = weakref.WeakValueDictionary()
_current_devices = [0]


class Device:
    attributes = {"MaxSharedMemoryPerMultiprocessor": runner.MOST_SHARED_BYTES}  # noqa: RUF012

    def __init__(self, id):
        self.id = id

    def __enter__(self):
        _current_devices.append(self.id)

    def __exit__(self, *exception):
        _current_devices.pop()


stream = SimpleNamespace(is_capturing=lambda: False)
cuda = SimpleNamespace(Device=Device, get_current_stream=lambda: stream)


class MemoryPointer(NamedTuple):
    memory: np.ndarray
    device_id: int
    offset: int = 0

    @property
    def ptr(self):
        return self.memory.ctypes.data + self.offset

    def __add__(self, offset):
        return self._replace(offset=self.offset + offset)


def _allocate(size):
    padded = np.full(size + 256, 0xFF, np.uint8)  # unset floats are NaN
    memory = padded[-padded.ctypes.data % 256 :][:size]
    _allocations[_current_devices[-1], id(memory)] = memory
    return MemoryPointer(memory, _current_devices[-1])


class ndarray:
    def __init__(self, shape, dtype, memptr=None, strides=None):
        self.data = memptr or _allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        self.device = Device(self.data.device_id)
        self._host = np.ndarray(shape, dtype, self.data.memory, self.data.offset, strides)

    def __getattr__(self, name):
        if name not in ("shape", "strides", "dtype", "ndim", "size", "itemsize", "nbytes"):
            raise AttributeError(name)
        return getattr(self._host, name)

    def __array__(self, *args, **kwargs):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    def _like(self, host):
        if host.size == 0 or not np.may_share_memory(host, self._host):
            return asarray(host)
        offset = host.ctypes.data - self.data.ptr
        return ndarray(host.shape, host.dtype, self.data + offset, host.strides)

    def __getitem__(self, index):
        index = _to_host(index if isinstance(index, tuple) else (index,))
        return self._like(self._host[(*index, ...)])

    def __setitem__(self, index, source):
        self._host[_to_host(index)] = source._host

    def __len__(self):
        return len(self._host)

    @property
    def T(self):
        return self._like(self._host.T)

    def astype(self, dtype, copy=True):
        return self._like(self._host.astype(dtype, copy=copy))

    def transpose(self, axes):
        return self._like(self._host.transpose(axes))

    def reshape(self, shape):
        return self._like(self._host.reshape(shape))

    def get(self):
        events["waits"] += 1
        return self._host.copy()

    def __str__(self):
        return str(self.get())


empty = ndarray


def asarray(host):
    if isinstance(host, ndarray):
        return host
    host = np.asarray(host)
    array = empty(host.shape, host.dtype)
    array._host[...] = host
    return array


def _to_host(argument):
    if isinstance(argument, np.ndarray):
        raise TypeError("a NumPy array was given where a CuPy array is needed")
    if isinstance(argument, tuple):
        return tuple(map(_to_host, argument))
    return argument._host if isinstance(argument, ndarray) else argument


def _as_in_numpy(function):
    def on_device(*arguments, out=None):
        if out is None:
            return asarray(function(*_to_host(arguments)))
        function(*_to_host(arguments), out=out._host)
        return out

    return on_device


zeros, ones, indices, where = map(_as_in_numpy, [np.zeros, np.ones, np.indices, np.where])
add, matmul = map(_as_in_numpy, [np.add, np.matmul])
logical_and, not_equal = map(_as_in_numpy, [np.logical_and, np.not_equal])


def any(array, axis):
    return asarray(array._host.any(axis))


def sum(array, axis):
    return asarray(array._host.sum(axis))


def broadcast_to(array, shape):
    return array._like(np.broadcast_to(array._host, shape))


def nonzero(array):
    return tuple(map(asarray, np.nonzero(array.get())))


def from_dlpack(producer):
    return producer.__dlpack__()


class RawKernel:
    max_dynamic_shared_size_bytes = 48 * 1024

    def __init__(self, code, name, options=()):
        self.code, self.name = code, name

    def __call__(self, grid, block, args, *, shared_mem=0):
        if shared_mem > self.max_dynamic_shared_size_bytes:
            raise runner.KernelError(f"{shared_mem} bytes of shared memory were not asked for")
        # As in CuPy, a NumPy array of one element is passed by value.
        values = [
            np.uint64(arg.data.ptr) if isinstance(arg, ndarray) else np.asarray(arg).reshape(())[()]
            for arg in args
        ]
        reachable = [m for (device, _), m in _allocations.items() if device == _current_devices[-1]]
        code, choice = share_among_formulas(self.code)
        runner.launch(code, self.name, *grid, *block, values, shared_mem, reachable[::-1], choice)
