# mypy: allow-untyped-calls, allow-untyped-decorators
"""The tensors that stand in for logits, in eager and in compiled code.

PyTorch's Python functions reach one through `__torch_function__`. Anything that passes over that
reaches `__torch_dispatch__`, and is given the values. There is no memory for it to misread.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from cylos.torch import _private
from cylos.torch._fusion.exposure import attach, expose, link_to
from cylos.torch._fusion.hollow import Hollow
from cylos.torch._fusion.logits import Layout, Logits
from cylos.torch._support import Deferred


class StandIn(Deferred):
    """A tensor of logits that are not computed yet."""

    logits: Any = None  # its `Logits`
    compiled_values: tuple[Tensor, Tensor]
    node: Any = None  # the one that it was last given here
    right_as_of: Any = None  # the node of the exposed memory that its own node leads to
    handle: ClassVar[Callable[..., Any]]  # which `dispatch` supplies

    @_private.compiled_only_inline
    def __setattr__(self, name: str, value: Any) -> None:
        """Compiled code cannot change the graph of a stand-in. It sets attributes as it ends."""
        super().__setattr__(name, value)
        if name == "logits":
            attach(self)
        elif name == "compiled_values":
            link_to(self, *value)

    @classmethod
    @_private.compiled_only_inline
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return StandIn.handle(function, args, kwargs or {})
        return _handle_eagerly(function, args, kwargs or {})


@torch.compiler.disable
def _handle_eagerly(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if _private.is_compiler_at_work():  # It is examining an argument.
        with _private.without_subclasses():
            return function(*args, **kwargs)
    return StandIn.handle(function, args, kwargs)


def stand_in_for(logits: Logits) -> Tensor:
    nothing = torch.empty(0, device=logits.form.input.device)
    if torch.compiler.is_dynamo_compiling():
        blank = _blank_in_graph(nothing, *logits.layout, len(logits.form.learned()) > 0)
        stand_in: StandIn = Tensor.as_subclass(blank, StandIn)
    else:
        stand_in = _blank(nothing, *logits.layout)
    stand_in.logits = logits
    return stand_in


class _InGraph(Hollow):
    """What a compiled graph has for a stand-in.

    The compiler follows a stand-in's Python, so the graph has no use for the tensor. But it has a
    few short cuts, as for a loop over rows, that would give the tensor itself to an operator. The
    error for that makes it end the graph instead, and leave that step to eager code.
    """

    @torch.compiler.disable
    def as_subclass(self, cls: Any) -> Any:
        """Compiled code calls this for a stand-in that leaves it, and then sets its `logits`."""
        return _blank(self.nothing, *Layout.of(self))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<logits of shape {tuple(self.shape)}>"  # for the compiler's logs


@torch.compiler.allow_in_graph
def _blank_in_graph(nothing: Tensor, shape: Any, strides: Any, dtype: Any, learns: bool) -> Tensor:
    """A result of compiled code that required grad would be given one, of the logits' size.

    So this does only while the compiler reads the Python, where custom functions go by it.
    """
    blank = _InGraph.of(nothing, shape, strides, dtype)
    return blank.requires_grad_(learns and _private.is_being_read(nothing))


def _blank(nothing: Tensor, shape: Any, strides: Any, dtype: torch.dtype) -> StandIn:
    """Its `__torch_dispatch__` is the instance's own.

    If the class had one, the compiler would not follow the Python of a stand-in that it is given.
    """
    blank: Any = Hollow.of(nothing, shape, strides, dtype)
    blank.__class__, blank.__torch_dispatch__ = StandIn, _dispatch
    return cast(StandIn, blank)


@torch.compiler.disable
def _dispatch(operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
    def values(stand_in: StandIn) -> Tensor:
        with torch.overrides.enable_reentrant_dispatch():  # so that they get their graph
            exposed = expose(stand_in.logits, f"{operator} needs the whole logits")
        stand_in.logits.values.memory.is_bypassed = True
        return exposed.detach()

    return operator(*replaced(args, values), **replaced(kwargs or {}, values))


def stand_ins_in(nested: Any) -> list[StandIn]:
    """Return those among a function's arguments."""
    if isinstance(nested, (dict, list, tuple)):
        items = nested.values() if isinstance(nested, dict) else nested
        return [found for each in items for found in stand_ins_in(each)]
    return [nested] if isinstance(nested, StandIn) else []


def replaced(nested: Any, replace: Callable[[StandIn], Tensor]) -> Any:
    if not stand_ins_in(nested):
        return nested
    if isinstance(nested, StandIn):
        return replace(nested)
    if isinstance(nested, dict):
        return {key: replaced(each, replace) for key, each in nested.items()}
    items = [replaced(each, replace) for each in nested]
    return items if isinstance(nested, list) else tuple(items)
