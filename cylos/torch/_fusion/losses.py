# mypy: no-warn-return-any
"""The uses of logits that cylos's linear functions serve from their form.

Each takes the logits and then the arguments of the function that it replaces. It returns None for a
call that it does not cover, which the real logits then take.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cylos._ops.token_statistics import TokenStatistics
from cylos.torch import _functional
from cylos.torch._arguments import Common
from cylos.torch._fusion.following import is_class_axis, result_dtype, usable
from cylos.torch._fusion.logits import Logits
from cylos.torch._routing import evaluate
from cylos.torch._sums import summed_log_probs
from cylos.torch._support import is_plain

_WITHOUT_OPTIONS = "it came from {}, as it does with Trainer's label_smoothing_factor"


def can_serve(logits: Logits, name: str) -> bool:
    """Logits that exist already serve any use better, but for one that takes the head's options."""
    return not logits.values.is_exposed() or name == "cross_entropy"


def _linear(name: str, logits: Logits, common: Any, *others: Tensor, **options: Any) -> Any:
    """The form's tensors have the types that autocast gave them in the head, and must keep them."""
    form, outcome = logits.form, logits.outcome
    common = {**common, "check": common.get("check", True) and outcome.settings.check}
    options |= {**form.keywords(), "max_memory": outcome.settings.max_memory}
    with torch.autocast(form.input.device.type, enabled=False):
        found = evaluate(name, common, form.input, form.weight, *others, **options)
    if form.learned():
        outcome.is_fused = logits.values.memory.is_bypassed = True
    return found


def _capped(logits: Logits, softcap: float | None) -> Logits | None:
    """A form has room for one cap."""
    if softcap is None:
        return logits
    form = logits.form
    return logits.but(form=form.but(cap=softcap)) if form.is_linear() else None


def _has_classes_on(logits: Logits, axis: Any, default: int | None = None) -> bool:
    """cylos's own functions have a default for no more than two axes."""
    if axis is None:
        axis = -1 if len(logits.layout.shape) <= 2 else default
    return is_class_axis(logits, axis)


def _loss_dtype(logits: Logits, *others: Any) -> torch.dtype:
    dtype = logits.layout.dtype
    for other in others:
        if isinstance(other, Tensor) and other.is_floating_point():
            dtype = torch.promote_types(dtype, other.dtype)
    if torch.is_autocast_enabled(logits.form.input.device.type):
        return torch.promote_types(dtype, torch.float32)
    return dtype


def _option(name: str, of_call: Any, of_head: float) -> dict[str, Any]:
    if of_head and of_call and of_call != of_head:
        raise ValueError(
            f"{name} is {of_call} in this loss and {of_head} in fuse_head: give it in one place"
        )
    return {name: of_head or of_call}


def _cross_entropy(
    logits: Logits,
    common: Common,
    target: Tensor,
    *,
    axis: int | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    **options: Any,
) -> Tensor | None:
    """It has the keywords of cylos's function, and adds the head's options to them."""
    capped, weight = _capped(logits, softcap), options.get("weight")
    if capped is None or logits.form.sign or not _has_classes_on(logits, axis, 1):
        return None
    if any(not is_plain(t) or t.requires_grad for t in (target, weight) if t is not None):
        return None
    form, outcome = logits.form, logits.outcome
    settings = outcome.settings
    common = {**common, "dtype": common.get("dtype") or _loss_dtype(logits, target, weight)}
    options |= _option("label_smoothing", label_smoothing, settings.label_smoothing)
    options |= _option("z_loss", z_loss, settings.z_loss)
    if logits.values.is_exposed():
        options |= {"axis": form.axis, "softcap": softcap}
        return evaluate("cross_entropy", common, logits.values.exposed(), target, **options)
    if target.shape == logits.layout.shape and target.is_floating_point():
        target = target.movedim(form.axis, -1)
    elif target.shape != form.input.shape[:-1]:
        return None
    if common.get("reduce_axes") is not None and form.axis != -1:
        return None
    loss = _linear("linear_cross_entropy", capped, common, target, **options)
    if loss.requires_grad:
        outcome.has_options = True
    return loss


