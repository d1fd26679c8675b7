"""Keeping a captured call's arrays alive for exactly as long as its CUDA graph.

A replay reads and writes the addresses that were captured, but CuPy's pool knows nothing of graphs,
and would hand that memory out again. CUDA lets a graph own a "user object", whose destructor runs
once the graph and all of its launches are gone. CuPy does not wrap those functions of the driver.
"""

import ctypes
import os
from ctypes import byref, c_int, c_uint64, c_void_p
from functools import cache
from typing import Any

from cylos.cpu._compiled import runtime

_NO_DESTRUCTOR_SYNC = 1  # the only way that CUDA offers
_MOVE = 1  # the graph takes over our reference


@cache
def _driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if error := getattr(_driver(), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {error}, during a graph's capture")


def keep_for_graph(stream: int, kept: object) -> None:
    """Give `kept` to the graph that the stream at this address is capturing."""
    graph, owner = c_void_p(), c_void_p()
    results = byref(c_int()), byref(c_uint64()), byref(graph), None, None
    _call("cuStreamGetCaptureInfo_v2", c_void_p(stream), *results)
    destructor, argument = map(c_void_p, runtime.keep_until_called(kept))
    _call("cuUserObjectCreate", byref(owner), argument, destructor, 1, _NO_DESTRUCTOR_SYNC)
    _call("cuGraphRetainUserObject", graph, owner, 1, _MOVE)
