"""What a call should return: the common keywords applied to the plain formulas."""

import inspect
import math
import pickle
from copy import deepcopy
from functools import lru_cache
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.array_utils import normalize_axis_tuple

from tests.reference.entry import ENTRIES
from tests.reference.terms import times

# On Windows, and on Apple's processors, NumPy's long double is only a double.
IS_EXTENDED = np.finfo(np.longdouble).nmant > 52
needs_extended = pytest.mark.skipif(not IS_EXTENDED, reason="needs a long double beyond float64")

# Tests set this while they run on a GPU, where numerics.md allows some results of halves more.
HALVES_ARE_ROUGH = False


def float_dtype(input):
    dtype = np.asarray(input).dtype
    return np.dtype(np.float64) if dtype.kind in "iub" else dtype.newbyteorder("=")


def computing_dtype(input):
    return np.dtype(np.float64 if float_dtype(input) == np.float64 else np.float32)


class Bounded(NamedTuple):
    exact: np.ndarray
    tolerance: np.ndarray
    may_be_nan: np.ndarray | bool = False

    def check(self, actual, what="result"):
        """Assert that `actual` is within the tolerance of exact, plus its own dtype's rounding."""
        actual = np.asarray(actual)
        assert actual.shape == self.exact.shape, what
        info = ml_dtypes.finfo(float_dtype(actual))
        with np.errstate(all="ignore"):
            tolerance = self.tolerance
            if actual.itemsize == 2:
                tolerance = tolerance + np.maximum(
                    abs(self.exact) * float(info.eps), float(info.smallest_subnormal)
                ) * np.longdouble(0.5)
            largest = float(info.max)
            if not IS_EXTENDED and actual.itemsize == 8:  # the reference's own errors then count
                tolerance, largest = tolerance + 2**-40 * abs(self.exact) + 2**-50, largest / 1e6
            found = actual.astype(np.float64).astype(np.longdouble)
            close = np.isfinite(self.exact) & (abs(found - self.exact) <= tolerance)
            overflowed = np.isinf(found) & (self.exact * np.sign(found) > largest)
            good = close | overflowed | (np.isnan(found) & (np.isnan(self.exact) | self.may_be_nan))
        if not good.all():
            index = np.unravel_index(good.argmin(), good.shape)
            raise AssertionError(
                f"{what}{list(map(int, index))} is {found[index]}, expected {self.exact[index]} "
                f"+- {np.broadcast_to(tolerance, good.shape)[index]} ({(~good).sum()} are wrong)"
            )


class Several(tuple):
    """Bounds for a tuple of results."""

    def check(self, actual, what="result"):
        assert type(actual) is tuple, what
        for i, (bounded, one) in enumerate(zip(self, actual, strict=True)):
            bounded.check(one, f"{what} {i} ")


class Expected(NamedTuple):
    value: Bounded
    grad: Bounded | Several  # in the structure of `wrt`
    denominator: Bounded
    hessian: Bounded | None
    first_grad: Bounded  # which comes with the Hessian


def each(grads):
    """Return a result that has the structure of `wrt` as a tuple."""
    return grads if type(grads) in (tuple, Several) else (grads,)


def at(grads, index):
    """Index a result that has the structure of `wrt`."""
    return tuple(grad[index] for grad in grads) if type(grads) is tuple else grads[index]


def nameable(entry, positional):
    """Return all that `wrt` may name in this call, which leaves out class ids."""
    has_ids = entry.over_classes and np.ndim(positional[1]) < np.ndim(positional[0])
    return entry.predictions if has_ids else entry.differentiable


def expected(name, *positional, **keywords):
    """Long doubles are slow, and a test makes the same call on each backend in turn."""
    return deepcopy(_remembered(pickle.dumps((name, positional, keywords, HALVES_ARE_ROUGH))))


@lru_cache(maxsize=4)
def _remembered(call):
    name, positional, keywords, _ = pickle.loads(call)
    return _expected(name, *positional, **keywords)


