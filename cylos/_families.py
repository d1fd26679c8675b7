"""The kernel families, each of which lines a loss's own arguments up with its input."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple, Protocol

import numpy as np

from cylos import _dtypes
from cylos._dtypes import Dtype
from cylos._plan import Bounds, Slot
from cylos._views import Shape, View, inserted, require_same_shape, without

PROBABILITY = (0.0, 1.0)
# Smoothing and half-precision arithmetic leave targets slightly outside [0, 1].
NEARLY_PROBABILITY = (-0.01, 1.01)
NON_NEGATIVE = (0.0, inf)
POSITIVE = (float(np.finfo(np.float64).tiny), inf)  # raised to float32's for that type


class Arrangement(NamedTuple):
    """A loss's own operands, all seen with the input's shape."""

    kernel: str
    operands: dict[Slot, View]
    bounds: Mapping[str, Bounds]
    expected: Mapping[str, str]  # what each checked argument should hold, for error messages
    row_axis: int | None = None  # the input's axis that one sample's loss takes in
    is_elementwise: bool = False  # the kernel sums over that axis, and has no class axis
    divisor: int = 1  # of each sample's loss
    shares_from: tuple[Slot, ...] = ()  # what a sample's share of a mean's denominator depends on
    counted_axes: int | None = None  # a mean counts only the loss's first so many axes
    ignored_label: int | None = None
    has_options: bool = False


class Family(Protocol):
    def arrange(self, views: Mapping[str, View], *settings: Any) -> Arrangement:
        """Check the arguments' shapes and dtypes against each other."""


def _describe(bounds: Mapping[str, Bounds]) -> dict[str, str]:
    words = {NON_NEGATIVE: "a non-negative value", POSITIVE: "a positive normal number"}
    return {n: words.get(b, f"a value in [{b[0]:g}, {b[1]:g}]") for n, b in bounds.items()}


def _in_precision_of(input: View, bounds: Mapping[str, Bounds]) -> dict[str, Bounds]:
    computing = _dtypes.computing_dtype(_dtypes.float_dtype("input", input.dtype))
    positive = (float(np.finfo(computing).tiny), inf)
    return {name: positive if given == POSITIVE else given for name, given in bounds.items()}


@dataclass(frozen=True, eq=False)
class Elementwise:
    """A loss of each element of the input and its target."""

    formula: str
    bounds: Mapping[str, Bounds] = field(default_factory=dict)
    extra: str | None = None  # the name of a further per-element argument
    mean_divides_by_weight: bool = False
    averages_rows: bool = False  # a sample is a row, and its loss the mean over the last axis
    counted_axes: int | None = None

    def arrange(self, views: Mapping[str, View], *settings: Any) -> Arrangement:
        input, target = views["input"], views["target"]
        require_same_shape(target, input)
        operands = {Slot.INPUT: input, Slot.TARGET: target}
        for slot, name in (Slot.WEIGHT, "weight"), (Slot.EXTRA, self.extra):
            if name is not None and name in views:
                operands[slot] = views[name].broadcast_to(input.shape, "input's shape")
        row_axis = _last_axis(input) if self.averages_rows else None
        return Arrangement(
            self.formula,
            operands,
            _in_precision_of(input, self.bounds),
            _describe(self.bounds),
            row_axis,
            is_elementwise=True,
            divisor=1 if row_axis is None else input.shape[row_axis],
            shares_from=(Slot.WEIGHT,) if self.mean_divides_by_weight else (),
            counted_axes=self.counted_axes,
        )


@dataclass(frozen=True, eq=False)
class OverClasses:
    """A loss of each row of class scores, and a class id or a row of probabilities."""

    kernel: str
    takes_probabilities: bool = False

    def arrange(self, views: Mapping[str, View], *settings: Any) -> Arrangement:
        requested_axis, ignore_index, has_options = settings
        input, target = views["input"], views["target"]
        axis = class_axis(input, requested_axis)
        if not (self.takes_probabilities and _holds_probabilities(target, input.shape, axis)):
            own = _with_ids(self.kernel, views, axis, ignore_index)
            return own._replace(shares_from=(Slot.TARGET, Slot.WEIGHT), has_options=has_options)
        bounds = {"target": NEARLY_PROBABILITY}
        operands = {Slot.INPUT: input, Slot.TARGET: target} | _class_weights(views, axis)
        kernel = f"{self.kernel}_of_probabilities"
        return Arrangement(kernel, operands, bounds, _describe(bounds), axis)


@dataclass(frozen=True, eq=False)
class AgainstLabel:
    """A mean over each row of class scores, whose target is one class id."""

    kernel: str

    def arrange(self, views: Mapping[str, View], *settings: Any) -> Arrangement:
        input, target = views["input"], views["target"]
        axis, classes = _row_of_scores(input)
        if len(input.shape) < 2 and target.shape == (1,):  # as PyTorch allows
            views = {**views, "target": target._replace(shape=(), strides=())}
        return _with_ids(self.kernel, views, axis, None)._replace(divisor=classes)


