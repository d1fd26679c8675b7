"""Time linear_cross_entropy beside the same products unchunked, and beside PyTorch's."""

import argparse
import tracemalloc
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import LinearCrossEntropyOptions, functional

import cylos

from .timing import in_turns, median_seconds, restart_with_a_warm_allocator

TOKENS, FEATURES, CLASSES = 4096, 768, 50257


def chunked(input: np.ndarray, weight: np.ndarray, ids: np.ndarray) -> tuple[Any, ...]:
    value, grads = cylos.linear_cross_entropy.value_and_grad(input, weight, ids)
    return value, *grads[:2]


def unaligned(array: np.ndarray) -> np.ndarray:
    """As a weight may lie in a memory-mapped checkpoint."""
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def unchunked(input: np.ndarray, weight: np.ndarray, ids: np.ndarray) -> tuple[Any, ...]:
    value, grad = cylos.cross_entropy.value_and_grad(input @ weight.T, ids)
    return value, grad @ weight, grad.T @ input


def in_torch(options: Any, *arrays: np.ndarray) -> tuple[Any, ...]:
    input, weight, ids = map(torch.from_numpy, arrays)
    layer = input.requires_grad_(), weight.requires_grad_()
    value = functional.linear_cross_entropy(*layer, ids, options=options)
    return value.item(), *(grad.numpy() for grad in torch.autograd.grad(value, layer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cold", action="store_true", help="leave the allocator as it comes")
    arguments = parser.parse_args()
    if not arguments.cold:
        restart_with_a_warm_allocator()
    rng = np.random.default_rng(0)
    input, weight = (rng.standard_normal((n, FEATURES), np.float32) for n in (TOKENS, CLASSES))
    weight, ids = weight / FEATURES**0.5, rng.integers(0, CLASSES, TOKENS)
    arrays = input, weight, ids
    calls = {
        "`linear_cross_entropy`": partial(chunked, *arrays),
        "The same, with an unaligned weight": partial(chunked, input, unaligned(weight), ids),
        "Whole products and `cross_entropy`": partial(unchunked, *arrays),
        "PyTorch": partial(in_torch, None, *arrays),
        "PyTorch, chunked": partial(in_torch, LinearCrossEntropyOptions(), *arrays),
    }
    extra, wanted = {}, chunked(*arrays)
    for name, call in calls.items():
        tracemalloc.start()  # which does not see PyTorch's memory
        results = call()
        peak = tracemalloc.get_traced_memory()[1] - input.nbytes - weight.nbytes
        tracemalloc.stop()
        extra[name] = "" if "PyTorch" in name else f"{peak / (TOKENS * CLASSES * 4):.0%}"
        for found, ours in zip(results, wanted, strict=True):
            assert np.abs(found - ours).max() <= 1e-4 * np.abs(ours).max(), f"{name} disagrees"
    seconds = in_turns(
        {name: partial(median_seconds, call) for name, call in calls.items()}, arguments.rounds
    )
    print(f"| {TOKENS}x{FEATURES}x{CLASSES} | seconds | extra memory, of the logits' |")
    print("|---|--:|--:|")
    for name in calls:
        print(f"| {name} | {seconds[name]:.2f} | {extra[name]} |")


if __name__ == "__main__":
    main()
