"""Finding each of a call's results a place: in `out`, or in an array to be allocated."""

from collections.abc import Mapping, Sequence

from cylos._core.arrays.dtypes import Dtype
from cylos._core.arrays.views import Shape, View
from cylos._core.plan import Allocation


class Results:
    def __init__(
        self, outs: Mapping[str, View], batch: Shape = (), may_narrow: bool = False
    ) -> None:
        self._outs, self._batch, self._may_narrow = outs, batch, may_narrow
        self.allocations: list[Allocation] = []

    def add(self, name: str, dtypes: Sequence[Dtype], shape: Shape, order: Sequence[int]) -> View:
        """Return the view of one example's result. Its `out` may have any of the dtypes.

        A new array has the first. It has the batch's axes outermost, and then the example's in
        `order`.
        """
        first, whole = len(self._batch), self._batch + shape
        if (view := self._outs.get(name)) is None:
            axes = [*range(first), *(first + axis for axis in order)]
            transposition = None if axes == sorted(axes) else tuple(map(axes.index, sorted(axes)))
            dense_shape = tuple(whole[axis] for axis in axes)
            self.allocations.append(Allocation(name, dtypes[0], dense_shape, transposition))
            view = self.allocations[-1].view
        elif view.shape != whole:
            raise ValueError(f"out has shape {view.shape}, expected {whole}")
        elif view.dtype not in dtypes and not self._may_narrow:
            expected = " or ".join(dict.fromkeys(map(str, dtypes)))
            raise TypeError(f"out has dtype {view.dtype}, expected {expected}")
        return view._replace(shape=shape, axes=view.axes[first:], batch_axes=view.axes[:first])
