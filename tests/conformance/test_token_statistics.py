"""token_statistics and its backward pass, in every regime of the kernels."""

import numpy as np
import pytest

from tests.conformance.test_regimes import CLASS_REGIMES, class_problem
from tests.support import arrays
from tests.support.tokens import Tokens

INCOMING = ("grad_log_prob", "grad_entropy", "grad_logsumexp")


def check_both_passes(backend, logits, labels, incoming, in_place=False, **keywords):
    want = Tokens(logits, labels, **keywords)
    want.check(backend.token_statistics(logits, labels, **keywords))
    keywords |= {"out": logits} if in_place else {}
    grad = backend.token_statistics.grad(logits, labels, **incoming, **keywords)
    want.grad(**incoming).check(grad, "grad")
    assert grad.dtype == logits.dtype.newbyteorder("=")
    assert (grad is logits) == in_place


@pytest.mark.parametrize("dtype", arrays.FLOATS[:3], ids=str)
@pytest.mark.parametrize("regime", CLASS_REGIMES)
def test_every_regime(backend, rng, regime, dtype):
    logits, labels, keywords = class_problem(rng, regime, "plain", dtype)
    labels[..., 1] = -100
    incoming = {name: rng.standard_normal(labels.shape) for name in INCOMING}
    check_both_passes(backend, logits, labels, incoming, temperature=0.7, **keywords)


@pytest.mark.parametrize("regime", CLASS_REGIMES)
def test_in_place_with_ties_and_infinities(backend, rng, regime):
    logits, labels, keywords = class_problem(rng, regime, "plain", np.float32)
    rows = np.moveaxis(logits, keywords["axis"], -1)
    half = rows.shape[-1] // 2
    rows[..., 0, :half], rows[..., 0, [half, -1]] = -np.inf, 20
    rows[..., 1, [half, -1]] = np.nan
    rows[..., 2:3, -1] = np.inf
    rows[..., 3:4, :] = -np.inf
    rows[..., 4:5, :] = 7
    incoming = dict(zip(INCOMING, (1.0, -0.5, 0.25), strict=True))
    check_both_passes(backend, logits, labels, incoming, in_place=True, **keywords)


@pytest.mark.parametrize("layout", arrays.LAYOUTS)
@pytest.mark.parametrize("name", INCOMING)
def test_one_incoming_gradient_in_any_layout(backend, rng, layout, name):
    logits, labels = rng.standard_normal((3, 4, 70), np.float32), rng.integers(0, 70, (3, 4))
    incoming = {name: layout(rng.standard_normal(4))}
    check_both_passes(backend, layout(logits), layout(labels), incoming, axis=-1, ignore_index=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("classes", [2, 300])
@pytest.mark.parametrize("name", INCOMING[:2])
def test_a_sure_prediction_keeps_its_digits(backend, rng, dtype, classes, name):
    logits, labels = rng.standard_normal((50, classes)), rng.integers(0, classes, 50)
    logits[np.arange(50), labels] += np.linspace(0, -np.log(np.finfo(dtype).tiny) - 10, 50)
    check_both_passes(backend, logits.astype(dtype), labels, {name: 1.0})


@pytest.mark.parametrize("shape", [(5,), (0, 5), (3, 1)], ids=str)
def test_one_row_no_rows_and_one_class(backend, rng, shape):
    logits, labels = rng.standard_normal(shape), np.zeros(shape[:-1], int)
    check_both_passes(backend, logits, labels, {"grad_log_prob": 2.0, "grad_entropy": 1.0})


def test_a_row_with_no_gradient_keeps_its_nan_to_itself(backend):
    logits = np.array([[np.nan, 0], [0, 0]])
    grad = backend.token_statistics.grad(logits, np.array([1, 1]), grad_log_prob=np.array([0, 1]))
    assert grad.tolist() == [[0, 0], [-0.5, 0.5]]


@pytest.mark.parametrize("regime", ["two classes", "few rows, split"])
def test_a_bad_label_is_named_or_else_spoils_its_row(backend, rng, regime):
    logits, labels, _ = class_problem(rng, regime, "plain", np.float32)
    labels[1], before, function = -3, logits.copy(), backend.token_statistics
    with pytest.raises(ValueError, match=r"target\[1\] is -3, expected a whole class id"):
        function(logits, labels)
    with pytest.raises(ValueError, match=r"target\[1\] is -3"):
        function.grad(logits, labels, grad_entropy=1.0, out=logits)
    np.testing.assert_array_equal(logits, before)
    grad = function.grad(logits, labels, grad_entropy=1.0, check=False)
    for result in *function(logits, labels, check=False)[:3], *grad.T[[0, -1]]:
        assert np.flatnonzero(np.isnan(result)).tolist() == [1]


@pytest.mark.parametrize(
    ("shape", "keywords", "error", "message"),
    [
        ((2, 3), {}, TypeError, "at least one of grad_log_prob"),
        ((2, 3), {"grad_entropy": np.ones(3)}, ValueError, r"grad_entropy has shape \(3,\)"),
        ((2, 3), {"grad_entropy": 1, "temperature": 0}, ValueError, "temperature is 0"),
        ((2, 3, 4), {"grad_entropy": 1}, ValueError, "axis"),
    ],
)
def test_a_bad_call_names_its_cause(backend, shape, keywords, error, message):
    with pytest.raises(error, match=message):
        backend.token_statistics.grad(np.zeros(shape), np.zeros(shape[:-1], int), **keywords)


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), arrays.BFLOAT16], ids=str)
@pytest.mark.parametrize(("temperature", "size"), [(1e-20, 1), (1e37, 1e30), (1, 1e35)])
def test_extreme_temperatures_and_incoming_gradients(backend, dtype, temperature, size):
    logits, labels = np.array([[1, 2, 3, -np.inf]], dtype), np.array([0])
    incoming = {name: np.full(1, float(size)) for name in INCOMING[:2]}
    check_both_passes(backend, logits, labels, incoming, temperature=temperature)
