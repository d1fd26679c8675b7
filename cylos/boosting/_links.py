"""What a raw score means, and the range in which the best constant score lies."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cylos._arrays import Array

# Stands in for the log of 0: exp(-36) is about float64's epsilon.
LOG_OF_NOTHING = -36.0


class Link(NamedTuple):
    inverse: Callable[[Array], Array]
    bracket: Callable[[Array], tuple[Array, Array]]  # for each column of targets


def _sigmoid(scores: Array) -> Array:
    odds_against_likelier = np.exp(-abs(scores))
    return np.where(scores < 0, odds_against_likelier, 1) / (1 + odds_against_likelier)


def _up_to_log_of_largest(target: Array) -> tuple[Array, Array]:
    largest = target.max(axis=0)
    high = np.log(np.where(largest > 0, largest, 1))
    return high + LOG_OF_NOTHING, high


IDENTITY = Link(np.copy, lambda target: (target.min(axis=0), target.max(axis=0)))
LOGIT = Link(_sigmoid, lambda target: (LOG_OF_NOTHING, -LOG_OF_NOTHING))
LOG = Link(np.exp, _up_to_log_of_largest)
