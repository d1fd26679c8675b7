"""The operators as functions of tensors.

A drop-in has the signature of its namesake in `torch.nn.functional`, and then cylos's own keywords.
Any other has its declaration's. Only those that must convert an argument are written out here.
"""

import inspect
import warnings
from collections.abc import Sequence
from inspect import Parameter
from numbers import Integral
from types import FunctionType
from typing import Any, Unpack

import torch
from torch import Tensor, fx

from cylos.torch._arguments import Common
from cylos.torch._backports import LinearCrossEntropyOptions
from cylos.torch._catalogue import CATALOGUE, Entry
from cylos.torch._memory import moved
from cylos.torch._routing import evaluate
from cylos.torch._source import compile_function

DEPRECATED_FLAGS = ("size_average", "reduce")

fx.wrap("evaluate")  # a symbolic trace records the call, which is routed when it has real tensors


def resolved_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """Return the reduction, which either of PyTorch's two deprecated flags overrides."""
    if size_average is None and reduce is None:
        return reduction
    reduction = "mean" if size_average is None or size_average else "sum"
    reduction = reduction if reduce is None or reduce else "none"
    warnings.warn(f"size_average and reduce are deprecated: pass {reduction=}", stacklevel=3)
    return reduction


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    from_logits: bool = False,
    **common: Unpack[Common],
) -> Tensor:
    """Connectionist temporal classification, with the true gradient by `log_probs`."""
    lists = {"targets": targets, "input_lengths": input_lengths, "target_lengths": target_lengths}
    return evaluate(
        "ctc_loss",
        common,
        log_probs,
        *(_beside(log_probs, name, given) for name, given in lists.items()),
        blank=blank,
        reduction=reduction,
        zero_infinity=zero_infinity,
        from_logits=from_logits,
    )


def _beside(first: Any, name: str, given: Any) -> Any:
    """PyTorch takes lengths and labels from the host, whatever the device."""
    if isinstance(given, list | tuple) and all(isinstance(n, Integral | Tensor) for n in given):
        try:
            given = torch.tensor(given, dtype=torch.int64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{name} cannot be read, expected a list of int64: {error}") from error
    is_moved = isinstance(first, Tensor) and isinstance(given, Tensor) and given.is_cpu
    return moved(given, first.device) if is_moved else given


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: LinearCrossEntropyOptions | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    max_memory: int | None = None,
    **common: Unpack[Common],
) -> Tensor:
    """Cross-entropy of a linear layer's logits, which are made a chunk of rows at a time.

    As in PyTorch, an `ignore_index` of None means -100. `options` has no effect on the kernels.
    """
    return evaluate(
        "linear_cross_entropy",
        common,
        input,
        linear_weight,
        target,
        linear_bias=linear_bias,
        weight=weight,
        reduction=reduction,
        label_smoothing=label_smoothing,
        options=options,
        z_loss=z_loss,
        softcap=softcap,
        logit_scale=logit_scale,
        max_memory=max_memory,
        **({} if ignore_index is None else {"ignore_index": ignore_index}),
    )


def declared(entry: Entry) -> FunctionType:
    own = inspect.signature(entry.operator.__wrapped__).parameters
    options = [name for name in entry.types if name in own and name not in entry.positional]
    options += ["reduction"] * entry.declaration.is_loss
    defaults, positional = dict(entry.defaults), [*entry.positional]
    values, doc = {name: name for name in options}, entry.operator._interface.summary
    if entry.counterpart:
        # A parameter that a later PyTorch adds is left out, so that it is refused and not ignored.
        theirs = inspect.signature(entry.counterpart).parameters
        positional = [name for name in theirs if name in (*entry.types, *DEPRECATED_FLAGS)]
        defaults |= {name: theirs[name].default for name in positional}
        if "size_average" in theirs:
            values["reduction"] = "resolved_reduction(size_average, reduce, reduction)"
        doc = f"{doc.splitlines()[0]}\n\nA drop-in for `torch.nn.functional.{entry.name}`."
        doc += " Classes are on axis 1 unless `axis` is given." * ("axis" in options)
    keywords = [name for name in options if name not in positional]
    passed = ", ".join([*entry.positional, *(f"{name}={text}" for name, text in values.items())])
    function = compile_function(
        globals(),
        entry.name,
        [*positional, "*", *keywords] if keywords else positional,
        f"evaluate({entry.name!r}, common, {passed})",
    )
    defaults = {n: default for n, default in defaults.items() if default is not Parameter.empty}
    function.__defaults__ = tuple(defaults[name] for name in positional if name in defaults)
    function.__kwdefaults__ = {name: defaults[name] for name in keywords if name in defaults}
    function.__doc__ = doc
    return function


globals().update({n: declared(entry) for n, entry in CATALOGUE.items() if n not in globals()})
