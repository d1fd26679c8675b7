# mypy: allow-untyped-calls
"""A rank's own classes: its part of the logits, or of the head that gives them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.functional import pad

from cylos.torch._catalogue import Arguments
from cylos.torch._routing import evaluate
from cylos.torch._sums import summed_log_probs

IGNORED = -1  # the id that the kernels are given for one that does not count


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def replicated(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    """Every rank has the same values."""
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)


class Vocabulary(NamedTuple):
    """The classes, which one axis of the mesh deals out as `torch.chunk` would."""

    classes: int
    mesh: DeviceMesh
    mesh_axis: int

    @staticmethod
    def of(tensor: Tensor, axis: int) -> "Vocabulary | None":
        """Return None unless the tensor is sharded along that axis, and otherwise replicated."""
        if not isinstance(tensor, DTensor):
            return None
        split = [(i, each) for i, each in enumerate(tensor.placements) if not each.is_replicate()]
        if len(split) != 1 or split[0][1] not in (Shard(axis), Shard(axis - tensor.ndim)):
            return None
        return Vocabulary(tensor.shape[axis], tensor.device_mesh, split[0][0])

    @property
    def ranks(self) -> int:
        return self.mesh.size(self.mesh_axis)

    @property
    def most(self) -> int:
        """How many classes a rank has, but for the last ones, which may have fewer or none."""
        return -(-self.classes // self.ranks)

    @property
    def own(self) -> range:
        start = self.mesh.get_local_rank(self.mesh_axis) * self.most
        return range(start, min(start + self.most, self.classes))

    def placed(self, placement: Any) -> list[Any]:
        return [placement if i == self.mesh_axis else Replicate() for i in range(self.mesh.ndim)]

    def part_of(self, tensor: Tensor, axis: int, padding: float = 0) -> Tensor:
        """Return this rank's classes, on the last axis. If it has none, it gets one of `padding`.

        So it still takes part in the backward pass, where the other ranks will wait for it.
        """
        tensor = tensor if isinstance(tensor, DTensor) else replicated(tensor, self.mesh)
        part = tensor.redistribute(placements=self.placed(Shard(axis))).to_local().movedim(axis, -1)
        return part if self.own else pad(part, (0, 1), value=padding)

    def shared(self, tensor: DTensor) -> Tensor:
        """Return all of it. Each rank finds a part of its gradient, and those are summed."""
        everywhere = tensor.redistribute(placements=self.placed(Replicate()))
        return everywhere.to_local(grad_placements=self.placed(Partial()))

    def exchanged(self, numbers: Tensor) -> Tensor:
        """Return each rank's numbers as a column. All go on alike, so no gradient has to travel."""
        columns = DTensor.from_local(
            numbers[:, None], self.mesh, self.placed(Shard(1)), run_check=False
        )
        return columns.full_tensor()


class OfLogits:
    """Each method gives what its name says of this rank's classes alone."""

    def __init__(self, vocabulary: Vocabulary, arguments: Arguments, axis: int) -> None:
        self.first = vocabulary.part_of(arguments["input"], axis, -torch.inf)
        self._options = {"axis": -1, "softcap": arguments["softcap"]}
        self._tensors: tuple[Tensor, ...] = (self.first,)
        self._prefix = ""

    def _call(self, name: str, common: Any, target: Tensor, **options: Any) -> Any:
        options |= self._options
        return evaluate(self._prefix + name, common, *self._tensors, target, **options)

    def _statistics(self, ids: Tensor, temperature: float) -> Any:
        """The ids have been checked."""
        options = {"temperature": temperature, "ignore_index": IGNORED}
        return self._call("token_statistics", {"check": False}, ids, **options)

    def statistics(self, ids: Tensor, temperature: float) -> tuple[Any, Tensor]:
        """Return the token statistics, with a float64 logsumexp, and each row's largest logit.

        A logsumexp in float32 would lose what logits with a large offset still tell apart. It is
        the largest logit less its log-probability, and those two are exact.
        """
        top, best = self.first.detach().max(-1)
        best = best.where((ids != IGNORED).any(-1), IGNORED)
        found = self._statistics(torch.cat([ids, best[..., None]], -1), temperature)
        logsumexp = found.logsumexp.double()
        if self._options["softcap"] is None:  # Capped logits are themselves rounded.
            exact = top.double() / temperature - found.log_prob[..., -1]
            correction = (exact - logsumexp).detach().nan_to_num(0, 0, 0)
            logsumexp = logsumexp + correction.where(best != IGNORED, 0)
        return found._replace(log_prob=found.log_prob[..., :-1], logsumexp=logsumexp), self._capped(
            top
        )

    def _capped(self, top: Tensor) -> Tensor:
        """A cap keeps the logits' order, except that it makes equals of those far beyond it."""
        if (softcap := self._options["softcap"]) is None:
            return top
        top = top.to(torch.promote_types(top.dtype, torch.float32))
        capped = torch.tanh(top * self._options.get("logit_scale", 1) / softcap)
        return capped.where(top != -torch.inf, top)

    def cross_entropy(
        self, target: Tensor, weight: Tensor | None, smoothing: float, check: bool
    ) -> Any:
        common = {"check": check, "dtype": torch.float64}
        options = {"weight": weight, "label_smoothing": smoothing, "ignore_index": IGNORED}
        return self._call("cross_entropy", common, target, reduction="none", **options)

    def mean_surprise(self, ids: Tensor, weight: Tensor | None, logsumexp: Tensor) -> Tensor:
        """Return the mean of -weight * log_prob, which is a loss of nothing but smoothing."""
        mean: Tensor = self.cross_entropy(ids, weight, 1.0, check=False)
        return mean


class OfHead(OfLogits):
    def __init__(self, vocabulary: Vocabulary, arguments: Arguments) -> None:
        self.first, bias = vocabulary.shared(arguments["input"]), arguments["linear_bias"]
        self._weight = vocabulary.part_of(arguments["linear_weight"], 0).T
        if bias is not None:
            bias = vocabulary.part_of(bias, 0, -torch.inf)
        elif not vocabulary.own:
            bias = self._weight.new_full((1,), -torch.inf)
        self._options = {name: arguments[name] for name in ("softcap", "logit_scale", "max_memory")}
        self._options["linear_bias"] = self._bias = bias
        self._tensors, self._prefix = (self.first, self._weight), "linear_"

    def statistics(self, ids: Tensor, temperature: float) -> tuple[Any, Tensor]:
        """The logits are rounded by their product no less than the logsumexp is."""
        found = self._statistics(ids, temperature)
        with torch.no_grad():
            rows = self._weight[found.argmax].to(found.logsumexp.dtype)
            top = (self.first * rows).sum(-1)
            top = top if self._bias is None else top + self._bias[found.argmax]
        return found._replace(logsumexp=found.logsumexp.double()), self._capped(top)

    def mean_surprise(self, ids: Tensor, weight: Tensor | None, logsumexp: Tensor) -> Tensor:
        if weight is not None:
            return super().mean_surprise(ids, weight, logsumexp)
        # In a product, the zero gradient of an ignored row would not cancel a NaN.
        input = self.first.where((ids != IGNORED)[..., None], 0)
        wide = logsumexp.to(torch.promote_types(input.dtype, torch.float32))
        total = summed_log_probs(input, self._weight, wide, **self._options)
        return -total / len(self._weight)
