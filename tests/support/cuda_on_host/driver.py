"""CUDA's driver and runtime, as far as CuPy needs them, on host memory. Work is done at once."""

import ctypes
import itertools
import os
import threading
from collections import defaultdict, deque
from contextlib import contextmanager
from functools import cache, partial
from io import StringIO
from typing import Any, NamedTuple

from cylos.gpu import _graphs
from tests.support.cuda_on_host.interposing import Interposer
from tests.support.cuda_on_host.runner import Kernel, KernelError, Traffic

# The devices' compute capabilities, and the KiB of shared memory in a multiprocessor.
DEVICES = {90: 228, 80: 164, 75: 64, 100: 228, 61: 96}
_UNASKED_SHARED_BYTES = 48 * 1024
_ALIGNMENT = 512
_WARP_SIZE, _MAJOR, _MINOR, _SHARED = 10, 75, 76, 81  # of cudaDeviceAttr

_CONSTANT = {
    **dict.fromkeys(["moduleUnload", "_ensure_context", "streamDestroy", "eventDestroy"]),
    **dict.fromkeys(["eventRecord", "streamWaitEvent", "graphDestroy"]),
    **dict.fromkeys(["eventQuery", "streamQuery"], 0),
    **dict.fromkeys(["driverGetVersion", "runtimeGetVersion"], 13000),
    "ctxGetCurrent": 1,
    "getDeviceCount": len(DEVICES),
    "pointerGetMemoryType": 2,  # the device's
}
_ALIASES = {
    "hostAlloc": "malloc",
    "freeHost": "free",
    **dict.fromkeys(["deviceSynchronize", "eventSynchronize"], "streamSynchronize"),
    **dict.fromkeys(["streamCreate", "streamCreateWithFlags", "streamCreateWithPriority"], "_new"),
    **dict.fromkeys(["eventCreate", "eventCreateWithFlags"], "_new"),
}

_interposers = {}


@cache
def _libc():
    library = ctypes.CDLL(None)
    library.aligned_alloc.restype = ctypes.c_void_p
    return library


class Launched(NamedTuple):
    kernel: Kernel
    grid: int
    block: int
    stream: int
    device: int
    arguments: Any


class Compiled(NamedTuple):
    source: str
    cubin: bytes
    log: str


