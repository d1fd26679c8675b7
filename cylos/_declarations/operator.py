"""What an operator takes and returns, whichever kernel runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from typing import Any, NamedTuple

import numpy as np

from cylos._arrays.dtypes import Dtype
from cylos._declarations.kernel import Kernel

Check = Callable[[str, Any], Any]  # takes an option's name and value, and returns a plain value


class Bounds(NamedTuple):
    """The values that an array may hold, both ends included."""

    low: float
    high: float
    of_magnitude: bool = False  # the sign is then free


LEAST_NORMAL = float(np.finfo(np.float64).tiny)  # as a bound, it is float32's for that type

PROBABILITY = Bounds(0.0, 1.0)
# Smoothing and half-precision arithmetic leave targets slightly outside [0, 1].
NEARLY_PROBABILITY = Bounds(-0.01, 1.01)
NON_NEGATIVE = Bounds(0.0, inf)
POSITIVE = Bounds(LEAST_NORMAL, inf)
# Labels of 0 and 1 are a common mistake where 1 and -1 are meant, and would train in silence.
SIGNS = Bounds(LEAST_NORMAL, inf, of_magnitude=True)

REDUCTIONS = ("mean", "sum", "none")


class CoreAxis(Enum):
    """The first array's axis that one sample takes in whole, as a gufunc's core dimension."""

    NONE = auto()
    LAST = auto()  # a 0-d array counts as a row of one
    CHOSEN = auto()  # by the option `axis`


class Extent(Enum):
    """An array's shape, in terms of the first array's."""

    SAME = auto()
    BROADCAST = auto()
    PER_ROW_OR_BROADCAST = auto()  # with one axis fewer it lacks the last, or else as BROADCAST
    PER_CLASS = auto()  # the core axis alone
    PER_SAMPLE = auto()  # it broadcasts to all but the core axis
    IDS = auto()  # all but the core axis. It holds class ids.
    IDS_OR_PROBABILITIES = auto()  # as IDS, or the same
    ID_LISTS = auto()  # the same. Each row lists class ids up to a -1.
    LENGTHS = auto()  # all but the core axis and the frames
    SEQUENCES = auto()  # as LENGTHS with an axis of labels, or else one axis of all the labels
    OWN = auto()  # the operator checks it


class Argument(NamedTuple):
    """An array that an operator takes."""

    extent: Extent = Extent.SAME
    bounds: Bounds | None = None  # of its values, unless they are class ids
    differentiable: bool = True  # likewise
    role: str | None = None  # if the kernel has another name for it


class Output(NamedTuple):
    """An array that an operator returns, in the first array's shape and memory order."""

    has_core_axis: bool = True  # if not, it is of the computing type
    dtype: Dtype | None = None  # if it does not follow the first array's


@dataclass(frozen=True, eq=False)
class Declaration:
    """Planning, vmap, Dask, PyTorch, boosting, the tests and the docs all read this."""

    arrays: Mapping[str, Argument]  # the first sets the shape and the precision
    options: Mapping[str, Check] = field(default_factory=dict)
    core_axis: CoreAxis = CoreAxis.NONE
    is_at_most_2d: bool = False
    refuses_one_class: str = ""  # the reason, if its core axis needs two or more
    has_frames: bool = False  # the first array's first axis is time, which a sample takes in too
    # A loss's usual ones follow from the rest. Any that it declares are sums for each class.
    results: Mapping[str, Output] = field(default_factory=dict)

    # Of losses:
    wrt: str | tuple[str, ...] = "input"  # the gradients that its methods return by default
    has_class_values: bool = False  # its unreduced loss has the core axis alone
    averages_core_axis: bool = False  # its kernel returns the sum
    mean_divides_by_weight: bool = False  # that of the elements, or of the class ids
    reductions: tuple[str, ...] = REDUCTIONS
    reduction: str = "mean"  # the default

    @property
    def first(self) -> str:
        return next(iter(self.arrays))

    @property
    def differentiable(self) -> tuple[str, ...]:
        return tuple(name for name, array in self.arrays.items() if array.differentiable)


class Settings(NamedTuple):
    """What a call's options change in its plans."""

    axis: int | None = None
    ignore_index: int | None = None
    bounds: tuple[tuple[str, Bounds], ...] = ()  # in place of the declared ones
    probability_kernel: Kernel | None = None  # takes over where the target holds those
    blank: int | None = None  # the class that no sequence may list


class Selection(NamedTuple):
    """What a loss's definition makes of its options."""

    kernel: Kernel
    options: Mapping[str, float] = {}  # the kernel's, which may change from call to call at no cost
    settings: Settings = Settings()


INPUT_AND_TARGET = {"input": Argument(), "target": Argument()}
INPUT_AND_SIGNS = {"input": Argument(), "target": Argument(bounds=SIGNS)}
ELEMENT_WEIGHT = Argument(Extent.BROADCAST, differentiable=False)
CLASS_WEIGHT = Argument(Extent.PER_CLASS, differentiable=False)
