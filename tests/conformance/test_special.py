"""cylos.special gives SciPy's values, shapes and dtypes."""

import numpy as np
import pytest
import scipy.special

import cylos.special
from tests.conformance.test_custom import on
from tests.support import arrays

NAMES = ["logsumexp", "softmax", "log_softmax"]
AXES = [None, 0, -1, np.int64(1), (0, 2), (2, 1), (1,), (), (0, 1, 2)]


def compare(backend, name, *args, rtol=1e-13, **keywords):
    found = on(backend, getattr(cylos.special, name))(*args, **keywords)
    with np.errstate(all="ignore"):
        wanted = getattr(scipy.special, name)(*args, **keywords)
    pairs = zip(found, wanted, strict=True) if type(wanted) is tuple else [(found, wanted)]
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=rtol / 100, strict=True)
        assert type(ours) is type(theirs) or backend is not cylos


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("axis", AXES, ids=str)
def test_any_axes_in_any_layout(backend, rng, name, axis):
    for layout in arrays.LAYOUTS[: None if backend is cylos else 1]:
        x = layout(rng.standard_normal((3, 4, 5)))
        compare(backend, name, x.astype(x.dtype.newbyteorder("="), copy=False), axis)


@pytest.mark.parametrize("axis", AXES, ids=str)
@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("return_sign", [False, True])
def test_weights_of_either_sign_that_broadcast(backend, rng, axis, keepdims, return_sign):
    a, b = rng.standard_normal((3, 1, 5)), rng.integers(-1, 4, (4, 5))
    compare(backend, "logsumexp", a, axis, b, keepdims, return_sign, rtol=1e-11)
    compare(backend, "logsumexp", a, axis, None, keepdims, return_sign)


@pytest.mark.parametrize("b", [None, [1, 1], [1, -1], [-2, 0], [0, 0], [1, np.nan]], ids=str)
def test_special_values(backend, b):
    values = [0, 100, np.inf, -np.inf] + [np.nan] * (b is None or all(b))
    a = np.array([[x, y] for x in values for y in values])
    if b is not None:  # SciPy lets an element of no weight spoil an infinite sum
        b = np.array(b, float)
        a[:, b == 0] = 3
    compare(backend, "logsumexp", a, axis=1, b=b, return_sign=True)


def test_a_weighted_sum_keeps_its_small_terms(backend):
    logsumexp = on(backend, cylos.special.logsumexp)
    found = logsumexp(np.array([0, -40, np.nan]), b=np.array([1, -2, 0]))
    assert found == pytest.approx(-2 * np.exp(-40), rel=1e-15, abs=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int64])
def test_dtypes(backend, name, dtype):
    compare(backend, name, np.arange(6, dtype=dtype).reshape(2, 3), 1, rtol=3e-3)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("x", [2.0, np.float32(3), np.array(1.0), [1, 2], [[0.5]]], ids=repr)
def test_scalars_and_lists(name, x):
    compare(cylos, name, x, rtol=1e-6)


def test_a_python_number_does_not_promote():
    compare(cylos, "logsumexp", np.ones(3, np.float32), b=2.0, rtol=1e-6)
    compare(cylos, "logsumexp", 1, b=2, keepdims=True)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_empty_arrays(axis):
    empty = np.empty((0, 3), np.float32)
    wanted = np.full(empty.sum(axis).shape, -np.inf, np.float32)
    np.testing.assert_array_equal(cylos.special.logsumexp(empty, axis), wanted, strict=True)
    np.testing.assert_array_equal(cylos.special.softmax(empty, axis), empty, strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_bad_arguments(name):
    function = getattr(cylos.special, name)
    with pytest.raises(TypeError, match="complex128, expected real"):
        function([1j])
    with pytest.raises(np.exceptions.AxisError):
        function([1.0], axis=1)
    with pytest.raises(ValueError, match="repeated axis"):
        function([[1.0]], axis=(0, -2))


@pytest.mark.parametrize("name", ["logsumexp", "softmax", "log_softmax"])
@pytest.mark.parametrize("shape", [(3, 4), (0, 4)], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_are_in_native_byte_order(rng, name, shape, dtype):
    function, x = getattr(cylos.special, name), rng.normal(size=shape).astype(dtype)
    for keywords in {}, *[{"b": np.ones(4, dtype)}] * (name == "logsumexp"):
        found = function(arrays.byte_swapped(x), axis=1, **keywords)
        np.testing.assert_array_equal(found, function(x, axis=1, **keywords), strict=True)