@np.errstate(all="ignore")
def _expected(
    name,
    *positional,
    wrt=None,
    reduction="mean",
    reduce_axes=None,
    sample_weight=None,
    denominator=None,
    grad_output=None,
    **options,
):
    entry = ENTRIES[name]
    given = entry.named([*positional, *map(options.pop, entry.positional[len(positional) :])])
    computing, whole = computing_dtype(given[entry.first]), np.shape(given[entry.first])
    eps, tiny = np.longdouble(np.finfo(computing).eps), np.longdouble(np.finfo(computing).tiny)

    def rounded(array):
        return np.asarray(array).astype(computing).astype(np.longdouble)

    for key, option in options.items():
        if key in entry.arrays or (isinstance(option, float) and key not in entry.unrounded):
            options[key] = rounded(option)
    is_rough = HALVES_ARE_ROUGH and float_dtype(given[entry.first]).itemsize == 2
    rough = {"rough": True} if is_rough and entry.may_be_rough else {}
    terms = entry.reference(*map(rounded, given.values()), **options, **rough)
    shape = np.shape(terms.loss)

    weight = rounded(1 if sample_weight is None else sample_weight)
    weight = weight.reshape(weight.shape + (1,) * (len(shape) - weight.ndim))
    shares = np.broadcast_to(times(weight, terms.share), shape)
    weight = np.broadcast_to(np.where(terms.mask, 0, weight), shape)
    # An unweighted result below the smallest normal number may be 0.
    floor = tiny * 4 * max([1, *(np.max(abs(v), initial=0) for v in _own_weights(options))])

    def scaled(exact, slack, factor, roundings, gain=1):
        tolerance = times(abs(factor), eps * (slack + roundings * abs(exact)) + floor * gain)
        return Bounded(times(factor, exact), tolerance + tiny * (factor != 0))

    def summed(bounded, axes):
        tolerance = bounded.tolerance + 8 * eps * abs(bounded.exact)
        return Bounded(bounded.exact.sum(axes), tolerance.sum(axes))

    axes = normalize_axis_tuple(
        range(len(shape)) if reduce_axes is None else reduce_axes, len(shape)
    )
    total_share = summed(Bounded(shares, 0), axes)
    if reduction == "batchmean":
        uncounted = max(1, math.prod(shape[axis] for axis in axes if axis))
        total_share = Bounded(total_share.exact / uncounted, total_share.tolerance / uncounted)

    def spread(of_results):
        """Line up with the unreduced loss what broadcasts to the results."""
        if reduction == "none":
            return of_results
        return np.expand_dims(np.broadcast_to(of_results, total_share.exact.shape), axes)

    roundings, is_mean = int(sample_weight is not None), reduction in ("mean", "batchmean")
    value = scaled(terms.loss, terms.loss_slack, weight, roundings)
    factor = weight * spread(np.asarray(1 if grad_output is None else grad_output, np.longdouble))
    roundings += grad_output is not None or is_mean
    if reduction != "none":
        value = summed(value, axes)
    if is_mean:
        by = total_share.exact if denominator is None else np.asarray(denominator, np.longdouble)
        drift = 8 * (denominator is None and bool((shares % 1).any()))  # counts are exact
        mean = np.where(by == 0, np.nan, value.exact / by)
        value = Bounded(mean, value.tolerance / by + (1 + drift) * eps * abs(mean))
        factor = np.where(spread(by) == 0, factor * 0, factor / spread(by))
        roundings += drift
    is_nan = np.isnan(terms.loss)
    if terms.axis is not None:
        factor, is_nan = np.expand_dims(factor, terms.axis), np.expand_dims(is_nan, terms.axis)
    first_grad = scaled(terms.grad, terms.grad_slack, factor, roundings, terms.grad_gain)
    hessian = None
    if terms.hessian is not None:
        hessian = scaled(terms.hessian, terms.hessian_slack, factor, roundings, terms.hessian_gain)

    def grad_of(name):
        if name == entry.first:
            return first_grad
        other, own = terms.others[name], np.shape(given[name])
        grad = scaled(
            np.broadcast_to(other.exact, whole), other.slack, factor, roundings, other.gain
        )
        # A derivative may or may not read the NaN that spoils its loss.
        may_be_nan = np.broadcast_to(is_nan & (factor != 0), whole)
        lined_up = ((1,) * len(whole) + (other.shape or own))[-len(whole) :]
        if stretched := tuple(a for a, n in enumerate(whole) if lined_up[a] != n):
            grad, may_be_nan = summed(grad, stretched), may_be_nan.any(stretched)
        exact, tolerance = grad.exact, grad.tolerance
        if computing == np.float64 and computing_dtype(given[name]) == np.float32:
            single = np.finfo(np.float32)  # through which a half type is rounded too
            tolerance = tolerance + abs(exact) * single.eps / 2 + single.tiny * (tolerance != 0)
        return Bounded(*(np.reshape(part, own) for part in (exact, tolerance, may_be_nan)))

    wrt = entry.declaration.wrt if wrt is None else wrt
    grad = Several(map(grad_of, wrt)) if type(wrt) is tuple else grad_of(wrt)
    return Expected(value, grad, total_share, hessian, first_grad)


def _own_weights(options):
    return [value for name, value in options.items() if name.endswith("weight")]


def check_all_methods(loss, *positional, **keywords):
    """Check every method of the loss against the reference."""
    keywords.setdefault("reduction", inspect.signature(loss).parameters["reduction"].default)
    entry, want = ENTRIES[loss.__name__], expected(loss.__name__, *positional, **keywords)
    first, given = positional[0], entry.named(positional)

    def without(*names):
        return {name: value for name, value in keywords.items() if name not in names}

    fused_value, fused_grad = loss.value_and_grad(*positional, **keywords)
    unreduced = keywords.get("reduction") == "none"
    for value in fused_value, loss(*positional, **without("wrt", "grad_output")):
        want.value.check(value, "value")
        assert value.dtype == (computing_dtype(first) if unreduced else np.float64)
    dtypes = [float_dtype(given[name]) for name in each(keywords.get("wrt", entry.predictions))]
    for grads in fused_grad, loss.grad(*positional, **keywords):
        want.grad.check(grads, "grad")
        assert [grad.dtype for grad in each(grads)] == dtypes
    if want.hessian is not None:
        grad, hessian = loss.grad_and_hessian_diag(*positional, **without("wrt"))
        want.first_grad.check(grad, "grad")
        want.hessian.check(hessian, "hessian")
        assert grad.dtype == hessian.dtype == float_dtype(first)
    found = loss.denominator(*positional, **without("wrt", "grad_output", "denominator"))
    want.denominator.check(found, "denominator")
