# mypy: allow-untyped-calls
"""The one exchange of each row's statistics, and the softmax over the shards that follows it."""

from collections.abc import Callable, Mapping
from math import prod

import torch
from torch import Tensor

from cylos._ops.token_statistics import TokenStatistics
from cylos.torch._routing import evaluate
from cylos.torch._sharded.shards import IGNORED, OfLogits, Vocabulary

Numbers = dict[str, Tensor]


def exchanged(
    vocabulary: Vocabulary,
    shapes: Mapping[str, tuple[int, ...]],
    find: Callable[[], Numbers],
    device: torch.device,
    check: bool,
) -> Numbers:
    """Return the numbers that each rank finds, in float64, with a last axis of ranks.

    A rank that finds a bad value must still send something, or the others would wait for ever. So
    it sends a flag, and then all of them raise.
    """
    sizes, error = [*map(prod, shapes.values()), 1], None
    message = torch.zeros(1, dtype=torch.float64, device=device)
    try:
        found = find()
        message = torch.cat([*(found[name].double().flatten() for name in shapes), message])
    except ValueError as raised:
        if not check:  # Nobody would read the flag.
            raise
        message, error = message.new_ones(sum(sizes)), raised
    *columns, flags = vocabulary.exchanged(message).split(sizes)
    if error is not None:
        raise error
    if check and flags.any():
        raise ValueError(
            f"rank {flags.argmax()} of the vocabulary's group was given a bad label or another "
            "bad value, which its own error names"
        )
    pairs = zip(shapes.items(), columns, strict=True)
    return {name: each.reshape(*shape, vocabulary.ranks) for (name, shape), each in pairs}


def shapes_for(ids: Tensor) -> dict[str, tuple[int, ...]]:
    """Return those of `of_shard`'s numbers."""
    of_rows = dict.fromkeys(["entropy", "logsumexp", "argmax", "top"], tuple(ids.shape[:-1]))
    return {"log_prob": tuple(ids.shape), **of_rows}


def of_shard(vocabulary: Vocabulary, shard: OfLogits, ids: Tensor, temperature: float) -> Numbers:
    """Return the statistics of this rank's classes, for a list of ids in each row."""
    own = vocabulary.own
    is_own = (ids >= own.start) & (ids < own.stop)
    # Any class will do in place of another rank's, to keep the row from being ignored.
    found, top = shard.statistics((ids - own.start).where(is_own, ids.clamp(max=0)), temperature)
    has_mass = found.logsumexp != -torch.inf  # If all of its classes are masked, the rest is NaN.
    return {
        "log_prob": found.log_prob.where(is_own & has_mass[..., None], 0),
        "entropy": found.entropy.where(has_mass, 0),
        "logsumexp": found.logsumexp.where(has_mass, -torch.inf),  # which stops its gradient
        "argmax": found.argmax + own.start,
        "top": top,
    }


def merged(
    vocabulary: Vocabulary, numbers: Numbers, ids: Tensor
) -> tuple[TokenStatistics[Tensor], Tensor]:
    """Return the whole rows' statistics, and the log-probability of each shard."""
    counts = ids != IGNORED
    has_id = counts.any(-1)
    ranks = torch.arange(vocabulary.ranks, device=ids.device).where(has_id[..., None], IGNORED)
    options = {"axis": -1, "ignore_index": IGNORED}
    shards: TokenStatistics[Tensor] = evaluate(  # type: ignore[assignment]
        "token_statistics", {"check": False}, numbers["logsumexp"], ranks, **options
    )
    of_owner = shards.log_prob.gather(-1, ids.clamp(min=0) // vocabulary.most)
    best = numbers["argmax"].gather(-1, numbers["top"].argmax(-1, keepdim=True))[..., 0]
    found = TokenStatistics(
        (numbers["log_prob"].sum(-1) + of_owner).where(counts, 0),
        shards.entropy + (shards.log_prob.exp() * numbers["entropy"]).sum(-1),
        shards.logsumexp,
        best.long().where(has_id, -1),
    )
    return found, shards.log_prob
