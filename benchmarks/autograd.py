"""Time cross-entropy's forward and backward passes in cylos.torch, beside PyTorch's own."""

from collections.abc import Callable
from functools import partial

import torch

import cylos.torch

from .timing import in_turns, median_seconds, restart_with_a_warm_allocator

CASES = [((512, 50257), torch.float32), ((512, 50257), torch.bfloat16), ((32, 10), torch.float32)]
LOSSES = {"cylos.torch": cylos.torch.cross_entropy, "PyTorch": torch.nn.functional.cross_entropy}


def step(loss: Callable[..., torch.Tensor], logits: torch.Tensor, labels: torch.Tensor) -> None:
    loss(logits, labels).backward()
    logits.grad = None


def main() -> None:
    restart_with_a_warm_allocator()
    print(f"| ms | {' | '.join(LOSSES)} | ratio |\n|---|--:|--:|--:|")
    for (rows, classes), dtype in CASES:
        logits = torch.randn(rows, classes, dtype=dtype, requires_grad=True)
        labels = torch.randint(classes, (rows,))
        steps = {name: partial(step, loss, logits, labels) for name, loss in LOSSES.items()}
        turns = {name: partial(median_seconds, call) for name, call in steps.items()}
        ours, theirs = (1e3 * seconds for seconds in in_turns(turns, 15).values())
        case = f"{rows}x{classes} {str(dtype).removeprefix('torch.')}"
        print(f"| {case} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.1f}x |")


if __name__ == "__main__":
    main()
