"""What an operator takes and returns, whichever kernel runs it."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from cylos._core.arrays.dtypes import Dtype
from cylos._core.arrays.views import View
from cylos._core.declarations.arguments import Argument, Bounds, CoreAxis
from cylos._core.declarations.kernel import Kernel

Check = Callable[[str, Any], Any]  # takes an option's name and value, and returns a plain value
Views = Mapping[str, View]

REDUCTIONS = ("mean", "sum", "none")


class Axes(Enum):
    """Which of the first array's axes a result has. The loss's are yet to be reduced."""

    ALL = auto()
    SAMPLES = auto()
    GROUPS = auto()  # those of the samples' that the reduction leaves
    CLASSES = auto()
    NONE = auto()


class Output(NamedTuple):
    """An array that an operator returns, in the first array's memory order."""

    axes: Axes = Axes.ALL
    # By default, the first array's float type if it has all axes, or else the computing type.
    dtype: Dtype | None = None
    incoming: str | None = None  # the keyword by which the backward pass takes its gradient
    of_masked: float = 0  # what it holds for a sample that is masked
    like: str | None = None  # an array whose named dimension it has as a last axis, if that has one
    dim: str | None = None  # a named dimension that it always has as a last axis
    # If its options change its axes, this takes the first array's shape, the core axis and the
    # options. It returns the result's length along each of the first array's axes that it has.
    lengths: Callable[..., dict[int, Any]] | None = None


LOSS_OF_SAMPLES = Output(Axes.SAMPLES, incoming="grad_output")


class Head(Protocol):
    """Linear layers that stand in front of a row operator, and give it its logits."""

    @property
    def of_logits(self) -> "Declaration":
        """The row operator's."""

    @property
    def layers(self) -> Mapping[str, tuple[str, str, str]]:
        """The names of each one's input, weight and bias, by the name of its logits."""

    def line_up(self, given: Views) -> tuple[Views, Views]:
        """Return the row operator's arguments, and the layers' arrays in the logits' shape."""

    def run(self, call: Any, caller: Any) -> dict[str, Any]:
        """Run a call in place of the prepared one, and return its results by name."""


@dataclass(frozen=True, eq=False)
class Declaration:
    """Planning, vmap, Dask, PyTorch, JAX, boosting, the tests and the docs all read this.

    The defaults are those of a loss. Any other operator declares its results, and no reductions.
    """

    arrays: Mapping[str, Argument]  # the first sets the shape and the precision
    options: Mapping[str, Check] = field(default_factory=dict)
    core_axis: CoreAxis = CoreAxis.NONE
    is_at_most_2d: bool = False
    results: Mapping[str, Output] = field(default_factory=lambda: {"value": LOSS_OF_SAMPLES})
    returns: Any = None  # the named tuple that holds them, if there are several
    wrt: str | tuple[str, ...] = "input"  # the gradients that its methods return by default

    reductions: tuple[str, ...] = REDUCTIONS
    reduction: str = "mean"  # the default
    averages_core_axis: bool = False  # its kernel returns the sum
    mean_divides_by_weight: bool = False  # that of the elements, or of the class ids
    may_narrow: bool = False  # a result's `out` may have any float type

    # For an operator of several kernels in turn, this splits a query: see `Query.parts`.
    parts: Callable[..., Any] | None = None
    head: Head | None = None

    @cached_property
    def first(self) -> str:
        return next(iter(self.arrays))

    @cached_property
    def leading_dim(self) -> str | None:
        """The name of the first array's first axis, if a sample takes that in whole."""
        return self.arrays[self.first].dim

    @cached_property
    def differentiable(self) -> tuple[str, ...]:
        return tuple(name for name, array in self.arrays.items() if array.differentiable)

    @cached_property
    def incoming(self) -> dict[str, str]:
        """The keywords of the backward pass, by the results whose gradients they are."""
        return {name: out.incoming for name, out in self.results.items() if out.incoming}

    @cached_property
    def is_loss(self) -> bool:
        return bool(self.reductions)


class Settings(NamedTuple):
    """What a call's options change in its plans."""

    axis: int | None = None
    ignore_index: int | None = None
    bounds: tuple[tuple[str, Bounds], ...] = ()  # in place of any declared ones
    probability_kernel: Kernel | None = None  # takes over where the target holds those
    for_rules: Hashable = None  # whatever else its arguments' own rules read


class Selection(NamedTuple):
    """What an operator's definition makes of its options."""

    kernel: Kernel
    options: Mapping[str, float] = {}  # the kernel's, which may change from call to call at no cost
    settings: Settings = Settings()
