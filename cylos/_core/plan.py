"""A plan: everything that a backend needs to run one kernel, apart from the data.

A plan numbers a call's items (elements, or rows over a class axis) from 0. The kept axes
are outermost, so each value sums a run of consecutive items, its group. Every operand has
its own strides from an item's number to its address, with whatever axes can merge merged: a
contiguous operand has one axis, however awkward the others are.

A backend may move kept axes innermost instead. Each group is then a column of a matrix.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple, Self

from cylos._core.arrays import dtypes
from cylos._core.arrays.dtypes import Dtype
from cylos._core.arrays.views import Shape, View, dense_strides
from cylos._core.declarations.arguments import Bounds
from cylos._core.declarations.kernel import Kernel

MAX_AXES = 32  # of one operand, after merging


class Space(NamedTuple):
    """The axes of a call. The kept and the summed ones are listed outermost first."""

    shape: Shape
    kept: Shape
    summed: Shape = ()
    class_axis: int | None = None
    inner: Shape = ()  # kept too, but within the summed ones
    # The first array's other named dimensions, with their axes. An item takes them in whole.
    dim_axes: tuple[tuple[str, int], ...] = ()

    @property
    def item_axes(self) -> Shape:
        return self.kept + self.summed + self.inner

    def size_of(self, axes: Shape) -> int:
        return prod(self.shape[axis] for axis in axes)

    def coordinates(self, item: int, class_id: int) -> Shape:
        index = [0] * len(self.shape)
        for axis in reversed(self.item_axes):
            item, index[axis] = divmod(item, self.shape[axis])
        if self.class_axis is not None:
            index[self.class_axis] = class_id
        return tuple(index)


class Operand(NamedTuple):
    array: str  # its name in the call
    dtype: Dtype
    axes: tuple[tuple[int, int], ...]  # (length, stride in bytes), innermost first
    class_stride: int
    bounds: Bounds | None
    dim_stride: int = 0  # along its other named dimension
    offset: int = 0  # from the array's address

    @property
    def code(self) -> int:
        return dtypes.code_of(self.dtype)


@dataclass(frozen=True, eq=False)
class Plan:
    """A group's value is scale * its summed losses / (divisor * its denominator).

    Derivatives are multiplied by grad_output * scale / (divisor * denominator). With a
    `summed_grad`, the value is instead the plain sum of that gradient.
    """

    kernel: Kernel
    is_double: bool
    space: Space
    views: Mapping[str, View]  # by role, each with the space's shape
    bounds: Mapping[str, Bounds] = field(default_factory=dict)  # by array
    scale: float = 1.0
    divisor: float = 1.0
    ignored_label: int | None = None
    summed_grad: str | None = None  # a role
    dims: Mapping[str, int] = field(default_factory=dict)  # the named dimensions' lengths
    is_aligned: bool = True  # whether its dense arrays start at multiples of 16 bytes, on a GPU

    @property
    def groups(self) -> int:
        return self.space.size_of(self.space.kept + self.space.inner)

    @property
    def group_size(self) -> int:
        return self.space.size_of(self.space.summed)

    @property
    def columns(self) -> int:
        return self.space.size_of(self.space.inner)

    @property
    def scales_each_item(self) -> bool:
        """Whether grad_output and the denominator are read for each item, and not each group."""
        return bool(self.summed_grad or self.space.inner)

    @property
    def classes(self) -> int:
        return 1 if self.space.class_axis is None else self.space.shape[self.space.class_axis]

    @property
    def item_size(self) -> int:
        """How many of the first array's elements an item has."""
        return self.classes * self.space.size_of(tuple(axis for _, axis in self.space.dim_axes))

    @property
    def results(self) -> list[str]:
        """The roles that it writes. A plan with none only validates its arguments."""
        return [role for role in self.kernel.results if role in self.views]

    @property
    def has_derivatives(self) -> bool:
        """Whether it writes anything but values, and so needs their scales."""
        return self.summed_grad is not None or self.results not in ([], ["value"])

    def with_views(self, views: Mapping[str, View]) -> Self:
        """Add operands, by the kernel's names for them."""
        added = {self.kernel.role_of(name): view for name, view in views.items()}
        return replace(self, views={**self.views, **added})

    def index_of(self, role: str, position: int) -> Shape:
        """Return the index in its array of an element that a kernel reports as `position`.

        That counts items, and within each its classes, or else the array's own dimension.
        """
        view = self.views[role]
        dim, own_axis = view.own_dim or (None, None)
        item, within = divmod(position, self.classes if dim is None else self.dims[dim])
        coordinates = self.space.coordinates(item, within)
        index = (
            within if axis == own_axis else 0 if place is None else coordinates[place]
            for axis, place in enumerate(view.placement)
        )
        return tuple(map(sum, zip_longest(index, view.start, fillvalue=0)))

    @cached_property
    def operands(self) -> dict[str, Operand]:
        """By role."""
        return {role: self._operand(role, view) for role, view in self.views.items()}

    def _operand(self, role: str, view: View) -> Operand:
        space, strides = self.space, view.all_strides
        per_group = ["value"] if self.scales_each_item else ["value", "grad_output", "denominator"]
        per_group += self.kernel.group_sums
        axes = space.kept + space.inner if role in per_group else space.item_axes
        merged = _merge((space.shape[axis], strides[axis]) for axis in reversed(axes))
        if len(merged) > MAX_AXES:
            raise ValueError(
                f"{public_name(view.name)} has {len(merged)} axes that do not merge, "
                f"expected at most {MAX_AXES}"
            )
        class_stride = 0 if space.class_axis is None else strides[space.class_axis]
        dim_strides = [] if view.own_axis is None else [view.array_strides[view.own_axis]]
        dim_strides += [strides[axis] for _, axis in space.dim_axes]
        [dim_stride] = [stride for stride in dim_strides if stride] or [0]
        bounds = self.bounds.get(view.name)
        return Operand(view.name, view.dtype, merged, class_stride, bounds, dim_stride, view.offset)


class Allocation(NamedTuple):
    """A new dense array."""

    name: str
    dtype: Dtype
    dense_shape: Shape
    transposition: Shape | None  # from the dense array's axes to the result's

    @property
    def view(self) -> View:
        axes = tuple(range(len(self.dense_shape)))
        strides = dense_strides(self.dense_shape, axes, self.dtype.itemsize)
        order = self.transposition or axes
        shape, strides = (tuple(each[a] for a in order) for each in (self.dense_shape, strides))
        return View(self.name, self.dtype, shape, strides, axes)


class Pipeline(NamedTuple):
    """All that a call needs and that follows from its layouts alone."""

    plans: list[Plan]  # in order. One may read what those before it wrote.
    allocations: list[Allocation]
    validation: Plan | None = None  # runs first where a plan would write over an argument
    expected: Mapping[str, str] = {}  # what each checked argument should hold


class Stage(NamedTuple):
    """A plan of a pipeline, ready to run."""

    plan: Plan
    launch: Any  # what its backend has made of it
    check: bool  # a bad value that it meets ends the call


class Fault(NamedTuple):
    """The first bad value that a plan met."""

    plan: Plan
    position: int
    role: str


def public_name(name: str) -> str:
    """Return what the caller knows an array as."""
    return "out" if name in ("value", "hessian", "result") or name.endswith("_grad") else name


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
