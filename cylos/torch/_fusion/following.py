"""The operations that a stand-in follows: each gives another, and computes nothing.

A rule takes the logits and then the arguments of PyTorch's function. It returns None for a call
that it does not cover, which the real logits then take.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from cylos.torch import _private
from cylos.torch._arguments import FLOATS
from cylos.torch._fusion.exposure import is_adopted
from cylos.torch._fusion.forms import Form
from cylos.torch._fusion.logits import Layout, Logits
from cylos.torch._fusion.stand_ins import StandIn
from cylos.torch._fusion.values import Operation
from cylos.torch._support import is_plain

Rule = Callable[[Logits, Operation], Logits | None]


def usable(stand_in: Any) -> Logits | None:
    """Return a stand-in's logits as the present mode sees them, unless it is done with.

    Once the values are exposed, the form tells only of their axes. They are then followed further
    only if a cross-entropy of them would need the head's options.
    """
    if not isinstance(stand_in, StandIn) or is_adopted(stand_in) or _private.is_transformed():
        return None
    logits: Logits = stand_in.logits
    if logits.values.is_exposed() and not logits.outcome.settings.changes_loss():
        return None
    return _detach(logits) if logits.form.learned() and not torch.is_grad_enabled() else logits


def _derived(
    logits: Logits, form: Form | None, operation: Operation, blank: Tensor, is_view: bool = False
) -> Logits | None:
    if form is None:
        return None
    values = logits.values.viewed(operation) if is_view else logits.values.copied(operation)
    if form.learned() and not is_view:
        logits.values.memory.is_bypassed = True
    return Logits(form, Layout.of(blank), values, logits.outcome)


def _elementwise(logits: Logits, form: Form | None, operation: Operation) -> Logits | None:
    return _derived(logits, form, operation, torch.empty_like(logits.layout.blank()))


def _detach(logits: Logits, _: Operation | None = None) -> Logits:
    view = Operation(torch.detach, (), {})
    return logits.but(form=logits.form.detached(), values=logits.values.viewed(view))


def _convert(logits: Logits, operation: Operation) -> Logits | None:
    """A cast or a copy, on the same device."""
    form, dtype = logits.form, logits.layout.dtype
    given = [*operation.args, *operation.kwargs.values()]
    if any(isinstance(each, Tensor) for each in given):
        return None
    # A probe tells what the call asks for, in whichever of its many ways it was written.
    probe = form.input.new_empty([0] * len(logits.layout.shape), dtype=dtype)
    found = operation.on(probe)
    if found.device != probe.device or found.dtype not in FLOATS:
        return None
    if "memory_format" in operation.kwargs:
        return None
    if found is probe:
        return logits
    blank = torch.empty_like(logits.layout.blank(), dtype=found.dtype)
    return _derived(logits, form, operation, blank)


def _rearranged(logits: Logits, operation: Operation, form_for: Callable[..., Any]) -> Any:
    before = logits.layout.blank()
    after = operation.on(before)
    if after is before:
        return logits
    return _derived(logits, form_for(after), operation, after, _private.base_of(after) is not after)


def _contiguous(logits: Logits, operation: Operation) -> Logits | None:
    return _rearranged(logits, operation, lambda _: logits.form)  # type: ignore[no-any-return]


def _reshape(logits: Logits, operation: Operation) -> Logits | None:
    """Any change of shape that leaves the classes last keeps each row together."""
    form, layout = logits.form, logits.layout

    def form_for(after: Tensor) -> Form | None:
        if after.dtype != layout.dtype or after.ndim == 0 or after.shape[-1] != layout.shape[-1]:
            return None
        return form.but(input=form.input.reshape(*after.shape[:-1], form.input.shape[-1]))

    return _rearranged(logits, operation, form_for) if form.axis == -1 else None


def _permute(logits: Logits, operation: Operation) -> Logits | None:
    form, ndim = logits.form, len(logits.layout.shape)
    marker = torch.empty([1 + (i - ndim == form.axis) for i in range(ndim)], device="meta")
    axis = [*operation.on(marker).shape].index(2) - ndim
    input = operation.on(form.input.movedim(-1, form.axis)).movedim(axis, -1)
    moved = form.but(input=input, axis=axis)
    return _rearranged(logits, operation, lambda _: moved)  # type: ignore[no-any-return]


def _index(logits: Logits, operation: Operation) -> Logits | None:
    """Any index of the rows, with a slice of the classes."""
    form, (given,) = logits.form, operation.args
    items = [*given] if isinstance(given, tuple) else [given]
    if form.axis != -1 or not all(map(_is_followed_index, items)):
        return None
    classes: Any = slice(None)
    axes = sum(map(_axes_taken, items))
    if axes == len(logits.layout.shape) or any(item is ... for item in items[:-1]):
        classes = items[-1]
        if not isinstance(classes, slice):
            return None
        items[-1] = slice(None)
    if not (classes.start is None and classes.stop is None and classes.step is None):
        if form.sign:  # Log-probabilities depend on the other classes too.
            return None
        form = form.of_classes(classes)
    form = form.but(input=form.input[tuple(items)])
    if form.weight.shape[0] == 0:
        return None
    if not any(isinstance(item, Tensor) for item in items):
        return _rearranged(logits, operation, lambda _: form)  # type: ignore[no-any-return]
    # The shape may depend on a mask's values, which a blank cannot be asked about.
    shape = (*form.input.shape[:-1], form.weight.shape[0])
    blank = torch.empty(shape, dtype=logits.layout.dtype, device="meta")
    given = given if isinstance(given, tuple) else (given,)
    kept = tuple(item.clone() if isinstance(item, Tensor) else item for item in given)
    return _derived(logits, form, Operation(_selected, (kept,), {}), blank)


def _selected(logits: Tensor, index: Any) -> Tensor:
    return logits[index].contiguous()


def _is_followed_index(item: Any) -> bool:
    if isinstance(item, Tensor):
        return is_plain(item) and item.ndim > 0
    if isinstance(item, slice):
        return not any(isinstance(end, Tensor) for end in (item.start, item.stop, item.step))
    return item is None or item is ... or (isinstance(item, int) and not isinstance(item, bool))


def _axes_taken(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.ndim
    return 0 if item is None or item is ... else 1


def _operand(operation: Operation) -> Any:
    """Return the other operand of plain arithmetic."""
    return operation.args[0] if len(operation.args) == 1 and not operation.kwargs else None


def _scale(logits: Logits, operation: Operation, divides: bool = False) -> Logits | None:
    factor = number = _operand(operation)
    if _is_plain_float(factor, logits) and factor.ndim == 0:
        factor = number = factor.clone()
        if factor.is_cpu and not (factor.requires_grad or torch.compiler.is_compiling()):
            number = factor.item()  # which the kernels apply without rounding the input
    elif isinstance(factor, Real | torch.SymFloat):
        number = float(factor)
    else:
        return None
    if not isinstance(number, Tensor) and number == 0:
        return None
    form = logits.form.times(1 / number if divides else number)
    return _elementwise(logits, form, Operation(torch.div if divides else torch.mul, (factor,), {}))


def _divide(logits: Logits, operation: Operation) -> Logits | None:
    return _scale(logits, operation, divides=True)


def _negate(logits: Logits, operation: Operation) -> Logits | None:
    form = logits.form
    negated = form.but(sign=-form.sign) if form.sign else form.times(-1.0)
    return _elementwise(logits, negated, operation)


def _tanh(logits: Logits, operation: Operation) -> Logits | None:
    form = logits.form
    return _elementwise(logits, form.tanh() if form.is_linear() else None, operation)


def _add(logits: Logits, operation: Operation) -> Logits | None:
    """A bias, or another layer's logits, such as a low-rank adapter's."""
    form, layout, term = logits.form, logits.layout, _operand(operation)
    if not form.is_linear() or form.axis != -1:
        return None
    other = usable(term)
    if other is not None:
        if not other.form.is_linear() or other.form.axis != -1 or term.shape != layout.shape:
            return None
        if other.outcome.settings is not logits.outcome.settings or other.values.is_exposed():
            return None
        other.values.memory.is_bypassed = True
        form, dtype, term = form.plus(other.form), term.dtype, other.values.recipe()
    elif _is_plain_float(term, logits) and 0 < term.ndim <= len(layout.shape):
        if term.numel() != layout.shape[-1] or term.shape[-1] != layout.shape[-1]:
            return None
        form, dtype, term = form.plus_bias(term.flatten()), term.dtype, term.clone()
    else:
        return None
    blank = torch.empty_like(layout.blank(), dtype=torch.promote_types(layout.dtype, dtype))
    return _derived(logits, form, Operation(torch.add, (term,), {}), blank)


def _is_plain_float(operand: Any, logits: Logits) -> bool:
    return (
        is_plain(operand) and operand.dtype in FLOATS and operand.device == logits.form.input.device
    )


def _log_softmax(logits: Logits, operation: Operation) -> Logits | None:
    def parsed(dim: Any = None, *rest: Any, axis: Any = None, dtype: Any = None, **_: Any) -> Any:
        return axis if dim is None else dim, rest[0] if rest else dtype

    form, (dim, dtype) = logits.form, parsed(*operation.args, **operation.kwargs)
    if form.sign or not is_class_axis(logits, dim):
        return None
    dtype = result_dtype(logits, lambda probe: probe.log_softmax(0, dtype=dtype))
    blank = torch.empty(logits.layout.shape, dtype=dtype, device="meta")
    recorded = Operation(torch.log_softmax, (dim,), {"dtype": dtype})
    return _derived(logits, form.but(sign=1), recorded, blank)


def is_class_axis(logits: Logits, dim: Any) -> bool:
    axis = logits.form.axis
    return isinstance(dim, int) and dim in (axis, axis + len(logits.layout.shape))


def result_dtype(logits: Logits, function: Callable[[Tensor], Tensor]) -> torch.dtype:
    """Return the dtype that PyTorch would give, which autocast may choose by the device."""
    return function(logits.form.input.new_zeros(1, dtype=logits.layout.dtype)).dtype


def written(logits: Logits, rule: Rule, operation: Operation) -> Logits | None:
    """Follow an operation in place. A view would have to see it, so there must be none."""
    is_alone = not (logits.values.memory.has_views or logits.values.is_exposed())
    found = rule(logits, operation) if is_alone else None
    if found is None or found.layout.dtype == logits.layout.dtype:
        return found
    return _convert(found, Operation(Tensor.to, (logits.layout.dtype,), {}))


# By the names of PyTorch's functions, methods and operators, without their underscores.
RULES: dict[str, Rule] = {
    **dict.fromkeys(["to", "float", "double", "half", "bfloat16", "clone"], _convert),
    **dict.fromkeys(["view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"], _reshape),
    **dict.fromkeys(["transpose", "permute", "movedim", "swapaxes"], _permute),
    **dict.fromkeys(["mul", "rmul"], _scale),
    **dict.fromkeys(["div", "truediv"], _divide),
    **dict.fromkeys(["add", "radd"], _add),
    "contiguous": _contiguous,
    "detach": _detach,
    "getitem": _index,
    "log_softmax": _log_softmax,
    "neg": _negate,
    "tanh": _tanh,
}
# These are spelled out in full, since an underscore is all that tells some from the others.
IN_PLACE: dict[str, Rule] = {
    **dict.fromkeys(["mul_", "__imul__"], _scale),
    **dict.fromkeys(["div_", "__idiv__", "__itruediv__"], _divide),
    **dict.fromkeys(["add_", "__iadd__"], _add),
    "tanh_": lambda logits, _: _tanh(logits, Operation(torch.tanh, (), {})),
}
