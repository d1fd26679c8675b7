"""Build cylos, and time, tune and test it on this machine's GPU. Needs no network.

    python benchmarks/gpu_check.py

Needs CuPy, PyTorch, Cython, setuptools, pytest, Hypothesis, mpmath and ml_dtypes.
Liger-Kernel is timed too, if it is installed.
What fails or runs out of time is reported, and the rest goes on.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.deadlines import Worker  # noqa: E402

NEEDED = ["cupy", "torch", "Cython", "setuptools", "pytest", "hypothesis", "mpmath", "ml_dtypes"]
WORKERS = min(os.cpu_count() or 1, 16)  # each takes a CUDA context
SECONDS_FOR_A_ROW = 60
STAGES = ["timings", "tuning", "tests"]

Line = tuple[str, bool]  # of the report, and whether it tells of a success


def fill_kernel_cache() -> str:
    """Otherwise each process of tests would compile every kernel for itself."""
    import cupy

    from cylos.gpu._source import ENTRY
    from tests.support.gpu_kernels import every_kernel

    kernels = [cupy.RawKernel(kernel.source, ENTRY, kernel.options) for kernel in every_kernel()]
    with ThreadPoolExecutor(WORKERS) as pool:  # NVRTC runs without the GIL
        list(pool.map(cupy.RawKernel.compile, kernels))
    return f"{len(kernels)} compiled"


def run_tests(selection: list[str], deadline: float) -> Line:
    command = [sys.executable, "-m", "pytest", "-q", "--backend=cuda", "--tb=short", "--maxfail=3"]
    command += ["-p", "no:cacheprovider", "-W", "default", *selection]
    label, seconds = f"- `{' '.join(selection)}`", max(deadline - time.monotonic(), 0)
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired as late:
        return f"{label}: out of time, after `{(late.stdout or b'').decode().strip()}`", False
    if done.returncode:
        return f"{label}:\n\n```\n{done.stdout}{done.stderr}```\n", False
    return f"{label}: {done.stdout.splitlines()[-1]}", True


def tests(deadline: float) -> Iterator[Line]:
    files = [str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("tests/conformance/test_*"))]
    selections = [
        [f"tests/gpu/test_{name}.py"] for name in ("real_gpu", "real_gpu_torch", "graphs")
    ]
    selections += [[file, "-k", k] for k in ("not low_limits", "low_limits") for file in files]
    yield "\nTests on the device:\n", True
    with Worker() as worker:
        text, succeeded = worker.attempt(fill_kernel_cache, seconds=deadline - time.monotonic())
    yield f"- Kernels: {text}", succeeded
    with ThreadPoolExecutor(WORKERS) as pool:
        for run in as_completed([pool.submit(run_tests, s, deadline) for s in selections]):
            yield run.result()


def table(heading: str, cells: Callable[..., str], deadline: float) -> Iterator[Line]:
    from benchmarks.gpu_timing import CASES

    yield f"\n| case | {heading} |\n|---|{'--:|' * len(heading.split('|'))}", True
    with Worker() as worker:
        for case in CASES:
            seconds = min(SECONDS_FOR_A_ROW, deadline - time.monotonic())
            text, succeeded = worker.attempt(cells, case, seconds=seconds)
            yield f"| {case.name} | {text} |", succeeded


def tuning(deadline: float) -> Iterator[Line]:
    from benchmarks.gpu_tuning import SWEEPS, best_of
    from cylos.gpu._grid import Limits

    yield (
        "\n| threshold | time with each value: geometric mean (range) | best |\n|---|---|--:|",
        True,
    )
    limits = Limits()
    with Worker() as worker:
        for sweep in SWEEPS:
            seconds = min(SECONDS_FOR_A_ROW, deadline - time.monotonic())
            found, succeeded = worker.attempt(best_of, sweep, limits, seconds=seconds)
            cells, limits = found if succeeded else (found, limits)
            yield f"| {sweep.threshold} | {cells} |", succeeded
    yield f"\nThe best found: `{limits}`", True


def report(stages: list[str], deadline: float) -> Iterator[Line]:
    """The surest results come first. Each part may take its share of the time that is left."""
    from benchmarks import gpu_launch, gpu_timing

    with Worker() as worker:
        yield worker.attempt(gpu_timing.description, seconds=SECONDS_FOR_A_ROW)
        if "timings" in stages:
            text, succeeded = worker.attempt(gpu_launch.table, seconds=SECONDS_FOR_A_ROW)
            yield f"\n{text}", succeeded
    beside_eager = "cylos | PyTorch | copy | GB/s | of the copy's bandwidth"
    beside_compiled = "cylos | torch.compile | Liger-Kernel"
    parts = [
        ("timings", 2, partial(table, beside_eager, gpu_timing.against_eager)),
        ("tuning", 3, tuning),
        ("tests", 4, tests),
        ("timings", 3, partial(table, beside_compiled, gpu_timing.against_compiled)),
    ]
    parts = [part for part in parts if part[0] in stages]
    for i, (_, share, lines) in enumerate(parts):
        now, shares_left = time.monotonic(), sum(part[1] for part in parts[i:])
        yield from lines(now + (deadline - now) * share / shares_left)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=STAGES)
    parser.add_argument("--seconds", type=float, default=470, help="for it all, with the build")
    parser.add_argument("--table", type=Path, default=ROOT / "build/gpu_check.md")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        sys.exit(f"these packages are needed and not installed: {', '.join(missing)}")

    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(build, cwd=ROOT, check=True)
    stages, failures = [arguments.only] if arguments.only else STAGES, 0
    arguments.table.parent.mkdir(parents=True, exist_ok=True)
    with arguments.table.open("w") as file:
        for line, succeeded in report(stages, deadline):
            failures += not succeeded
            for stream in sys.stdout, file:
                print(line, file=stream, flush=True)
    sys.exit(f"{failures} parts failed or ran out of time" if failures else 0)


if __name__ == "__main__":
    main()
