"""Losses with the signatures that Hugging Face's Transformers calls them by."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cylos.torch import _functional
from cylos.torch._arguments import converted
from cylos.torch._functional import resolved_reduction
from cylos.torch._memory import moved

cross_entropy: Callable[..., Tensor] = vars(_functional)["cross_entropy"]


def causal_lm_loss(
    logits: Tensor | Mapping[str, Any],
    labels: Tensor | None,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | float | None = None,
    ignore_index: int | None = -100,
    shift_labels: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    sample_weight: Tensor | None = None,
    denominator: Tensor | float | None = None,
    check: bool = True,
    reduce_axes: int | tuple[int, ...] | None = None,
    dtype: torch.dtype | None = None,
    **ignored: Any,
) -> Tensor:
    """Next-token cross-entropy, as a model's ``loss_function`` or Trainer's ``compute_loss_func``.

    The logits are neither copied nor widened, and the loss is float32 unless they are float64.
    Unreduced, it has one value for each row of logits, which is 0 where there is no next label.
    The logits may be a `DTensor` that is sharded by class.

    Parameters
    ----------
    logits : Tensor or mapping
        Of shape (..., tokens, classes), or a model's output that holds them as ``"logits"``.
    labels : Tensor
        Of shape (..., tokens). Each position predicts the next label.
    vocab_size : int, optional
        If given, it must be the number of classes.
    num_items_in_batch : Tensor or number, optional
        Transformers' name for `denominator`: it divides the summed loss, in place of the number
        of labels that count, or of their summed weights.
    ignore_index : int or None
        Labels with this value do not count. None means -100, since the last row needs one.
    shift_labels : Tensor, optional
        Labels that are already shifted. They take the place of `labels`.
    sample_weight : Tensor, optional
        Weighs the loss of predicting each of `labels`, and so is shifted with them. Beside
        `shift_labels` it weighs those. Its shape is a leading part of theirs.
    axis : int, optional
        If given, it must be the last.
    weight, size_average, reduce, reduction, label_smoothing, z_loss, softcap
        As for `cross_entropy`. Set them with `functools.partial`.
    denominator, check, reduce_axes, dtype
        The same.
    **ignored
        A model passes on all of its own keywords.
    """
    logits = _logits_in(logits)
    if vocab_size is not None and logits.shape[-1] != vocab_size:
        raise ValueError(
            f"logits has {logits.shape[-1]} classes, expected vocab_size, {vocab_size}"
        )
    if axis not in (None, -1, logits.ndim - 1):
        raise ValueError(f"axis is {axis}, expected the last: pass logits.movedim({axis}, -1)")
    reduction = resolved_reduction(size_average, reduce, reduction)
    if num_items_in_batch is not None:
        if denominator is not None or reduction != "mean":
            other = "denominator" if denominator is not None else f"reduction={reduction!r}"
            raise TypeError(
                "num_items_in_batch, which Trainer passes, divides the summed loss, and so "
                f"conflicts with {other}: leave one out, in a function of your own under Trainer"
            )
        denominator = num_items_in_batch
        if isinstance(denominator, Tensor):  # DataParallel gives it an axis of length 1
            device = denominator.device if denominator.is_cpu else logits.device
            denominator = denominator.to(device).reshape(())

    ignore_index = converted("ignore_index", "int", -100 if ignore_index is None else ignore_index)
    labels, sample_weight = _of_each_row(logits, labels, shift_labels, sample_weight, ignore_index)
    dtype = torch.promote_types(logits.dtype, torch.float32) if dtype is None else dtype
    return cross_entropy(
        logits,
        labels,
        axis=-1,
        ignore_index=ignore_index,
        reduction=reduction,
        denominator=denominator,
        check=check,
        dtype=dtype,
        weight=weight,
        sample_weight=sample_weight,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        reduce_axes=reduce_axes,
    )


def _logits_in(output: Any) -> Tensor:
    """Trainer gives its `compute_loss_func` the model's whole output."""
    if isinstance(output, Mapping) and "logits" in output:
        if isinstance(output.get("aux_loss"), Tensor):
            raise ValueError(
                "the model's output has an aux_loss, which only the model can weigh and add: "
                "make causal_lm_loss the model's loss_function, instead of compute_loss_func"
            )
        output = output["logits"]
    if not isinstance(output, Tensor):
        raise TypeError(
            f"logits is a {type(output).__name__}, expected a tensor, "
            "or a model's output with 'logits', as it gives with return_dict=True"
        )
    return output


def _of_each_row(
    logits: Tensor,
    labels: Tensor | None,
    shift_labels: Tensor | None,
    sample_weight: Tensor | None,
    ignore_index: int,
) -> tuple[Tensor, Tensor | None]:
    """Return the label that each row of logits predicts, and its weight."""
    rows, given = logits.shape[:-1], labels if shift_labels is None else shift_labels
    if given is None:
        raise TypeError("labels is None, expected a tensor, or else shift_labels")
    ids = moved(converted("labels", "Tensor", given), logits.device)
    if ids.numel() != rows.numel():
        raise ValueError(
            f"the labels have shape {tuple(ids.shape)}, "
            f"expected {tuple(rows)}: one for each row of logits"
        )
    if not ids.dtype.is_signed:  # and so cannot hold the usual ignore_index
        ids = ids.long()
    if sample_weight is not None:
        sample_weight = _spread(converted("sample_weight", "Tensor", sample_weight), ids)
    if shift_labels is None:
        # Slicing the logits instead would have autograd copy their gradient.
        ids = pad(ids[..., 1:], (0, 1), value=ignore_index)
        if sample_weight is not None:
            sample_weight = pad(sample_weight[..., 1:], (0, 1))
    return ids.reshape(rows), None if sample_weight is None else sample_weight.reshape(rows)


def _spread(sample_weight: Tensor, labels: Tensor) -> Tensor:
    """Return one weight for each label, so that a sequence's weight can be shifted like any."""
    shape = (*sample_weight.shape, *[1] * (labels.ndim - sample_weight.ndim))
    if len(shape) > labels.ndim or any(
        own not in (1, length) for own, length in zip(shape, labels.shape, strict=True)
    ):
        raise ValueError(
            f"sample_weight has shape {tuple(sample_weight.shape)}, "
            f"expected the labels' shape, {tuple(labels.shape)}, or a leading part of it"
        )
    return moved(sample_weight, labels.device).reshape(shape).expand(labels.shape)
