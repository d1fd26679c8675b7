"""Array layouts without their data. Broadcasting here is arithmetic on strides."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple, Self, TypeVar

from cylos._dtypes import Dtype, is_real

Shape = tuple[int, ...]
# For each axis of an argument, the call's axis that it runs along, or None where it stretches.
Placement = tuple[int | None, ...]

T = TypeVar("T")

_MOST_AXES = 64  # NumPy's limit
# Below this, a result's bytes fit 63 bits, and so do a fault's position and slot together.
_TOO_MANY_ELEMENTS = 2**59

ENCODE_LABELS = "encode string labels as class ids, as np.unique(return_inverse=True) does"
_REMEDIES = {  # by the dtype's kind
    **dict.fromkeys("UST", f": {ENCODE_LABELS}"),
    "O": f": replace missing values, {ENCODE_LABELS}, and convert with .astype(float)",
}


def without(items: tuple[T, ...], axis: int | None) -> tuple[T, ...]:
    return items if axis is None else items[:axis] + items[axis + 1 :]


def inserted(items: tuple[T, ...], axis: int | None, item: T) -> tuple[T, ...]:
    return items if axis is None else (*items[:axis], item, *items[axis:])


class View(NamedTuple):
    """One example of an argument, and the strides that lead to the others under vmap."""

    name: str
    dtype: Dtype
    shape: Shape
    strides: Shape
    batch_strides: Shape = ()

    @property
    def all_strides(self) -> Shape:
        return self.batch_strides + self.strides

    def broadcast_to(self, shape: Shape, what: str) -> Self:
        """Align the last axes, as NumPy does."""
        missing = max(len(shape) - len(self.shape), 0)
        expected = f"one that broadcasts to {what}, {shape}"
        return self._stretch(shape, missing, 0, expected)

    def lead(self, shape: Shape, what: str) -> Self:
        """Align the first axes."""
        missing = max(len(shape) - len(self.shape), 0)
        return self._stretch(shape, 0, missing, f"a leading part of {what}, {shape}")

    def repeat_along(self, axis: int | None, shape: Shape) -> Self:
        """Add the one axis of `shape` that this view lacks."""
        return self._replace(shape=shape, strides=inserted(self.strides, axis, 0))

    def _stretch(self, shape: Shape, before: int, after: int, expected: str) -> Self:
        lengths = (1,) * before + self.shape + (1,) * after
        strides = (0,) * before + self.strides + (0,) * after
        if len(lengths) != len(shape) or any(
            length not in (1, wanted) for length, wanted in zip(lengths, shape, strict=True)
        ):
            raise ValueError(f"{self.name} has shape {self.shape}, expected {expected}")
        strides = tuple(0 if n == 1 else s for n, s in zip(lengths, strides, strict=True))
        return self._replace(shape=shape, strides=strides)


def memory_order(view: View) -> Shape:
    """Return the axes from outermost to innermost. Those that do not move keep their place."""
    moving = [axis for axis, stride in enumerate(view.strides) if stride and view.shape[axis] > 1]
    ranked = iter(sorted(moving, key=lambda axis: -abs(view.strides[axis])))
    return tuple(next(ranked) if axis in moving else axis for axis in range(len(view.shape)))


def order_without(order: Shape, axis: int | None) -> Shape:
    """Return the memory order of an array that lacks one of these axes."""
    return order if axis is None else tuple(a - (a > axis) for a in order if a != axis)


def dense_strides(shape: Shape, order: Sequence[int], itemsize: int) -> Shape:
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= shape[axis]
    return tuple(strides)


def require_countable(what: str, shape: Shape) -> None:
    """Refuse what broadcasting makes possible. NumPy counts an empty axis as 1 here too."""
    if len(shape) > _MOST_AXES:
        raise ValueError(f"{what} has {len(shape)} axes, expected at most {_MOST_AXES}")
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
