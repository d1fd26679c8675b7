"""Finding a model's head, and fusing or restoring its layers."""

from typing import Any

from torch import nn

from cylos._core.declarations import options
from cylos.torch._arguments import FLOATS
from cylos.torch._fusion.layers import FusedLinear, fuse, restore
from cylos.torch._fusion.reports import Settings
from cylos.torch._support import is_distributed, is_plain


class FusedHead:
    """The handle that `fuse_head` returns."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        self._layers = layers

    def remove(self) -> None:
        """Make the head return plain logits again."""
        for layer in self._layers:
            restore(layer)
        self._layers = []


def fuse_head(
    model: nn.Module,
    *,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    max_memory: int | None = None,
    check: bool = True,
) -> "FusedHead":
    """Fuse a model's last linear layer with its loss, so that the logits are never whole.

    The head then returns a tensor of logits that are not computed yet. It follows casts, reshapes,
    slices, a bias, scales and a tanh cap, and `cross_entropy` of it is `linear_cross_entropy`. Any
    other use computes the real logits. If a training step needs those for its loss, that warns
    once, or raises if `z_loss` or `label_smoothing` would be lost.

    Parameters
    ----------
    model : Module
        A `torch.nn.Linear`, or a model with ``get_output_embeddings()``. A later call for the same
        head replaces this one.
    z_loss, label_smoothing : float
        As for `cross_entropy`. They apply to each cross-entropy of the head's logits.
    max_memory, check
        As for `linear_cross_entropy`.

    Returns
    -------
    FusedHead
        Its ``remove()`` undoes this call.

    Examples
    --------
    >>> head = torch.nn.Linear(4, 100)
    >>> handle = cylos.torch.fuse_head(head, z_loss=1e-4)
    >>> torch.nn.functional.cross_entropy(head(torch.ones(2, 4)), torch.tensor([7, 9])).backward()
    >>> handle.remove()
    """
    settings = Settings(
        options.finite_non_negative("z_loss", z_loss),
        options.fraction("label_smoothing", label_smoothing),
        options.optional(options.byte_count)("max_memory", max_memory),
        options.flag("check", check),
    )
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    is_model = hasattr(model, "get_output_embeddings")
    layers = _layers_of(model.get_output_embeddings() if is_model else model)  # type: ignore[operator]
    for layer in layers:
        restore(layer)
    for layer in layers:
        fuse(layer, settings)
    if is_model:
        settings.hook = model.register_forward_hook(settings.watch_model)
    return FusedHead(layers)


def _layers_of(head: Any) -> list[nn.Linear]:
    """Return the linear layers that give logits. PEFT wraps a head, and adds its adapters'."""
    modules: Any = head.modules() if isinstance(head, nn.Module) else []
    layers = [module for module in modules if _can_be_fused(module)]
    weight = getattr(head, "weight", None)
    base = [layer for layer in layers if layer is head or layer.weight is weight]
    if not base:
        kind = "None" if head is None else f"a {type(head).__module__}.{type(head).__name__}"
        raise TypeError(
            f"the head is {kind}, which cannot be fused: expected a torch.nn.Linear that is not "
            "quantised and has no forward of its own, or a model whose get_output_embeddings() "
            "is one, with or without LoRA"
        )
    return [layer for layer in layers if layer.out_features == base[0].out_features]


def _can_be_fused(module: nn.Module) -> bool:
    return (
        isinstance(module, nn.Linear)
        and type(module).forward in (nn.Linear.forward, FusedLinear.forward)
        and (is_plain(module.weight) or is_distributed(module.weight))
        and module.weight.dtype in FLOATS
    )
