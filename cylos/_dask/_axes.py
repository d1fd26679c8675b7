"""Which of a call's axes each argument runs along, as the in-memory planner lines them up."""

from collections.abc import Mapping
from typing import NamedTuple

from cylos._arrays import Array
from cylos._batching import Batching
from cylos._evaluate import Request
from cylos._reductions import common_operands, line_up, share_operands
from cylos._views import Shape, View

# For each axis of an argument, the call's axis that it runs along, or None where it stretches.
Placement = tuple[int | None, ...]


class Axes(NamedTuple):
    """A call's axes, which are the batch's and then the input's."""

    shape: Shape
    batch: Shape
    placements: Mapping[str, Placement]
    rows: Shape  # the axis that one sample's loss takes in, if there is one
    uncounted: Shape  # the axes that a mean does not count
    shares_from: tuple[str, ...]  # the arguments that a mean's denominator reads
    mean_count: int  # that denominator, if there are none

    @property
    def of_example(self) -> Shape:
        return tuple(range(len(self.batch), len(self.shape)))


def labelled_views(arrays: Mapping[str, Array]) -> dict[str, View]:
    """Give axis i a stride of i + 1, so that wherever the planner moves it, it can be found."""
    return {
        name: View(name, a.dtype.newbyteorder("="), a.shape, tuple(range(1, a.ndim + 1)))
        for name, a in arrays.items()
    }


def find_axes(
    arrays: Mapping[str, Array], request: Request, batching: Batching, reduction: str
) -> Axes:
    """Check the arguments' shapes and dtypes, and line them up. No values are read."""
    problem = line_up(labelled_views(arrays), request.family, request.settings, batching)
    own, first = problem.own, len(problem.batch)
    operands = own.operands | common_operands(problem, reduction)
    placements = {}
    for view in operands.values():
        axis_of = {label: axis for axis, label in enumerate(view.all_strides)}
        placements[view.name] = tuple(axis_of.get(i + 1) for i in range(arrays[view.name].ndim))
    shape = problem.batch + problem.input_shape
    return Axes(
        shape,
        problem.batch,
        placements,
        () if own.row_axis is None else (first + own.row_axis,),
        () if own.counted_axes is None else tuple(range(first + own.counted_axes, len(shape))),
        tuple(view.name for view in share_operands(own, operands).values()),
        problem.mean_count,
    )
