"""What a call should return: the common keywords applied to the plain formulas."""

import inspect
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support import formulas
from tests.support.formulas import times

ROUNDED_OPTIONS = ("weight", "pos_weight", "delta", "beta", "eps", "margin")


def float_dtype(input):
    dtype = np.asarray(input).dtype
    return np.dtype(np.float64) if dtype.kind in "iub" else dtype.newbyteorder("=")


def computing_dtype(input):
    return np.dtype(np.float64 if float_dtype(input) == np.float64 else np.float32)


class Bounded(NamedTuple):
    exact: np.ndarray
    tolerance: np.ndarray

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
            found = actual.astype(np.float64).astype(np.longdouble)
            close = np.isfinite(self.exact) & (abs(found - self.exact) <= tolerance)
            overflowed = np.isinf(found) & (self.exact * np.sign(found) > float(info.max))
            good = close | overflowed | (np.isnan(found) & np.isnan(self.exact))
        if not good.all():
            at = np.unravel_index(good.argmin(), good.shape)
            raise AssertionError(
                f"{what}{list(map(int, at))} is {found[at]}, expected {self.exact[at]} "
                f"+- {np.broadcast_to(tolerance, good.shape)[at]} ({(~good).sum()} are wrong)"
            )


class Expected(NamedTuple):
    value: Bounded
    grad: Bounded
    denominator: Bounded
    hessian: Bounded | None


@np.errstate(all="ignore")
def expected(
    name,
    input,
    target,
    *,
    reduction="mean",
    sample_weight=None,
    denominator=None,
    grad_output=None,
    **options,
):
    computing = computing_dtype(input)
    eps, tiny = np.longdouble(np.finfo(computing).eps), np.longdouble(np.finfo(computing).tiny)

    def rounded(array):
        return np.asarray(array).astype(computing).astype(np.longdouble)

    options = {k: rounded(v) if k in ROUNDED_OPTIONS else v for k, v in options.items()}
    terms = getattr(formulas, name)(rounded(input), rounded(target), **options)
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

    roundings = int(sample_weight is not None)
    value = scaled(terms.loss, terms.loss_slack, weight, roundings)
    total_share = Bounded(shares.sum(), 8 * eps * abs(shares).sum())
    factor = weight * np.asarray(1 if grad_output is None else grad_output, np.longdouble)
    roundings += grad_output is not None or reduction == "mean"
    if reduction != "none":
        value = Bounded(value.exact.sum(), (value.tolerance + 8 * eps * abs(value.exact)).sum())
    if reduction == "mean":
        by = total_share.exact if denominator is None else np.longdouble(denominator)
        summed = 8 * (denominator is None and bool((shares % 1).any()))  # counts are exact
        mean = value.exact / by if by else np.longdouble(np.nan)
        value = Bounded(mean, value.tolerance / by + (1 + summed) * eps * abs(mean))
        factor, roundings = factor / by if by else factor * 0, roundings + summed
    if terms.axis is not None:
        factor = np.expand_dims(factor, terms.axis)
    grad, hessian = scaled(terms.grad, terms.grad_slack, factor, roundings), None
    if terms.hessian is not None:
        hessian = scaled(terms.hessian, terms.hessian_slack, factor, roundings, terms.hessian_gain)
    return Expected(value, grad, total_share, hessian)


def _own_weights(options):
    return [value for name, value in options.items() if name.endswith("weight")]


def check_all_methods(loss, input, target, **keywords):
    """Check every method of the loss against the reference."""
    keywords.setdefault("reduction", inspect.signature(loss).parameters["reduction"].default)
    want = expected(loss.__name__, input, target, **keywords)
    plain = {k: v for k, v in keywords.items() if k != "grad_output"}
    fused_value, fused_grad = loss.value_and_grad(input, target, **keywords)
    unreduced = keywords.get("reduction") == "none"
    for value in fused_value, loss(input, target, **plain):
        want.value.check(value, "value")
        assert value.dtype == (computing_dtype(input) if unreduced else np.float64)
    grads = [fused_grad, loss.grad(input, target, **keywords)]
    if want.hessian is not None:
        grad, hessian = loss.grad_and_hessian_diag(input, target, **keywords)
        want.hessian.check(hessian, "hessian")
        assert hessian.dtype == float_dtype(input)
        grads.append(grad)
    for grad in grads:
        want.grad.check(grad, "grad")
        assert grad.dtype == float_dtype(input)
    plain.pop("denominator", None)
    want.denominator.check(loss.denominator(input, target, **plain), "denominator")
