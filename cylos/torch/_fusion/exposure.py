# mypy: allow-untyped-calls, allow-untyped-decorators
"""Giving out a stand-in's real logits, and keeping its own node in step with theirs."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cylos.torch._fusion import kept
from cylos.torch._fusion.logits import Logits
from cylos.torch._fusion.nodes import OfForm, OfValues, Through, recording
from cylos.torch._fusion.values import Values

if TYPE_CHECKING:
    from cylos.torch._fusion.stand_ins import StandIn


def is_adopted(stand_in: "StandIn") -> bool:
    """Whether it has been given a graph that its form lacks, as a custom function's result is."""
    logits = stand_in.logits
    if not logits.form.learned():
        return stand_in.requires_grad
    # A custom function that works in place leaves its own node on its argument.
    if not logits.values.memory.is_read_without_grad:
        return False
    return torch.compiler.is_dynamo_compiling() or stand_in.grad_fn is not stand_in.node


def values_of(stand_in: "StandIn", cause: str) -> Tensor:
    """Return the real logits. `cause` says why they are needed, for a warning."""
    logits = stand_in.logits
    exposed = expose(logits, cause)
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


def expose(logits: Logits, cause: str) -> Tensor:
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


def _is_outdated(stand_in: "StandIn") -> bool:
    """Whether the values have been written to, and so have a graph that the stand-in lacks."""
    base = stand_in.logits.values.base()
    node = base.exposed().grad_fn
    return node is not base.memory.first_node and node is not stand_in.right_as_of


@torch.compiler.disable
def attach(stand_in: "StandIn") -> None:
    """Give a stand-in the node that its logits call for."""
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


def _keep_few(stand_in: "StandIn") -> None:
    """Compute the logits that have been kept for long, if their copy of the weight is larger.

    Otherwise a list of each batch's small logits would hold as many copies of the weight.
    """
    if stand_in.logits.outcome.is_captured:
        return
    for earlier in kept.outlasting(stand_in, stand_in.logits.outcome):
        form, layout, _, outcome = earlier.logits
        if earlier.numel() < form.weight.numel() and not earlier.requires_grad:
            values = Values.at(expose(earlier.logits, "they were kept").detach())
            vars(earlier)["logits"] = Logits(form.emptied(), layout, values, outcome)


def link(stand_in: "StandIn", exposed: Tensor) -> None:
    """From now on, pass the stand-in's gradient to the values, as they are now."""
    link_to(stand_in, exposed, stand_in.logits.values.base().exposed())


@torch.compiler.disable
def link_to(stand_in: "StandIn", exposed: Tensor, base: Tensor) -> None:
    if exposed.requires_grad:
        with recording():
            OfValues.apply(stand_in, exposed)
        stand_in.node, stand_in.right_as_of = stand_in.grad_fn, base.grad_fn
