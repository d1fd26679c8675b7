"""Compiling CUDA source with g++, and launching it under the checker."""

import ctypes
import hashlib
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
BUILD = HERE.parents[2] / "build/cuda_on_host"
MOST_SHARED_BYTES = 228 * 1024
CHECKED = [
    *("-O1", "-fno-strict-aliasing", "-include", "cuda.h"),
    *("-fsanitize=thread,alignment,signed-integer-overflow", "-Werror=narrowing"),
    "--param=tsan-instrument-func-entry-exit=0",
]


class KernelError(RuntimeError):
    pass


def _library(source, flags, *linked):
    headers = "".join(header.read_text() for header in sorted(HERE.glob("*.h")))
    digest = hashlib.sha256(repr((source, flags, linked, headers)).encode()).hexdigest()[:24]
    path = BUILD / f"{digest}.so"
    if not path.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")  # several processes may be at it
        command = ["g++", "-std=c++17", "-fPIC", "-fno-gnu-unique", f"-I{HERE}", *flags]
        done = subprocess.run(
            [*command, "-xc++", "-c", "-", "-o", f"{draft}.o"],
            input=source,
            text=True,
            capture_output=True,
        )
        if wrong := re.search(r"static assertion failed: (argument .*)", done.stderr):
            raise TypeError(wrong[1])
        if done.returncode:
            raise KernelError(done.stderr)
        subprocess.run(["g++", "-shared", f"{draft}.o", *linked, "-o", draft], check=True)
        Path(f"{draft}.o").unlink()
        draft.replace(path)
    return ctypes.CDLL(str(path))


@cache
def _scheduler():
    library = _library((HERE / "scheduler.cpp").read_text(), ["-O2", "-fcf-protection=none"])
    library.host_launch.restype = ctypes.c_char_p
    return library


def _layout_checks(struct, dtype, path="", offset=0):
    """Yield each field's name, and a C++ condition that it has this dtype's layout."""
    for name, (field, start) in dtype.fields.items():
        member = f"decltype({struct}().{path}{name})"
        checks = [f"offsetof({struct}, {path}{name}) == {offset + start}"]
        checks += [f"sizeof({member}) == {field.itemsize}"]
        checks += [] if field.shape else [f"host_kind<{member}> == '{field.kind}'"]
        yield f".{path}{name}", " && ".join(checks)
        if field.base.names:
            inner = f"{path}{name}{'[0]' * bool(field.shape)}."
            yield from _layout_checks(struct, field.base, inner, offset + start)


@cache
def _kernel(source, name, packed):
    """Compile a kernel that takes its arguments from a structure of dtype `packed`."""
    if re.search(r"(?<!extern )__shared__", source):
        raise KernelError("static shared memory is not supported")
    lines = ["int host_chosen;", "UNCHECKED int host_choice() { return host_chosen; }"]
    lines += [source, f"using HostTypes = decltype(host_parameters({name}));"]
    lines += [
        f"static_assert(std::tuple_size_v<HostTypes> == {len(packed.names)}, "
        '"argument count is wrong");'
    ]
    values = []
    for i, (dtype, offset) in enumerate(packed.fields.values()):
        lines += [f"using Host{i} = std::tuple_element_t<{i}, HostTypes>;"]
        whole = f"sizeof(Host{i}) == {dtype.itemsize} && host_kind<Host{i}> == '{dtype.kind}'"
        for field, check in [
            ("", whole),
            *(_layout_checks(f"Host{i}", dtype) if dtype.names else []),
        ]:
            lines += [f'static_assert({check}, "argument {i}{field} has the wrong type");']
        values += [f"*(Host{i}*)(arguments + {offset})"]
    lines += [
        f'extern "C" UNCHECKED void host_entry(char* arguments) {{ {name}({", ".join(values)}); }}'
    ]
    shared = re.search(r"extern __shared__ (\w+) (\w+)\[\]", source) or (None, "char", "unused")
    lines += [f"{shared[1]} {shared[2]}[{MOST_SHARED_BYTES} / sizeof({shared[1]})];"]
    lines += [f'extern "C" void* const host_shared = {shared[2]};']
    return _library("\n".join(lines), CHECKED, _scheduler()._name)


def launch(source, name, grid, block, arguments, shared_bytes, allocations, choice=0):
    """Run a kernel. `arguments` are NumPy scalars, and `allocations` the memory it may touch."""
    if not (0 < grid < 2**21 and 0 < block <= 1024 and block % 32 == 0):
        raise KernelError(f"bad launch of {grid} blocks of {block} threads")
    dtype = np.dtype([(f"f{i}", value.dtype) for i, value in enumerate(arguments)], align=True)
    library, packed = _kernel(source, name, dtype), np.array([tuple(arguments)], dtype)
    ctypes.c_int.in_dll(library, "host_chosen").value = choice
    shared = ctypes.c_void_p.in_dll(library, "host_shared").value
    bounds = [*np.lib.array_utils.byte_bounds(packed), shared, shared + shared_bytes]
    for memory in allocations:
        bounds += [memory.ctypes.data, memory.ctypes.data + memory.nbytes]
    addresses = (ctypes.c_void_p * len(bounds))(*bounds)
    if fault := _scheduler().host_launch(
        library.host_entry, grid, block, addresses, len(bounds) // 2
    ):
        raise KernelError(fault.decode())
