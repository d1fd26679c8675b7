"""Time, test and tune cylos on this machine's GPU, in one run that needs no network.

    python benchmarks/gpu_check.py [--modules FOLDER]

What fails or runs out of time is reported, and the rest goes on. docs/gpu.md says more.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.deadlines import Worker  # noqa: E402

NEEDED = ["cupy", "torch", "transformers", "pytest", "xdist", "hypothesis", "mpmath", "ml_dtypes"]
WORKERS = min(os.cpu_count() or 1, 16)  # Each takes a CUDA context.
HEAVY_WORKERS = 3  # so that the heads and the step leave the others room on the device
SECONDS_FOR_A_JOB, SECONDS_TO_REPORT = 90, 20
SHARES = {"timings": 5, "tests": 4}  # of the time, for each stage
TESTS = {
    "real GPU": [
        *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tests/gpu/test_real_gpu*")),
        "tests/gpu/test_graphs.py",
    ],
    "every regime": ["tests/conformance", "-k", "not real_limits"],
    # With these limits each form of call has its own kernels, so all tests would need thousands.
    "real limits": [
        *(f"tests/conformance/test_{name}.py" for name in ("every_operator", "regimes")),
        *("-k", "real_limits"),
    ],
}

Result = tuple[str, str, Any]  # the part of the results that it belongs to, its name, and itself


class Job(NamedTuple):
    part: str
    name: str
    compile: Callable[[], Any]
    time: Callable[[], Any]
    is_heavy: bool = False


def provide_modules(prebuilt: Path | None) -> None:
    """The CPU's kernels are only the tests' reference here, so one SIMD level will do."""
    if prebuilt:
        suffix = sysconfig.get_config_var("EXT_SUFFIX")
        if not (modules := list(prebuilt.rglob(f"*{suffix}"))):
            sys.exit(f"{prebuilt} has no modules for this Python, whose names end in {suffix}")
        for module in modules:
            shutil.copy(module, ROOT / "cylos")
    importing = subprocess.run(
        [sys.executable, "-c", "import cylos"], cwd=ROOT, capture_output=True
    )
    if importing.returncode:
        build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        chosen = {"CYLOS_MODULES": "_runtime _kernels_baseline _formulas_baseline"}
        subprocess.run(build, cwd=ROOT, env=os.environ | chosen, check=True)


def timings(arguments: argparse.Namespace, deadline: float) -> Iterator[Result]:
    from benchmarks import gpu_timing, gpu_tuning
    from benchmarks.gpu_cases import Data
    from benchmarks.gpu_contenders import NAMES, is_heavy

    def job(part: str, name: str, *functions: Callable[..., Any]) -> Job:
        compiling, timing = (partial(f, name, Data(arguments.dry_run)) for f in functions)
        return Job(part, name, compiling, timing, is_heavy(name))

    jobs = [  # These take longest to compile, and so start first.
        job("tuning", name, gpu_tuning.compile_sweep, gpu_tuning.time_sweep)
        for name in gpu_tuning.SWEEPS
    ]
    jobs += [job("cases", n, gpu_timing.compile_case, gpu_timing.time_case) for n in NAMES]
    jobs = [each for each in jobs if re.search(arguments.match, each.name)]
    describe = partial(gpu_timing.description, Data(arguments.dry_run))
    jobs.insert(0, Job("machine", "description", describe, describe))
    yield from side_by_side(jobs, deadline)


def side_by_side(jobs: Sequence[Job], deadline: float) -> Iterator[Result]:
    """Compile the jobs in many processes at once, and then have each time its own, in turn."""
    # The threads take their jobs from these two iterators.
    heavy, light = (iter([job for job in jobs if job.is_heavy == kind]) for kind in (True, False))
    halfway = (time.monotonic() + deadline) / 2
    owners: dict[Job, Worker] = {}

    def attempt(worker: Worker, function: Callable[[], Any]) -> tuple[Any, bool]:
        return worker.attempt(function, seconds=min(SECONDS_FOR_A_JOB, deadline - time.monotonic()))

    def compile_some(position: int, worker: Worker) -> None:
        for job in chain(heavy, light) if position < HEAVY_WORKERS else light:
            if time.monotonic() < halfway:
                owners[job] = worker
                attempt(worker, job.compile)

    with ExitStack() as stack:
        workers = [stack.enter_context(Worker()) for _ in range(WORKERS)]
        with ThreadPoolExecutor(WORKERS) as pool:
            list(pool.map(compile_some, range(WORKERS), workers))
        # Those that found no time to compile come last, since they will take longest.
        for job in sorted(jobs, key=lambda job: (job not in owners, job.part == "tuning")):
            found, succeeded = attempt(owners.get(job, workers[0]), job.time)
            yield job.part, job.name, found if succeeded else {"failure": found}


def tests(arguments: argparse.Namespace, deadline: float) -> Iterator[Result]:
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--backend=cuda",
        "--tb=short",
        "-W",
        "default",
    ]
    command += ["--collect-only"] if arguments.dry_run else ["-n", str(WORKERS)]
    # The tests' processes fill the cores. The timings take turns, so they keep a user's threads.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with arguments.json.with_suffix(".log").open("w") as log:
        for name, selection in TESTS.items():
            if (seconds := deadline - time.monotonic()) <= 0:
                yield "tests", name, {"failure": "out of time"}
                continue
            print(f"## {name}", file=log, flush=True)
            pytest = [*command, *selection]
            with subprocess.Popen(pytest, cwd=ROOT, env=environment, stdout=log) as process:
                _wait_for(process, seconds)
            summary = Path(log.name).read_text().strip().rpartition("\n")[2]
            yield "tests", name, {"failure" if process.returncode else "passed": summary}


def _wait_for(process: subprocess.Popen[bytes], seconds: float) -> None:
    """Interrupted, pytest still reports on the tests that have run."""
    for limit, ending in (seconds, signal.SIGINT), (SECONDS_TO_REPORT, signal.SIGTERM):
        with suppress(subprocess.TimeoutExpired):
            process.wait(limit)
        process.send_signal(ending)  # which does nothing once it has ended


def failures_in(found: Any) -> Iterator[str]:
    for key, value in found.items() if isinstance(found, dict) else ():
        yield from [value] if key == "failure" else (f"{key}: {f}" for f in failures_in(value))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", type=Path, help="a folder of compiled modules for this Python")
    parser.add_argument("--only", choices=SHARES)
    parser.add_argument(
        "--match", default="", help="a pattern for the cases and thresholds to time"
    )
    parser.add_argument("--seconds", type=float, default=540, help="for it all, with any build")
    parser.add_argument("--json", type=Path, default=ROOT / "build/gpu_check.json")
    parser.add_argument("--dry-run", action="store_true", help="on small tensors, without a GPU")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        sys.exit(f"these packages are needed and not installed: {', '.join(missing)}")
    provide_modules(arguments.modules)
    # The processes already fill the cores while they compile, and no compilation is timed.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    stages, results = [arguments.only] if arguments.only else [*SHARES], {}
    for i, stage in enumerate(stages):
        now, share = time.monotonic(), SHARES[stage] / sum(map(SHARES.get, stages[i:]))
        run = timings if stage == "timings" else tests
        for part, name, found in run(arguments, now + (deadline - now) * share):
            results.setdefault(part, {})[name] = found
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")
            print(f"{deadline - time.monotonic():4.0f} s left: {name}", flush=True)
    sys.exit("\n".join(failures_in(results)) or None)


if __name__ == "__main__":
    main()
