"""The cells of gpu_check.py's tables. CuPy and PyTorch are imported by the process that times."""

import hashlib
import statistics
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import cylos
from cylos._declarations.formula import formulas
from cylos.gpu._source import FOLDER, formula_source

from .cases import ELEMENTWISE, LOGITS, Case
from .contenders import compiled_on, eager_on

_CLASS_SHAPES = [(16384, 32768), (16384, 50257), (8192, 131072)]
# Those that matter most come first, in case the time runs out.
_PROBLEMS = [
    *(("cross_entropy", shape) for shape in _CLASS_SHAPES),
    *((name, (2**28,)) for name in dict.fromkeys([LOGITS, *ELEMENTWISE])),
]
CASES = [Case(*problem, dtype) for problem in _PROBLEMS for dtype in ("float32", "bfloat16")]


def description() -> str:
    import cupy
    import torch

    sources = b"".join(path.read_bytes() for path in sorted(FOLDER.rglob("*.cuh")))
    sources += "".join(map(formula_source, formulas())).encode()
    return (
        f"{torch.cuda.get_device_name()}, CuPy {cupy.__version__}, PyTorch {torch.__version__}, "
        f"CUDA sources {hashlib.sha256(sources).hexdigest()[:12]}. "
        "Milliseconds for value and gradient."
    )


def against_eager(case: Case) -> str:
    import torch

    input, target, ours = _prepare(case)
    copy = torch.empty_like(input)
    calls = ours, eager_on(case, input, target), lambda: copy.copy_(input)
    times = [_milliseconds(call) for call in calls]
    bandwidth = (2 * input.nbytes + target.nbytes) / times[0]
    share = bandwidth / (2 * input.nbytes / times[-1])
    cells = [*(f"{t:.3f}" for t in times), f"{bandwidth / 1e6:.0f}", f"{share:.0%}"]
    return _checked(" | ".join(cells), case, input, target, ours)


def against_compiled(case: Case) -> str:
    input, target, ours = _prepare(case)
    times = [_milliseconds(call) for call in (ours, compiled_on(case, input, target))]
    return " | ".join(f"{t:.3f}" for t in times)


def _prepare(case: Case) -> tuple[Any, Any, Callable[[], Any]]:
    """Return an input and a target as tensors, and cylos's call on them."""
    import cupy
    import torch

    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()
    dtype = getattr(torch, case.dtype)
    input = torch.rand(case.shape, device="cuda").mul_(0.9).add_(0.05).to(dtype)
    if case.function == "cross_entropy":
        target = torch.randint(case.shape[1], case.shape[:1], device="cuda")
    else:
        target = torch.rand(case.shape, device="cuda").round_().to(dtype)
    loss, arrays = getattr(cylos, case.function), [cupy.from_dlpack(t) for t in (input, target)]
    return input, target, lambda: loss.value_and_grad(*arrays, check=False)


def _checked(cells: str, case: Case, input: Any, target: Any, ours: Callable[[], Any]) -> str:
    import torch

    value, grad = ours()
    widened = (t.float() if t.is_floating_point() else t for t in (input, target))
    wanted_value, wanted_grad = eager_on(case, *widened)()
    error = (torch.from_dlpack(grad).ravel()[::101] - wanted_grad.ravel()[::101]).abs().max()
    assert abs(float(value) / wanted_value.item() - 1) <= 1e-4, f"wrong value, timed as {cells}"
    assert error <= 1e-2 * wanted_grad.abs().max(), f"wrong gradient, timed as {cells}"
    return cells


def _milliseconds(call: Callable[[], Any], repeats: int = 20) -> float:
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
