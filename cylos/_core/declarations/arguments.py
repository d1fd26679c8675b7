"""The arrays that an operator takes: their shapes, and the values that they may hold."""

from collections.abc import Callable
from enum import Enum, auto
from math import inf
from typing import Any, NamedTuple

import numpy as np

from cylos._core.arrays.views import View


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
    OWN = auto()  # as its argument's `rule` has it


class Argument(NamedTuple):
    """An array that an operator takes."""

    extent: Extent = Extent.SAME
    bounds: Bounds | None = None  # of its values, unless they are class ids
    differentiable: bool = True  # likewise
    role: str | None = None  # if the kernel has another name for it
    # A named dimension of the kernel's. The first array has it as its first axis. Any other has it
    # as one more axis after those of its extent: IDS with a `dim` is of shape (rows, K). Class ids
    # may also lack that axis, and the dimension's length is then 1.
    dim: str | None = None
    # What only this operator asks of the array. It takes the `Alignment` and the array's view, and
    # returns the view, lined up if the extent is OWN.
    rule: Callable[[Any, View], View] | None = None


INPUT_AND_TARGET = {"input": Argument(), "target": Argument()}
INPUT_AND_SIGNS = {"input": Argument(), "target": Argument(bounds=SIGNS)}
ELEMENT_WEIGHT = Argument(Extent.BROADCAST, differentiable=False)
CLASS_WEIGHT = Argument(Extent.PER_CLASS, differentiable=False)
