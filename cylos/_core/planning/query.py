"""All that a call's plans depend on, besides its arrays' layouts."""

from collections.abc import Collection
from typing import NamedTuple

from cylos._core.arrays.views import Shape
from cylos._core.declarations.kernel import Kernel
from cylos._core.declarations.operator import Declaration, Settings
from cylos._core.planning.batching import Batching


class Query(NamedTuple):
    declaration: Declaration
    kernel: Kernel
    settings: Settings
    batching: Batching
    # Among the declared results, the gradients and "hessian", or else "denominator" alone. With
    # none, the call only checks its arguments' values.
    results: tuple[str, ...]
    reduction: str = "none"  # or "mean" or "sum"
    reduce_axes: Shape | None = None
    is_batch_mean: bool = False  # the mean counts only the first axis
    keeps_first_axis: bool = False  # whatever the number of axes that it reduces

    @property
    def total(self) -> str | None:
        """The result that is a sum over samples, and a scalar if it has no axes left."""
        if self.results == ("denominator",):
            return "denominator"
        return "value" if self.reduction != "none" and "value" in self.results else None

    def parts(self, given: Collection[str]) -> list[tuple["Query", Collection[str]]]:
        """Return the queries that answer this one in turn, each with the arrays that it may read.

        Those are among the `given` arguments and the results of earlier parts.
        """
        split = self.declaration.parts
        return split(self, given) if split else [(self, given)]
