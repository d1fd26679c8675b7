"""Which recipe boosts each loss, and why some losses and options have none."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

import cylos
from cylos._core.arrays.conversion import Array, real_array
from cylos._core.declarations.options import shown
from cylos._core.interface import Common
from cylos._core.loss import Loss, SecondOrderLoss
from cylos._ops.custom.loss import CustomLoss
from cylos.boosting import _recipes as recipes
from cylos.boosting._boosters import Booster
from cylos.boosting._custom import custom_recipe
from cylos.boosting._multiclass import Softmax
from cylos.boosting._recipes import WEIGHT_OPTIONS, Recipe
from cylos.boosting._reweighted import Reweighted
from cylos.boosting._samples import weight_array

_LOGISTIC = "binary_cross_entropy_with_logits"
_UNBOUNDED = "falls without limit as a score runs away"
_REFUSED_LOSSES = {  # the reason, and the alternative, where the declaration does not tell them
    "binary_cross_entropy": ("takes probabilities, which raw scores are not", _LOGISTIC),
    "hinge_embedding_loss": (_UNBOUNDED, "soft_margin_loss"),
    "kl_div": (_UNBOUNDED, "cross_entropy, which takes probabilities as targets"),
    "margin_ranking_loss": ("compares two scores, of which a row has one", "soft_margin_loss"),
    "multilabel_margin_loss": ("has no Hessian", "multilabel_soft_margin_loss"),
}
_DEFAULT_ONLY = {  # options, likewise
    "log_input": ("takes rates, which raw scores are not", "log_input=True"),
    "log_D_trick": (_UNBOUNDED, _LOGISTIC),
    "unjoined_lr_loss": (_UNBOUNDED, _LOGISTIC),
    "softcap": ("is not convex", "the booster's max_delta_step"),
    "z_loss": ("is not convex", "label_smoothing"),
}


def sorted_keywords(
    loss: Loss[...], keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Check a loss, and return its plain options, and its further arrays that are not numbers."""
    _check_loss(loss)
    further = loss._interface.positional[2:]
    for name in further:
        if keywords.get(name) is None:
            raise TypeError(
                f"{name} is missing, expected it by name for an objective with {loss.__name__}: "
                "give a number, or one value for each training row"
            )
    given = {name: real_array(name, keywords[name]) for name in further}
    arrays = {name: array for name, array in given.items() if array.ndim}
    # A number stands in for each of them while the loss checks its options.
    plain = _plain_options(loss, {**keywords, **given} | dict.fromkeys(arrays, 1))
    return {name: value for name, value in plain.items() if name not in arrays}, arrays


def _plain_options(loss: Loss[...], options: Mapping[str, Any]) -> dict[str, Any]:
    """Check them, and return a copy made of built-in types."""
    defaults = _own_defaults(loss)
    given, is_custom = {}, isinstance(loss, CustomLoss)  # whose options are numbers, by any name
    for name, value in options.items():
        if name not in defaults:
            raise TypeError(
                f"{name} is not an option of an objective with {loss.__name__}, "
                f"which takes {', '.join(defaults) or 'none'}"
            )
        if name in WEIGHT_OPTIONS and not is_custom:
            if value is None:
                continue
            value = weight_array(name, value).astype(float)
            if value.ndim > 1:
                raise ValueError(
                    f"{name} has shape {value.shape}, expected a number, or one per output or class"
                )
        given[name] = value
    # The loss checks its own options, and needs no rows for that.
    weights = {name: np.atleast_1d(given[name]) for name in WEIGHT_OPTIONS if name in given}
    no_rows = np.empty((0, max([1, *map(len, weights.values())])))
    loss(no_rows, no_rows, **(given if is_custom else given | weights))
    plain = {name: _built_in(value) for name, value in given.items()}
    for name, value in plain.items():
        if name in _DEFAULT_ONLY and not is_custom and value != defaults[name]:
            raise _refusal(f"{loss.__name__} with {name}={value}", *_DEFAULT_ONLY[name])
    return plain


