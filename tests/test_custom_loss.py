"""What custom_loss accepts and refuses, and how its losses pickle."""

import functools
import inspect
import math
import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest
from scipy import special

import cylos
from cylos.cpu._bytecode import OPERATIONS, _assemble
from tests.support.pickles import asymmetric

X, Y = np.array([-2.0, -0.5, 0.0, 1.0, 3.0]), np.array([1.0, -0.5, 2.0, 0.0, np.nan])


def plain(x, y):
    return abs(x - y)


def in_place(x, y, *, k=2.0):
    d = alias = x - y
    twice = k
    d *= 3
    twice *= 2
    return alias * twice + k


@pytest.mark.parametrize(
    "function",
    [
        in_place,
        lambda x, y: (x < y) * 2.0 + ((x <= y) & ~(x == 0)) - ((x >= y) | (y != y)) * 0.5,
        lambda x, y: ((x > 0) + (y > 0)) * x + ((x > 0) * (y > 0)).astype(float),
        lambda x, y: np.where(np.where(x > 0, y > 0, y < 0) | np.logical_not(x), x, 7),
        lambda x, y: np.where(x, np.minimum(x, y), np.nan) + np.maximum(1, y),
        lambda x, y: np.clip(x, y, 2) + np.clip(1, None, x),
        lambda x, y: np.float32(2) * np.sign(y) - np.square(+x) / np.array(4),
        lambda x, y: special.xlogy(x, y) + special.xlogy(0, y),
        lambda x, y: np.exp(np.where(x > 0, 1, 1)) * special.gammaln(x**0 * 3) + 0 * x,
        lambda x, y: y,
        lambda x, y: 1 / (0 - x) + 1 / np.tanh(x) + (-x) ** -0.5,
        lambda x, y, *, k=2.0: abs(k > 0) + ((k > 0) * (k > 1) + (x > 0)) + (y > 0),
        lambda x, y: abs(x) ** (np.where(x > 0, 2.0, 2.0) - 2),
        lambda x, y: x * ((x > 0).astype(bool) + (y >= 0)) + (abs(x > 0) + (y >= 0)),
        lambda x, y: (x.astype(bool) + (x < 1)) * 3 + ((x > 0).astype(int) + (x > -1)),
        lambda x, y, *, k=2.0: x * ((k > 0) + (k > 1)) + ((k > 0) + (x > 0)),
    ],
)
def test_a_function_means_what_it_does_to_numpy(function):
    with np.errstate(all="ignore"):
        wanted = function(X, Y)
    np.testing.assert_allclose(cylos.custom_loss(function)(X, Y, reduction="none"), wanted)


def test_a_constant_has_no_gradient():
    value, grad = cylos.custom_loss(lambda x, y: 2).value_and_grad(X, Y)
    assert (value, grad.tolist()) == (2, [0] * 5)


def assigning(x, y):
    x[x < 0] = 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: x if x > y else y, "in `if`.*np.where"),
        (lambda x, y: max(x, y), "np.maximum"),
        (lambda x, y, *, flag=1: x if flag else y, "an option in `if`"),
        (lambda x, y: np.sin(x), "use sin: .*logaddexp"),
        (lambda x, y: special.erfinv(x), "use erfinv"),
        (lambda x, y: x % 2, "use remainder"),
        (lambda x, y: x & y, "bitwise_and: .*comparisons"),
        (lambda x, y: x > 0 & y, "bitwise_and: .*own parentheses"),
        (lambda x, y: (x > 0).astype(np.uint8), r"astype\(uint8\): .*wrap around"),
        (lambda x, y: math.exp(x), "math module: use NumPy's"),
        (lambda x, y: np.mean(x), "use mean: .*reduction"),
        (lambda x, y: np.add.reduce(x), "use add.reduce"),
        (lambda x, y: x.sum(), r"use \.sum: .*reduction"),
        (lambda x, y: x / len(x), r"len\(\)"),
        (lambda x, y: np.asarray(x), "np.asarray"),
        (lambda x, y: np.exp(x, dtype="f"), "exp with dtype="),
        (lambda x, y: x.astype(int), r"astype\(int64\)"),
        (lambda x, y: x * Y, "ndarray as a constant: .*positional"),
        (lambda x, y: x * 1j, "complex as a constant"),
        (assigning, "indexing: .*np.where"),
        (lambda x, y: None, "returns a NoneType"),
        (lambda x, y: (x, y), "returns a tuple"),
        (lambda x: x, "expected 2 to 6"),
        (lambda a, b, c, d, e, f, g: a, "expected 2 to 6"),
        (lambda x, y, *, a, b, c, d, e, f, g, h, i: x, "9 options, expected 8"),
        (lambda x, y, delta=1.0: x, r"delta is positional.*put a \*"),
        (lambda x, y, **rest: x, r"takes \*\*rest"),
        (lambda x, y, *, mode="a": x, "mode is 'a', expected a real number"),
        (lambda x, y, sample_weight: x, "takes sample_weight, .*rename"),
        (lambda value, y: y, "takes value, .*rename"),
        ("mse", "expected a function"),
    ],
)
def test_a_refusal_names_the_cause_and_the_remedy(function, message):
    with pytest.raises((TypeError, AttributeError), match=message):
        cylos.custom_loss(function)


