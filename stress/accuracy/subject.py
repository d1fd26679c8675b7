"""What is measured: a function, its exact results, and who computes it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np


class Exact(NamedTuple):
    """One result of a plain formula, in a wider type than the one that is measured."""

    value: np.ndarray
    size: np.ndarray  # which errors are relative to
    bound: np.ndarray | float  # in eps
    scale: float = 1  # the constant factor of a term that may underflow to 0


class Case(NamedTuple):
    """A function of x alone. Each way to compute it gives all its results, in one order."""

    target: float | None
    exact: Callable[[np.ndarray], Sequence[Exact]]
    at_level: Callable[[str, np.ndarray], Sequence[np.ndarray]]
    in_torch: (
        Callable[[np.ndarray], Sequence[np.ndarray]] | None
    )  # if it has neither that nor a port


class Subject(NamedTuple):
    name: str
    results: Sequence[str]  # their labels
    bound: str
    cases: Sequence[Case]
    low: float = -np.inf
    high: float = np.inf
    takes_nan: bool = True

    def takes(self, x: np.ndarray) -> np.ndarray:
        """Which inputs are in the domain."""
        return (x >= self.low) & (x <= self.high) | (np.isnan(x) & self.takes_nan)
