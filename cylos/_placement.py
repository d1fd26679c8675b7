"""Which of a loss's axes each argument runs along, as the planner lines them up."""

from collections.abc import Mapping

from cylos._arrays import Array
from cylos._dtypes import Dtype
from cylos._reductions import Problem, common_operands
from cylos._views import Placement, View


def labelled_views(arrays: Mapping[str, Array]) -> dict[str, View]:
    """Give axis i a stride of i + 1, so that wherever the planner moves it, it can be found."""
    return {
        name: View(name, _native(a.dtype), a.shape, tuple(range(1, a.ndim + 1)))
        for name, a in arrays.items()
    }


def _native(dtype: Dtype) -> Dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")  # StringDType cannot be asked


def placements_of(
    arrays: Mapping[str, Array], problem: Problem, reduction: str
) -> dict[str, Placement]:
    """`problem` is lined up from labelled views. Its axes are the batch's, then the input's."""
    placements = {}
    for view in (problem.own.operands | common_operands(problem, reduction)).values():
        axis_of = {label: axis for axis, label in enumerate(view.all_strides)}
        placements[view.name] = tuple(axis_of.get(i + 1) for i in range(arrays[view.name].ndim))
    return placements
