"""The objectives and their metrics: how the boosters call them, and how they pickle."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

import cylos
from cylos._core.arrays.conversion import Array, real_array
from cylos._core.declarations.options import shown
from cylos._core.loss import Loss
from cylos._ops.custom.loss import CustomLoss
from cylos._stored import require_known_format
from cylos.boosting._boosters import LIGHTGBM, XGBOOST, Booster
from cylos.boosting._catalogue import choose_recipe, sorted_keywords
from cylos.boosting._recipes import Recipe
from cylos.boosting._rows import arrays_for, lined_up, rows_for
from cylos.boosting._samples import float_array, require, row_weights

# Every release reads every earlier format. Raise this when the state changes its meaning.
_PICKLE_FORMAT = 1

# As in the losses themselves, overflow and NaN show in the results, and not as warnings.
_quietly = np.errstate(all="ignore")


class Objective(ABC):
    _booster: ClassVar[Booster]

    @_quietly
    def __init__(
        self,
        loss: Loss[...],
        /,
        *,
        inverse_link: Callable[[Array], Array] | None = None,
        **options: Any,
    ) -> None:
        self._options, arrays = sorted_keywords(loss, options)
        self._rows = [rows_for(arrays)] if arrays else []  # the training data's, and any others
        self._loss, self._name, self._inverse_link = loss, loss.__name__, inverse_link
        self._recipe = choose_recipe(loss, self._options, arrays, self._booster)
        if inverse_link is not None and not isinstance(loss, CustomLoss):
            raise TypeError(f"inverse_link is given with {loss!r}, which has a link of its own")
        if not (inverse_link is None or callable(inverse_link)):
            raise TypeError(f"inverse_link is {shown(inverse_link)}, expected a function")

    # XGBoost looks for `sample_weight` by name, and LightGBM passes weights to a third parameter.
    @_quietly
    def __call__(
        self, first: Any, second: Any, /, sample_weight: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the weighted gradient and curvature, for `(scores, dataset)` or `(y, scores)`."""
        recipe, *arrays = self._read_call(first, second, sample_weight, is_training=True)
        return recipe.derivatives(*arrays)

    @_quietly
    def with_rows(self, target: Array, /, **arrays: Array) -> Self:
        """Return an objective that also knows other rows, such as a validation set's.

        Give their labels, and their own values of each array that has one for each training row.
        """
        expected = self._training_arrays()
        if not expected or arrays.keys() != expected.keys():
            raise TypeError(
                f"with_rows is given {', '.join(arrays) or 'no array'}, expected the objective's "
                f"arrays that have a value for each row: {', '.join(expected) or 'it has none'}"
            )
        extended = self.__deepcopy__({})
        extended._rows = [*self._rows, rows_for(arrays, _checked_labels(target))]
        return extended

    @property
    def metric(self) -> Callable[..., Any]:
        """The loss's weighted mean, as a custom metric of raw scores under the loss's name."""
        return _Metric(self)

    @_quietly
    def starting_score(self, target: Array, sample_weight: Array | None = None) -> Array:
        """Return the constant raw score of least loss: a float, or one per output or class."""
        labels = _checked_labels(target).astype(np.float64, copy=False)
        weight = row_weights(sample_weight, len(labels))
        if weight is None:
            weight = np.ones(len(labels))
        if not weight.any():
            raise ValueError("sample_weight is all 0, expected a row that counts")
        is_finite = np.isfinite(self._recipe.masked(labels, weight))
        require("target", labels, is_finite, "a finite number")
        score = self._recipe_for(labels, weight, is_training=True).starting_score(labels, weight)
        return score if score.ndim else float(score)

    @_quietly
    def inverse_link(self, scores: Array) -> Array:
        """Turn raw scores into predictions: probabilities, means, or a copy of the scores."""
        return (self._inverse_link or self._recipe.inverse_link)(float_array("scores", scores))

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._keywords().items())
        return f"{type(self).__name__}({self._loss!r}{options})"

    def _keywords(self) -> dict[str, Any]:
        link = {} if self._inverse_link is None else {"inverse_link": self._inverse_link}
        return self._options | self._training_arrays() | link

    def _training_arrays(self) -> dict[str, Array]:
        return self._rows[0]["arrays"] if self._rows else {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The boosters train with a copy, and its metric must learn which labels that has seen."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        loss = self._loss if isinstance(self._loss, CustomLoss) else self._name
        rows = {"rows": self._rows} if self._rows else {}
        return {"format": _PICKLE_FORMAT, "loss": loss, "options": self._keywords(), **rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format("objective", state["format"], _PICKLE_FORMAT)
        loss = getattr(cylos, state["loss"]) if isinstance(state["loss"], str) else state["loss"]
        Objective.__init__(self, loss, **state["options"])
        self._rows = state.get("rows", [])

    def _read_call(
        self, first: Any, second: Any, sample_weight: Array | None, is_training: bool
    ) -> tuple[Recipe, Array, Array, Array | None]:
        """Return the recipe, scores, target and weights, from either API's arguments."""
        if not _is_dataset(second):
            scores, labels = second, first
        elif sample_weight is None:
            scores, labels, sample_weight = first, second.get_label(), second.get_weight()
        else:
            raise TypeError("sample_weight was passed with a data set, which holds its own weights")
        scores, labels = float_array("scores", scores), real_array("target", labels)
        if scores.ndim not in (1, 2):
            raise ValueError(f"scores have shape {scores.shape}, expected (N,) or (N, K)")
        labels, weight = self._recipe.match(labels, scores), row_weights(sample_weight, len(scores))
        recipe = self._recipe_for(labels, weight, is_training)
        target = recipe.target(recipe.masked(labels, weight))
        return recipe, recipe.masked(scores, weight), target, weight

    def _recipe_for(self, labels: Array, weight: Array | None, is_training: bool) -> Recipe:
        """Return it with the arrays of the rows that have these labels."""
        if not self._rows:
            return self._recipe
        arrays = {
            name: self._recipe.masked(lined_up(name, array, labels.shape), weight)
            for name, array in arrays_for(self._rows, labels, is_training).items()
        }
        for name, array in arrays.items():  # As a condition, a missing value would count as true.
            require(name, array, array == array, "a number, or a row of weight 0")
        return replace(self._recipe, arrays=arrays)

    @property
    def _metric_name(self) -> str:
        return self._name

    @abstractmethod
    def _report(self, value: float, is_native: bool) -> Any:
        """Return a metric's value in the form that the booster expects."""


class XGBoostObjective(Objective):
    """A loss, with its own options, as a custom objective for XGBoost.

    Give any arrays after the loss's first two by name, as a number or with one value for each
    training row.

    Pass it as `obj` to `xgboost.train` with `custom_metric=objective.metric`, or as
    `objective` to a scikit-learn estimator with `eval_metric=objective.metric`.
    """

    __module__ = "cylos.boosting"  # so that pickles name no private module
    _booster = XGBOOST

    @property
    def _metric_name(self) -> str:
        """XGBoost parses its log at spaces and colons, and tells by name what to maximise."""
        name = re.sub(r"[\s:]", "_", self._name)
        is_maximised = name.startswith(("auc", "map", "ndcg", "pre")) and name != "mape"
        return f"loss_{name}" if is_maximised else name

    def _report(self, value: float, is_native: bool) -> Any:
        return (self._metric_name, value) if is_native else value


class LightGBMObjective(Objective):
    """A loss, with its own options, as a custom objective for LightGBM.

    Give any arrays after the loss's first two by name, as a number or with one value for each
    training row.

    Pass it as the `objective` parameter, and `objective.metric` as `feval` to `lightgbm.train`
    or as `eval_metric` to a scikit-learn estimator's `fit`.
    """

    __module__ = "cylos.boosting"
    _booster = LIGHTGBM

    def _report(self, value: float, is_native: bool) -> Any:
        is_higher_better = False
        return self._metric_name, value, is_higher_better


class _Metric:
    """Not a bound method, since XGBoost's estimators name a metric by its `__name__`."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.__name__ = objective._metric_name

    @_quietly
    def __call__(self, first: Any, second: Any, /, sample_weight: Array | None = None) -> Any:
        objective = self._objective
        recipe, *arrays = objective._read_call(first, second, sample_weight, is_training=False)
        return objective._report(recipe.mean(*arrays), is_native=_is_dataset(second))

    def __repr__(self) -> str:
        return f"{self._objective!r}.metric"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._objective, "metric")


def _checked_labels(target: Array) -> Array:
    labels = real_array("target", target)
    if labels.ndim not in (1, 2) or labels.size == 0:
        raise ValueError(f"target has shape {labels.shape}, expected (N,) or (N, K), not empty")
    return labels


def _is_dataset(argument: object) -> bool:
    return hasattr(type(argument), "get_label")
