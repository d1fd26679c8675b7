"""Time cylos beside its peers and the memory limit, and print a Markdown table.

Each contender has a process of its own, with a warm allocator and the same number of threads.
Results are checked before they are timed, contenders take turns, and medians are compared.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import cylos

from .cases import CASES
from .contenders import CONTENDERS, PEERS, Scaled
from .timing import in_turns, median_seconds, restart_with_a_warm_allocator

PAUSE_SECONDS = 0.05  # for the last contender's threads to stop spinning
TOLERANCE = {"float64": 1e-9, "float32": 1e-3, "float16": 5e-2, "bfloat16": 5e-2}

_current: dict[str, Any] = {}  # in a contender's process: its call, and the arrays behind it


def _as_numpy(result: Any) -> np.ndarray:
    if hasattr(result, "detach"):
        result = result.detach().double()
    return np.asarray(result).astype(np.float64)


def load(contender: str, name: str) -> list[np.ndarray] | None:
    """Get a case ready. Return a sample of its results, or None if the contender lacks it."""
    _current.clear()
    arrays = CASES[name].arguments()
    call = CONTENDERS[contender](CASES[name], *arrays)
    if call is None:
        return None
    _current.update(call=call, arrays=arrays)
    results = call()
    if results is None:
        return []
    results, factors = results if isinstance(results, Scaled) else (results, (1, 1))
    return [
        _as_numpy(array).ravel()[::101] * factor
        for result, factor in zip(_as_tuple(results), factors, strict=False)
        for array in _as_tuple(result)
    ]


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def take_turn() -> float:
    time.sleep(PAUSE_SECONDS)
    return median_seconds(_current["call"])


def agree(ours: list[np.ndarray], theirs: list[np.ndarray], dtype: str) -> bool:
    return all(
        np.abs(a - b).max() <= TOLERANCE[dtype] * np.abs(a).max() + (dtype == "float16") * 2**-23
        for a, b in zip(ours, theirs, strict=False)
    )


def measure(name: str, workers: dict[str, ProcessPoolExecutor], rounds: int) -> dict[str, float]:
    samples = {who: worker.submit(load, who, name).result() for who, worker in workers.items()}
    turns = {}
    for who, sample in samples.items():
        if sample is not None and agree(samples["cylos"], sample, CASES[name].dtype):
            turns[who] = lambda worker=workers[who]: worker.submit(take_turn).result()
        elif sample is not None:
            print(f"{who} disagrees with cylos on {name}, and is not timed", file=sys.stderr)
    return in_turns(turns, rounds)


def table_row(name: str, seconds: dict[str, float], columns: list[str]) -> str:
    cells = [f"{float(f'{1e3 * seconds[c]:.3g}'):g}" if c in seconds else "" for c in columns]
    peers = [seconds[peer] for peer in PEERS if peer in seconds]
    limit = seconds.get("memory limit")
    cells.append(f"{min(peers) / seconds['cylos']:.1f}x" if peers else "")
    cells.append(f"{limit / seconds['cylos']:.0%}" if limit else "")
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the cases that match this")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    parser.add_argument("--against", nargs="*", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--json", type=Path, help="also write the times, in seconds, to this file")
    arguments = parser.parse_args()

    restart_with_a_warm_allocator()
    threads = cylos.get_num_threads()
    os.environ.update(OMP_NUM_THREADS=str(threads), TF_CPP_MIN_LOG_LEVEL="3")
    columns = list(dict.fromkeys(["cylos", *arguments.against]))
    print(f"Milliseconds for one call, on {threads} threads.\n")
    print(f"| case | {' | '.join(columns)} | against the fastest peer | of the memory limit |")
    print("|---|" + "--:|" * (len(columns) + 2))
    results = {}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {who: stack.enter_context(ProcessPoolExecutor(1, spawn)) for who in columns}
        for name in filter(re.compile(arguments.pattern).search, CASES):
            results[name] = measure(name, workers, arguments.rounds)
            print(table_row(name, results[name], columns), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
