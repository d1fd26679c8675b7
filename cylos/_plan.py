"""A plan: everything that a backend needs for one kernel call, apart from the data.

A plan numbers a call's items (elements, or rows over a class axis) from 0. The kept axes
are outermost, so each result sums a run of consecutive items, its group. Every operand has
its own walk from an item's number to its address, with whatever axes can merge merged: a
contiguous operand has one axis, however awkward the others are.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from math import inf, prod
from typing import Any, NamedTuple

from cylos import _dtypes
from cylos._dtypes import Dtype
from cylos._results import argument_name
from cylos._views import Shape, View

# Which results a call wants. A call that wants neither only checks its arguments.
WANTS_VALUE = 1
WANTS_GRAD = 2
WANTS_HESSIAN = 4  # its diagonal, and only with the gradient

_MOST_WALK_AXES = 32  # MAX_AXES in the kernels

Bounds = tuple[float, float]

# What a backend makes of a plan. It takes the arrays by name, the kernel's options, and whether
# to check. If so, it returns the position and the slot of the first bad value, if there is one.
Launcher = Callable[[dict[str, Any], tuple[float, ...], bool], tuple[int, int] | None]


class Slot(IntEnum):
    INPUT = 0
    TARGET = 1
    WEIGHT = 2
    EXTRA = 3
    SAMPLE_WEIGHT = 4
    # These three have one item for each group.
    GRAD_OUTPUT = 5
    DENOMINATOR = 6
    VALUE = 7

    GRAD = 8
    HESSIAN = 9


_PER_GROUP = (Slot.GRAD_OUTPUT, Slot.DENOMINATOR, Slot.VALUE)


class Space(NamedTuple):
    """The axes of a call, by role. Each role lists its axes outermost first."""

    shape: Shape
    kept: Shape
    summed: Shape = ()
    class_axis: int | None = None

    def coordinates(self, position: int) -> Shape:
        """Return the index of the element that a kernel reports as `position`."""
        index = [0] * len(self.shape)
        inner = () if self.class_axis is None else (self.class_axis,)
        for axis in reversed(self.kept + self.summed + inner):
            position, index[axis] = divmod(position, self.shape[axis])
        return tuple(index)


class Walk(NamedTuple):
    name: str
    slot: Slot
    dtype: Dtype
    axes: tuple[tuple[int, int], ...]  # (length, stride in bytes), innermost first
    class_stride: int
    bounds: Bounds | None

    @property
    def code(self) -> int:
        return _dtypes.code_of(self.dtype)


@dataclass(frozen=True, eq=False)
class Plan:
    """A group's value is scale * its summed losses / (divisor * its denominator)."""

    kernel: str
    wants: int
    is_double: bool
    space: Space
    walks: tuple[Walk, ...]
    scale: float = 1.0
    divisor: float = 1.0
    least_value: float = -inf
    ignored_label: int | None = None
    has_options: bool = False  # any that are not 0, for which a GPU needs a heavier kernel

    @property
    def groups(self) -> int:
        return prod(self.space.shape[axis] for axis in self.space.kept)

    @property
    def group_size(self) -> int:
        return prod(self.space.shape[axis] for axis in self.space.summed)

    @property
    def classes(self) -> int:
        return 1 if self.space.class_axis is None else self.space.shape[self.space.class_axis]


def plan_walks(
    space: Space, views: Mapping[Slot, View], bounds: Mapping[str, Bounds] | None = None
) -> tuple[Walk, ...]:
    walks = []
    for slot, view in views.items():
        strides = view.all_strides
        axes = space.kept if slot in _PER_GROUP else space.kept + space.summed
        merged = _merge((space.shape[axis], strides[axis]) for axis in reversed(axes))
        if len(merged) > _MOST_WALK_AXES:
            raise ValueError(
                f"{argument_name(view.name)} has {len(merged)} axes that do not merge, "
                f"expected at most {_MOST_WALK_AXES}"
            )
        class_stride = 0 if space.class_axis is None else strides[space.class_axis]
        limits = bounds.get(view.name) if bounds else None
        walks.append(Walk(view.name, slot, view.dtype, merged, class_stride, limits))
    return tuple(walks)


def _merge(axes: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    merged: list[tuple[int, int]] = []
    for length, stride in axes:
        if length == 1:
            continue
        if merged and stride == prod(merged[-1]):
            merged[-1] = (merged[-1][0] * length, merged[-1][1])
        else:
            merged.append((length, stride))
    return tuple(merged) or ((1, 0),)
