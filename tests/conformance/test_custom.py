"""Users' own losses: each function and its derivatives, and the driver around the program."""

import mpmath
import numpy as np
import pytest
from scipy import special

import cylos
from tests.support import arrays

FLOATS = [np.float32, np.float64]
WIDE = np.array([1e-30, 1e-8, 1e-3, 0.3, 0.49, 0.9, 1.0001, 1.7, 2.001, 3.5, 9.4, 10.6, 31, 79])
BOTH_SIGNS = np.concatenate([WIDE, -WIDE])
HUGE = np.concatenate([WIDE[1:], [1e6, 1e12]])
# In both types, these end just before the normal tails underflow.
TAILS = np.concatenate([WIDE[:-2], np.linspace(0.1, 12.7, 40), [20.3, 31, 37.1]])
TAILS = np.concatenate([TAILS, -TAILS])
SPECIAL = np.array([0, -0.0, 1, -1, 2, -2, 0.5, -2.5, 3e38, 200, -200, np.inf, -np.inf, np.nan])


def _softplus(x):
    return mpmath.log1p(mpmath.exp(x))


def _log_ndtr(x):
    return mpmath.log1p(-mpmath.ncdf(-x)) if x > 0 else mpmath.log(mpmath.ncdf(x))


# Each function, its exact form, and where to try it.
FUNCTIONS = {
    "sqrt": (np.sqrt, mpmath.sqrt, HUGE),
    "exp": (np.exp, mpmath.exp, BOTH_SIGNS),
    "expm1": (np.expm1, mpmath.expm1, BOTH_SIGNS),
    "log": (np.log, mpmath.log, HUGE),
    "log1p": (np.log1p, mpmath.log1p, np.concatenate([HUGE, -WIDE[:6]])),
    "tanh": (np.tanh, mpmath.tanh, BOTH_SIGNS / 2),
    "expit": (special.expit, lambda x: 1 / (1 + mpmath.exp(-x)), BOTH_SIGNS),
    "log_expit": (special.log_expit, lambda x: -_softplus(-x), BOTH_SIGNS),
    "softplus": (lambda x: np.logaddexp(0, x), _softplus, BOTH_SIGNS),
    "logaddexp": (lambda x: np.logaddexp(x, 2 * x), lambda x: x + _softplus(x), WIDE),
    "xlogy": (lambda x: special.xlogy(x, x), lambda x: x * mpmath.log(x), HUGE),
    "cube": (lambda x: x**3, lambda x: x**3, -HUGE),
    "inverse": (lambda x: 1 / x, lambda x: 1 / x, HUGE),
    "half power": (lambda x: x**-1.5, lambda x: x**-1.5, HUGE[:-1]),
    "any power": (lambda x: x**0.25, lambda x: x**0.25, HUGE),
    "exponent": (lambda x: 2.0**x, lambda x: 2**x, BOTH_SIGNS),
    "gammaln": (special.gammaln, lambda x: mpmath.loggamma(x).real, HUGE),
    "reflected": (special.gammaln, lambda x: mpmath.loggamma(x).real, -WIDE[1:-2]),
    "erf": (special.erf, mpmath.erf, TAILS / np.sqrt(2)),
    "erfc": (special.erfc, mpmath.erfc, TAILS / np.sqrt(2)),
    "ndtr": (special.ndtr, mpmath.ncdf, TAILS),
    "log_ndtr": (special.log_ndtr, _log_ndtr, np.concatenate([TAILS, -HUGE[-3:]])),
}
# Where a result is the difference of terms of about this size.
SIZES = {"expit": (0, 0, 1), "xlogy": (0, 1, 0), "gammaln": (0, 2, 0), "reflected": (2, 2, 0)}


@cylos.custom_loss
def any_function(x, unused, *, which):
    """All are computed, most outside their domains. One kernel is quicker to compile than many."""
    chosen = 0
    for number, (function, *_) in enumerate(FUNCTIONS.values()):
        chosen = np.where(which == number, function(x), chosen)
    return chosen


def scaled_huber(mean, observed, scale, low, high, shift, *, delta=1.0):
    d = abs(np.clip(mean, low, high) + shift - observed) / scale
    return np.where(d < delta, d**2 / 2, delta * (d - delta / 2))


def on(backend, loss):
    return loss if backend is cylos else type(backend)(backend._cupy, loss)


