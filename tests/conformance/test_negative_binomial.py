"""negative_binomial_nll_loss against mpmath, from tiny total counts to Poisson's limit."""

from itertools import product

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose


def exact(x, t, r):
    normaliser = mpmath.loggamma(t + r) - mpmath.loggamma(r) - mpmath.loggamma(t + 1)
    return (r + t) * mpmath.log1p(mpmath.exp(x) / r) - t * (x - mpmath.log(r)) - normaliser


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("total_count", [1e-12, 0.3, 9.75, 10, 1e3, 1e9, 1e15])
def test_nothing_of_the_total_count_s_size_cancels(backend, dtype, total_count):
    x, t = np.array([*product([-30, -1.5, 2.5, 20, 100], [0, 1, 6])], dtype).T
    r, loss = np.full_like(x, total_count), backend.negative_binomial_nll_loss
    value, grads = loss.value_and_grad(x, t, r, reduction="none")
    points, info = np.stack([x, t, r], 1).tolist(), np.finfo(dtype)
    with mpmath.workdps(200):
        for found, orders in zip((value, *grads), [(0, 0, 0), (1, 0, 0), (0, 0, 1)], strict=True):
            wanted = [float(mpmath.diff(exact, [*map(mpmath.mpf, at)], orders)) for at in points]
            # The total count's gradient has terms of this size, which is far below 1 / r.
            size = np.abs(wanted) + orders[2] * t / (r + t.astype(float)) / r
            assert (abs(found - wanted) <= 100 * info.eps * size + 1e3 * info.tiny).all(), orders


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("total_count", [0.01, 2, 9.75, 50, 1e4, 1e7, 1e12])
def test_the_error_is_bounded_by_the_loss_and_its_conditioning(backend, rng, dtype, total_count):
    t = np.round(10 ** rng.uniform(0, 7.2, 150)).astype(dtype)
    x = (np.log(t) + rng.normal(size=150) * np.logspace(-5, 0.5, 150)).astype(dtype)
    r, loss = np.full_like(x, total_count), backend.negative_binomial_nll_loss
    values, slopes = loss.value_and_grad(x, t, r, reduction="none", wrt="input")
    with mpmath.workdps(60):
        wanted = [float(exact(*map(mpmath.mpf, at))) for at in np.stack([x, t, r], 1).tolist()]
    size = np.add(wanted, 6) + abs(slopes) * np.maximum(abs(x), np.log(t)).clip(1)
    assert (abs(values - wanted) <= 8 * np.finfo(dtype).eps * size).all()


@pytest.mark.parametrize("count", [10, 1e3, 1e7])
def test_the_gradient_by_a_large_count_keeps_its_digits(backend, count):
    at = np.float32([np.log(count) - 0.5, count, 2])
    found = backend.negative_binomial_nll_loss.grad(*at[:, None], wrt="target")
    with mpmath.workdps(60):
        wanted = mpmath.diff(exact, [*map(mpmath.mpf, at.tolist())], (0, 1, 0))
    assert_allclose(found, float(wanted), 2e-6)


def test_an_infinite_total_count_is_poisson_s(backend):
    x, t, loss = np.array([-1.0, 2.0]), np.array([0, 3]), backend.negative_binomial_nll_loss
    value, (grad, by_count) = loss.value_and_grad(x, t, np.inf, reduction="none")
    assert_allclose([value, grad], [np.exp(x) - t * x + [0, np.log(6)], np.exp(x) - t], rtol=1e-14)
    assert by_count == 0


@pytest.mark.parametrize(("t", "r", "name"), [(-1, 1.0, "target"), (1, 0.0, "total_count")])
def test_values_out_of_range(backend, t, r, name):
    with pytest.raises(ValueError, match=name):
        backend.negative_binomial_nll_loss(np.zeros(1), np.array([t]), r)


def test_the_gradient_of_a_total_count_that_serves_no_sample_is_zero(backend):
    nothing, count = np.zeros((1, 0)), np.full((1, 1), 2.0)
    options = {"wrt": "total_count", "reduction": "none", "grad_output": np.zeros(0)}
    assert backend.negative_binomial_nll_loss.grad(nothing, nothing, count, **options) == [[0]]
