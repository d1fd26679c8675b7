"""Cross-entropy from the shards' statistics.

The loss of a row is a term for its label, and one for what is *spread* over its classes: the
smoothing, or a target of probabilities. With log p = log p(shard) + log p(class | shard), a shard's
part of that is its own loss for its classes, less their *mass* times log p(shard).
"""

from typing import Any

import torch
from torch import Tensor

from cylos._core.declarations import options
from cylos.torch._catalogue import Arguments
from cylos.torch._routing import evaluate
from cylos.torch._sharded import softmax
from cylos.torch._sharded.ids import Ids
from cylos.torch._sharded.shards import IGNORED, OfLogits, Vocabulary, whole

COMMON = ("sample_weight", "denominator", "check", "reduce_axes")


class CrossEntropy:
    """One call. `axis` is that of the classes, in the logits and in any probabilities."""

    def __init__(
        self, vocabulary: Vocabulary, shard: OfLogits, arguments: Arguments, axis: int
    ) -> None:
        self._vocabulary, self._shard = vocabulary, shard
        self._common: Any = {name: whole(arguments[name]) for name in COMMON}
        self._reduction, self._check = arguments["reduction"], arguments["check"]
        self._smoothing = options.fraction("label_smoothing", arguments["label_smoothing"])
        self._z_loss = options.finite_non_negative("z_loss", arguments["z_loss"])
        self._weight, rows = whole(arguments["weight"]), shard.first.shape[:-1]
        self._ones = shard.first.new_ones(rows, dtype=torch.float64)
        weighing = {"sample_weight": self._common["sample_weight"], "check": False}
        self._sample_weights = _reduce(self._ones, self._ones > 0, weighing, "none")

        target, ignore_index = arguments["target"], arguments["ignore_index"]
        of_logits, self._probabilities = (*rows[:axis], vocabulary.classes, *rows[axis:]), None
        if target.is_floating_point() and target.shape == of_logits:
            self._probabilities = vocabulary.part_of(target, axis)
            target, ignore_index = torch.zeros_like(self._ones), None
        elif target.shape != rows:
            raise ValueError(
                f"target has shape {tuple(target.shape)}, expected {tuple(rows)} for class ids, "
                f"or {of_logits} for probabilities"
            )
        mask = (self._sample_weights != 0)[..., None]
        self._given = Ids(whole(target)[..., None], vocabulary.classes, ignore_index, mask)
        self._labels = self._given.ids[..., 0]
        self._counts = self._labels != IGNORED
        self._is_spread = self._probabilities is not None or self._smoothing > 0
        self._weighs_labels = self._weight is not None and self._probabilities is None
        self._label_weights = (
            self._weight[self._labels].double() if self._weighs_labels else self._ones
        )

    def reduced(self) -> Tensor:
        vocabulary, ids, common = self._vocabulary, self._given.ids, self._common
        shapes = softmax.shapes_for(ids)
        shapes |= dict.fromkeys(["mass", "spread"] * self._is_spread, tuple(self._labels.shape))
        numbers = softmax.exchanged(vocabulary, shapes, self._of_shard, ids.device, self._check)
        found, of_shards = softmax.merged(vocabulary, numbers, ids)
        losses = _times(self._z_loss * self._ones, found.logsumexp.square())
        if self._is_spread:
            losses = losses + (numbers["spread"] - _times(numbers["mass"], of_shards)).sum(-1)
        if self._probabilities is None:
            at_label = (1 - self._smoothing) * self._label_weights
            losses = losses - _times(at_label, found.log_prob[..., 0])
        if self._weighs_labels and self._divides_by_weights():
            total = _reduce(self._label_weights, self._counts, common, "sum")
            common = common | {"denominator": total}
        return _reduce(losses * self._given.poison, self._counts, common, self._reduction)

    def _divides_by_weights(self) -> bool:
        return bool(self._reduction == "mean" and self._common["denominator"] is None)

    def _check_values(self) -> None:
        """Raise now for any value that the reduction would refuse, while the others can be told."""
        self._given.check()
        _reduce(self._ones, self._counts, self._common, self._reduction)
        if self._weighs_labels and self._divides_by_weights():
            weights = self._label_weights * self._sample_weights
            if (self._counts & (weights < 0)).any():
                raise ValueError(
                    "a negative weight would count in the mean's denominator: "
                    "give denominator, or use reduction='sum'"
                )

    def _of_shard(self) -> softmax.Numbers:
        if self._check:
            self._check_values()
        numbers = softmax.of_shard(self._vocabulary, self._shard, self._given.ids, 1.0)
        if self._is_spread:
            mass, spread = self._spread_over_shard(numbers["logsumexp"])
            numbers |= {"mass": mass, "spread": spread.where(numbers["logsumexp"] != -torch.inf, 0)}
        return numbers

    def _spread_over_shard(self, logsumexp: Tensor) -> tuple[Tensor, Tensor]:
        vocabulary, shard, smoothing = self._vocabulary, self._shard, self._smoothing
        weight = None if self._weight is None else vocabulary.part_of(self._weight, 0)
        share = smoothing * len(vocabulary.own) / vocabulary.classes
        mass = self._ones * share * (1 if weight is None else weight.double().mean())
        spread = torch.zeros_like(mass)
        if share:
            spread = share * shard.mean_surprise(self._labels.clamp(max=0), weight, logsumexp)
        if self._probabilities is not None:
            target = self._probabilities.where(self._counts[..., None], 0)
            weighted = target if weight is None else target * weight
            mass = mass + (1 - smoothing) * weighted.sum(-1, dtype=torch.float64)
            loss = shard.cross_entropy(target, weight, 0.0, self._check)
            spread = spread + (1 - smoothing) * loss
        return mass, spread


def _reduce(losses: Tensor, counts: Tensor, common: Any, reduction: str) -> Tensor:
    """`nll_loss` of one class has all of the rules for weights, masks and denominators."""
    own = {"axis": -1, "ignore_index": IGNORED, "reduction": reduction}
    return evaluate("nll_loss", common, -losses[..., None], torch.where(counts, 0, IGNORED), **own)


def _times(factor: Tensor, term: Tensor) -> Tensor:
    """A factor of 0 leaves out even an infinite term."""
    return factor * term.where((factor != 0) | term.isfinite(), 0)