def all_three(loss, x, y, **options):
    keywords = {"reduction": "none", **options}
    return loss(x, y, **keywords), *loss.grad_and_hessian_diag(x, y, **keywords)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_and_its_derivatives_are_accurate(backend, name, dtype):
    _, exact, points = FUNCTIONS[name]
    x, info = points.astype(dtype), np.finfo(dtype)
    found = all_three(on(backend, any_function), x, x, which=[*FUNCTIONS].index(name))
    # A power is the exponential of a rounded product.
    slack = 8 + {"any power": 2 * abs(np.log(abs(x))), "exponent": abs(x)}.get(name, 0)
    with mpmath.workdps(400 if name in ("erf", "erfc", "ndtr") else 150):
        for order, size in enumerate(SIZES.get(name, (0, 0, 0))):
            wanted = np.array([float(mpmath.diff(exact, float(at), order)) for at in x])
            bound = slack * info.eps * (abs(wanted) + size) + info.tiny
            assert (abs(found[order] - wanted) <= bound).all(), (order, found[order] - wanted)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "reflected"])
def test_special_values_are_numpy_s(backend, name, dtype):
    x = SPECIAL.astype(dtype)
    x = x[x != -np.inf] if name in ("gammaln", "half power") else x
    found = on(backend, any_function)(x, x, which=[*FUNCTIONS].index(name), reduction="none")
    with np.errstate(all="ignore"):
        wanted = FUNCTIONS[name][0](x + 0 if name == "half power" else x)
    found = abs(found) if name == "half power" else found
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=np.finfo(dtype).tiny)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_normal_functions_derivatives_have_their_limits(backend, dtype):
    x, loss = np.array([-np.inf, -1e30, 1e30, np.inf], dtype), on(backend, any_function)
    for name in "erf", "erfc", "ndtr":
        assert not np.any(all_three(loss, x, x, which=[*FUNCTIONS].index(name))[1:])
    _, grad, hessian = all_three(loss, x, x, which=[*FUNCTIONS].index("log_ndtr"))
    np.testing.assert_array_equal([grad, hessian], [np.maximum(-x, 0), [-1, -1, 0, 0]])


@cylos.custom_loss
def raised(x, y, *, exponent, of_arrays=0):
    return np.where(of_arrays, x**y, x**exponent)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 17, -1, -2, 0.3, -0.3, np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("of_arrays", [0, 1])
def test_powers_follow_c(backend, exponent, of_arrays):
    x = np.delete(SPECIAL, 1)
    options = {"exponent": exponent, "of_arrays": of_arrays, "reduction": "none"}
    found = on(backend, raised)(x, np.full_like(x, exponent), **options)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, x**exponent, rtol=1e-13)


@pytest.mark.parametrize(("exponent", "wanted"), [(0, [1, 0, 0]), (1, [0, 1, 0]), (2, [0, 0, 2])])
def test_a_power_of_zero_has_finite_derivatives(backend, exponent, wanted):
    zero = np.zeros(1)
    assert (
        np.ravel(all_three(on(backend, raised), zero, zero, exponent=exponent)).tolist() == wanted
    )


def test_kinks_and_poles(backend):
    @cylos.custom_loss
    def kinked(x, y):
        softplus = np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))
        return np.where(y == 0, softplus, np.sqrt(np.clip(x, 0, None)) + np.sqrt(1 + x**2))

    _, grad, hessian = all_three(on(backend, kinked), np.array([0, -0.75]), np.array([0, 1.0]))
    np.testing.assert_allclose(grad, [0.5, -0.6], rtol=1e-15)
    assert hessian[1] == pytest.approx(1.25**-3)


def problem(rng, shape, dtype):
    mean, observed = (2 * rng.standard_normal(shape).astype(dtype) for _ in range(2))
    scale, high = rng.uniform(0.5, 2, shape[-1]), rng.uniform(1, 2, (*shape[:-1], 1))
    return mean, observed, scale, np.array(-1.5), high, rng.standard_normal(shape)


def by_hand(mean, observed, scale, low, high, shift, delta):
    mean, observed = mean.astype(float), observed.astype(float)
    d = (np.clip(mean, low, high) + shift - observed) / scale
    slope, is_inside = np.clip(d, -delta, delta) / scale, (low <= mean) & (mean <= high)
    grads = (
        slope * is_inside,
        -slope,
        -slope * d,
        slope * (mean < low),
        slope * (mean > high),
        slope,
    )
    value = scaled_huber(mean, observed, scale, low, high, shift, delta=delta)
    return value, grads, is_inside * (abs(d) < delta) / scale**2


