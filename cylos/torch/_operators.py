# mypy: allow-untyped-calls
"""Each loss's three methods as `torch.library` operators, which tracing sees as opaque.

An operator takes `batch_dims` and then the loss's arguments. Every tensor starts with that many
batch axes, which is how `vmap` stays one kernel call.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKeySet

import cylos
from cylos.torch._catalogue import CATALOGUE, Entry, Sample
from cylos.torch._memory import adopt, allocate, array_of, on_current_stream

Results = tuple[Tensor, ...]

_LIBRARY = torch.library.Library("cylos", "FRAGMENT")
# Unsafe, since checks wait for the device, and scratch memory is CuPy's.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
_META = torch.device("meta")


class Operator:
    """One method of one loss. Gradient methods take `grad_output` last."""

    def __init__(self, entry: Entry, method: str) -> None:
        self._entry, self._method = entry, method
        self._has_value, self._has_grad = method != "grad", method != "__call__"
        self._types = entry.types | ({"grad_output": "Tensor"} if method == "grad" else {})
        parameters = ", ".join(f"{type} {name}" for name, type in self._types.items())
        results = ["Tensor"] * (self._has_value + self._has_grad * len(entry.differentiable))
        name = f"{entry.name}_{method}".removesuffix("___call__")
        _LIBRARY.define(
            f"{name}(int batch_dims, {parameters}) -> ({', '.join(results)})", tags=_TAGS
        )
        self.op = getattr(torch.ops.cylos, name).default
        kernel = torch.compiler.disable(lambda *arguments: unpacked(self._run(*arguments)))
        for backend in "CPU", "CUDA":
            _LIBRARY.impl(self.op, kernel, backend)
        torch.library.register_fake(self.op, self._fake, lib=_LIBRARY)
        torch.library.register_vmap(self.op, self._vmap, lib=_LIBRARY)

    def __call__(self, *arguments: Any) -> Results:
        return _packed(self.op(*arguments))

    def register_autograd(self, kernel: Callable[..., Any]) -> None:
        """The kernel takes the dispatch keys, and then the operator's arguments."""
        _LIBRARY.impl(self.op, torch.compiler.disable(kernel), "Autograd", with_keyset=True)

    def below_autograd(self, keys: DispatchKeySet, *arguments: Any) -> Results:
        with torch._C._AutoDispatchBelowAutograd():
            return _packed(self.op.redispatch(keys & torch._C._after_autograd_keyset, *arguments))

    def _fake(self, batch_dims: int, *arguments: Any) -> Tensor | Results:
        named = dict(zip(self._types, arguments, strict=True))
        return unpacked(self._blanks(batch_dims, named, named["input"].device))

    def _vmap(self, info: Any, in_dims: Sequence[int | None], *arguments: Any) -> tuple[Any, int]:
        return self.op(*_with_batch_axis(info.batch_size, in_dims, *arguments)), 0

    def _blanks(self, batch_dims: int, named: dict[str, Any], device: torch.device) -> Results:
        """Lay out the results. Real calls start here too, so traced strides are the real ones."""
        value = [_blank_value(self._entry, batch_dims, named, device)] if self._has_value else []
        sources = [named[name] for name in self._entry.differentiable if self._has_grad]
        return (*value, *(_blank_grad(s, batch_dims, named["input"], device) for s in sources))

    def _run(self, batch_dims: int, *arguments: Any) -> Results:
        named = dict(zip(self._types, arguments, strict=True))
        layouts, device = self._blanks(batch_dims, named, _META), named["input"].device
        if not (batch_dims and self._entry.sample is Sample.FEATURES):
            with on_current_stream(device):
                return self._compute(layouts, device, batch_dims, named)
        results = tuple(allocate(layout, device) for layout in layouts)
        for i in range(len(named["input"])):  # cylos.vmap does not take a linear layer
            example = [a[i] if isinstance(a, Tensor) else a for a in arguments]
            for result, part in zip(results, self._run(batch_dims - 1, *example), strict=True):
                result[i] = part
        return results

    def _compute(
        self, layouts: Results, device: torch.device, batch_dims: int, named: dict[str, Any]
    ) -> Results:
        arrays = {name: array_of(name, a) for name, a in named.items() if isinstance(a, Tensor)}
        method = getattr(_over_batch(self._entry, tuple(arrays), batch_dims), self._method)
        outs = []
        if "out" in self._entry.defaults and (self._has_grad or named["reduction"] == "none"):
            layouts, outs = layouts[:-1], [allocate(layouts[-1], device)]
            arrays["out"] = array_of("out", outs[0])
        returned = _flattened(method(**named | arrays))
        others = [
            allocate(layout, device) if array is None else adopt(layout, device, array)
            for layout, array in zip(layouts, returned, strict=False)  # all but `out`
        ]
        return (*others, *outs)


def _flattened(returned: Any) -> list[Any]:
    if not isinstance(returned, tuple):
        return [returned]
    return [array for part in returned for array in _flattened(part)]


def _packed(results: Tensor | Sequence[Tensor]) -> Results:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def unpacked(results: Results) -> Tensor | Results:
    return results[0] if len(results) == 1 else results


def _blank_value(
    entry: Entry, batch_dims: int, named: dict[str, Any], device: torch.device
) -> Tensor:
    input: Tensor = named["input"]
    batch, shape = input.shape[:batch_dims], list(input.shape[batch_dims:])
    if named["reduction"] != "none":
        return input.new_empty(batch, dtype=torch.float64, device=device)
    dtype = torch.promote_types(input.dtype, torch.float32)
    if entry.sample is Sample.ELEMENT:
        return torch.empty_like(input, dtype=dtype, device=device)
    if shape:  # an axis out of range is for the loss to report
        del shape[named.get("axis", -1) % len(shape)]
    return input.new_empty((*batch, *shape), dtype=dtype, device=device)


def _blank_grad(
    source: Tensor | None, batch_dims: int, input: Tensor, device: torch.device
) -> Tensor:
    if source is None:  # an absent bias, for which the schema still has a result
        return input.new_empty((*input.shape[:batch_dims], 0), device=device)
    return torch.empty_like(source, device=device)


@cache
def _over_batch(entry: Entry, tensors: tuple[str, ...], batch_dims: int) -> Any:
    loss = entry.loss
    for _ in range(batch_dims):
        loss = cylos.vmap(loss, dict.fromkeys(tensors, 0))
    return loss


def _with_batch_axis(size: int, in_dims: Sequence[int | None], *arguments: Any) -> list[Any]:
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
