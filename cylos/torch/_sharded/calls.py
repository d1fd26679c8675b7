# mypy: no-warn-return-any
"""A call with DTensors: which of them are sharded, and what each rank makes of it."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from cylos._core.declarations import options
from cylos._ops.token_statistics import TokenStatistics
from cylos.torch import _private
from cylos.torch._catalogue import Arguments, Entry, tensors_among
from cylos.torch._options import unboxed
from cylos.torch._routing import evaluate
from cylos.torch._sharded import softmax
from cylos.torch._sharded.cross_entropy import COMMON, CrossEntropy
from cylos.torch._sharded.ids import Ids
from cylos.torch._sharded.shards import OfHead, OfLogits, Vocabulary, replicated, whole
from cylos.torch._support import chosen_axis, obstacle_among, result_dtype


@_private.eager_on_2_10
def evaluate_distributed(entry: Entry, arguments: Arguments, dtype: torch.dtype | None) -> Any:
    """Return replicated results, or None if the tensors are placed in some other way."""
    tensors, first = tensors_among(arguments), arguments["input"]
    distributed = [tensor for tensor in tensors.values() if isinstance(tensor, DTensor)]
    if obstacle_among(entry, tensors) or first.ndim == 0:
        return None
    arguments, mesh = unboxed(arguments), distributed[0].device_mesh
    if all(each.is_replicate() for tensor in distributed for each in tensor.placements):
        found = _of_replicas(entry, arguments, dtype)
    else:
        found = _of_shards(entry, arguments, dtype)
    if isinstance(found, TokenStatistics):
        return TokenStatistics(*(replicated(each, mesh) for each in found))
    return None if found is None else replicated(found, mesh)


def _of_replicas(entry: Entry, arguments: Arguments, dtype: torch.dtype | None) -> Any:
    own = {name: whole(value) for name, value in arguments.items()}
    common: Any = {name: own.pop(name) for name in COMMON if name in own}
    common |= {} if dtype is None else {"dtype": dtype}
    return evaluate(entry.name, common, *[own.pop(name) for name in entry.positional], **own)


def _of_shards(entry: Entry, arguments: Arguments, dtype: torch.dtype | None) -> Any:
    first, is_head = arguments["input"], bool(entry.declaration.head)
    axis = -1 if is_head else arguments["axis"]
    axis = chosen_axis(entry, first) if axis is None else axis
    if not -first.ndim <= axis < first.ndim:
        raise ValueError(f"axis is {axis}, expected one of input's {first.ndim}")
    axis %= first.ndim
    vocabulary = Vocabulary.of(*((arguments["linear_weight"], 0) if is_head else (first, axis)))
    if (
        is_head
        and not isinstance(first, DTensor)
        and isinstance(arguments["linear_weight"], DTensor)
    ):
        raise NotImplementedError(
            "linear_weight is a sharded DTensor beside a plain input, as under FSDP2, whose ranks "
            "have different data: call cylos.torch.fuse_head on the model instead. If all ranks "
            "have the same input, make that a replicated DTensor."
        )
    if vocabulary is None or (is_head and arguments["linear_weight"].ndim != 2):
        return None
    _require_one_for_each_class(arguments, vocabulary.classes)
    shard = OfHead(vocabulary, arguments) if is_head else OfLogits(vocabulary, arguments, axis)
    if not entry.declaration.is_loss:
        return _statistics(vocabulary, shard, arguments)
    dtype = dtype or result_dtype(entry, arguments, torch.is_autocast_enabled(first.device.type))
    return CrossEntropy(vocabulary, shard, arguments, axis).reduced().to(dtype)


def _require_one_for_each_class(arguments: Arguments, classes: int) -> None:
    """A shard of a tensor of another length might fit on some ranks, and not on others."""
    for name in "linear_bias", "weight":
        if (tensor := arguments.get(name)) is not None and tensor.shape != (classes,):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected {(classes,)}")


def _statistics(vocabulary: Vocabulary, shard: OfLogits, arguments: Arguments) -> Any:
    target, rows, check = whole(arguments["target"]), shard.first.shape[:-1], arguments["check"]
    has_lists = target.ndim == len(rows) + 1
    if (target.shape[:-1] if has_lists else target.shape) != rows:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, expected {tuple(rows)}, "
            "or that and an axis of ids"
        )
    temperature = options.finite_positive("temperature", arguments["temperature"])
    lists = target if has_lists else target[..., None]
    given = Ids(lists, vocabulary.classes, arguments["ignore_index"], mask=True)

    def find() -> softmax.Numbers:
        if check:
            given.check()
        return softmax.of_shard(vocabulary, shard, given.ids, temperature)

    numbers = softmax.exchanged(vocabulary, softmax.shapes_for(lists), find, target.device, check)
    found, _ = softmax.merged(vocabulary, numbers, given.ids)
    log_prob = (found.log_prob * given.poison[..., None]).reshape(target.shape)
    floats = log_prob, found.entropy * given.poison, found.logsumexp * given.poison
    dtype = torch.promote_types(shard.first.dtype, torch.float32)
    return TokenStatistics._make([*(each.to(dtype) for each in floats), found.argmax])