def summed_to(array, shape):
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 1), (3, 67), (300, 130)], ids=str)
@pytest.mark.parametrize("order", ["C", "F"])
def test_six_arrays_and_all_of_their_gradients(backend, rng, shape, dtype, order):
    given = [*problem(rng, shape, dtype)]
    given[1], loss = np.asarray(given[1], order=order), on(backend, cylos.custom_loss(scaled_huber))
    weight = rng.integers(0, 3, shape[0]) + (shape[0] == 1)
    value, grads, hessian = by_hand(*given, 0.7)
    share = 3 * weight[:, None] / (weight.sum() * shape[1])
    keywords = {"delta": 0.7, "sample_weight": weight, "grad_output": 3.0}
    names = "mean", "observed", "scale", "low", "high", "shift"
    close = {"rtol": 30 * np.finfo(dtype).eps, "atol": 30 * np.finfo(dtype).eps * share.max()}
    found, found_grads = loss.value_and_grad(*given, wrt=names, **keywords)
    np.testing.assert_allclose(found, (value * share).sum() / 3, **close)
    for array, found, grad in zip(given, found_grads, grads, strict=True):
        bound = close["rtol"] * summed_to((1 + abs(grad)) * share, array.shape)
        assert found.shape == array.shape
        assert (abs(found - summed_to(grad * share, array.shape)) <= bound).all()
    np.testing.assert_allclose(
        loss.grad_and_hessian_diag(*given, **keywords)[1], hessian * share, **close
    )
    for axis in 0, 1:
        found = loss(*given, delta=0.7, reduce_axes=axis)
        np.testing.assert_allclose(found, value.mean(axis), rtol=close["rtol"])


@cylos.custom_loss
def squared(input, target):
    return (input - target) ** 2


@pytest.mark.parametrize("layout", arrays.LAYOUTS)
@pytest.mark.parametrize("dtype", arrays.FLOATS, ids=str)
def test_it_shares_the_built_in_losses_driver(backend, rng, layout, dtype):
    x, t = (layout(rng.integers(-8, 8, (4, 5, 70)).astype(dtype)) for _ in range(2))
    keywords = {"reduction": "none", "grad_output": rng.integers(-2, 3, (5, 1))}
    ours = backend.vmap(on(backend, squared), in_axes=(0, 0)).value_and_grad(x, t, **keywords)
    theirs = backend.vmap(backend.mse_loss).value_and_grad(x, t, **keywords)
    for found, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_in_place_with_a_masked_nan_and_a_sum_that_outgrows_float32(backend):
    x, t = np.full(5000, 1e19, np.float32), np.zeros(5000, np.float32)
    x[7] = np.nan
    keywords = {"reduction": "sum", "sample_weight": x == x, "out": x}
    value, grad = on(backend, squared).value_and_grad(x, t, **keywords)
    assert value == pytest.approx(4999e38)
    assert grad is x
    assert (x[7], x[8]) == (0, np.float32(2e19))


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_product_is_rounded_as_in_numpy(backend, rng, dtype):
    """A fused multiply-add would make the first of these negative at a == b."""

    def formulas(a, b, *, which):
        forms = a * a + b * b - 2 * a * b, a * b - b, b - a * a, (a + b) + a * b, (a + 1) - a * b
        forms += a * b - (a + 1), (a + 1) * b + a
        return sum(np.where(which == i, form, 0) for i, form in enumerate(forms))

    loss, a = on(backend, cylos.custom_loss(formulas)), rng.uniform(0.1, 2, 1000).astype(dtype)
    b = np.where(np.arange(1000) % 2, a, a[::-1])
    for which in range(7):
        found = loss(a, b, which=which, reduction="none")
        np.testing.assert_array_equal(found, formulas(a, b, which=which))


def censored_error(input, target, censored, wanted):
    return np.where(~censored & wanted | (input > 5), (input - target) ** 2, 0)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32])
@pytest.mark.parametrize("size", [3, 40001])
def test_bool_arrays_are_conditions(backend, rng, dtype, size):
    loss, (x, t) = on(backend, cylos.custom_loss(censored_error)), 3 * rng.normal(size=(2, size))
    censored, wanted = rng.random((2, size)) < 0.5
    value, grad = loss.value_and_grad(x, t, censored.astype(dtype), wanted, reduction="none")
    np.testing.assert_allclose(value, censored_error(x, t, censored, wanted))
    np.testing.assert_allclose(grad, np.where(value != 0, 2 * (x - t), 0))


@pytest.mark.parametrize("size", [3, 40001])
def test_a_condition_that_is_no_bool_raises_or_spoils_its_sample(backend, size):
    loss, x, flags = on(backend, cylos.custom_loss(censored_error)), np.ones(size), np.zeros(size)
    flags[-2] = 2
    with pytest.raises(ValueError, match=rf"censored\[{size - 2}\] is 2.0, expected .*\[0, 1\]"):
        loss(x, 0 * x, flags, True)
    for found in loss.value_and_grad(x, 0 * x, flags, True, reduction="none", check=False):
        np.testing.assert_array_equal(np.isnan(found), flags == 2)