def repeated(function, times):
    def loss(x, y):
        for _ in range(times):
            x = function(x, y)
        return x

    return loss


def test_the_longest_formula_runs_and_a_longer_one_is_refused_at_once():
    longest = cylos.custom_loss(repeated(lambda x, y: np.tanh(x * y), 500))
    x, slope, value = np.linspace(-1, 1, 70), 1.0, np.linspace(-1, 1, 70)
    for _ in range(500):
        value = np.tanh(value)
        slope *= 1 - value**2
    grad, _ = longest.grad_and_hessian_diag(x, np.ones(70), reduction="sum")
    np.testing.assert_allclose(grad, slope, rtol=1e-11)
    for function, times in (np.add, 10**12), (lambda x, y: special.gammaln(x), 21):
        with pytest.raises(ValueError, match="over 1000 operations"):
            cylos.custom_loss(repeated(function, times))


def test_related_functions_and_their_derivatives_share_one_exponential():
    loss = cylos.custom_loss(
        lambda x, y: special.expit(-x) * special.log_expit(x) + np.logaddexp(0, x)
    )
    codes = _assemble(loss._formula, (0, 1, 2)).instructions["operation"]
    names = [OPERATIONS[code] for code in codes]
    assert (names.count("exp_nonpositive"), names.count("log1p_to_one")) == (1, 1)


def test_the_function_runs_once_whatever_its_options():
    calls = []

    @cylos.custom_loss
    def scaled(x, y, *, by):
        calls.append(by)
        return by * x

    assert [scaled(X, X, by=by, reduction="sum") for by in (1, 2.0, np.float32(4))] == [1.5, 3, 6]
    assert len(calls) == 1
    with pytest.raises(TypeError, match=r"scaled\(\) missing .* 'by'"):
        scaled(X, X)
    with pytest.raises(TypeError, match="by is 'a', expected a real number"):
        scaled(X, X, by="a")


def test_it_looks_like_any_loss():
    assert list(inspect.signature(asymmetric.grad).parameters)[:4] == [
        *("input", "target", "under", "reduction")
    ]
    assert asymmetric.__doc__.startswith("Costs more")
    assert repr(cylos.vmap(asymmetric)).startswith("cylos.vmap(cylos.custom_loss(asymmetric), ")
    with pytest.raises(ValueError, match=r"target has shape \(5, 1\)"):
        asymmetric(X, X[:, None])


def test_an_array_may_be_called_weight_and_a_loss_after_a_built_in_one():
    @cylos.custom_loss
    def mse_loss(x, y, weight, /):
        return weight**2 * (x - y)

    assert mse_loss.value_and_grad([3.0], [1.0], weight=3, wrt="weight") == (18, 12)
    assert cylos.mse_loss([3.0], [1.0]) == 4


def test_a_loss_its_methods_and_its_vmaps_pickle():
    for pickler, protocol in (pickle, 2), (pickle, 5), (cloudpickle, 5):
        assert pickle.loads(pickler.dumps(asymmetric, protocol)) is asymmetric
    assert pickle.loads(pickle.dumps(asymmetric.grad))([0.0], [1.0]) == -6
    assert pickle.loads(pickle.dumps(cylos.vmap(asymmetric)))([0.0], [1.0]) == [3]
    for function in plain, functools.partial(in_place, k=1.0):
        loss = cylos.custom_loss(function)
        assert pickle.loads(pickle.dumps(loss))(X, -X) == loss(X, -X)


def test_a_script_s_pickled_loss_opens_without_the_script():
    script = """if True:
        import pickle, sys, cloudpickle, cylos, numpy as np
        @cylos.custom_loss
        def mine(x, y, *, k=2.0):
            return k * np.abs(x - y)
        assert pickle.loads(pickle.dumps(mine)) is mine
        sys.stdout.buffer.write(cloudpickle.dumps(mine))
    """
    dumped = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    assert b"cylos._" not in dumped
    assert pickle.loads(dumped)([1.0], [4.0]) == 6
