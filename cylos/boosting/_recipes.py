"""How each kind of loss is boosted: its link, its curvature and its best constant score.

A leaf moves by about -sum(gradient) / sum(curvature). That needs a positive curvature which does
not vanish while the gradient is large, and the exact Hessian is often neither.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cylos._arrays import Array
from cylos._loss import SecondOrderLoss
from cylos._softmax import softmax
from cylos.boosting._links import IDENTITY, LOG, LOG_OF_NOTHING, LOGIT, Link
from cylos.boosting._samples import require

WEIGHT_OPTIONS = ("weight", "pos_weight")
_LONGEST_STEP = 2.0  # in log-odds
_BISECTIONS = 80  # float64's digits, with room for outliers that widen the bracket


@dataclass
class Recipe:
    """Newton's method on an elementwise loss. Subclasses say where they depart from it."""

    loss: SecondOrderLoss[...]
    options: Mapping[str, Any]
    link: Link = IDENTITY

    def target(self, labels: Array) -> Array:
        """Return the loss's target for a data set's labels."""
        return labels

    def check_shape(self, scores: Array) -> None:
        outputs = scores.shape[1] if scores.ndim > 1 else 1
        for name in WEIGHT_OPTIONS:
            if (count := np.size(self.options.get(name, 1))) not in (1, outputs):
                raise ValueError(
                    f"{name} has {count} values, expected one or one per output, {outputs}: "
                    "to weigh rows, give the booster sample weights"
                )

    def mean(self, scores: Array, target: Array, weight: Array | None) -> float:
        return float(self.loss(scores, target, sample_weight=weight, **self.options))

    def derivatives(
        self, scores: Array, target: Array, weight: Array | None
    ) -> tuple[Array, Array]:
        """Return each score's gradient and curvature, weighted, in new arrays."""
        return self.loss.grad_and_hessian_diag(scores, target, **self._summed(weight))

    def inverse_link(self, scores: Array) -> Array:
        return self.link.inverse(scores)

    def best_constant(self, target: Array, weight: Array | None) -> Array:
        """Bisect for the zero of the summed gradient, which serves every loss and option."""
        self.check_shape(target)
        low, high = self.link.bracket(target)
        for _ in range(_BISECTIONS):
            middle = low / 2 + high / 2
            scores = np.broadcast_to(middle, target.shape)
            slope = self._grad(scores, target, weight).sum(axis=0)
            low, high = np.where(slope > 0, low, middle), np.where(slope < 0, high, middle)
        return low / 2 + high / 2

    def _grad(self, scores: Array, target: Array, weight: Array | None) -> Array:
        return self.loss.grad(scores, target, **self._summed(weight))

    def _weighted(self, curvature: Array, weight: Array | None) -> Array:
        """Apply, in place, the weights that the loss applies to its own derivatives."""
        if "weight" in self.options:
            curvature *= self.options["weight"]
        if weight is not None:
            np.multiply(curvature.T, weight, out=curvature.T)
        return curvature

    def _summed(self, weight: Array | None) -> dict[str, Any]:
        # A mean's gradients shrink with the data set, until the regularisation drowns them.
        return {"reduction": "sum", "sample_weight": weight, **self.options}


class HalfSquared(Recipe):
    """The boosters' squared error is d^2 / 2, which matters against their regularisation."""

    def derivatives(
        self, scores: Array, target: Array, weight: Array | None
    ) -> tuple[Array, Array]:
        keywords = self._summed(weight)
        return self.loss.grad_and_hessian_diag(scores, target, grad_output=0.5, **keywords)


@dataclass
class SignedLogistic(Recipe):
    """The logistic loss for labels of -1 and 1, which the classifiers encode as 0 and 1."""

    link: Link = LOGIT

    def target(self, labels: Array) -> Array:
        require("target", labels, np.isin(labels, (-1, 0, 1)), "1, or -1 or 0 for the other class")
        return np.where(labels > 0, 1.0, -1.0)


class BoundedStep(Recipe):
    """Newton's method, with the curvature raised wherever the step would be long or uphill."""

    def derivatives(
        self, scores: Array, target: Array, weight: Array | None
    ) -> tuple[Array, Array]:
        grad, hessian = super().derivatives(scores, target, weight)
        return grad, np.maximum(hessian, abs(grad) / _LONGEST_STEP, out=hessian)


