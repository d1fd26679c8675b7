"""Each loss's three methods as `torch.library` operators, which tracing sees as opaque.

An operator takes `batch_dims` and then the loss's arguments. Every tensor starts with that many
batch axes, which is how `vmap` stays one kernel call.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

import cylos
from cylos.torch._catalogue import CATALOGUE, Entry, Sample
from cylos.torch._memory import array_of, as_out, fill, on_current_stream

Results = tuple[Tensor, ...]


class Operator:
    """One method of one loss. Gradient methods take `grad_output` last."""

    def __init__(self, entry: Entry, method: str) -> None:
        self._entry, self._method = entry, method
        self._has_value, self._has_grad = method != "grad", method != "__call__"
        self._types = entry.types | ({"grad_output": "Tensor"} if method == "grad" else {})
        parameters = ", ".join(f"{type} {name}" for name, type in self._types.items())
        results = ["Tensor"] * (self._has_value + self._has_grad * len(entry.differentiable))
        self.op = torch.library.custom_op(
            f"cylos::{entry.name}_{method}".removesuffix("___call__"),
            lambda *arguments: _unpacked(self._run(*arguments)),
            mutates_args=(),
            device_types=("cpu", "cuda"),
            schema=f"(int batch_dims, {parameters}) -> ({', '.join(results)})",
            tags=[torch.Tag.cudagraph_unsafe],  # checks wait, and scratch memory is CuPy's
        )
        self.op.register_fake(lambda *arguments: _unpacked(self._blanks(*arguments)))

    def __call__(self, *arguments: Any) -> Results:
        results = self.op(*arguments)
        return (results,) if isinstance(results, Tensor) else tuple(results)

    def _blanks(self, batch_dims: int, *arguments: Any) -> Results:
        """Allocate the results. Real calls start here too, so traced strides are the real ones."""
        named = dict(zip(self._types, arguments, strict=True))
        value = [_blank_value(self._entry, batch_dims, named)] if self._has_value else []
        sources = [named[name] for name in self._entry.differentiable if self._has_grad]
        return (*value, *(_blank_grad(source, batch_dims, named["input"]) for source in sources))

    def _run(self, batch_dims: int, *arguments: Any) -> Results:
        results = self._blanks(batch_dims, *arguments)
        if batch_dims and self._entry.sample is Sample.FEATURES:  # which cylos.vmap does not take
            for i in range(len(arguments[0])):
                example = [a[i] if isinstance(a, Tensor) else a for a in arguments]
                for result, part in zip(results, self._run(batch_dims - 1, *example), strict=True):
                    result[i] = part
        else:
            with on_current_stream(results[0].device):
                self._compute(results, batch_dims, dict(zip(self._types, arguments, strict=True)))
        return results

    def _compute(self, results: Results, batch_dims: int, named: dict[str, Any]) -> None:
        arrays = {name: array_of(name, a) for name, a in named.items() if isinstance(a, Tensor)}
        method = getattr(_over_batch(self._entry, tuple(arrays), batch_dims), self._method)
        if "out" in self._entry.defaults and (self._has_grad or named["reduction"] == "none"):
            arrays["out"], results = as_out(results[-1]), results[:-1]
        returned = _flattened(method(**named | arrays))
        for blank, array in zip(results, returned, strict=False):  # all but `out`
            if array is not None:
                fill(blank, array)


def _flattened(returned: Any) -> list[Any]:
    if not isinstance(returned, tuple):
        return [returned]
    return [array for part in returned for array in _flattened(part)]


def _unpacked(results: Results) -> Tensor | Results:
    return results[0] if len(results) == 1 else results


def _blank_value(entry: Entry, batch_dims: int, named: dict[str, Any]) -> Tensor:
    input: Tensor = named["input"]
    batch, shape = input.shape[:batch_dims], list(input.shape[batch_dims:])
    if named["reduction"] != "none":
        return input.new_empty(batch, dtype=torch.float64)
    dtype = torch.promote_types(input.dtype, torch.float32)
    if entry.sample is Sample.ELEMENT:
        return torch.empty_like(input, dtype=dtype)
    if shape:  # an axis out of range is for the loss to report
        del shape[named.get("axis", -1) % len(shape)]
    return input.new_empty((*batch, *shape), dtype=dtype)


def _blank_grad(source: Tensor | None, batch_dims: int, input: Tensor) -> Tensor:
    if source is None:  # an absent bias, for which the schema still has a result
        return input.new_empty((*input.shape[:batch_dims], 0))
    return torch.empty_like(source)


@cache
def _over_batch(entry: Entry, tensors: tuple[str, ...], batch_dims: int) -> Any:
    loss = entry.loss
    for _ in range(batch_dims):
        loss = cylos.vmap(loss, dict.fromkeys(tensors, 0))
    return loss


def with_batch_axis(size: int, in_dims: Sequence[int | None], *arguments: Any) -> list[Any]:
    """Return an operator's arguments with one more batch axis. Shared tensors are not copied."""
    batch_dims, input, *_ = arguments

    def batched(argument: Any, dim: int | None) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if dim is not None:
            return argument.movedim(dim, 0)
        if argument.ndim == 0:  # it may be on the host, which only a scalar can
            argument = argument.to(input.device)
        return argument.expand(size, *argument.shape)

    return [batch_dims + 1, *map(batched, arguments[1:], in_dims[1:])]


def _for_each_loss(method: str) -> dict[str, Operator]:
    return {name: Operator(entry, method) for name, entry in CATALOGUE.items()}


VALUE, GRAD, VALUE_AND_GRAD = map(_for_each_loss, ["__call__", "grad", "value_and_grad"])
