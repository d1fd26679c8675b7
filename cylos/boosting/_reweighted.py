"""The recipe for losses of d = score - target that turn linear, and so have no useful Hessian.

The boosters' own absolute and quantile objectives refit each leaf once its tree is grown. A custom
objective cannot, so its curvature must set the step's length, from the residuals alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cylos._core.arrays.conversion import Array
from cylos.boosting import _statistics as statistics
from cylos.boosting._boosters import ROWS_PER_UNIT, Booster, magnification
from cylos.boosting._recipes import Recipe

_FAR_LEVEL = 0.99  # the quantile of the distances that counts as far
_FARTHEST = 2.0**20  # times the typical distance: anything beyond is an outlier
_WIDTHS_TO_FAR = 64
_OUTER_SHARE = 1 / 5  # so many of the rows are no outliers, however far they lie
_FEWEST_WIDTHS_TO_OUTER = 8
_WIDEST = 2  # times the typical distance, so that outliers cannot shake the other rows
_LONGEST_STEP = 2  # times the step of a row with the mean curvature
_SAMPLE_ROWS = 2**14  # enough to find the scales, where sorting every row would outlast the tree
_BLOCK_ROWS = 2**13  # few enough that NumPy's temporaries stay in cache

_Sample = tuple[Array, Array | None]  # rows, and their weights


class Scales(NamedTuple):
    typical: float  # distance from the target
    far: float
    width: float  # over which the kink is smoothed
    slope: float  # the loss's steepness at the far rows, by which its derivatives are divided


@dataclass(kw_only=True)
class Reweighted(Recipe):
    """Reweighted least squares, kept stable by a smoothed Hessian.

    Far from its target, a row's curvature is the secant |gradient| / |d|, whose step lands on
    the target from either side. Within a narrow width it is 1 / width, which is what smoothing
    the kink over that width would give. That part fades as 1 / d^2, and damps a quantile's gentle
    side as it arrives. Both derivatives then share a factor, which leaves the steps alone and
    suits the boosters' thresholds.
    """

    booster: Booster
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
            is_usable = counts & np.isfinite(x) & np.isfinite(t)
            terms = self.at((slice(None), *column))._terms_for(x, t, weight, is_usable)
            for first in range(0, len(scores), _BLOCK_ROWS):
                rows = slice(first, first + _BLOCK_ROWS)
                for result, term in zip((grad, curvature), terms(rows), strict=True):
                    result[rows, *column] = term * weights[rows, *column]
        return grad, curvature

    def _terms_for(
        self, scores: Array, target: Array, weight: Array | None, counts: Array
    ) -> Callable[[slice], tuple[Array, Array]]:
        """Return what gives some rows' derivatives. The weights only say what is typical."""

        def unscaled(rows: Array, scales: Scales) -> tuple[Array, Array]:
            return self.at(rows)._unscaled(scores[rows], target[rows], scales)

        if not counts.any():
            return lambda block: (unscaled(block, Scales(1, 1, 1, 1))[0], np.zeros(()))
        rows, shares = _sample(counts, weight)
        typical, far = _typical_and_far(scores, target, weight, counts, (rows, shares))
        counted = self._width_to_count(scores[rows], target[rows], shares, counts.sum())
        width = max(min(max(far / _WIDTHS_TO_FAR, counted), _WIDEST * typical), self.knee)
        slope = self.at(rows)._far_slope(scores[rows], target[rows], shares, far)
        scales = Scales(typical, far, width, slope)
        _, sampled = unscaled(rows, scales)
        factor = max(1 / np.average(sampled, weights=shares), far / ROWS_PER_UNIT)
        gain = magnification(np.square(self.booster.least_residual / typical), 1)

        def terms(block: slice) -> tuple[Array, Array]:
            grad, curvature = unscaled(block, scales)
            # Once magnified, a far row passes `min_child_weight` alone, so bound its step instead.
            if gain > 1:
                curvature = np.maximum(curvature, abs(grad) / (_LONGEST_STEP * factor))
            return factor * gain * grad, factor * gain * curvature

        return terms

    def _width_to_count(
        self, scores: Array, target: Array, shares: Array | None, rows: int
    ) -> float:
        """Return the width at which the outer rows of a small data set count for a whole leaf.

        Beside a row that fits, LightGBM counts one at a distance d as width / d of a row.
        """
        if not self.booster.least_rows:
            return 0.0
        outer = statistics.lower_quantile(_distance(scores, target), 1 - _OUTER_SHARE, shares)
        leaves = _OUTER_SHARE * rows / self.booster.least_rows
        return float(outer / max(leaves, _FEWEST_WIDTHS_TO_OUTER))

    def _unscaled(self, scores: Array, target: Array, scales: Scales) -> tuple[Array, Array]:
        distance = _distance(scores, target)
        grad, hessian = self._unweighted(scores.astype(np.float64), target)
        width = self._width(target, scales)
        reach = np.maximum(distance, width)
        of_kink = self._slope_at(reach, target) * width / reach
        curvature = np.maximum(abs(grad), of_kink) / reach
        # Where a loss curves upwards beyond the width, the secant's step is too long.
        if hessian is not None:
            np.maximum(curvature, hessian, out=curvature, where=distance > width)
        # LightGBM counts a leaf's rows by their curvature, so exact fits must not hoard it.
        is_exact, usual = distance == 0, max(scales.typical, scales.width)
        grad[is_exact] = 0
        curvature[is_exact] = self.at(is_exact)._slope_at(usual, target[is_exact]) / usual
        return grad / scales.slope, curvature / scales.slope

    def _unweighted(self, scores: Array, target: Array) -> tuple[Array, Array | None]:
        """Return the loss's own gradient, and its Hessian if that may exceed the secant."""
        options = {name: value for name, value in self.options.items() if name != "weight"}
        return self.loss.grad(scores, target, reduction="sum", **options), None

    def _slope_at(self, distance: Array, target: Array) -> Array:
        """Return the loss's steepness this far from each target, averaged over the two sides."""
        return self.slope

    def _far_slope(self, scores: Array, target: Array, shares: Array | None, far: float) -> float:
        return self.slope

    def _width(self, target: Array, scales: Scales) -> Array:
        return scales.width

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
