"""The recipes for a user's loss, and how its values tell which of them it needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cylos._core.arrays.conversion import Array
from cylos._core.loss import SecondOrderLoss
from cylos.boosting import _statistics as statistics
from cylos.boosting._boosters import (
    ROWS_PER_UNIT,
    Booster,
    gain_magnification,
    magnification,
    magnified,
)
from cylos.boosting._recipes import Guarded, Recipe
from cylos.boosting._reweighted import Reweighted, Scales
from cylos.boosting._rows import typical_values
from cylos.boosting._samples import by_row

_LEAST_CURVATURE = 1e-16
# These are too large to pass for their own logarithm, and some lie beyond any loss's knee.
_TRIAL_TARGETS = 16.0 ** np.arange(1, 25)
_ROBUST_GROWTH = 3.9  # at twice the distance, where a square grows fourfold


def custom_recipe(
    loss: SecondOrderLoss[...],
    options: Mapping[str, Any],
    arrays: Mapping[str, Array],
    booster: Booster,
) -> Recipe:
    """Choose by how the loss rises on either side of a few targets, in a few rows of its arrays."""
    of_rows = {name: values[:, None] for name, values in typical_values(arrays).items()}
    targets = np.tile(_TRIAL_TARGETS, (max(map(len, of_rows.values()), default=1), 1))

    def rise(*shares: float) -> Array:
        scores = np.multiply.outer([1, *shares], targets)
        target = np.broadcast_to(targets, scores.shape)
        values = loss(scores, target, reduction="none", check=False, **options, **of_rows)
        return values[1:] - values[0]

    near, far = rise(0.75, 1.25), rise(0.5, 1.5)
    is_least_at_target = (far > 0).all(axis=0)
    if (far < 0).any() or not is_least_at_target.any():
        return Custom(loss, options)
    # A step of the kink's width could leave the domain of a loss that needs positive scores.
    takes_any_score = ~np.isnan(rise(-1.0))
    if (is_least_at_target & takes_any_score & (far < _ROBUST_GROWTH * near)).any():
        return Robust(loss, options, booster=booster)
    return Regression(loss, options, booster)


class Custom(Guarded):
    """For a user's loss, which may be flat in places, and have several minima.

    Its derivatives keep their size. A likelihood's curvature fades as its rows fit, and
    `min_child_weight` is then meant to stop the trees.
    """

    def derivatives(
        self, scores: Array, target: Array, weight: Array | None
    ) -> tuple[Array, Array]:
        grad, curvature = self._unfloored(scores, target, weight)
        floor = _LEAST_CURVATURE * self._weights(scores, weight)
        return grad, np.maximum(curvature, floor, out=curvature, casting="same_kind")

    def _unfloored(self, scores: Array, target: Array, weight: Array | None) -> tuple[Array, Array]:
        grad, curvature = super().derivatives(scores, target, weight)
        return grad, _finite(curvature)

    def _weights(self, values: Array, weight: Array | None) -> Array:
        return by_row(weight, values)

    def _best_constant(self, target: Array, weight: Array) -> Array:
        candidates = self._candidates(target, weight, statistics.quantile(target, 0.5, weight))
        keywords = {**self._summed(target, weight), "reduce_axes": 0}
        first, second = (
            self.loss(np.broadcast_to(c, target.shape), target, **keywords) for c in candidates
        )
        return np.where((second < first) | np.isnan(first), candidates[1], candidates[0])

    def _candidates(self, target: Array, weight: Array, median: Array) -> tuple[Array, Array]:
        """Search from 0, which suits a link, and from the median, which suits the labels' unit."""
        return self._root_from(0.0, target, weight), self._root_from(median, target, weight)


@dataclass
class Regression(Custom):
    """For a loss that rises from its target as fast as a square, or that needs positive scores.

    Its Hessian gives good steps, but may be too small for any leaf to reach `min_child_weight`,
    as that of a squared relative error is.
    """

    booster: Booster

    def _unfloored(self, scores: Array, target: Array, weight: Array | None) -> tuple[Array, Array]:
        grad, curvature = super()._unfloored(scores, target, weight)
        # The rows that are far from their targets count most, since they have yet to be learnt.
        squares = _finite(np.square(np.subtract(scores, target, dtype=np.float64)))
        wanted = (squares * self._weights(scores, weight)).sum(axis=0) / ROWS_PER_UNIT
        factor = magnification(wanted, (squares * curvature).sum(axis=0))
        factor = np.maximum(factor, gain_magnification(self.booster, target, curvature))
        return magnified(factor, grad, curvature)


class Robust(Custom, Reweighted):
    """For a loss that rises from its target more slowly than a square, on either side.

    It is boosted as the absolute losses are. Their slope is known, and this one's is measured.
    """

    def _unfloored(self, scores: Array, target: Array, weight: Array | None) -> tuple[Array, Array]:
        grad, curvature = Reweighted.derivatives(self, scores, target, weight)
        return grad, _finite(curvature)

    def _unweighted(self, scores: Array, target: Array) -> tuple[Array, Array]:
        keywords = self._summed(scores, None)
        grad, hessian = self.loss.grad_and_hessian_diag(scores, target, **keywords)
        return grad, _finite(hessian)

    def _slope_at(self, distance: Array, target: Array) -> Array:
        target = target.astype(np.float64)
        below, above = (self._grad(target + d, target, None) for d in (-distance, distance))
        return (abs(_finite(below)) + abs(_finite(above))) / 2

    def _far_slope(self, scores: Array, target: Array, shares: Array | None, far: float) -> float:
        farness = np.minimum(abs(scores - target) / far, 1) * by_row(shares, scores)
        if not farness.any():
            return 1.0
        slope = statistics.lower_quantile(self._slope_at(far, target), 0.5, farness)
        # A bounded loss has no slope that far out. Take it to fade as 1 / d from the nearer rows.
        grad = abs(_finite(self._grad(scores.astype(np.float64), target, None)))
        faded = (grad * farness).sum() / (len(grad) if shares is None else shares.sum())
        return float(max(slope, faded) or 1)

    def _width(self, target: Array, scales: Scales) -> Array:
        """A relative loss is steeper for small labels, whose errors are that much smaller."""
        return scales.width / np.fmax(self._slope_at(scales.far, target) / scales.slope, 1)

    def _candidates(self, target: Array, weight: Array, median: Array) -> tuple[Array, Array]:
        """A bounded loss is flat between distant labels, where the search may end."""
        low, high = target.min(axis=0), target.max(axis=0)
        return self._zero_of_gradient(target, weight, low, high, median), median


def _finite(derivative: Array) -> Array:
    """At a cusp or beyond the loss's domain, an infinity or a NaN would ruin a whole leaf."""
    return np.where(np.isfinite(derivative), derivative, 0)
