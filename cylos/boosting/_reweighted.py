"""The recipe for losses of d = score - target that turn linear, and so have no useful Hessian.

The boosters' own absolute and quantile objectives refit each leaf once its tree is grown. A custom
objective cannot, so its curvature must set the step's length, from the residuals alone.
"""

from dataclasses import dataclass

import numpy as np

from cylos._arrays import Array
from cylos.boosting import _statistics as statistics
from cylos.boosting._recipes import Recipe

_FAR_LEVEL = 0.99  # the quantile of the distances that counts as far
_FARTHEST = 2.0**20  # times the typical distance: anything beyond is an outlier
_WIDTHS_TO_FAR = 64
_WIDEST = 2  # times the typical distance, so that outliers cannot shake the other rows
_FAR_ROWS_PER_UNIT = 16  # how many far rows make up a `min_child_weight` of 1
_LONGEST_STEP = 2  # times the step of a row with the mean curvature
_MOST_MAGNIFICATION = 2.0**80  # the boosters hold derivatives in float32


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
        if not scores.size:
            return grad, curvature
        weights = np.broadcast_to(self._weights(scores, weight), scores.shape)
        for column in np.ndindex(scores.shape[1:]):
            index = (slice(None), *column)
            pull, stiffness = self._unweighted(scores[index], target[index], weight)
            grad[index], curvature[index] = pull * weights[index], stiffness * weights[index]
        return grad, curvature

    def _unweighted(
        self, scores: Array, target: Array, weight: Array | None
    ) -> tuple[Array, Array]:
        """Return one output's derivatives. The weights only say which distances are typical."""
        # LightGBM rounds labels to float32 and not scores, which would hide an exact fit.
        is_exact = (scores.astype(np.float32) if target.dtype == np.float32 else scores) == target
        scores, target = scores.astype(np.float64), target.astype(np.float64)
        options = {name: value for name, value in self.options.items() if name != "weight"}
        grad = self.loss.grad(scores, target, reduction="sum", **options) / self.slope
        distance = abs(scores - target)
        grad[is_exact] = distance[is_exact] = 0

        counts = np.isfinite(distance) if weight is None else np.isfinite(distance) & (weight > 0)
        if not counts.any():
            return grad, np.zeros_like(grad)
        shares = None if weight is None else statistics.normalized(weight[counts])
        typical, far = _scales(distance[counts], target[counts], shares)

        width = max(min(far / _WIDTHS_TO_FAR, _WIDEST * typical), self.knee)
        reach = np.maximum(distance, width)
        curvature = np.maximum(abs(grad), width / reach) / reach
        # LightGBM counts a leaf's rows by their curvature, so exact fits must not hoard it.
        curvature[is_exact] = 1 / max(typical, width)

        factor = max(1 / np.average(curvature[counts], weights=shares), far / _FAR_ROWS_PER_UNIT)
        if typical < self.least_residual:
            # Once magnified, a far row passes `min_child_weight` alone, so bound its step instead.
            curvature = np.maximum(curvature, abs(grad) / (_LONGEST_STEP * factor))
            factor *= min((self.least_residual / typical) ** 2, _MOST_MAGNIFICATION)
        return factor * grad, factor * curvature

    def _best_constant(self, target: Array, weight: Array) -> Array:
        quantile = statistics.quantile(target, self.quantile, weight)
        if not self.knee:
            return quantile
        low, high = target.min(axis=0), target.max(axis=0)
        return self._zero_of_gradient(target, weight, low, high, guess=quantile)


def _scales(distance: Array, target: Array, weight: Array | None) -> tuple[Array, Array]:
    """Return a typical and a far distance, both positive, which no single row can inflate."""
    typical, far = statistics.lower_quantile(distance, [0.5, _FAR_LEVEL], weight)
    # Where most labels are equal, say to 0, their rows soon fit, and say nothing of the others.
    others = (target != statistics.lower_quantile(target, 0.5, weight)) & (distance > 0)
    if others.any():
        of_others = None if weight is None else weight[others]
        typical = max(typical, statistics.lower_quantile(distance[others], 0.5, of_others))
    typical = typical or distance.max() or np.float64(1)  # any will do for a perfect fit
    second_farthest = np.partition(distance, len(distance) - 2)[len(distance) - 2]
    return typical, np.clip(min(far, second_farthest), typical, _FARTHEST * typical)