def _pytorchs_cross_entropy(
    logits: Logits,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    return _cross_entropy(
        logits,
        {},
        target,
        weight=weight,
        ignore_index=ignore_index,
        reduction=_functional.resolved_reduction(size_average, reduce, reduction),
        label_smoothing=label_smoothing,
    )


def _nll_loss(logits: Logits, *args: Any, **kwargs: Any) -> Tensor | None:
    if logits.form.sign != 1:
        return None
    before = logits.but(form=logits.form.but(sign=0))
    return _pytorchs_cross_entropy(before, *args, **kwargs)


def _statistics(logits: Logits, cause: str, common: Any, ids: Tensor, **options: Any) -> Any:
    found = _linear("linear_token_statistics", logits, common, ids, **options)
    if logits.outcome.settings.changes_loss():
        for each in found:
            logits.outcome.watch(each, _WITHOUT_OPTIONS.format(cause))
    return found


def _token_statistics(
    logits: Logits,
    common: Common,
    target: Tensor,
    *,
    axis: int | None = None,
    softcap: float | None = None,
    **options: Any,
) -> Any:
    capped = _capped(logits, softcap)
    if capped is None or logits.form.sign or not _has_classes_on(logits, axis):
        return None
    found = _statistics(capped, "token_statistics", common, target, **options)
    dtype = torch.promote_types(logits.layout.dtype, torch.float32)
    return TokenStatistics._make([*(each.to(dtype) for each in found[:3]), found.argmax])


def _distillation_loss(
    logits: Logits,
    common: Common,
    target: Tensor,
    *,
    axis: int | None = None,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    **options: Any,
) -> Tensor | None:
    """It takes a teacher whose head is fused too."""
    student, teacher = _capped(logits, softcap), usable(target)
    teacher = None if teacher is None else _capped(teacher, teacher_softcap)
    if student is None or teacher is None or teacher.layout.shape != student.layout.shape:
        return None
    if any(each.form.sign or each.form.axis != -1 for each in (student, teacher)):
        return None
    if teacher.values.is_exposed() or not _has_classes_on(logits, axis):
        return None
    form = teacher.form
    options |= {"teacher_bias": form.bias, "teacher_logit_scale": form.scale}
    options["teacher_softcap"] = form.cap
    common = {**common, "dtype": common.get("dtype") or _loss_dtype(logits, target)}
    loss = _linear("linear_distillation_loss", student, common, form.input, form.weight, **options)
    if form.learned():
        teacher.outcome.is_fused = teacher.values.memory.is_bypassed = True
    if logits.outcome.settings.changes_loss():
        logits.outcome.watch(loss, "it came from distillation_loss")
    return loss


def _any_ids(logits: Logits) -> Tensor:
    return logits.form.input.new_zeros(logits.form.input.shape[:-1], dtype=torch.int64)


def _known(logits: Logits) -> Any:
    """Return the token statistics that an earlier use has found, which spares their products."""
    found = logits.values.memory.statistics
    return found[1] if found is not None and found[0] is logits.form.input else None


def _of_rows(logits: Logits, cause: str, ids: Tensor | None = None) -> Any:
    found = _known(logits) if ids is None else None
    if found is None:
        ids = _any_ids(logits) if ids is None else ids
        found = _statistics(logits, cause, {}, ids, ignore_index=None)
        logits.values.memory.statistics = logits.form.input, found
    return found


def _reduced(logits: Logits, of_rows: Tensor, keepdim: bool, dtype: torch.dtype) -> Tensor:
    """It is a copy, since the caller may write to it."""
    return (of_rows.unsqueeze(logits.form.axis) if keepdim else of_rows).to(dtype, copy=True)


def _gather(logits: Logits, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor | None:
    form = logits.form
    if not is_class_axis(logits, dim) or index.ndim != form.input.ndim or index.is_floating_point():
        return None
    ids = index.movedim(form.axis, -1)
    if ids.shape[:-1] != form.input.shape[:-1] or ids.shape[-1] == 0:
        return None
    found = _of_rows(logits, "gather", ids)
    log_probs = found.log_prob
    picked = log_probs * form.sign if form.sign else log_probs + found.logsumexp[..., None]
    return picked.movedim(-1, form.axis).to(logits.layout.dtype).contiguous()


def _logsumexp(logits: Logits, dim: Any, keepdim: bool = False) -> Tensor | None:
    if logits.form.sign or not is_class_axis(logits, dim):
        return None
    dtype = result_dtype(logits, lambda probe: probe.logsumexp(0))
    return _reduced(logits, _of_rows(logits, "logsumexp").logsumexp, keepdim, dtype)


def _argmax(logits: Logits, dim: Any = None, keepdim: bool = False) -> Tensor | None:
    if logits.form.sign < 0 or not is_class_axis(logits, dim):
        return None
    detached = logits.but(form=logits.form.detached())
    found = _known(logits) or _statistics(detached, "argmax", {}, _any_ids(logits))
    return _reduced(logits, found.argmax, keepdim, torch.int64)


def _sum(logits: Logits, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    """Label smoothing that is written out takes the sum of each row's log-probabilities."""
    form = logits.form
    if not form.sign or not is_class_axis(logits, dim):
        return None
    logsumexp, max_memory = _of_rows(logits, "sum").logsumexp, logits.outcome.settings.max_memory
    with torch.autocast(form.input.device.type, enabled=False):
        total = summed_log_probs(
            form.input, form.weight, logsumexp, **form.keywords(), max_memory=max_memory
        )
    dtype = result_dtype(logits, lambda probe: probe.sum(0, dtype=dtype))
    return _reduced(logits, total * form.sign, keepdim, dtype)


Use = Callable[..., Any]

OF_PYTORCH: dict[str, Use] = {
    "cross_entropy": _pytorchs_cross_entropy,
    "nll_loss": _nll_loss,
    "gather": _gather,
    "logsumexp": _logsumexp,
    "argmax": _argmax,
    "sum": _sum,
}
OF_CYLOS: dict[str, Use] = {
    "cross_entropy": _cross_entropy,
    "token_statistics": _token_statistics,
    "distillation_loss": _distillation_loss,
}
