"""Lining an operator's arrays up with its first, as its declaration says."""

from collections.abc import Collection, Mapping
from math import prod

import numpy as np

from cylos._core.arrays import dtypes
from cylos._core.arrays.dtypes import Dtype
from cylos._core.arrays.views import (
    Shape,
    View,
    memory_order,
    require_countable,
    require_real,
    require_same_shape,
)
from cylos._core.declarations.arguments import (
    LEAST_NORMAL,
    NON_NEGATIVE,
    POSITIVE,
    SIGNS,
    Bounds,
    CoreAxis,
    Extent,
)
from cylos._core.declarations.formula import Formula
from cylos._core.declarations.kernel import Kernel
from cylos._core.declarations.operator import Axes, Declaration, Output, Settings
from cylos._core.declarations.shapes import axes_of, core_axis_of
from cylos._core.plan import Plan, Space
from cylos._core.planning.results import Results

_RANGES = {
    NON_NEGATIVE: "a non-negative value",
    POSITIVE: "a positive normal number",
    SIGNS: "1 or -1: labels of 0 and 1 become those as 2 * target - 1",
}


class Alignment:
    """One example's arrays, with their shapes and dtypes checked against each other."""

    def __init__(
        self,
        given: Mapping[str, View],
        declaration: Declaration,
        kernel: Kernel,
        settings: Settings,
        batch: Shape = (),
    ) -> None:
        require_real(given)
        self.declaration, self.kernel, self.settings = declaration, kernel, settings
        self.batch = batch
        self._first = first = given[declaration.first]
        has_precision = declaration.arrays[first.name].differentiable  # as class ids have not
        self.dtype = (
            dtypes.float_dtype(first.name, first.dtype) if has_precision else dtypes.FLOAT32
        )
        self.shape, self.order = first.shape, memory_order(first)
        if declaration.is_at_most_2d and len(first.shape) > 2:
            raise ValueError(f"{first.name} has shape {first.shape}, expected (), (C,) or (N, C)")
        self.core_axis = core_axis_of(declaration, first.shape, settings.axis)
        if self.classes == 0:
            raise ValueError(f"{first.name} has shape {first.shape}, expected at least one class")
        self.sample_axes = self.axes(Axes.SAMPLES)
        self._dim_axes = {declaration.leading_dim: 0} if declaration.leading_dim else {}
        self.dims = dict(zip(self._dim_axes, self.shape, strict=False))  # their lengths
        # The samples' axes along which one sample depends on others, so that none can be cut off.
        self.coupled_axes: Shape = ()

        self.ids: str | None = None  # the array that holds one class id for each sample
        self._ignored_label: int | None = None
        self._bounds: dict[str, Bounds] = {}
        self.expected: dict[str, str] = {}  # what each checked array should hold
        # The declared arrays, each seen with the first's shape.
        self.views = {n: self._align(given[n]) for n in declaration.arrays if n in given}
        require_countable(f"{first.name}, as broadcast,", batch + self.shape)
        bounds = {name: declaration.arrays[name].bounds for name in self.views}
        # The settings may also bound an array that no operator declares, such as sample_weight.
        bounds |= {name: own for name, own in settings.bounds if name in given}
        for name in bounds.keys() - self.expected.keys():
            self._add_bounds(name, bounds[name])

    @property
    def classes(self) -> int:
        return 1 if self.core_axis is None else self.shape[self.core_axis]

    @property
    def _class_axis(self) -> int | None:
        """To a formula, a core axis is just one more to sum over."""
        return None if isinstance(self.kernel, Formula) else self.core_axis

    @property
    def item_axes(self) -> list[int]:
        """Those that the kernel's items run along, from the outermost in memory."""
        whole = self._class_axis, *self._dim_axes.values()
        return [axis for axis in self.order if axis not in whole]

    def axes(self, which: Axes) -> Shape:
        return axes_of(self.declaration, which, len(self.shape), self.core_axis)

    def shape_along(self, axes: Shape) -> Shape:
        return tuple(self.shape[axis] for axis in axes)

    def own_length(self, view: View) -> Shape:
        """Return (n,) if the array has an axis of that length for a named dimension, or else ()."""
        return (self.dims[view.own_dim[0]],) if view.own_dim and view.own_axis is not None else ()

    def dim_of(self, output: Output) -> str | None:
        """Return the named dimension that a result has as its last axis in this call, if any."""
        if output.like and self.own_length(self.views[output.like]):
            return self.declaration.arrays[output.like].dim
        return output.dim

    def add_result(
        self, results: Results, name: str, dtypes: list[Dtype], axes: Shape, dim: str | None = None
    ) -> View:
        """Lay out a result that has these of the first array's axes, in its memory order."""
        shape, order = self.shape_along(axes), [axes.index(a) for a in self.order if a in axes]
        if dim:
            shape, order = (*shape, self.dims[dim]), [*order, len(axes)]
        view = results.add(name, dtypes, shape, order)
        return (view.with_own_dim(dim) if dim else view).along(axes, self.shape)

    def plan(self, kept: Collection[int]) -> Plan:
        """Return a plan that reads the declared arrays, and sums over all but the `kept` axes."""
        start, shape = len(self.batch), self.batch + self.shape
        class_axis, axes = self._class_axis, self.item_axes
        space = Space(
            shape,
            (*range(start), *(start + axis for axis in axes if axis in kept)),
            tuple(start + axis for axis in axes if axis not in kept),
            None if class_axis is None else start + class_axis,
            dim_axes=tuple((dim, start + axis) for dim, axis in self._dim_axes.items()),
        )
        is_double = self.dtype == dtypes.FLOAT64
        plan = Plan(
            self.kernel,
            is_double,
            space,
            {},
            self._bounds,
            ignored_label=self._ignored_label,
            dims=self.dims,
        )
        arrays = self.declaration.arrays
        return plan.with_views({arrays[n].role or n: view for n, view in self.views.items()})

    def _align(self, view: View) -> View:
        """Return an array with the first's shape."""
        argument = self.declaration.arrays[view.name]
        if argument.rule:
            view = argument.rule(self, view)
        if argument.extent is Extent.OWN:
            return view
        if argument.dim and view.name != self._first.name:
            if argument.extent is Extent.IDS and len(view.shape) != len(self.shape):
                view = view._replace(shape=(*view.shape, 1), axes=(*view.axes, None))
            view = self.with_own_dim(view, argument.dim)
        return self._extended(view, argument.extent)

    def with_own_dim(self, view: View, dim: str) -> View:
        """Make its last axis the named dimension, whose length all arrays must agree on."""
        if not view.shape or self.dims.setdefault(dim, view.shape[-1]) != view.shape[-1]:
            length = f"{self.dims[dim]} " if dim in self.dims else ""
            raise ValueError(
                f"{view.name} has shape {view.shape}, expected a last axis of {length}{dim}"
            )
        return view.with_own_dim(dim)

    def _extended(self, view: View, extent: Extent) -> View:
        first = self._first
        match extent:
            case Extent.PER_ROW_OR_BROADCAST if len(view.shape) == len(self.shape) - 1:
                return self._per_row(view)
            case Extent.BROADCAST | Extent.PER_ROW_OR_BROADCAST:
                return view.broadcast_to(self.shape, f"{first.name}'s shape")
            case Extent.PER_SAMPLE:
                samples, what = self.shape_along(self.sample_axes), "the shape of the samples"
                return view.broadcast_to(samples, what).along(self.sample_axes, self.shape)
            case Extent.PER_CLASS:
                return self._class_weights(view)
            case Extent.IDS_OR_PROBABILITIES if self._holds_probabilities(view):
                self.kernel = self.settings.probability_kernel or self.kernel
                return view
            case Extent.IDS | Extent.IDS_OR_PROBABILITIES:
                return self._class_ids(view)
        require_same_shape(view, first)
        if extent is Extent.ID_LISTS:
            if self.classes >= 2**31:
                raise ValueError(
                    f"{first.name} has {self.classes} classes, expected fewer than 2**31"
                )
            self.expected[view.name] = f"{self.an_id}, or -1 to end the list"
        return view

    @property
    def an_id(self) -> str:
        return f"a whole class id in [0, {self.classes})"

    def _per_row(self, view: View) -> View:
        """Line up an array of one axis fewer with the rows, and never with the columns.

        Taking whichever fits would change its meaning whenever a batch happens to be square.
        """
        name, rows = view.name, self.shape[:-1]
        if view.shape == rows:
            return view.along(range(len(rows)), self.shape)
        if prod(view.shape) != 1:
            raise ValueError(
                f"{name} has shape {view.shape}, expected {rows} for one value in each row: "
                f"for one in each column, pass {name}[None, :]"
            )
        return view.broadcast_to(self.shape, f"{self._first.name}'s shape")

    def _add_bounds(self, name: str, bounds: Bounds | None) -> None:
        if bounds is not None:
            tiny = float(np.finfo(dtypes.computing_dtype(self.dtype)).tiny)
            self._bounds[name] = bounds._replace(low=tiny) if bounds.low == LEAST_NORMAL else bounds
            self.expected[name] = _RANGES.get(bounds, "a value in [{:g}, {:g}]".format(*bounds))

    def _class_ids(self, ids: View) -> View:
        shape, ignore_index = self.shape_along(self.sample_axes), self.settings.ignore_index
        if self.declaration.core_axis is CoreAxis.LAST and (shape, ids.shape) == ((), (1,)):
            ids = ids._replace(shape=(), axes=())  # as PyTorch allows
        if ids.shape != shape:
            found = ids.shape + self.own_length(ids)
            lists = ", or that with one more axis for several in a row" if ids.own_dim else ""
            raise ValueError(f"{ids.name} has shape {found}, expected {shape} for class ids{lists}")
        if lengths := self.own_length(ids):
            require_countable(ids.name, self.batch + shape + lengths)
            if lengths[0] >= 2**31:
                raise ValueError(f"{ids.name} has {lengths[0]} ids in a row, expected under 2**31")
        ignoring = "" if ignore_index is None else f" or ignore_index, {ignore_index}"
        self.ids, self._ignored_label = ids.name, label_as_read(ignore_index, ids.dtype)
        self.expected[ids.name] = self.an_id + ignoring
        return ids.along(self.sample_axes, self.shape)

    def _class_weights(self, weight: View) -> View:
        if weight.shape != (self.classes,):
            raise ValueError(
                f"{weight.name} has shape {weight.shape}, expected one per class, "
                f"({self.classes},): use sample_weight to weigh samples"
            )
        if self.core_axis is None:
            return weight._replace(shape=(), axes=())
        return weight.along([self.core_axis], self.shape)

    def _holds_probabilities(self, target: View) -> bool:
        shape, ids_shape = self.shape, self.shape_along(self.sample_axes)
        if target.shape == ids_shape:
            return False
        if target.shape != shape:
            raise ValueError(
                f"target has shape {target.shape}, expected {ids_shape} for class ids "
                f"or {shape} for probabilities"
            )
        if dtypes.is_integer(target.dtype) and (len(shape) == 1 or self.classes == 1):
            raise ValueError(
                f"target has dtype {target.dtype} and input's shape, {shape}, expected class ids "
                f"of shape {ids_shape}: for one logit per sample, use "
                "binary_cross_entropy_with_logits"
            )
        return True


def label_as_read(label: int | None, dtype: Dtype) -> int | None:
    """Return the int64 that kernels see for `label` in this dtype, or None if it has no such id."""
    if label is None:
        return None
    if dtype == np.uint64:
        return int(np.uint64(label).view(np.int64)) if 0 <= label < 2**64 else None
    # Kernels read a fractional id as the lowest int64.
    lowest = -(2**63) if dtypes.is_integer(dtype) else 1 - 2**63
    return label if lowest <= label < 2**63 else None
