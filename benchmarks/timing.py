"""Timing calls fairly on a machine whose speed drifts."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Key = TypeVar("Key")

# Without these, glibc returns large results to the system, and page faults dominate.
WARM_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(16 << 30),
    "MALLOC_ARENA_MAX": "1",
}
TURN_SECONDS = 0.15


def restart_with_a_warm_allocator() -> None:
    if not WARM_ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | WARM_ALLOCATOR)


def _times(call: Callable[[], Any], duration: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + duration
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def median_seconds(call: Callable[[], Any], duration: float = TURN_SECONDS) -> float:
    return statistics.median(_times(call, duration))


def mean_seconds(call: Callable[[], Any], duration: float = 0.75) -> float:
    return statistics.mean(_times(call, duration))


def in_turns(turns: Mapping[Key, Callable[[], float]], rounds: int) -> dict[Key, float]:
    """Take the turns in rotation, and return the median of what each gives."""
    times = [[turn() for turn in turns.values()] for _ in range(rounds)]
    return dict(zip(turns, map(statistics.median, zip(*times, strict=True)), strict=True))