@dataclass(frozen=True, eq=False)
class ListedClasses:
    """A mean over each row of class scores, whose target lists class ids up to a -1."""

    kernel: str

    def arrange(self, views: Mapping[str, View], *settings: Any) -> Arrangement:
        input, target = views["input"], views["target"]
        axis, classes = _row_of_scores(input)
        require_same_shape(target, input)
        if classes >= 2**31:
            raise ValueError(f"{input.name} has {classes} classes, expected fewer than 2**31")
        expected = {"target": f"a whole class id in [0, {classes}), or -1 to end the list"}
        operands = {Slot.INPUT: input, Slot.TARGET: target}
        return Arrangement(self.kernel, operands, {}, expected, axis, divisor=classes)


def _row_of_scores(input: View) -> tuple[int | None, int]:
    """Return a margin loss's class axis, and its length."""
    if len(input.shape) > 2:
        raise ValueError(f"{input.name} has shape {input.shape}, expected (), (C,) or (N, C)")
    axis = _last_axis(input)
    return axis, _classes(input, axis)


def _classes(input: View, axis: int | None) -> int:
    return 1 if axis is None else input.shape[axis]


def _with_ids(
    kernel: str, views: Mapping[str, View], axis: int | None, ignore_index: int | None
) -> Arrangement:
    input, target = views["input"], views["target"]
    ids_shape = without(input.shape, axis)
    if target.shape != ids_shape:
        raise ValueError(f"target has shape {target.shape}, expected {ids_shape} for class ids")
    operands = {Slot.INPUT: input, Slot.TARGET: target.repeat_along(axis, input.shape)}
    ignoring = "" if ignore_index is None else f" or ignore_index, {ignore_index}"
    return Arrangement(
        f"{kernel}_of_ids",
        operands | _class_weights(views, axis),
        {},
        {"target": f"a whole class id in [0, {_classes(input, axis)}){ignoring}"},
        axis,
        ignored_label=label_as_read(ignore_index, target.dtype),
    )


def _last_axis(input: View) -> int | None:
    """Return the class axis of an input that counts as one class if it is 0-d."""
    return class_axis(input, -1) if input.shape else None


def class_axis(input: View, axis: int | None) -> int:
    ndim = len(input.shape)
    if ndim == 0:
        raise ValueError(f"{input.name} has shape (), expected an axis of classes")
    if axis is None and ndim > 2:
        raise ValueError(
            f"{input.name} has shape {input.shape}, so axis is required: "
            "axis=1 for (batch, classes, ...), or axis=-1 for (..., classes)"
        )
    axis = -1 if axis is None else axis
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis is {axis}, expected one of {input.name}'s {ndim} axes")
    if input.shape[axis] == 0:
        raise ValueError(f"{input.name} has shape {input.shape}, expected at least one class")
    return axis % ndim


def label_as_read(label: int | None, dtype: Dtype) -> int | None:
    """Return the int64 that kernels see for `label` in this dtype, or None if it has no such id."""
    if label is None:
        return None
    if dtype == np.uint64:
        return int(np.uint64(label).view(np.int64)) if 0 <= label < 2**64 else None
    # Kernels read a fractional id as the lowest int64.
    lowest = -(2**63) if _dtypes.is_integer(dtype) else 1 - 2**63
    return label if lowest <= label < 2**63 else None


def _class_weights(views: Mapping[str, View], axis: int | None) -> dict[Slot, View]:
    if "weight" not in views:
        return {}
    input, weight = views["input"], views["weight"]
    if weight.shape != (_classes(input, axis),):
        raise ValueError(
            f"weight has shape {weight.shape}, expected one per class, "
            f"({_classes(input, axis)},): use sample_weight to weigh samples"
        )
    strides = inserted((0,) * (len(input.shape) - 1), axis, weight.strides[0])
    return {Slot.WEIGHT: weight._replace(shape=input.shape, strides=strides)}


def _holds_probabilities(target: View, shape: Shape, axis: int) -> bool:
    ids_shape = without(shape, axis)
    if target.shape == ids_shape:
        return False
    if target.shape != shape:
        raise ValueError(
            f"target has shape {target.shape}, expected {ids_shape} for class ids "
            f"or {shape} for probabilities"
        )
    if _dtypes.is_integer(target.dtype) and (len(shape) == 1 or shape[axis] == 1):
        raise ValueError(
            f"target has dtype {target.dtype} and input's shape, {shape}, expected class ids of "
            f"shape {ids_shape}: for one logit per sample, use binary_cross_entropy_with_logits"
        )
    return True
