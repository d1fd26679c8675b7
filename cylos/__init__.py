"""Fused loss kernels: a loss and its gradient from one call, at the speed of memory."""

from cylos._arithmetic import addcdiv, addcmul
from cylos._classification import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    sigmoid_cross_entropy_with_logits,
)
from cylos._multilabel import multilabel_margin_loss
from cylos._regression import huber_loss, mse_loss, smooth_l1_loss
from cylos._softmax_output import softmax_output, softmax_output_backward
from cylos._threads import get_num_threads, set_num_threads
from cylos._vmap import vmap

__version__ = "0.1.0"

__all__ = [
    "addcdiv",
    "addcmul",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "get_num_threads",
    "huber_loss",
    "mse_loss",
    "multilabel_margin_loss",
    "set_num_threads",
    "sigmoid_cross_entropy_with_logits",
    "smooth_l1_loss",
    "softmax_output",
    "softmax_output_backward",
    "vmap",
]
