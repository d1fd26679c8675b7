# mypy: allow-untyped-calls, allow-untyped-decorators
"""The tensors that stand in for logits, in eager and in compiled code.

PyTorch's Python functions reach one through `__torch_function__`. Anything that passes over that
reaches `__torch_dispatch__`, and is given the values. There is no memory for it to misread.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor

from cylos.torch import _private
from cylos.torch._fusion import kept
from cylos.torch._fusion.forms import Form
from cylos.torch._fusion.hollow import Hollow
from cylos.torch._fusion.nodes import OfForm, OfValues, Through, recording
from cylos.torch._fusion.reports import Outcome
from cylos.torch._fusion.values import Values
from cylos.torch._support import Deferred


class Layout(NamedTuple):
    """That of the real logits."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def blank(self) -> Tensor:
        """PyTorch's functions take it as they would the logits, and compute nothing."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


class Logits(NamedTuple):
    """All that a stand-in knows."""

    form: Form
    layout: Layout
    values: Values
    outcome: Outcome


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
            _attach(self)
        elif name == "compiled_values":
            _link(self, *value)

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
    if torch.compiler.is_compiling():  # The compiler is examining an argument.
        with _private.without_subclasses():
            return function(*args, **kwargs)
    return StandIn.handle(function, args, kwargs)


def stand_in_for(logits: Logits) -> Tensor:
    nothing = torch.empty(0, device=logits.form.input.device)
    if torch.compiler.is_dynamo_compiling():
        blank = _blank_in_graph(nothing, *logits.layout, bool(logits.form.learned()))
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
            exposed = _exposed(stand_in.logits, f"{operator} needs the whole logits")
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


def is_adopted(stand_in: StandIn) -> bool:
    """Whether it has been given a graph that its form lacks, as a custom function's result is."""
    logits = stand_in.logits
    if not logits.form.learned():
        return stand_in.requires_grad
    # A custom function that works in place leaves its own node on its argument.
    if not logits.values.memory.is_read_without_grad:
        return False
    return torch.compiler.is_dynamo_compiling() or stand_in.grad_fn is not stand_in.node


def values_of(stand_in: StandIn, cause: str) -> Tensor:
    """Return the real logits. `cause` ends the sentence "The logits were computed, since..."."""
    logits = stand_in.logits
    exposed = _exposed(logits, cause)
    if torch.compiler.is_dynamo_compiling():
        stand_in.compiled_values = exposed, logits.values.base().exposed()
        return exposed
    if is_adopted(stand_in):
        through: Tensor = Through.apply(stand_in, [exposed])
        return through
    if not torch.is_grad_enabled():
        logits.values.memory.is_read_without_grad = logits.values.memory.is_bypassed = True
    if _is_outdated(stand_in) and torch.is_grad_enabled():
        link(stand_in, exposed)
    elif _is_outdated(stand_in) and (node := stand_in.grad_fn) is not None:
        vars(node)["is_outdated"] = True
    return exposed


def _exposed(logits: Logits, cause: str) -> Tensor:
    base = logits.values.base()
    is_first, device = not base.tensor, logits.form.input.device.type
    with torch.autocast(device, enabled=False):
        if torch.compiler.is_dynamo_compiling():
            with torch.enable_grad():
                exposed = logits.values.exposed()
        else:
            with recording():
                exposed = logits.values.exposed()
            if is_first:
                base.memory.first_node = base.exposed().grad_fn
    if is_first:
        logits.outcome.watch(base.exposed(), cause)
    return exposed


def _is_outdated(stand_in: Any) -> bool:
    """Whether the values have been written to, and so have a graph that the stand-in lacks."""
    base = stand_in.logits.values.base()
    node = base.exposed().grad_fn
    return node is not base.memory.first_node and node is not stand_in.right_as_of


@torch.compiler.disable
def _attach(stand_in: StandIn) -> None:
    form, _, values, outcome = stand_in.logits
    if values.is_exposed():
        with recording():
            link(stand_in, values.exposed())
    elif form.learned():
        with recording():
            OfForm.apply(stand_in, outcome, form.options(), *form.tensors())
        stand_in.node = stand_in.grad_fn
    if not form.learned():
        _keep_few(stand_in)


def _keep_few(stand_in: StandIn) -> None:
    """Compute the logits that have been kept for long, if their copy of the weight is larger.

    Otherwise a list of each batch's small logits would hold as many copies of the weight.
    """
    if stand_in.logits.outcome.is_captured:
        return
    for earlier in kept.outlasting(stand_in, stand_in.logits.outcome):
        form, layout, _, outcome = earlier.logits
        if earlier.numel() < form.weight.numel() and not earlier.requires_grad:
            values = Values.at(_exposed(earlier.logits, "they were kept").detach())
            vars(earlier)["logits"] = Logits(form.emptied(), layout, values, outcome)


def link(stand_in: Any, exposed: Tensor) -> None:
    """From now on, pass the stand-in's gradient to the values, as they are now."""
    _link(stand_in, exposed, stand_in.logits.values.base().exposed())


@torch.compiler.disable
def _link(stand_in: StandIn, exposed: Tensor, base: Tensor) -> None:
    if exposed.requires_grad:
        with recording():
            OfValues.apply(stand_in, exposed)
        stand_in.node, stand_in.right_as_of = stand_in.grad_fn, base.grad_fn