class Driver:
    """Methods in camel case are CUDA's. Tests read the attributes without an underscore."""

    def __init__(self):
        self.waits = 0
        self.launches = deque(maxlen=100)
        self.allocations = {}  # (device, size) by address: all that kernels may touch
        self.runs_kernels = True
        self.nvrtc_results = None  # while NVRTC really compiles, a list
        self.skipped = None  # while CuPy's own kernels may be skipped, how many have been
        self.watcher = None  # of the memory pool
        self._thread, self._numbers = threading.local(), itertools.count(16, 16)
        self._owned = defaultdict(list)  # the destructors of each graph's user objects
        self._is_strict, self._traffic = False, None
        self._objects, self._captures, self._shared_bytes = {}, {}, {}

    @property
    def _device(self):
        return getattr(self._thread, "device", 0)

    def _new(self, thing=None, *_):
        self._objects[handle := next(self._numbers)] = thing
        return handle

    def _enqueue(self, stream, work):
        if stream in self._captures:
            self._objects[self._captures[stream]].append(work)
        else:
            work()

    def getDevice(self, *_):
        return self._device

    def setDevice(self, device, *_):
        self._thread.device = device

    def deviceGetAttribute(self, attribute, device, *_):
        capability, kibibytes = list(DEVICES.items())[device]
        known = {_MAJOR: capability // 10, _MINOR: capability % 10, _SHARED: kibibytes * 1024}
        return (known | {_WARP_SIZE: 32}).get(attribute, 0)

    def malloc(self, size, *_):
        if self._is_strict:
            raise KernelError("a cudaMalloc during a capture")
        return _libc().aligned_alloc(_ALIGNMENT, ctypes.c_size_t(size + -size % _ALIGNMENT))

    def free(self, address, *_):
        _libc().free(ctypes.c_void_p(address))

    def memcpy(self, to, source, size, *_):
        self.streamSynchronize()
        ctypes.memmove(to, source, size)

    def memcpyAsync(self, to, source, size, kind, stream, *_):
        self._enqueue(stream, partial(ctypes.memmove, to, source, size))

    def memsetAsync(self, to, byte, size, stream, *_):
        self._enqueue(stream, partial(ctypes.memset, to, byte, size))

    def streamSynchronize(self, *_):
        if self._captures or self._is_strict:
            raise KernelError("a wait for the device during a capture")
        self.waits += 1

    def streamBeginCapture(self, stream, *_):
        self._captures[stream] = self._new([])

    def streamIsCapturing(self, stream, *_):
        return stream in self._captures

    def streamEndCapture(self, stream, *_):
        return self._captures.pop(stream)

    def graphInstantiate(self, graph, *_):
        return graph

    def graphLaunch(self, graph, *_):
        for work in self._objects[graph]:
            work()

    def graphExecDestroy(self, graph, *_):
        for destructor in self._owned.pop(graph, ()):
            destructor()

    # cylos calls these three through ctypes.
    def cuStreamGetCaptureInfo_v2(self, stream, status, number, graph, *_):
        graph._obj.value = self._captures[stream.value]

    def cuUserObjectCreate(self, owner, argument, destructor, *_):
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destructor.value)
        owner._obj.value = self._new(partial(function, argument))

    def cuGraphRetainUserObject(self, graph, owner, *_):
        self._owned[graph.value].append(self._objects[owner.value])

    def moduleLoadData(self, image, *_):
        return self._new(image.decode())  # the source, as `_compile` leaves it

    def moduleGetFunction(self, module, name, *_):
        return self._new(Kernel(self._objects[module], name))

    def funcSetAttribute(self, function, attribute, value, *_):
        if value > (list(DEVICES.values())[self._device] - 1) * 1024:
            raise KernelError(f"the device lacks {value} bytes of shared memory")
        self._shared_bytes[function] = value

    def launchKernel(
        self, function, grid, _y, _z, block, _by, _bz, shared_bytes, stream, given, *_
    ):
        kernel, device = self._objects[function], self._device
        if kernel.name.startswith("cupy_"):
            if self.skipped is None:
                raise KernelError(f"nothing stands in for CuPy's {kernel.name}")
            self.skipped += 1
            return
        has_clusters = kernel.cluster == 1 or list(DEVICES)[device] >= 90
        fits = has_clusters and kernel.cluster <= 8 and grid % kernel.cluster == 0
        if not (fits and 0 < grid < 2**21 and 0 < block <= 512 and block % 32 == 0):
            raise KernelError(f"bad launch of {grid} blocks of {block} threads")
        if shared_bytes > self._shared_bytes.get(function, _UNASKED_SHARED_BYTES):
            raise KernelError(f"{shared_bytes} bytes of shared memory were not asked for")
        arguments = kernel.pack(given) if self.runs_kernels else None
        self.launches.append(Launched(kernel, grid, block, stream, device, arguments))

        def run():
            newest_first = reversed(self.allocations.copy().items())  # a collection may free some
            own = {at: size for at, (on, size) in newest_first if on == device}
            kernel.run(grid, block, shared_bytes, arguments, own, self._traffic)

        if self.runs_kernels:
            self._enqueue(stream, run)

    def _compile(self, nvrtc, source, options, arch, name, expressions, log, *rest):
        """NVRTC takes seconds for each kernel, and so runs only where a test asks for it."""
        if self.nvrtc_results is not None:
            cubin, _ = nvrtc(source, options, arch, name, expressions, log := StringIO(), *rest)
            self.nvrtc_results.append(Compiled(source, cubin, log.getvalue()))
        return source.encode(), None

    @contextmanager
    def global_capture(self):
        """Refuse what CUDA does while PyTorch captures, in whose mode cudaMalloc is unsafe too."""
        self._is_strict = True
        try:
            yield
        finally:
            self._is_strict = False

    @contextmanager
    def counting(self):
        """Yield the Traffic of the kernels that run meanwhile, which slows them."""
        self._traffic = Traffic()
        try:
            yield self._traffic
        finally:
            self._traffic = None

    @contextmanager
    def compiling(self):
        """Yield a list of what NVRTC makes of each kernel that CuPy has not met before."""
        from cupy._util import clear_memo

        clear_memo()
        self.nvrtc_results = []
        try:
            yield self.nvrtc_results
        finally:
            self.nvrtc_results = None


def replace_calls(stand_ins):
    """Replace functions of CUDA's by name. The first call, before CuPy is imported, names all."""
    from cupy_backends.cuda.api import driver, runtime

    for module in driver, runtime:
        names = [name for name in stand_ins if name in module.__pyx_capi__]
        if module not in _interposers:
            _interposers[module] = Interposer(module, names)
        for name in names:
            _interposers[module][name] = stand_ins[name]


@cache
def install():
    """Import CuPy over a Driver, and return that."""
    driver = Driver()
    _graphs._driver = lambda: driver
    methods = {name: getattr(driver, name) for name in vars(Driver) if name[0] != "_"}
    replace_calls(_CONSTANT | methods | {n: getattr(driver, to) for n, to in _ALIASES.items()})
    # Nothing may reach CuPy's cache on disk, and CUB would launch kernels by itself.
    os.environ |= {"CUPY_CACHE_IN_MEMORY": "1", "CUPY_ACCELERATORS": ""}
    from cupy.cuda import MemoryHook, compiler

    class Watcher(MemoryHook):
        """The pool rounds sizes up and reuses memory, which would hide faults."""

        def malloc_postprocess(self, size, mem_ptr, **_):
            if mem_ptr:
                # Another thread's frees are not seen. The newest entry wins, so this must be it.
                driver.allocations.pop(mem_ptr, None)
                driver.allocations[mem_ptr] = driver.getDevice(), size
                ctypes.memset(mem_ptr, 0xFF, size * driver.runs_kernels)  # unset floats are NaN

        def free_preprocess(self, mem_ptr, **_):
            driver.allocations.pop(mem_ptr, None)

    driver.watcher = Watcher().__enter__()
    nvrtc = compiler._compile_using_nvrtc_no_warning
    compiler._compile_using_nvrtc_no_warning = partial(driver._compile, nvrtc)
    return driver
