"""Fused loss kernels: a loss and its gradient from one call, at the speed of memory."""

from cylos._core.operator import vmap
from cylos._ops import scaling as _scaling  # noqa: F401, since the build compiles what is imported
from cylos._ops.arithmetic import addcdiv, addcmul
from cylos._ops.binary import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    multilabel_soft_margin_loss,
    sigmoid_cross_entropy_with_logits,
    sigmoid_focal_loss,
    soft_margin_loss,
)
from cylos._ops.counts import negative_binomial_nll_loss
from cylos._ops.ctc import ctc_loss
from cylos._ops.custom.loss import custom_loss
from cylos._ops.dice.loss import dice_loss
from cylos._ops.distances import cosine_embedding_loss, triplet_margin_loss
from cylos._ops.distillation import distillation_loss
from cylos._ops.likelihood import gaussian_nll_loss, kl_div, poisson_nll_loss, tweedie_loss
from cylos._ops.linear import (
    linear_cross_entropy,
    linear_distillation_loss,
    linear_token_statistics,
)
from cylos._ops.multiclass import cross_entropy, multi_margin_loss, nll_loss, softmax_focal_loss
from cylos._ops.multilabel import multilabel_margin_loss
from cylos._ops.ranking import hinge_embedding_loss, margin_ranking_loss
from cylos._ops.regression import (
    huber_loss,
    l1_loss,
    log_cosh_loss,
    mse_loss,
    pinball_loss,
    smooth_l1_loss,
)
from cylos._ops.softmax import log_softmax, logsumexp, softmax
from cylos._ops.softmax_output import softmax_output, softmax_output_backward
from cylos._ops.sparsemax import sparsemax_loss
from cylos._ops.token_statistics import TokenStatistics as TokenStatistics
from cylos._ops.token_statistics import token_statistics
from cylos._stored import alias_stored_modules as _alias_stored_modules
from cylos._threads import get_num_threads, set_num_threads

__version__ = "0.3.0"

__all__ = [
    "addcdiv",
    "addcmul",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cosine_embedding_loss",
    "cross_entropy",
    "ctc_loss",
    "custom_loss",
    "dice_loss",
    "distillation_loss",
    "gaussian_nll_loss",
    "get_num_threads",
    "hinge_embedding_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_token_statistics",
    "log_cosh_loss",
    "log_softmax",
    "logsumexp",
    "margin_ranking_loss",
    "mse_loss",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "multilabel_soft_margin_loss",
    "negative_binomial_nll_loss",
    "nll_loss",
    "pinball_loss",
    "poisson_nll_loss",
    "set_num_threads",
    "sigmoid_cross_entropy_with_logits",
    "sigmoid_focal_loss",
    "smooth_l1_loss",
    "soft_margin_loss",
    "softmax",
    "softmax_focal_loss",
    "softmax_output",
    "softmax_output_backward",
    "sparsemax_loss",
    "token_statistics",
    "triplet_margin_loss",
    "tweedie_loss",
    "vmap",
]

# New pickles name the public path, so that the private modules are free to move.
for _public in TokenStatistics, *map(globals().get, __all__):
    _public.__module__ = __name__
_alias_stored_modules()
