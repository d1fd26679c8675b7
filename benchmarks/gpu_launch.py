"""What a GPU call costs the host, beside `cupy.add`.

    python -m benchmarks.gpu_launch [--without-gpu [--record]]

Without a GPU, the driver's calls return at once, so the time that it takes for a launch is missing.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from . import tables
from .timing import in_turns, median_seconds

SHAPES = (64, 1000), (4096, 1000)
ROUNDS, SECONDS = 41, 0.005


def remove_the_driver() -> Any:
    """Return a context in which host tensors pass for CUDA's."""
    from tests.support.cuda_on_host.driver import install, replace_calls

    install().watcher.__exit__()
    replace_calls({"getDevice": 0, "setDevice": None, "streamIsCapturing": 0, "launchKernel": None})
    from tests.support.cuda_on_host.tensors import tensors_as_cuda

    return tensors_as_cuda(0)


def calls_for(shape: tuple[int, int], device: str) -> dict[str, Callable[[], Any]]:
    import cupy
    import torch

    import cylos.torch

    logits, labels = cupy.zeros(shape, "float32"), cupy.zeros(shape[0], int)
    leaf = torch.zeros(shape, device=device, requires_grad=True)
    ids = torch.zeros(shape[0], dtype=torch.long, device=device)
    both = partial(cylos.cross_entropy.value_and_grad, logits, labels, check=False)
    forward = partial(cylos.torch.cross_entropy, leaf, ids, check=False)

    class Empty(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.new_empty(()))
        backward = staticmethod(lambda *_: torch.empty_like(leaf))

    return {
        "`cupy.add`": partial(cupy.add, logits, logits),
        "`value_and_grad`": both,
        "The same, in place": partial(both, out=logits),
        "The value alone": partial(cylos.cross_entropy, logits, labels, check=False),
        "`cylos.torch`, forward": forward,
        "Forward and backward": lambda: torch.autograd.grad(forward(), leaf),
        "An empty `autograd.Function`, both ways": lambda: torch.autograd.grad(
            Empty.apply(leaf), leaf
        ),
    }


def rows(device: str) -> list[tables.Row]:
    columns = []
    for shape in SHAPES:
        calls = calls_for(shape, device)
        turns = {name: partial(median_seconds, call, SECONDS) for name, call in calls.items()}
        columns.append([f"{1e6 * seconds:.1f} µs" for seconds in in_turns(turns, ROUNDS).values()])
    return [["Call", *(f"{m}x{n}" for m, n in SHAPES)], *zip(calls, *columns, strict=True)]


def main() -> None:
    parser = tables.parser_for(__doc__)
    parser.add_argument("--without-gpu", action="store_true")
    arguments = parser.parse_args()
    if arguments.record and not arguments.without_gpu:
        parser.error("the recorded table is with --without-gpu")
    with remove_the_driver() if arguments.without_gpu else nullcontext():
        device = "cpu" if arguments.without_gpu else "cuda"
        tables.show("host times", rows(device), arguments.record)


if __name__ == "__main__":
    main()
