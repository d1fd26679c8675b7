# mypy: no-warn-return-any
"""A call with DTensors: its labels, its results from the merged statistics, and its reduction."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from cylos._core.declarations import options
from cylos._ops.token_statistics import TokenStatistics
from cylos.torch._catalogue import Arguments, Entry, tensors_among
from cylos.torch._options import unboxed
from cylos.torch._routing import evaluate
from cylos.torch._sharded import softmax
from cylos.torch._sharded.shards import IGNORED, OfHead, OfLogits, Vocabulary, replicated, whole
from cylos.torch._support import chosen_axis, obstacle_among, result_dtype

_COMMON = ("sample_weight", "denominator", "check", "reduce_axes")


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
    common: Any = {name: own.pop(name) for name in _COMMON if name in own}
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
    return _CrossEntropy(vocabulary, shard, arguments, axis).reduced().to(dtype)


def _require_one_for_each_class(arguments: Arguments, classes: int) -> None:
    """A shard of a tensor of another length might fit on some ranks, and not on others."""
    for name in "linear_bias", "weight":
        if (tensor := arguments.get(name)) is not None and tensor.shape != (classes,):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected {(classes,)}")


class _Ids:
    """A list of class ids for each row, where a bad one stands as 0 and is noted."""

    def __init__(self, given: Tensor, classes: int, ignore_index: int | None, mask: Any) -> None:
        self._given, self._classes, self._ignore_index = given, classes, ignore_index
        exact, ids = given.double() if given.is_floating_point() else given.long(), given.long()
        counts = (
            torch.ones_like(ids, dtype=torch.bool)
            if ignore_index is None
            else exact != ignore_index
        )
        counts = counts & mask
        self._is_bad = counts & ((ids != exact) | (ids < 0) | (ids >= classes))
        self.ids = ids.where(~self._is_bad, 0).where(counts, IGNORED)
        # As in the kernels, a bad id that is not checked makes its row's results and gradient NaN.
        self.poison = torch.where(self._is_bad.any(-1), torch.nan, 1.0)

    def check(self) -> None:
        if self._is_bad.any():
            ignored = (
                "" if self._ignore_index is None else f" or ignore_index, {self._ignore_index}"
            )
            place = self._is_bad.nonzero()[0].tolist()
            raise ValueError(
                f"target has {self._given[tuple(place)].item()} for the row at {place[:-1]}, "
                f"expected a class id in [0, {self._classes}){ignored}"
            )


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
    given = _Ids(lists, vocabulary.classes, arguments["ignore_index"], mask=True)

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


class _CrossEntropy:
    """The loss of a row is a term for its label, and one for what is *spread* over its classes.

    That is the smoothing, or a target of probabilities. A shard's share of it is its own loss for
    those classes, less their *mass* times the shard's log-probability.
    """

    def __init__(
        self, vocabulary: Vocabulary, shard: OfLogits, arguments: Arguments, axis: int
    ) -> None:
        self._vocabulary, self._shard = vocabulary, shard
        self._common: Any = {name: whole(arguments[name]) for name in _COMMON}
        self._reduction, self._check = arguments["reduction"], arguments["check"]
        self._smoothing = options.fraction("label_smoothing", arguments["label_smoothing"])
        self._z_loss = options.finite_non_negative("z_loss", arguments["z_loss"])
        self._weight, target = whole(arguments["weight"]), arguments["target"]
        rows, self._probabilities = shard.first.shape[:-1], None
        self._ones = shard.first.new_ones(rows, dtype=torch.float64)
        each = {"sample_weight": self._common["sample_weight"], "check": False}
        self._sample_weights = self._reduce(self._ones, self._ones > 0, each, "none")
        ignore_index = arguments["ignore_index"]
        if target.is_floating_point() and target.shape == (
            *rows[:axis],
            vocabulary.classes,
            *rows[axis:],
        ):
            self._probabilities = vocabulary.part_of(target, axis)
            target, ignore_index = torch.zeros_like(self._ones), None
        elif target.shape != rows:
            raise ValueError(
                f"target has shape {tuple(target.shape)}, expected {tuple(rows)} for class ids, "
                "or the logits' shape for probabilities"
            )
        mask = (self._sample_weights != 0)[..., None]
        self._given = _Ids(whole(target)[..., None], vocabulary.classes, ignore_index, mask)
        self._labels = self._given.ids[..., 0]
        self._is_spread = self._probabilities is not None or self._smoothing > 0

    def _of_shard(self) -> softmax.Numbers:
        if self._check:
            self._given.check()
        vocabulary, shard, smoothing = self._vocabulary, self._shard, self._smoothing
        numbers = softmax.of_shard(vocabulary, shard, self._given.ids, 1.0)
        if not self._is_spread:
            return numbers
        weight = None if self._weight is None else vocabulary.part_of(self._weight, 0)
        own, counts = len(vocabulary.own), self._labels != IGNORED
        share = smoothing * own / vocabulary.classes
        mass = self._ones * share * (1 if weight is None else weight.double().mean())
        spread = 0.0 * self._ones
        if share:
            spread = share * shard.mean_surprise(
                self._labels.clamp(max=0), weight, numbers["logsumexp"]
            )
        if self._probabilities is not None:
            target = self._probabilities.where(counts[..., None], 0)
            weighted = target if weight is None else target * weight
            mass = mass + (1 - smoothing) * weighted.sum(-1, dtype=torch.float64)
            spread = spread + (1 - smoothing) * shard.entropy(target, weight, 0.0, self._check)
        return numbers | {
            "mass": mass,
            "spread": spread.where(numbers["logsumexp"] != -torch.inf, 0),
        }

    def reduced(self) -> Tensor:
        ids, labels = self._given.ids, self._labels
        shapes = softmax.shapes_for(ids)
        shapes |= dict.fromkeys(["mass", "spread"] * self._is_spread, tuple(labels.shape))
        numbers = softmax.exchanged(
            self._vocabulary, shapes, self._of_shard, ids.device, self._check
        )
        found, of_shards = softmax.merged(self._vocabulary, numbers, ids)
        losses = _times(self._z_loss * self._ones, found.logsumexp.square())
        if self._is_spread:
            losses = losses + (numbers["spread"] - _times(numbers["mass"], of_shards)).sum(-1)
        common = self._common
        if self._probabilities is None:
            weights = self._ones if self._weight is None else self._weight[labels].double()
            losses = losses - _times((1 - self._smoothing) * weights, found.log_prob[..., 0])
            if (
                self._weight is not None
                and self._reduction == "mean"
                and common["denominator"] is None
            ):
                common = common | {"denominator": self._summed(weights)}
        return self._reduce(losses * self._given.poison, labels != IGNORED, common, self._reduction)

    def _summed(self, weights: Tensor) -> Tensor:
        """Return what a mean with class weights divides by."""
        counts = self._labels != IGNORED
        if self._check and (counts & (weights * self._sample_weights < 0)).any():
            raise ValueError(
                "a negative weight would count in the mean's denominator: "
                "give denominator, or use reduction='sum'"
            )
        return self._reduce(weights, counts, self._common, "sum")

    def _reduce(self, losses: Tensor, counts: Tensor, common: Any, reduction: str) -> Tensor:
        """`nll_loss` of one class has all of the rules for weights, masks and denominators."""
        ids = torch.where(counts, 0, IGNORED)
        own = {"axis": -1, "ignore_index": IGNORED, "reduction": reduction}
        return evaluate("nll_loss", common, -losses[..., None], ids, **own)


def _times(factor: Tensor, term: Tensor) -> Tensor:
    """A factor of 0 leaves out even an infinite term."""
    return factor * term.where((factor != 0) | term.isfinite(), 0)
