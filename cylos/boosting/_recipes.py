"""How each kind of loss is boosted: its link, its curvature and its best constant score.

A leaf moves by about -sum(gradient) / sum(curvature). That needs a positive curvature which does
not vanish while the gradient is large, and the exact Hessian is often neither.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from cylos._core.arrays.conversion import Array
from cylos._core.loss import SecondOrderLoss
from cylos.boosting import _statistics as statistics
from cylos.boosting._boosters import Booster, gain_magnification, magnification, magnified
from cylos.boosting._links import LOG_OF_NOTHING, finite_log, sigmoid
from cylos.boosting._samples import by_row, require

WEIGHT_OPTIONS = ("weight", "pos_weight")
_LONGEST_STEP = 2.0  # in log-odds


@dataclass
class Recipe(ABC):
    """Newton's method on an elementwise loss. Subclasses say where they depart from it."""

    loss: SecondOrderLoss[...]
    options: Mapping[str, Any]  # with any of the loss's further arrays that are numbers
    # The others, for the rows at hand. They have the scores' shape.
    arrays: Mapping[str, Array] = field(default_factory=dict, kw_only=True)

    def at(self, index: Any) -> Self:
        """Return the recipe for `scores[index]` and `target[index]`."""
        if not self.arrays:
            return self
        return replace(self, arrays={name: array[index] for name, array in self.arrays.items()})

    def match(self, labels: Array, scores: Array) -> Array:
        """Return the labels in the shape that the loss takes beside these scores."""
        # XGBoost may flatten several outputs' labels, and one output's may come as a column.
        if labels.shape not in (scores.shape, (scores.size,), (scores.size, 1)):
            raise ValueError(
                f"target has shape {labels.shape}, expected that of the scores, {scores.shape}"
            )
        return labels.reshape(scores.shape)

    def masked(self, values: Array, weight: Array | None) -> Array:
        """Put a 1, which is any loss's label or score, wherever there is no weight."""
        counts = self._weights(values, weight) > 0
        return values if counts.all() else np.where(counts, values, np.ones((), values.dtype))

    def target(self, labels: Array) -> Array:
        """Return the loss's target for a data set's labels."""
        return labels

    def mean(self, scores: Array, target: Array, weight: Array | None) -> float:
        return float(self.loss(scores, target, sample_weight=weight, **self._options_for(scores)))

    def derivatives(
        self, scores: Array, target: Array, weight: Array | None
    ) -> tuple[Array, Array]:
        """Return each score's gradient and curvature, weighted, in new arrays."""
        return self.loss.grad_and_hessian_diag(scores, target, **self._summed(scores, weight))

    def inverse_link(self, scores: Array) -> Array:
        return scores.copy()

    def starting_score(self, labels: Array, weight: Array) -> Array:
        target = self.target(self.masked(labels, weight))
        self.mean(np.broadcast_to(0.0, target.shape), target, weight)  # the loss checks its target
        counts = weight > 0
        return self.at(counts)._best_constant(target[counts], statistics.normalized(weight[counts]))

    @abstractmethod
    def _best_constant(self, target: Array, weight: Array) -> Array:
        """Return each column's score of least loss, over rows that all have weight."""

    def _zero_of_gradient(
        self, target: Array, weight: Array, low: Array, high: Array, guess: Array
    ) -> Array:
        def slope(constant: Array) -> Array:
            return self._grad(np.broadcast_to(constant, target.shape), target, weight).sum(axis=0)

        return statistics.find_root(slope, low, high, guess)

    def _grad(self, scores: Array, target: Array, weight: Array | None) -> Array:
        by_scores = self.loss._declaration.first
        return self.loss.grad(scores, target, wrt=by_scores, **self._summed(scores, weight))

    def _weights(self, values: Array, weight: Array | None) -> Array:
        """Return what the loss multiplies each value's derivatives by, ready to broadcast."""
        outputs = values.shape[1] if values.ndim > 1 else 1
        for name in WEIGHT_OPTIONS:
            if (count := np.size(self.options.get(name, 1))) not in (1, outputs):
                raise ValueError(
                    f"{name} has {count} values, expected one or one per output, {outputs}: "
                    "to weigh rows, give the booster sample weights"
                )
        weights = by_row(weight, values)
        return weights * np.asarray(self.options["weight"]) if "weight" in self.options else weights

    def _options_for(self, scores: Array) -> Mapping[str, Any]:
        return {**self.options, **self.arrays}

    def _summed(self, scores: Array, weight: Array | None) -> dict[str, Any]:
        # A mean's gradients shrink with the data set, until the regularisation drowns them.
        return {"reduction": "sum", "sample_weight": weight, **self._options_for(scores)}


