"""Checking and timing one case's contenders. Each of gpu_check.py's processes runs these."""

import gc
import hashlib
import math
import time
import traceback
from collections.abc import Sequence
from functools import partial
from importlib import metadata
from typing import Any
from unittest.mock import create_autospec

import numpy as np
import torch

from cylos._core.declarations.formula import INLINED, formulas
from cylos.gpu._source import FOLDER, formula_source, inlined_source

from .gpu_cases import Data
from .gpu_contenders import Call, race_for
from .gpu_names import EAGER, NO_HEAD, OURS, PRODUCTS
from .timing import in_turns

ROUNDS, TURN_SECONDS = 3, 0.02
# The device idles until a turn's first launch. With several calls, that counts for little.
LEAST_CALLS = 3
# Beyond this error, relative to the norm, a result is wrong. The key is an element's bytes.
TOLERANCES = {2: 1e-2, 4: 1e-3}
LIBRARIES = ["torch", "triton", "transformers", "liger_kernel", "cut-cross-entropy"]


def start(data: Data) -> None:
    """For a dry run, replace what needs a GPU with functions that only check their arguments."""
    if data.is_dry and not hasattr(torch.cuda.synchronize, "mock"):
        for name, result in [
            *(("synchronize", None), ("empty_cache", None), ("reset_peak_memory_stats", None)),
            *(("memory_allocated", 0), ("max_memory_allocated", 0), ("get_device_name", "No GPU")),
        ]:
            stand_in = create_autospec(getattr(torch.cuda, name), return_value=result)
            setattr(torch.cuda, name, stand_in)
        from tests.support.cuda_on_host.libraries import cupy_on_host

        cupy_on_host()


def description(data: Data) -> dict[str, Any]:
    start(data)
    import cupy

    sources = b"".join(path.read_bytes() for path in sorted(FOLDER.rglob("*.cuh")))
    sources += "".join([*map(formula_source, formulas()), *map(inlined_source, INLINED)]).encode()
    versions = {
        each.name: each.version for n in LIBRARIES for each in metadata.distributions(name=n)
    }
    return {
        "device": torch.cuda.get_device_name(),
        "versions": {"cupy": cupy.__version__, **versions},
        "sources": hashlib.sha256(sources).hexdigest()[:12],
    }


def release() -> None:
    """Other processes share the device's memory."""
    import cupy

    gc.collect()
    gc.freeze()  # Otherwise each collection would walk all of PyTorch's objects again.
    torch.cuda.synchronize()  # This raises if a contender has broken the context.
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()


def compile_case(name: str, data: Data) -> None:
    """Make each contender's first call. One that fails will do so again when it is timed."""
    start(data)
    for who, call in race_for(name, data).contenders.items():
        if who not in (EAGER, PRODUCTS, NO_HEAD):
            _attempt(call)
            torch.cuda.empty_cache()
    call = None  # It holds the case's tensors.
    release()


def time_case(name: str, data: Data) -> dict[str, Any]:
    """Return each contender's milliseconds, peak MiB and error, or else why it has none."""
    start(data)
    found = _results(name, data)
    release()
    return found


def _results(name: str, data: Data) -> dict[str, Any]:
    race = race_for(name, data)
    wanted = race.reference() if race.reference else None
    results = {
        who: _attempt(partial(_first_look, who, call, wanted))
        for who, call in race.contenders.items()
    }
    turns = {
        who: partial(seconds_for, race.contenders[who], 0 if data.is_dry else TURN_SECONDS)
        for who, result in results.items()
        if "MiB" in result
    }
    for who, seconds in in_turns(turns, ROUNDS).items():
        results[who]["ms"] = float(f"{1e3 * seconds:.4g}")
    return {"bytes": race.least_bytes, "contenders": results}


def _attempt(call: Any) -> Any:
    try:
        return call()
    except Exception as error:
        traceback.print_exc(limit=-3)
        return {"failure": " ".join(f"{type(error).__name__}: {error}".split())[:200]}


def _first_look(who: str, call: Call, wanted: Sequence[torch.Tensor] | None) -> dict[str, Any]:
    """Return a call's peak memory, with its results', and its error."""
    import cupy

    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() + pool.total_bytes()
    found = call()
    peak = torch.cuda.max_memory_allocated() + pool.total_bytes() - before
    result: dict[str, Any] = {"MiB": round(peak / 2**20)}
    if wanted is not None and who not in (PRODUCTS, NO_HEAD):
        tensors = [*map(_as_tensor, found)]
        error = max(map(_error, tensors, wanted), key=lambda e: math.inf if math.isnan(e) else e)
        result["error"] = float(f"{error:.2g}")
        if who in OURS and not error <= TOLERANCES[min(min(t.itemsize for t in tensors), 4)]:
            result["failure"] = "a wrong result"
    return result


def _as_tensor(array: Any) -> torch.Tensor:
    if isinstance(array, np.ndarray | np.generic):  # in a dry run
        return torch.tensor(array.astype(float)).to(getattr(torch, array.dtype.name))
    return array if isinstance(array, torch.Tensor) else torch.from_dlpack(array)


def _error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    difference = found.to(wanted.dtype) - wanted
    return (torch.linalg.vector_norm(difference) / torch.linalg.vector_norm(wanted)).item()


def seconds_for(call: Call, duration: float = TURN_SECONDS) -> float:
    """Return the time for each call of a loop, which the slower of host and device sets."""

    def loop(count: int) -> float:
        torch.cuda.synchronize()
        begun = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - begun) / count

    once = loop(1)
    return loop(max(math.ceil(duration / once), LEAST_CALLS)) if duration else once
