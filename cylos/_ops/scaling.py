"""Multiplying a gradient that was found early by the incoming one, and rounding it, in one pass."""

from cylos._core.arrays.conversion import Array
from cylos._core.calls.prepared import Call
from cylos._core.declarations.arguments import Argument, Extent
from cylos._core.declarations.formula import Formula, Terms
from cylos._core.declarations.operator import Declaration, Output, Settings
from cylos._core.planning.batching import Batching
from cylos._core.planning.query import Query
from cylos._core.tracing.primitives import times, where
from cylos._core.tracing.program import Traced


@Formula
def scaled_gradient(grad: Traced, factor: Traced) -> Terms:
    """A zero in either cancels an infinity or a NaN in the other, as in a backward pass."""
    return Terms(where(factor == 0, 0, times(grad, factor)), {})


_DECLARATION = Declaration(
    {"grad": Argument(), "factor": Argument(Extent.BROADCAST)},
    results={"value": Output()},
    reductions=(),
    may_narrow=True,
)
_QUERY = Query(_DECLARATION, scaled_gradient, Settings(), Batching(), ("value",))


def scaling_call(grad: Array, factor: Array, out: Array) -> Call:
    return Call(_QUERY, {"grad": grad, "factor": factor}, outs={"value": out}, check=False)
