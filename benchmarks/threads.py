"""Time calls at each thread count up to this machine's cores, to show how they scale."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cylos

from . import tables
from .cases import CASES
from .timing import in_turns, median_seconds, restart_with_a_warm_allocator

# Each driver in the cache and out of it, and shapes that make few tasks.
NAMES = [
    *("mse_loss 2^20", "mse_loss 2^24"),
    *("binary_cross_entropy_with_logits 2^20", "binary_cross_entropy_with_logits 2^24"),
    *("cross_entropy 100000x10", "cross_entropy 1024x1024", "cross_entropy 512x50257"),
    *("cross_entropy 8x21x256x256 axis=1", "distillation_loss 256x50257"),
    *("dice_loss 8x21x256x256 axis=1", "ctc_loss 500x32x32 with 150 labels"),
]


def thread_counts(most: int) -> list[int]:
    """Return the powers of 2 below `most`, and `most` itself."""
    return [*(2**n for n in range((most - 1).bit_length())), most]


def seconds_on(threads: int, call: Callable[[], Any]) -> float:
    cylos.set_num_threads(threads)
    return median_seconds(call)


def rows(counts: list[int]) -> Iterator[tables.Row]:
    yield ["Case", "ms on one thread", *(f"gain on {count}" for count in counts[1:])]
    for case in map(CASES.__getitem__, NAMES):
        call = case.call(*case.arguments())
        alone, *others = in_turns({n: partial(seconds_on, n, call) for n in counts}, 5).values()
        yield [case.name, f"{1e3 * alone:.3g}", *(f"{alone / each:.1f}x" for each in others)]


def main() -> None:
    record = tables.parser_for(__doc__).parse_args().record
    restart_with_a_warm_allocator()
    tables.show("threads", rows(thread_counts(cylos.get_num_threads())), record)


if __name__ == "__main__":
    main()
