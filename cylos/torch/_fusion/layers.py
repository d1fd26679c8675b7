# mypy: allow-untyped-calls
"""A linear layer that returns a stand-in for its logits.

A layer is fused by a change of its class, as by PyTorch's own parametrizations. A `forward` of the
instance would stay bound to it in `DataParallel`'s replicas.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cylos.torch import _private
from cylos.torch._fusion import dispatch  # noqa: F401  It gives the stand-ins their behaviour.
from cylos.torch._fusion.forms import Form
from cylos.torch._fusion.logits import Layout, Logits
from cylos.torch._fusion.reports import Outcome, Settings
from cylos.torch._fusion.stand_ins import StandIn, stand_in_for
from cylos.torch._fusion.values import Operation, Recipe, Values
from cylos.torch._memory import allocate
from cylos.torch._support import is_plain, is_wrapper, obstacle_in


class FusedLinear(nn.Linear):
    """The class that `fuse_head` gives a head's layers. Pickles of a fused model name it."""

    Settings = Settings
    fusion: Any = None  # its `Settings`, until it is restored

    def forward(self, input: Tensor) -> Tensor:
        if self.fusion is None:
            return super().forward(input)
        if not _private.is_exporting():  # which warns of any side effect
            self.fusion.has_run = True
        return _logits_of(input, self.weight, self.bias, Outcome(self.fusion))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A class that `_fused_class` has made has no name that pickle could find it by."""
        return FusedLinear.blank, (_UNFUSED.get(type(self), type(self)),), self.__getstate__()

    @staticmethod
    def blank(kind: type) -> Any:
        return object.__new__(_fused_class(kind))


_UNFUSED: dict[type, type] = {FusedLinear: nn.Linear}


@cache
def _fused_class(kind: type) -> type:
    _private.announce_cross_entropy_modules(StandIn, functional.cross_entropy)
    if issubclass(kind, FusedLinear):
        return kind
    if kind is nn.Linear:
        return FusedLinear
    fused = type(kind.__name__, (kind, FusedLinear), {})
    _UNFUSED[fused] = kind
    return fused


def fuse(layer: Any, settings: Settings) -> None:
    _set_class(layer, _fused_class(layer.__class__))
    layer.fusion = settings


def restore(layer: Any) -> None:
    """A class that has since been derived from the fused one, such as FSDP2's, has to stay."""
    if isinstance(layer, FusedLinear) and (settings := vars(layer).pop("fusion", None)):
        _set_class(layer, _UNFUSED.get(type(layer), type(layer)))
        if settings.hook is not None:
            settings.hook.remove()


def _set_class(layer: nn.Module, kind: type[nn.Module]) -> None:
    """Accelerate's hooks keep the layer's bound `forward`, which has to follow."""
    before, layer.__class__ = type(layer).forward.__get__(layer), kind
    for name, value in vars(layer).items():
        if type(value) is type(before) and value == before:
            vars(layer)[name] = kind.forward.__get__(layer)


def _logits_of(input: Tensor, weight: Tensor, bias: Tensor | None, outcome: Outcome) -> Tensor:
    obstacle = _obstacle_among([tensor for tensor in (input, weight, bias) if tensor is not None])
    if obstacle is None:
        return _deferred(input, weight, bias, outcome)
    logits = functional.linear(input, weight, bias)
    outcome.watch_unfused(logits, obstacle)
    return logits


@_private.eager_on_2_10
def _deferred(input: Tensor, weight: Tensor, bias: Tensor | None, outcome: Outcome) -> Tensor:
    learns = torch.is_grad_enabled() and len(Form(input, weight, bias).learned()) > 0
    outcome.is_frozen = torch.is_grad_enabled() and not learns
    if not learns and input.ndim > 2 and input.shape[-2] == 1:
        return _of_decoding_step(input, weight, bias, outcome)
    # The logits may be read long after the weight has been updated, or freed by FSDP, and not all
    # who write to a tensor let PyTorch know. Under autocast these copies are the usual casts.
    input, weight, bias = _copied(input), _copied(weight), None if bias is None else _copied(bias)
    if not _is_usual(input, weight, bias):
        return functional.linear(input, weight, bias)
    if input.is_cuda and not torch.compiler.is_compiling():
        outcome.is_captured = torch.cuda.is_current_stream_capturing()
    blank = torch.empty((*input.shape[:-1], weight.shape[0]), dtype=input.dtype, device="meta")
    values = Values.of(Recipe(Operation(functional.linear, (weight, bias), {}), input))
    return stand_in_for(Logits(Form(input, weight, bias), Layout.of(blank), values, outcome))


def _of_decoding_step(
    input: Tensor, weight: Tensor, bias: Tensor | None, outcome: Outcome
) -> Tensor:
    """The logits of one token take less time than a copy of the weight, so they are computed now.

    This may also be the evaluation of very short sequences, whose loss needs the head's options.
    """
    logits = functional.linear(input, weight, bias)
    if not outcome.settings.changes_loss():
        return logits
    form, values = Form(input, weight, bias).emptied(), Values.at(logits)
    return stand_in_for(Logits(form, Layout.of(logits), values, outcome))


def _obstacle_among(tensors: list[Tensor]) -> str | None:
    if _private.is_transformed():
        return "the model is being exported, traced or transformed"
    if not _private.HAS_STAND_INS:
        return f"cylos has no stand-ins for logits on PyTorch {torch.__version__}"
    for tensor in tensors:
        if not is_plain(tensor):
            return f"the head was given a {type(tensor).__name__}"
        found = obstacle_in("a tensor of the head", tensor, tensors[0], must_be_float=True)
        if found or tensor.is_meta:
            return found or "the head is on the meta device"
    return None


def _copied(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    is_cast = torch.is_autocast_enabled(device) and tensor.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if is_cast else tensor.dtype
    if torch.compiler.is_dynamo_compiling() or is_wrapper(tensor):
        return tensor.to(dtype, copy=True)
    # This memory has huge pages, without which a copy on the CPU takes several times as long.
    return allocate(torch.empty_like(tensor, dtype=dtype, device="meta"), tensor.device).copy_(
        tensor
    )


def _is_usual(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """PyTorch's own function has the messages for tensors that do not fit each other."""
    return (
        weight.ndim == 2
        and weight.shape[0] > 0
        and input.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and all(
            t is None or (t.dtype, t.device) == (input.dtype, input.device) for t in (weight, bias)
        )
    )


FusedLinear.__module__ = FusedLinear.blank.__module__ = Settings.__module__ = "cylos.torch"
Settings.__qualname__ = "FusedLinear.Settings"