@dataclass(kw_only=True)
class LogMean(Recipe):
    """A likelihood whose gradient is (mean - target) mean^(1 - power), with mean = exp(score).

    The curvature is (mean + target) mean^(1 - power) / 2, whose expectation is the Fisher
    information. A leaf whose exact step is s then moves by 2 tanh(s / 2). Unlike a clipped step,
    that differs between rows that are all far off, so LightGBM still finds a split to make.
    """

    power: float
    link: Link = LOG

    def target(self, labels: Array) -> Array:
        if self.power == 1:  # poisson_nll_loss takes any target, but may then have no minimum
            require("target", labels, labels >= 0, "a non-negative value")
        return labels

    def derivatives(
        self, scores: Array, target: Array, weight: Array | None
    ) -> tuple[Array, Array]:
        grad = self._grad(scores, target, weight)
        of_mean = self._weighted(np.exp((2 - self.power) * scores), weight)
        return grad, (of_mean + abs(of_mean - grad)) / 2  # powers up to 0 allow negative targets


@dataclass(kw_only=True)
class Reweighted(Recipe):
    """Reweighted least squares, for a loss of d = score - target that turns linear.

    The curvature is slope / max(|d|, width), with a width that follows the residuals down to
    the knee. Both derivatives are then scaled to give a typical row a curvature near 1, as
    squared error does. Unscaled, large residuals would fall short of `min_child_weight`.
    """

    knee: float  # the |d| at which the loss turns linear
    slope: float = 1.0  # its steepness from there on, averaged over the two sides

    def derivatives(
        self, scores: Array, target: Array, weight: Array | None
    ) -> tuple[Array, Array]:
        grad = self._grad(scores, target, weight)
        distance = abs(np.subtract(scores, target, dtype=grad.dtype))
        width = np.maximum(_typical(distance, weight), self.knee)
        width = np.where(width > 0, width, 1).astype(grad.dtype)  # any will do for a perfect fit
        grad *= width / self.slope
        return grad, self._weighted(width / np.maximum(distance, width), weight)


def _typical(distance: Array, weight: Array | None) -> Array:
    """Return each column's power mean of order 1/2.

    A few outliers would inflate the plain mean, and a majority of exact fits zero the median.
    """
    if weight is not None and not weight.any():
        weight = None
    return np.average(np.sqrt(distance, dtype=np.float64), axis=0, weights=weight) ** 2


@dataclass(kw_only=True)
class Softmax(Recipe):
    """Cross-entropy. All classes step at once, so each booster inflates the Hessian's diagonal."""

    inflation: Callable[[int], float]  # by the number of classes

    def check_shape(self, scores: Array) -> None:
        # The loss would take a single column for one sample's logits, and raise nothing.
        if scores.ndim != 2 or scores.shape[1] < 2:
            raise ValueError(
                f"scores have shape {scores.shape}, expected a column for each of several classes: "
                "set num_class, or for two classes use binary_cross_entropy_with_logits"
            )

    def derivatives(
        self, scores: Array, target: Array, weight: Array | None
    ) -> tuple[Array, Array]:
        grad, hessian = super().derivatives(scores, target, weight)
        hessian *= self.inflation(scores.shape[1])
        return grad, hessian

    def inverse_link(self, scores: Array) -> Array:
        return softmax(scores)

    def best_constant(self, target: Array, weight: Array | None) -> Array:
        """Return the log of each class's share of the weight, as the loss itself counts it."""
        classes = self._count_classes(target)
        if classes < 2:
            raise ValueError(
                "target has one class, expected ids of shape (N,) or probabilities for several"
            )
        scores = np.broadcast_to(0.0, (len(target), classes))
        value, grad = self.loss.value_and_grad(scores, target, **self._summed(weight))
        # At equal scores, the loss is total log(K), and a class's gradient total (1 / K - share).
        total = value / np.log(classes)
        if total == 0:
            raise ValueError("every row is ignored or has no weight, expected one that counts")
        shares = 1 / classes - grad.sum(axis=0) / total
        return np.log(np.maximum(shares, np.exp(LOG_OF_NOTHING)))

    def _count_classes(self, target: Array) -> int:
        if target.ndim > 1:
            return int(target.shape[1])
        if "weight" in self.options:
            return len(self.options["weight"])
        return int(target.max(where=target != self.options.get("ignore_index"), initial=0)) + 1