def choose_recipe(
    loss: Any, options: Mapping[str, Any], arrays: Mapping[str, Array], booster: Booster
) -> Recipe:
    settings = _own_defaults(loss) | dict(options)
    reweighted = partial(Reweighted, loss, options, booster=booster)
    match loss:
        case CustomLoss():
            return custom_recipe(loss, options, arrays, booster)
        case cylos.mse_loss:
            return recipes.Squared(loss, options, booster, factor=0.5)
        case cylos.gaussian_nll_loss:
            return recipes.Gaussian(loss, options, booster, factor=1.0)
        case cylos.huber_loss if settings["delta"] < np.inf:
            delta = settings["delta"]
            return reweighted(knee=delta, slope=delta)
        case cylos.huber_loss:
            return recipes.Squared(loss, options, booster, factor=1.0)
        case cylos.smooth_l1_loss if settings["beta"] < np.inf:
            return reweighted(knee=settings["beta"])
        case cylos.smooth_l1_loss:
            raise _refusal("smooth_l1_loss with beta=inf", "is constant", "mse_loss")
        case cylos.log_cosh_loss:
            return reweighted(knee=1.0)
        case cylos.l1_loss:
            return reweighted()
        case cylos.pinball_loss:
            quantile = settings["quantile"]
            if quantile in (0, 1):
                subject = f"pinball_loss with quantile={quantile}"
                raise _refusal(subject, "is flat on one side", "a quantile between 0 and 1")
            return reweighted(slope=0.5, quantile=quantile)
        case cylos.binary_cross_entropy_with_logits:
            return recipes.Logistic(loss, options)
        case cylos.multilabel_soft_margin_loss | cylos.sigmoid_cross_entropy_with_logits:
            # The same mean, without the division of each output's gradient by their number.
            weight = {name: value for name, value in options.items() if name == "weight"}
            return recipes.Logistic(cylos.binary_cross_entropy_with_logits, weight)
        case cylos.soft_margin_loss:
            return recipes.SignedLogistic(loss, options)
        case cylos.sigmoid_focal_loss:
            return recipes.GuardedLogistic(loss, options)
        case cylos.poisson_nll_loss:
            return recipes.LogMean(loss, options, power=1.0)
        case cylos.negative_binomial_nll_loss:
            return recipes.NegativeBinomial(loss, options, power=1.0)
        case cylos.tweedie_loss:
            return recipes.LogMean(loss, options, power=settings["power"])
        case cylos.cross_entropy:
            return Softmax(
                loss,
                options,
                inflation=booster.softmax_inflation,
                ignore_index=settings["ignore_index"],
                label_smoothing=settings["label_smoothing"],
            )
    return recipes.Guarded(loss, options)


def _check_loss(loss: object) -> None:
    if not isinstance(loss, Loss) or loss._batching.levels:
        raise TypeError(
            f"loss is {shown(loss)}, expected one of cylos's own, such as cylos.huber_loss, "
            "or one of cylos.custom_loss, without vmap"
        )
    name = loss.__name__
    if name in _REFUSED_LOSSES and not isinstance(loss, CustomLoss):
        raise _refusal(name, *_REFUSED_LOSSES[name])
    if not isinstance(loss, SecondOrderLoss):
        raise _refusal(name, "has no Hessian", "cross_entropy")
    if loss._declaration.arrays[loss._declaration.first].bounds:
        raise _refusal(name, "takes a bounded input", "a loss of raw scores")


def _built_in(value: object) -> Any:
    array = np.asarray(value)
    return (array.astype(float) if array.dtype == np.longdouble else array).tolist()


def _own_defaults(loss: Loss[...]) -> dict[str, Any]:
    parameters = inspect.signature(loss).parameters
    taken = {*loss._interface.positional[:2], *Common.__optional_keys__}
    taken |= set() if isinstance(loss, CustomLoss) else {"axis"}
    return {name: p.default for name, p in parameters.items() if name not in taken}


def _refusal(subject: str, reason: str, alternative: str) -> ValueError:
    return ValueError(f"{subject} cannot be boosted, since it {reason}: use {alternative}")
