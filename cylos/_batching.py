"""Which axis of each argument vmap runs over."""

from collections.abc import Mapping
from typing import NamedTuple

from cylos._views import Shape, View, inserted, without

Level = tuple[tuple[str, int], ...]  # the batched arguments' names and axes


class Batching(NamedTuple):
    """One level for each nested vmap, outermost first. A plain loss has none."""

    levels: tuple[Level, ...] = ()

    def split(self, views: Mapping[str, View]) -> tuple[Shape, Mapping[str, View]]:
        """Return the batch's shape, and each argument as one example sees it."""
        batch = []
        for level in self.levels:
            axes = {name: _checked(views[name], axis) for name, axis in level if name in views}
            batch.append(_common_length({name: views[name].shape[a] for name, a in axes.items()}))
            views = {name: _peel(view, axes.get(name)) for name, view in views.items()}
        return tuple(batch), views

    def leads(self, name: str) -> bool:
        """Whether the argument's batch axes are its first, as those of results are."""
        return all((name, 0) in level for level in self.levels)

    def index_into(self, name: str, index: Shape) -> Shape:
        """Turn an index over the batch's axes and an example's into one over the argument's."""
        batch_index, index = index[: len(self.levels)], index[len(self.levels) :]
        for level, position in zip(self.levels[::-1], batch_index[::-1], strict=True):
            axis = dict(level).get(name)
            index = inserted(index, None if axis is None else axis % (len(index) + 1), position)
        return index


def _checked(view: View, axis: int) -> int:
    ndim = len(view.shape)
    if not -ndim <= axis < ndim:
        raise ValueError(
            f"in_axes is {axis} for {view.name}, expected an axis of its shape, {view.shape}"
        )
    return axis % ndim


def _common_length(lengths: dict[str, int]) -> int:
    if not lengths:
        raise ValueError("in_axes batches none of this call's arguments, expected at least one")
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{length} for {name}" for name, length in lengths.items())
        raise ValueError(f"batch sizes are {found}, expected them to be equal")
    return next(iter(lengths.values()))


def _peel(view: View, axis: int | None) -> View:
    return view._replace(
        shape=without(view.shape, axis),
        strides=without(view.strides, axis),
        batch_strides=(*view.batch_strides, 0 if axis is None else view.strides[axis]),
    )
