"""Array layouts without their data. Broadcasting here is arithmetic on strides."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, Self, TypeVar

from cylos._core.arrays.dtypes import Dtype, is_real

Shape = tuple[int, ...]
# For each axis of an argument, the call's axis that it runs along, or None if there is none:
# the argument stretches there, or it is a named dimension that the first array lacks.
Placement = tuple[int | None, ...]

T = TypeVar("T")

MOST_AXES = 64  # NumPy's limit
# Below this, a result's bytes fit 63 bits, and so do a fault's position and role together.
_TOO_MANY_ELEMENTS = 2**59

ENCODE_LABELS = "encode string labels as class ids, as np.unique(return_inverse=True) does"
_REMEDIES = {  # by the dtype's kind
    **dict.fromkeys("UST", f": {ENCODE_LABELS}"),
    "O": f": replace missing values, {ENCODE_LABELS}, and convert with .astype(float)",
}


def without(items: tuple[T, ...], axis: int | None) -> tuple[T, ...]:
    return items if axis is None else items[:axis] + items[axis + 1 :]


class View(NamedTuple):
    """One example of an array as a call sees it, and the way to the others under vmap."""

    name: str
    dtype: Dtype
    shape: Shape
    array_strides: Shape
    # The array's own axis behind each of the view's, or None where the view repeats it.
    axes: tuple[int | None, ...]
    batch_axes: tuple[int | None, ...] = ()
    # A named dimension that the first array lacks, and the array's own axis along it, or None
    # if the view repeats the array there.
    own_dim: tuple[str, int | None] | None = None
    start: Shape = ()  # the array's index at which the view begins, unless that is all zeros

    @property
    def offset(self) -> int:
        """The bytes from the array's address to the view's."""
        return sum(i * stride for i, stride in zip(self.start, self.array_strides, strict=False))

    @property
    def all_strides(self) -> Shape:
        """Along the batch's axes, and then the example's."""
        return tuple(0 if a is None else self.array_strides[a] for a in self.batch_axes + self.axes)

    @property
    def strides(self) -> Shape:
        return self.all_strides[len(self.batch_axes) :]

    @property
    def placement(self) -> Placement:
        places = {axis: place for place, axis in enumerate(self.batch_axes + self.axes)}
        return tuple(map(places.get, range(len(self.array_strides))))

    @property
    def own_axis(self) -> int | None:
        """The array's axis along its named dimension, if it has one."""
        return self.own_dim[1] if self.own_dim else None

    @property
    def repeated_axes(self) -> Shape:
        """Those along which the array broadcasts, and so along which its gradient is summed."""
        return tuple(i for i, axis in enumerate(self.axes) if axis is None and self.shape[i] != 1)

    def batched(self, axis: int | None) -> Self:
        """Give up an axis to the batch. With None, all examples share the view."""
        return self._replace(
            shape=without(self.shape, axis),
            axes=without(self.axes, axis),
            batch_axes=(*self.batch_axes, None if axis is None else self.axes[axis]),
        )

    def after_first(self) -> Self:
        """Return what `[..., 1:]` would."""
        start = tuple(int(axis == self.axes[-1]) for axis in range(len(self.array_strides)))
        return self._replace(shape=(*self.shape[:-1], self.shape[-1] - 1), start=start)

    def with_own_dim(self, dim: str) -> Self:
        """Give up the last axis to a named dimension."""
        *axes, last = self.axes
        return self._replace(shape=self.shape[:-1], axes=tuple(axes), own_dim=(dim, last))

    def along(self, places: Sequence[int], shape: Shape) -> Self:
        """Lay the view's axes along these of `shape`'s, and repeat it along the others."""
        axes = dict(zip(places, self.axes, strict=True))
        return self._replace(shape=shape, axes=tuple(map(axes.get, range(len(shape)))))

    def lined_up_like(self, seen: "View", given: "View") -> Self:
        """Do to this view what made `seen` of `given`, which has this one's shape."""
        ours: dict[int | None, Any] = dict(zip(given.axes, self.axes, strict=True))
        own_dim = seen.own_dim and (seen.own_dim[0], ours[seen.own_dim[1]])
        return self._replace(
            shape=seen.shape, axes=tuple(map(ours.get, seen.axes)), own_dim=own_dim
        )

    def broadcast_to(self, shape: Shape, what: str) -> Self:
        """Align the last axes, as NumPy does."""
        missing = max(len(shape) - len(self.shape), 0)
        expected = f"one that broadcasts to {what}, {shape}"
        return self._stretch(shape, missing, 0, expected)

    def lead(self, shape: Shape, what: str) -> Self:
        """Align the first axes."""
        missing = max(len(shape) - len(self.shape), 0)
        return self._stretch(shape, 0, missing, f"a leading part of {what}, {shape}")

    def _stretch(self, shape: Shape, before: int, after: int, expected: str) -> Self:
        lengths = (1,) * before + self.shape + (1,) * after
        axes = (None,) * before + self.axes + (None,) * after
        if len(lengths) != len(shape) or any(
            length not in (1, wanted) for length, wanted in zip(lengths, shape, strict=True)
        ):
            raise ValueError(f"{self.name} has shape {self.shape}, expected {expected}")
        axes = tuple(None if n == 1 else axis for n, axis in zip(lengths, axes, strict=True))
        return self._replace(shape=shape, axes=axes)


def view_of(name: str, array: Any) -> View:
    """A lazy array has no strides, and gets zeros."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    strides = getattr(array, "strides", (0,) * array.ndim)
    return View(name, dtype, array.shape, strides, tuple(range(array.ndim)))


def views_of(arrays: Mapping[str, Any]) -> dict[str, View]:
    return {name: view_of(name, array) for name, array in arrays.items()}


def memory_order(view: View) -> Shape:
    """Return the axes from outermost to innermost. Those that do not move keep their place."""
    strides = view.strides
    moving = [axis for axis, stride in enumerate(strides) if stride and view.shape[axis] > 1]
    ranked = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
    return tuple(next(ranked) if axis in moving else axis for axis in range(len(view.shape)))


def dense_strides(shape: Shape, order: Sequence[int], itemsize: int) -> Shape:
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= shape[axis]
    return tuple(strides)


def require_countable(what: str, shape: Shape) -> None:
    """Refuse what broadcasting makes possible. NumPy counts an empty axis as 1 here too."""
    if len(shape) > MOST_AXES:
        raise ValueError(f"{what} has {len(shape)} axes, expected at most {MOST_AXES}")
    if prod(filter(None, shape)) >= _TOO_MANY_ELEMENTS:
        raise ValueError(f"{what} has shape {shape}, expected fewer than 2**59 elements")


def require_real(views: Mapping[str, View]) -> None:
    for name, view in views.items():
        if not is_real(view.dtype):
            remedy = _REMEDIES.get(view.dtype.kind, "")
            raise TypeError(f"{name} has dtype {view.dtype}, expected real numbers{remedy}")


def require_same_shape(target: View, input: View) -> None:
    if target.shape == input.shape:
        return
    message = f"{target.name} has shape {target.shape}, expected {input.name}'s, {input.shape}"
    if [n for n in target.shape if n != 1] == [n for n in input.shape if n != 1]:
        raise ValueError(f"{message}: use {target.name}.reshape({input.name}.shape)")
    raise ValueError(f"{message}: it does not broadcast, but np.broadcast_to does so at no cost")
