"""cylos on a GPU, behind NumPy arguments and results, so that the CPU's tests run there too."""

import inspect

import numpy as np

import cylos
from cylos._core.operator import Operator
from cylos.gpu._grid import Limits
from tests.reference.expected import expected

# With these, the tests' small inputs reach every regime.
LOW_LIMITS = Limits(
    block=64,
    wide_block=64,
    most_blocks=6,
    busy_threads=128,
    items_per_thread=2,
    row_packs_per_thread=2,
    blocks_per_cluster=2,
    streamed_packs=2,
    most_segments=24,
    tiled_row_bytes=200,
    tile_bytes=3000,
    shared_bytes=27000,
    most_list_blocks=3,
)


def upload(cupy, host):
    """Copy an array to the device with its strides and its alignment, as far as a GPU allows."""
    if not (host.flags.aligned and host.dtype.isnative) or host.dtype.char == "g":
        host = host.astype(float if host.dtype.char == "g" else host.dtype.newbyteorder("="))
    if host.size == 0:
        return cupy.empty(host.shape, host.dtype)
    low, high = np.lib.array_utils.byte_bounds(host)
    staged = np.full(low % 16 + high - low, 0xFF, np.uint8)
    start = low % 16 + host.ctypes.data - low
    np.ndarray(host.shape, host.dtype, staged, start, host.strides)[...] = host
    return cupy.ndarray(host.shape, host.dtype, cupy.asarray(staged).data + start, host.strides)


def download(cupy, array):
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    reach = [stride * (n - 1) for stride, n in zip(array.strides, array.shape, strict=True)]
    start, size = -sum(r for r in reach if r < 0), sum(map(abs, reach)) + array.itemsize
    raw = cupy.ndarray((size,), np.uint8, array.data + -start).get()
    return np.ndarray(array.shape, array.dtype, raw, start, array.strides)


def problem(cupy, entry, rng, shape):
    """Return a float32 input and the other arrays on the device, and what their mean gives."""
    input, *rest = entry.sample(rng, shape)
    input = input.astype(np.float32)
    return cupy.asarray(input), list(map(cupy.asarray, rest)), expected(entry.name, input, *rest)


def fetched(grads):
    return tuple(grad.get() for grad in grads) if type(grads) is tuple else grads.get()


class OnDevice:
    """Wraps the cylos module, or one of its functions or losses."""

    def __init__(self, cupy, wrapped=cylos):
        self._cupy, self._wrapped = cupy, wrapped
        if callable(wrapped):
            self.__signature__ = inspect.signature(wrapped)

    def __getattr__(self, name):
        attribute = getattr(self._wrapped, name)
        return OnDevice(self._cupy, attribute) if callable(attribute) else attribute

    def __call__(self, *args, **kwargs):
        cupy, hosts, devices = self._cupy, {}, {}

        def send(value):
            if isinstance(value, OnDevice):
                return value._wrapped
            if isinstance(value, tuple):
                return tuple(map(send, value))
            if isinstance(value, np.ndarray) and value.dtype.kind != "U" and id(value) not in hosts:
                hosts[id(value)], devices[id(value)] = value, upload(cupy, value)
            return devices.get(id(value), value)

        def receive(result):
            if isinstance(result, tuple):
                return getattr(result, "_make", tuple)(map(receive, result))
            if result is None:
                return None
            if isinstance(result, Operator):
                return OnDevice(cupy, result)
            assert isinstance(result, cupy.ndarray)
            given = [hosts[key] for key, device in devices.items() if device is result]
            return given[0] if given else download(cupy, result)

        try:
            return receive(
                self._wrapped(*map(send, args), **{k: send(v) for k, v in kwargs.items()})
            )
        finally:  # so that tests see any write, asked for or not
            for key, host in hosts.items():
                if host.flags.writeable and host.dtype.char != "g":
                    host[...] = download(cupy, devices[key])
