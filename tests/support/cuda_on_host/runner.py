"""Compiling CUDA source with g++, and launching it under the checker."""

import ctypes
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cache

from tests.support.cuda_on_host.building import HERE, library_of
from tests.support.cuda_on_host.sharing import shared_build

CHECKED = [
    *("-O1", "-fno-strict-aliasing", "-fno-plt", "-include", "cuda.h"),
    *("-fsanitize=thread,alignment,signed-integer-overflow", "-Werror=narrowing"),
    "--param=tsan-instrument-func-entry-exit=0",
]
MOST_ARGUMENT_BYTES = 4096

_CLUSTER = re.compile(r" __cluster_dims__\((\d+)\)")
_ENTRY = """
int host_chosen;
UNCHECKED int host_choice() {{ return host_chosen; }}
typedef decltype(host_parameters({name})) HostArguments;
static_assert(sizeof(HostArguments) <= {most_bytes});
extern "C" UNCHECKED void host_pack(void** given, HostArguments* to) {{ host_copy(given, *to); }}
extern "C" UNCHECKED void host_entry(HostArguments* packed) {{ std::apply({name}, *packed); }}
"""


class KernelError(RuntimeError):
    pass


class _Launch(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("entry", "arguments")),
        *((name, ctypes.c_uint) for name in ("grid", "block", "cluster", "shared_bytes")),
        *((name, ctypes.c_int) for name in ("flushes", "counts_sectors", "allocations")),
        ("spans", ctypes.c_void_p),
        *((name, ctypes.c_size_t) for name in ("block_barriers", "cluster_barriers")),
    ]


@dataclass
class Traffic:
    """What kernels have done. The counters go by the address of each allocation."""

    bytes_read: Counter = field(default_factory=Counter)
    sectors: Counter = field(default_factory=Counter)  # read or written. See sectors.h.
    block_barriers: int = 0
    cluster_barriers: int = 0


@cache
def _scheduler():
    flags = ["-O3", "-fcf-protection=none", "-fno-semantic-interposition"]
    library = ctypes.CDLL(library_of((HERE / "scheduler.cpp").read_text(), flags))
    library.host_launch.restype = ctypes.c_char_p
    return library


@cache
def _built(source, name):
    if re.search(r"(?<!extern )__shared__", source):
        raise KernelError("static shared memory is not supported")
    entry = _ENTRY.format(name=name, most_bytes=MOST_ARGUMENT_BYTES)
    return ctypes.CDLL(library_of(source + entry, CHECKED, _scheduler()._name))


class Kernel:
    def __init__(self, source, name):
        found = _CLUSTER.search(source)
        self.name, self.source, self.cluster = name, source, int(found[1]) if found else 1
        # The host's switch flushes both precisions, and a GPU's only float32.
        self._flushes = not re.search(r"typedef double Element|\(const double\* x", source)

    def _library(self):
        shared, choice = shared_build(_CLUSTER.sub("", self.source))
        library = _built(shared, self.name)
        ctypes.c_int.in_dll(library, "host_chosen").value = choice
        return library

    def pack(self, addresses):
        """Copy the arguments, from an array of their addresses as the driver is given it."""
        packed = (ctypes.c_longdouble * (MOST_ARGUMENT_BYTES // 16))()
        self._library().host_pack(ctypes.c_void_p(addresses), packed)
        return packed

    def run(self, grid, block, shared_bytes, arguments, allocations, traffic=None):
        """`allocations` has the sizes of what it may touch, by address."""
        numbers = [n for address, size in allocations.items() for n in (address, size, 0, 0)]
        spans = (ctypes.c_size_t * len(numbers))(*numbers)
        launch = _Launch(
            *(
                ctypes.cast(self._library().host_entry, ctypes.c_void_p),
                ctypes.addressof(arguments),
            ),
            *(grid, block, self.cluster, shared_bytes, self._flushes, traffic is not None),
            *(len(allocations), ctypes.addressof(spans)),
        )
        if fault := _scheduler().host_launch(ctypes.byref(launch)):
            raise KernelError(fault.decode())
        if traffic is not None:
            traffic.bytes_read.update(dict(zip(allocations, spans[2::4], strict=True)))
            traffic.sectors.update(dict(zip(allocations, spans[3::4], strict=True)))
            traffic.block_barriers += launch.block_barriers
            traffic.cluster_barriers += launch.cluster_barriers


def _layout_checks(struct, dtype, path="", offset=0):
    """Yield each field's name, and a C++ condition that it has this dtype's layout."""
    for name, (kind, start) in dtype.fields.items():
        member = f"decltype({struct}().{path}{name})"
        checks = [f"offsetof({struct}, {path}{name}) == {offset + start}"]
        checks += [f"sizeof({member}) == {kind.itemsize}"]
        checks += [] if kind.shape else [f"host_kind<{member}> == '{kind.kind}'"]
        yield f"{struct}.{path}{name}", " && ".join(checks)
        if kind.base.names:
            inner = f"{path}{name}{'[0]' * bool(kind.shape)}."
            yield from _layout_checks(struct, kind.base, inner, offset + start)


def check_layout(source, struct, dtype):
    """The driver is given bytes alone, so nothing else would notice a field that differs."""
    checks = [(struct, f"sizeof({struct}) == {dtype.itemsize}"), *_layout_checks(struct, dtype)]
    lines = [f'static_assert({check}, "{name} differs");' for name, check in checks]
    library_of("\n".join([source, *lines]), CHECKED, _scheduler()._name)
