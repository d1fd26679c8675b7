"""Time linear_cross_entropy beside the same products unchunked, and the cost of several ids."""

import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import cylos.torch

from . import tables
from .timing import in_turns, median_seconds, restart_with_a_warm_allocator

TOKENS, FEATURES, CLASSES = (512, 4096), 768, 50257


def chunked(is_trained: bool, *arrays: np.ndarray) -> list[Any]:
    wrt = ("input", "linear_weight")[: 1 + is_trained]
    value, grads = cylos.linear_cross_entropy.value_and_grad(*arrays, wrt=wrt)
    return [value, *grads]


def unchunked(
    is_trained: bool, input: np.ndarray, weight: np.ndarray, ids: np.ndarray
) -> list[Any]:
    logits = input @ weight.T
    value, grad = cylos.cross_entropy.value_and_grad(logits, ids, out=logits)
    return [value, grad @ weight, *([grad.T @ input] if is_trained else [])]


def plain(input: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(input, weight), ids)


def in_torch(loss: Callable[..., Tensor], is_trained: bool, *tensors: Tensor) -> list[Any]:
    leaves = [tensor.requires_grad_() for tensor in tensors[: 1 + is_trained]]
    value = loss(*tensors)
    return [value.detach(), *torch.autograd.grad(value, leaves)]


OF_ARRAYS = {"cylos": chunked, "whole products": unchunked}
OF_TENSORS = {
    "cylos.torch": partial(in_torch, cylos.torch.linear_cross_entropy),
    "PyTorch": partial(in_torch, plain),
}


def extra_bytes(call: Callable[[], list[Any]]) -> int:
    """Beyond the results. cylos.torch's large arrays are NumPy's, which is all that this sees."""
    tracemalloc.start()
    _, *grads = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - sum(grad.nbytes for grad in grads if grad.nbytes >= 4 << 20)


def row(dtype: torch.dtype, tokens: int, is_trained: bool, rounds: int) -> list[str]:
    torch.manual_seed(0)
    input, weight = torch.randn(tokens, FEATURES), torch.randn(CLASSES, FEATURES) / FEATURES**0.5
    tensors = input.to(dtype), weight.to(dtype), torch.randint(CLASSES, (tokens,))
    arrays = *(tensor.float().numpy() for tensor in tensors[:2]), tensors[2].numpy()
    calls = {name: partial(call, is_trained, *tensors) for name, call in OF_TENSORS.items()}
    if dtype == torch.float32:  # NumPy has no product of bfloat16 to compare with.
        calls |= {name: partial(call, is_trained, *arrays) for name, call in OF_ARRAYS.items()}
    elif not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        del calls["PyTorch"]  # Without oneDNN's products, one of its calls takes minutes.
    wanted, tolerance = unchunked(is_trained, *arrays), max(1e-4, 4 * torch.finfo(dtype).eps)
    for name, call in calls.items():
        for found, whole in zip(call(), wanted, strict=True):
            error = np.abs(torch.as_tensor(found).float().numpy() - whole).max()
            assert error <= tolerance * np.abs(whole).max(), f"{name} disagrees"
    extra = extra_bytes(calls["cylos.torch"])
    seconds = in_turns({name: partial(median_seconds, c) for name, c in calls.items()}, rounds)
    cells = [f"{seconds[n]:.2f}" if n in seconds else "" for n in (*OF_TENSORS, *OF_ARRAYS)]
    case = f"{str(dtype).removeprefix('torch.')}, {tokens}, {'trained' if is_trained else 'frozen'}"
    return [case, *cells, f"{extra / 1e6:.0f}"]


def rows(counts: Sequence[int], rounds: int) -> Iterator[tables.Row]:
    yield ["Type, tokens and the weight", *OF_TENSORS, *OF_ARRAYS, "Extra MB"]
    for case in product((torch.float32, torch.bfloat16), counts, (False, True)):
        yield row(*case, rounds)


def several_ids(rounds: int) -> Iterator[tables.Row]:
    """Time the row kernel alone, on as many logits as a chunk has."""
    yield ["Logits", "Forward, 1 id", "128 ids", "Ratio", "Backward, 1 id", "128 ids", "Ratio"]
    rng, function = np.random.default_rng(0), cylos.token_statistics
    for classes in 32000, CLASSES, 151936:
        logits, cells = rng.standard_normal((512, classes), np.float32), []
        ids = {1: rng.integers(0, classes, 512), 128: rng.integers(0, classes, (512, 128))}
        grad, incoming = np.empty_like(logits), rng.standard_normal((512, 128), np.float32)
        backward = {
            count: partial(function.grad, logits, ids[count], grad_log_prob=given, out=grad)
            for count, given in [(1, incoming[:, 0]), (128, incoming)]
        }
        for calls in {count: partial(function, logits, ids[count]) for count in ids}, backward:
            turns = {str(count): partial(median_seconds, call) for count, call in calls.items()}
            one, many = in_turns(turns, rounds).values()
            cells += [f"{1e3 * one:.2f}", f"{1e3 * many:.2f}", f"{many / one:.2f}"]
        yield [f"512x{classes}", *cells]


def main() -> None:
    parser = tables.parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--warm", action="store_true", help="spare PyTorch its page faults")
    arguments = parser.parse_args()
    if arguments.record and (arguments.warm or arguments.tokens != TOKENS):
        parser.error("the recorded table is without --tokens and --warm")
    if arguments.warm:
        restart_with_a_warm_allocator()
    tables.show("several ids", several_ids(arguments.rounds), arguments.record)
    tables.show("linear", rows(arguments.tokens, arguments.rounds), arguments.record)


if __name__ == "__main__":
    main()
