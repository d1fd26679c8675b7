"""The recipe for losses of d = score - target that turn linear, and so have no useful Hessian.

The boosters' own absolute and quantile objectives refit each leaf once its tree is grown. A custom
objective cannot, so its curvature must set the step's length, from the residuals alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cylos._arrays.conversion import Array
from cylos.boosting import _statistics as statistics
from cylos.boosting._recipes import Recipe

_FAR_LEVEL = 0.99  # the quantile of the distances that counts as far
_FARTHEST = 2.0**20  # times the typical distance: anything beyond is an outlier
_WIDTHS_TO_FAR = 64
_WIDEST = 2  # times the typical distance, so that outliers cannot shake the other rows
_FAR_ROWS_PER_UNIT = 16  # how many far rows make up a `min_child_weight` of 1
_LONGEST_STEP = 2  # times the step of a row with the mean curvature
_MOST_MAGNIFICATION = 2.0**80  # the boosters hold derivatives in float32
_SAMPLE_ROWS = 2**14  # enough to find the scales, where sorting every row would outlast the tree
_BLOCK_ROWS = 2**13  # few enough that NumPy's temporaries stay in cache

_Sample = tuple[Array, Array | None]  # rows, and their weights


class _Scales(NamedTuple):
    typical: float  # distance from the target
    width: float  # over which the kink is smoothed


@dataclass(kw_only=True)
class Reweighted(Recipe):
    """Reweighted least squares, kept stable by a smoothed Hessian.

    Far from its target, a row's curvature is the secant |gradient| / |d|, whose step lands on
    the target from either side. Within a narrow width it is 1 / width, which is what smoothing
    the kink over that width would give. That part fades as 1 / d^2, and damps a quantile's gentle
    side as it arrives. Both derivatives then share a factor, which leaves the steps alone and
    suits the boosters' thresholds.
    """

    least_residual: float  # below which the booster would take a split's gain for rounding
    knee: float = 0.0  # the |d| at which the loss turns linear
    slope: float = 1.0  # its steepness from there on, averaged over the two sides
    quantile: float = 0.5

    def derivatives(
        self, scores: Array, target: Array, weight: Array | None
    ) -> tuple[Array, Array]:
        grad, curvature = np.zeros_like(scores), np.zeros_like(scores)
        weights = np.broadcast_to(self._weights(scores, weight), scores.shape)
        counts = np.ones(len(scores), bool) if weight is None else weight > 0
        for column in np.ndindex(scores.shape[1:]):
            x, t = scores[:, *column], target[:, *column]
            terms = self._terms_for(x, t, weight, counts & np.isfinite(x) & np.isfinite(t))
            for first in range(0, len(scores), _BLOCK_ROWS):
                rows = slice(first, first + _BLOCK_ROWS)
                for result, term in zip((grad, curvature), terms(x[rows], t[rows]), strict=True):
                    result[rows, *column] = term * weights[rows, *column]
        return grad, curvature

    def _terms_for(
        self, scores: Array, target: Array, weight: Array | None, counts: Array
    ) -> Callable[[Array, Array], tuple[Array, Array]]:
        """Return what gives one output's derivatives. The weights only say what is typical."""
        if not counts.any():
            return lambda x, t: (self._unscaled(x, t, _Scales(1, 1))[0], np.zeros(len(x)))
        rows, shares = _sample(counts, weight)
        typical, far = _typical_and_far(scores, target, weight, counts, (rows, shares))
        scales = _Scales(typical, max(min(far / _WIDTHS_TO_FAR, _WIDEST * typical), self.knee))
        _, sampled = self._unscaled(scores[rows], target[rows], scales)
        factor = max(1 / np.average(sampled, weights=shares), far / _FAR_ROWS_PER_UNIT)
        magnification = np.clip(np.square(self.least_residual / typical), 1, _MOST_MAGNIFICATION)

        def terms(x: Array, t: Array) -> tuple[Array, Array]:
            grad, curvature = self._unscaled(x, t, scales)
            # Once magnified, a far row passes `min_child_weight` alone, so bound its step instead.
            if magnification > 1:
                curvature = np.maximum(curvature, abs(grad) / (_LONGEST_STEP * factor))
            return factor * magnification * grad, factor * magnification * curvature

        return terms

    def _unscaled(self, scores: Array, target: Array, scales: _Scales) -> tuple[Array, Array]:
        distance = _distance(scores, target)
        options = {name: value for name, value in self.options.items() if name != "weight"}
        grad = self.loss.grad(scores.astype(np.float64), target, reduction="sum", **options)
        grad /= self.slope
        reach = np.maximum(distance, scales.width)
        curvature = np.maximum(abs(grad), scales.width / reach) / reach
        # LightGBM counts a leaf's rows by their curvature, so exact fits must not hoard it.
        is_exact = distance == 0
        grad[is_exact], curvature[is_exact] = 0, 1 / max(scales.typical, scales.width)
        return grad, curvature

    def _best_constant(self, target: Array, weight: Array) -> Array:
        quantile = statistics.quantile(target, self.quantile, weight)
        if not self.knee:
            return quantile
        low, high = target.min(axis=0), target.max(axis=0)
        return self._zero_of_gradient(target, weight, low, high, guess=quantile)


def _distance(scores: Array, target: Array) -> Array:
    distance = abs(np.subtract(scores, target, dtype=np.float64))
    if target.dtype == np.float32:  # LightGBM rounds labels and not scores, which hides a fit
        distance[scores.astype(np.float32, copy=False) == target] = 0
    return distance


def _sample(chosen: Array, weight: Array | None) -> _Sample:
    """Return the chosen rows and their weights, or a seeded draw of them if they are many."""
    rows = np.flatnonzero(chosen)
    if len(rows) > _SAMPLE_ROWS:
        rows = rows[np.sort(np.random.default_rng(0).choice(len(rows), _SAMPLE_ROWS, False))]
    return rows, None if weight is None else statistics.normalized(weight[rows])


def _typical_and_far(
    scores: Array, target: Array, weight: Array | None, counts: Array, sample: _Sample
) -> tuple[float, float]:
    """Return two distances, both positive, which no single row can inflate."""
    rows, shares = sample
    distance = _distance(scores[rows], target[rows])
    typical, far = statistics.lower_quantile(distance, [0.5, _FAR_LEVEL], shares)
    # Where most labels are equal, say to 0, their rows soon fit, and say nothing of the others.
    is_other = counts & (target != statistics.lower_quantile(target[rows], 0.5, shares))
    if is_other.any():
        others, shares = _sample(is_other, weight)
        gaps = _distance(scores[others], target[others])
        if (misses := gaps > 0).any():
            shares = None if shares is None else shares[misses]
            typical = max(typical, statistics.lower_quantile(gaps[misses], 0.5, shares))
    typical = typical or distance.max() or np.float64(1)  # any will do for a perfect fit
    second_farthest = np.partition(distance, len(distance) - 2)[len(distance) - 2]
    return typical, np.clip(min(far, second_farthest), typical, _FARTHEST * typical)