class Guarded(Recipe):
    """For any loss without a recipe of its own, whose scores may or may not be in target's unit.

    No row asks for a step that is uphill, or that is long by both measures.
    """

    def derivatives(
        self, scores: Array, target: Array, weight: Array | None
    ) -> tuple[Array, Array]:
        grad, hessian = super().derivatives(scores, target, weight)
        return grad, np.maximum(
            hessian, abs(grad) / self._longest_step(scores, target), out=hessian
        )

    def _longest_step(self, scores: Array, target: Array) -> Array:
        return np.maximum(abs(scores - target), _LONGEST_STEP)

    def _best_constant(self, target: Array, weight: Array) -> Array:
        return self._root_from(0.0, target, weight)

    def _root_from(self, guess: Array, target: Array, weight: Array) -> Array:
        low = np.minimum(target.min(axis=0), LOG_OF_NOTHING)
        high = np.maximum(target.max(axis=0), -LOG_OF_NOTHING)
        return self._zero_of_gradient(target, weight, low, high, guess)


@dataclass
class Squared(Recipe):
    """The boosters' squared error is d^2 / 2, which matters against their regularisation."""

    booster: Booster
    factor: float  # what turns the loss into that

    def derivatives(
        self, scores: Array, target: Array, weight: Array | None
    ) -> tuple[Array, Array]:
        keywords = {**self._summed(scores, weight), "grad_output": self.factor}
        grad, hessian = self.loss.grad_and_hessian_diag(scores, target, **keywords)
        return magnified(gain_magnification(self.booster, target, hessian), grad, hessian)

    def _best_constant(self, target: Array, weight: Array) -> Array:
        return statistics.mean(target, weight)


class Gaussian(Squared):
    """A squared error over each row's own variance."""

    def derivatives(
        self, scores: Array, target: Array, weight: Array | None
    ) -> tuple[Array, Array]:
        """Large variances would keep every leaf below `min_child_weight`."""
        grad, hessian = super().derivatives(scores, target, weight)
        rows = len(scores) if weight is None else weight.sum()
        return magnified(magnification(rows, hessian.sum(axis=0, dtype=np.float64)), grad, hessian)

    def _best_constant(self, target: Array, weight: Array) -> Array:
        _, precision = self.loss.grad_and_hessian_diag(
            target, target, **self._summed(target, weight)
        )
        return statistics.mean(target, precision)


class Logistic(Recipe):
    """A loss of log-odds."""

    def inverse_link(self, scores: Array) -> Array:
        return sigmoid(scores)

    def _best_constant(self, target: Array, weight: Array) -> Array:
        return self._zero_of_gradient(target, weight, LOG_OF_NOTHING, -LOG_OF_NOTHING, 0.0)


class SignedLogistic(Logistic):
    """The logistic loss for labels of -1 and 1, which the classifiers encode as 0 and 1."""

    def target(self, labels: Array) -> Array:
        require("target", labels, np.isin(labels, (-1, 0, 1)), "1, or -1 or 0 for the other class")
        return np.where(labels > 0, 1.0, -1.0)


class GuardedLogistic(Logistic, Guarded):
    """A loss of log-odds that is not convex."""

    def _longest_step(self, scores: Array, target: Array) -> Array:
        return _LONGEST_STEP


@dataclass
class LogMean(Recipe):
    """A likelihood whose gradient is (mean - target) mean^(1 - power), with mean = exp(score).

    The curvature is (mean + target) mean^(1 - power) / 2, whose expectation is the Fisher
    information. A leaf whose exact step is s then moves by 2 tanh(s / 2). Unlike a clipped step,
    that differs between rows that are all far off, so LightGBM still finds a split to make.
    """

    power: float

    def target(self, labels: Array) -> Array:
        if self.power == 1:  # poisson_nll_loss takes any target, but may then have no minimum
            require("target", labels, labels >= 0, "a non-negative value")
        return labels

    def derivatives(
        self, scores: Array, target: Array, weight: Array | None
    ) -> tuple[Array, Array]:
        grad = self._grad(scores, target, weight)
        of_mean = self._information(scores)
        of_mean *= self._weights(scores, weight)
        return grad, (of_mean + abs(of_mean - grad)) / 2  # powers up to 0 allow negative targets

    def _information(self, scores: Array) -> Array:
        return np.exp((2 - self.power) * scores)

    def inverse_link(self, scores: Array) -> Array:
        return np.exp(scores)

    def _best_constant(self, target: Array, weight: Array) -> Array:
        return finite_log(statistics.mean(target, weight))


class NegativeBinomial(LogMean):
    """Poisson's gradient and curvature, each times total_count / (total_count + mean)."""

    def _information(self, scores: Array) -> Array:
        total_count = np.asarray(self._options_for(scores)["total_count"], scores.dtype)
        return 1 / (np.exp(-scores) + 1 / total_count)

    def _best_constant(self, target: Array, weight: Array) -> Array:
        log_mean = super()._best_constant(target, weight)  # if all rows have one total_count
        low, high = np.minimum(log_mean, LOG_OF_NOTHING), finite_log(target.max(axis=0))
        return self._zero_of_gradient(target, weight, low, high, log_mean)
