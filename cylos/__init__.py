"""Fused loss kernels: a loss and its gradient from one call, at the speed of memory."""

from cylos._classification import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
)
from cylos._regression import huber_loss, mse_loss, smooth_l1_loss
from cylos._threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "get_num_threads",
    "huber_loss",
    "mse_loss",
    "set_num_threads",
    "smooth_l1_loss",
]
