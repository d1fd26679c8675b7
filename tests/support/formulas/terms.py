"""What a plain formula returns."""

from typing import NamedTuple

import numpy as np


class Terms(NamedTuple):
    """Unreduced results. A slack is the allowed error, in units of the computing type's eps."""

    loss: np.ndarray
    loss_slack: np.ndarray
    grad: np.ndarray
    grad_slack: np.ndarray
    share: np.ndarray | float = 1.0  # of the mean's denominator
    mask: np.ndarray | bool = False
    axis: int | None = None  # the input's axis that the loss lacks
    hessian: np.ndarray | None = None
    hessian_slack: np.ndarray | None = None
    hessian_gain: np.ndarray | float = 1.0  # on an exponential that may have underflowed to 0
    eps: np.ndarray | float | None = None  # an elementwise slack is this times its terms' sizes


def times(coefficient, x):
    return np.where(coefficient == 0, 0, coefficient * x)
