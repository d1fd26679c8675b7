"""Telling the user of a training step whose loss was not fused.

That is known only in the backward pass. Until then the logits may be read for something else first,
or never lead to a gradient at all.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from cylos.torch import _private


class Settings:
    """What one call of `fuse_head` has asked for, and what it has said so far."""

    def __init__(
        self, z_loss: float, label_smoothing: float, max_memory: int | None, check: bool
    ) -> None:
        self.z_loss, self.label_smoothing = z_loss, label_smoothing
        self.max_memory, self.check = max_memory, check
        self.has_warned = self.has_run = False
        self.hook: RemovableHandle | None = None  # of `watch_model`

    def watch_model(self, model: Any, args: Any, output: Any) -> None:
        """A model may use its head's weight and never call it, or have been given a new head."""
        if not self.has_run and isinstance(output, Mapping):
            for name in "loss", "logits":
                if isinstance(output.get(name), Tensor):
                    cause = "the model never called the fused head"
                    Outcome(self).watch_unfused(output[name], cause)
        if not getattr(model, "_is_replica", False):  # DataParallel's would clear each other's.
            self.has_run = False

    def changes_loss(self) -> bool:
        return bool(self.z_loss or self.label_smoothing)

    def refusal(self, cause: str) -> str:
        return (
            f"the loss was not a fused cross-entropy, since {cause}, and fuse_head's "
            f"{'z_loss' if self.z_loss else 'label_smoothing'} needs one: leave that out, or take "
            "cross_entropy of the logits before they are put to any other use"
        )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(cause: str) -> None:
    """The compiler runs this as it traces, since compiled code cannot warn."""
    warnings.warn(
        f"fuse_head could not fuse the loss, since {cause}. "
        "The result is right, but takes the time and memory of the whole logits.",
        stacklevel=1,  # The backward pass has no caller that would be of help.
    )


class Outcome:
    """What has become of one call of the head, which all of its stand-ins share."""

    is_captured = False  # in a CUDA graph

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.is_frozen = False  # Gradients were on, but none of the head's tensors needed one.
        self.is_fused = self.has_options = False  # of a result that requires grad

    def report(self, cause: str) -> None:
        """Take note of a gradient that does not come from a fused cross-entropy."""
        if self.settings.changes_loss() and not self.has_options:
            raise RuntimeError(self.settings.refusal(cause))
        if not (self.is_fused or self.settings.has_warned):
            self.settings.has_warned = True
            _warn(cause)

    def watch(self, tensor: Tensor, cause: str) -> None:
        """Report if a gradient reaches the tensor."""
        if not tensor.requires_grad or self.has_options:
            return

        def hook(grad: Any) -> None:
            if grad is not None:
                self.report(cause)

        if not torch.compiler.is_dynamo_compiling():
            # A write to a view would drop the view's own hooks.
            _private.base_of(tensor).register_hook(hook)  # type: ignore[no-untyped-call]
        elif self.settings.changes_loss():  # Only eager code can wait for the backward pass.
            _private.break_graph(self.settings.refusal(cause))
        elif not self.is_fused:
            _warn(cause)

    def watch_unfused(self, logits: Any, cause: str) -> None:
        """Report of logits that never had a stand-in. A transform hides who needs a gradient."""
        if isinstance(logits, Tensor) and not _private.is_transformed():
            self.watch(logits, cause)
        elif self.settings.changes_loss() and torch.is_grad_enabled():
            raise RuntimeError(self.settings.refusal(cause))
