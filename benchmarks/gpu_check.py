"""Build cylos, test it on this machine's GPU, and time it there. Needs no network.

    python benchmarks/gpu_check.py

Needs CuPy, PyTorch, Cython, setuptools, pytest, Hypothesis and ml_dtypes.
"""

import argparse
import hashlib
import multiprocessing
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
NEEDED = ["cupy", "torch", "Cython", "setuptools", "pytest", "hypothesis", "ml_dtypes"]
WORKERS = min(os.cpu_count() or 1, 16)  # each takes a CUDA context
CLASS_SHAPES = [(16384, 32768), (16384, 50257), (8192, 131072)]


def compile_kernel(kernel: Any) -> None:
    import cupy

    from cylos.gpu._source import ENTRY, OPTIONS

    cupy.RawKernel(kernel.source, ENTRY, OPTIONS).compile()


def fill_kernel_cache() -> None:
    from tests.support.gpu_kernels import every_kernel

    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_kernel, every_kernel()))


def passes(selection: list[str]) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "--backend=cuda", "--tb=short", "--maxfail=3"]
    command += ["-p", "no:cacheprovider", "-W", "default", *selection]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    report = done.stdout + done.stderr if done.returncode else done.stdout.splitlines()[-1]
    print(f"{' '.join(selection)}: {report}", flush=True)
    return done.returncode == 0


def all_tests_pass() -> bool:
    files = [str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("tests/conformance/test_*"))]
    selections = [[file, "-k", k] for file in files for k in ("low_limits", "not low_limits")]
    on_device_only = [["tests/gpu/test_real_gpu.py"], ["tests/gpu/test_real_gpu_torch.py"]]
    with ThreadPoolExecutor(WORKERS) as pool:
        return all(list(pool.map(passes, [*on_device_only, *selections])))


def milliseconds(call: Callable[[], Any], repeats: int = 20) -> float:
    """Return the median time between events. CuPy and PyTorch share the default stream."""
    import torch

    for _ in range(3):
        call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(events))


def timed_row(case: Any) -> str:
    import cupy
    import torch

    import cylos
    from benchmarks.contenders import compiled_on, eager_on

    dtype = getattr(torch, case.dtype)
    input = torch.rand(case.shape, device="cuda").mul_(0.9).add_(0.05).to(dtype)
    if case.function == "cross_entropy":
        target = torch.randint(case.shape[1], case.shape[:1], device="cuda")
    else:
        target = torch.rand(case.shape, device="cuda").round_().to(dtype)
    arrays, copy = [cupy.from_dlpack(t) for t in (input, target)], torch.empty_like(input)
    calls = [
        lambda: getattr(cylos, case.function).value_and_grad(*arrays, check=False),
        eager_on(case, input, target),
        compiled_on(case, input, target),
        lambda: copy.copy_(input),
    ]
    value, grad = calls[0]()
    widened = (t.float() if t.is_floating_point() else t for t in (input, target))
    wanted_value, wanted_grad = eager_on(case, *widened)()
    torch.testing.assert_close(float(value), wanted_value.item(), rtol=1e-4, atol=0)
    error = (torch.from_dlpack(grad).ravel()[::101] - wanted_grad.ravel()[::101]).abs().max()
    assert error <= 1e-2 * wanted_grad.abs().max(), f"wrong gradient for {case.name}"
    del grad, wanted_value, wanted_grad

    times = [milliseconds(call) for call in calls]
    bandwidth = (2 * input.nbytes + target.nbytes) / times[0]
    share = bandwidth / (2 * input.nbytes / times[-1])
    cells = [case.name, *(f"{t:.3f}" for t in times), f"{bandwidth / 1e6:.0f}", f"{share:.0%}"]
    return f"| {' | '.join(cells)} |"


def timing_table() -> Iterator[str]:
    import cupy
    import torch

    from benchmarks.cases import ELEMENTWISE, Case
    from cylos.gpu._source import KERNELS

    sources = b"".join(path.read_bytes() for path in sorted(KERNELS.rglob("*.cuh")))
    yield (
        f"{torch.cuda.get_device_name()}, CuPy {cupy.__version__}, PyTorch {torch.__version__}, "
        f"CUDA sources {hashlib.sha256(sources).hexdigest()[:12]}. "
        "Milliseconds for value and gradient.\n"
    )
    yield "| case | cylos | PyTorch | torch.compile | copy | GB/s | of the copy's bandwidth |"
    yield "|---|" + "--:|" * 6
    for dtype in "float32", "bfloat16":
        cases = [Case(name, (2**28,), dtype) for name in ELEMENTWISE]
        for case in cases + [Case("cross_entropy", shape, dtype) for shape in CLASS_SHAPES]:
            yield timed_row(case)
            cupy.get_default_memory_pool().free_all_blocks()
            torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tests", "timings"])
    parser.add_argument("--table", type=Path, default=ROOT / "build/gpu_check.md")
    arguments = parser.parse_args()
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        sys.exit(f"these packages are needed and not installed: {', '.join(missing)}")

    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(build, cwd=ROOT, check=True)
    sys.path[0] = str(ROOT)
    fill_kernel_cache()
    if arguments.only != "timings" and not all_tests_pass():
        sys.exit("tests failed, so nothing was timed")
    if arguments.only != "tests":
        with arguments.table.open("w") as table:
            for line in timing_table():
                for stream in sys.stdout, table:
                    print(line, file=stream, flush=True)


if __name__ == "__main__":
    main()
