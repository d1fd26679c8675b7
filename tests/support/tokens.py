"""What token_statistics and its backward pass should return, in extended precision."""

import numpy as np

from tests.reference import expected
from tests.reference.expected import Bounded, computing_dtype
from tests.reference.of_rows import capped, row_sum, softmax_parts, sum_of_others
from tests.reference.terms import times


class Tokens:
    @np.errstate(all="ignore")
    def __init__(self, input, target, *, temperature=1.0, axis=-1, ignore_index=-100, softcap=None):
        self._info, self._axis = np.finfo(computing_dtype(input)), axis
        self._temperature, self._has_lists = np.longdouble(temperature), target.ndim == input.ndim
        x = np.moveaxis(input.astype(np.float64), axis, -1).astype(np.longdouble)
        rough = expected.HALVES_ARE_ROUGH and input.itemsize == 2
        self._x, blur, self._slope, self._slope_eps = capped(x, softcap, rough)
        self._blur = blur / self._temperature
        ids = target if self._has_lists else target[..., None]
        self._is_kept = ids != ignore_index
        self._ids = np.where(self._is_kept, ids, 0).astype(int)
        self._counts = self._is_kept.any(-1, keepdims=True)
        self._gap, self._p, self._log_total = softmax_parts(self._x / self._temperature)
        self._mean_gap = row_sum(times(self._p, self._gap))
        self._eps = 8 + 3 * (np.where(self._p == 0, 0, self._gap) + self._mean_gap) + self._blur

    def _at_ids(self, per_class):
        return np.take_along_axis(per_class, self._ids, -1)

    def _summed_by_class(self, per_id):
        sums = np.zeros_like(self._x)
        rows = np.indices(self._ids.shape, sparse=True)[:-1]
        np.add.at(sums, (*rows, self._ids), per_id)
        return sums

    def _bounded(self, exact, slack):
        tolerance = slack * self._info.eps + 4 * self._info.tiny
        return Bounded(times(self._counts, exact), times(self._counts, tolerance))

    @np.errstate(all="ignore")
    def check(self, found):
        gap, log_total = self._gap, self._log_total
        of_total = row_sum(times(gap != 0, self._p * self._eps)) + 8 * log_total
        of_ids, row_max = self._at_ids(gap), self._x.max(-1, keepdims=True)
        row_max = row_max / self._temperature
        of_mean = row_sum(times(self._p * self._eps, gap)) + self._blur
        wanted = {
            "log_prob": (
                times(self._is_kept, -of_ids - log_total),
                times(self._is_kept, 4 * of_ids + of_total + self._blur),
            ),
            "entropy": (self._mean_gap + log_total, of_mean + of_total),
            "logsumexp": (
                row_max + times(~np.isinf(row_max), log_total),
                2 * abs(row_max) + of_total + self._blur,
            ),
        }
        for name, bounds in wanted.items():
            result, is_listed = getattr(found, name), name == "log_prob" and self._has_lists
            self._bounded(*bounds).check(result if is_listed else result[..., None], name)
            assert getattr(found, name).dtype == self._info.dtype
        top = np.where(self._counts[..., 0], self._x.argmax(-1), -1)
        if np.any(self._blur):  # Rounding after the cap may make a tie of logits that differ.
            lag = np.take_along_axis(gap, found.argmax[..., None], -1)
            top = np.where(
                ((lag > 0) & (lag < self._blur * self._info.eps))[..., 0], found.argmax, top
            )
        np.testing.assert_array_equal(found.argmax, top.astype(np.int64), strict=True)

    @np.errstate(all="ignore")
    def grad(self, grad_log_prob=0, grad_entropy=0, grad_logsumexp=0):
        of_log_prob, of_entropy, of_total = (
            np.asarray(g).astype(self._info.dtype).astype(np.longdouble)[..., None]
            for g in (grad_log_prob, grad_entropy, grad_logsumexp)
        )
        p, gap, mean, eps = self._p, self._gap, self._mean_gap, self._eps
        of_ids = times(self._is_kept, of_log_prob[..., 0] if self._has_lists else of_log_prob)
        # Each class has the incoming gradients of its own ids, and those of all the others.
        own, own_size = (self._summed_by_class(each) for each in (of_ids, abs(of_ids)))
        rest = row_sum(own) - own
        rest_size = row_sum(own_size) - own_size
        exact = own * sum_of_others(p) + (of_total - rest) * p + of_entropy * times(p, gap - mean)
        entropy_slack = times(p, eps * (gap + mean) + self._blur) + p * row_sum(times(p * eps, gap))
        slack = own_size * sum_of_others(p * eps) + (abs(of_total) + rest_size) * p * eps
        slack += abs(of_entropy) * entropy_slack
        exact, slack = exact * self._slope, (slack + self._slope_eps * abs(exact)) * self._slope
        counts = (row_sum(own_size) != 0) | (of_entropy != 0) | (of_total != 0)
        parts = self._bounded(*(times(counts, a) / self._temperature for a in (exact, slack)))
        return Bounded(*(np.moveaxis(part, -1, self._axis) for part in parts[:2]))
