"""Trying other values for each of the thresholds in `Limits`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from cylos._core.calls import front
from cylos.gpu import _backend
from cylos.gpu._grid import Limits

from . import gpu_timing
from .gpu_cases import CASES, Data
from .gpu_contenders import Call, on_arrays
from .timing import in_turns


class Sweep(NamedTuple):
    values: Sequence[int]  # besides today's
    cases: Sequence[str]  # that it bears on


def _cases(*patterns: str) -> list[str]:
    return [next(name for name in CASES if pattern in name) for pattern in patterns]


_WIDE = _cases("2092x128256 bfloat16", "x32000 bfloat16", "1046x128256 float32")
_NARROW = _cases("x1000 bfloat16", "x10 float32")
_TILED = _cases("x100 bfloat16", "x10 float32", "16x21x512x512 bfloat16")
_STREAMED = _cases("x262144 float32", "x524288 float32")
_ELEMENTS = _cases("`mse_loss` 134217728 bfloat16", "with_logits` 134217728 float32")
SWEEPS = {
    "row_packs_per_thread": Sweep((8, 24), [*_WIDE, _NARROW[0]]),
    "wide_block": Sweep((128, 512), _WIDE),
    "blocks_per_cluster": Sweep((1, 4), _WIDE),
    "shared_bytes": Sweep((2**16, 2**17), _WIDE),
    "resident_threads": Sweep(
        (768,), _cases("x128256 bfloat16 softcap", "x151936 bfloat16 beta=0.0")
    ),
    "light_resident_threads": Sweep((512, 1024), [*_WIDE, *_NARROW, *_STREAMED]),
    "streamed_packs": Sweep((8, 24), _STREAMED),
    "most_segments": Sweep((1,), _STREAMED),
    "tiled_row_bytes": Sweep((64, 4096), [*_NARROW, _TILED[0]]),
    "tile_bytes": Sweep((2**15, 2**16), _TILED),
    "most_blocks": Sweep((1536, 8192), [*_WIDE, *_NARROW, *_ELEMENTS]),
    "block": Sweep((128, 512), [*_NARROW, *_ELEMENTS]),
    "items_per_thread": Sweep((2, 32), [*_NARROW, *_ELEMENTS]),
}


def compile_sweep(threshold: str, data: Data) -> None:
    time_sweep(threshold, data, seconds=0)


def time_sweep(
    threshold: str, data: Data, seconds: float = gpu_timing.TURN_SECONDS
) -> dict[str, dict[int, float]]:
    """Return each case's time with each value, as a ratio to its time with today's."""
    gpu_timing.start(data)
    sweep, ratios = SWEEPS[threshold], {}
    for name in sweep.cases:
        call = on_arrays(CASES[name], CASES[name].tensors(data))
        turns = {
            value: partial(_seconds_with, replace(Limits(), **{threshold: value}), call, seconds)
            for value in (*sweep.values, getattr(Limits(), threshold))
        }
        times = in_turns(turns, gpu_timing.ROUNDS if seconds else 1)
        todays = times.popitem()[1]
        ratios[name] = {value: round(each / todays, 2) for value, each in times.items()}
    call = None  # It holds the last case's tensors.
    gpu_timing.release()
    return ratios


def _seconds_with(limits: Limits, call: Call, seconds: float) -> float:
    todays, _backend.LIMITS = _backend.LIMITS, limits
    try:
        front.forget()
        call()
        return gpu_timing.seconds_for(call, seconds)
    finally:
        _backend.LIMITS = todays
        front.forget()
