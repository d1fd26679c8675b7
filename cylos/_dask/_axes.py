"""A call's axes, and what cutting it into blocks must know of them."""

from collections.abc import Mapping
from typing import NamedTuple

from cylos._arrays import Array
from cylos._batching import Batching
from cylos._evaluate import Request
from cylos._placement import labelled_views, placements_of
from cylos._reductions import common_operands, line_up, share_operands
from cylos._views import Placement, Shape, require_countable

_MOST_AXES = 32  # Dask iterates over chunks with functions of NumPy's that stop here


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


def find_axes(
    arrays: Mapping[str, Array], request: Request, batching: Batching, reduction: str
) -> Axes:
    """Check the arguments' shapes and dtypes, and line them up. No values are read."""
    problem = line_up(labelled_views(arrays), request.family, request.settings, batching)
    own, first = problem.own, len(problem.batch)
    operands = own.operands | common_operands(problem, reduction)
    shape = problem.batch + problem.input_shape
    require_countable("input, as broadcast,", shape)
    if len(shape) > _MOST_AXES:
        raise ValueError(f"input has {len(shape)} axes, expected at most {_MOST_AXES} with Dask")
    return Axes(
        shape,
        problem.batch,
        placements_of(arrays, problem, reduction),
        () if own.row_axis is None else (first + own.row_axis,),
        () if own.counted_axes is None else tuple(range(first + own.counted_axes, len(shape))),
        tuple(view.name for view in share_operands(own, operands).values()),
        problem.mean_count,
    )
