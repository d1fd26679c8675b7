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


@pytest.mark.parametrize("dtype", arrays.FLOATS[:3], ids=str)
@pytest.mark.parametrize("regime", CLASS_REGIMES)
def test_a_cap_comes_before_the_temperature_and_leaves_a_class_masked(backend, rng, regime, dtype):
    logits, labels, keywords = class_problem(rng, regime, "plain", dtype)
    rows = np.moveaxis(logits, keywords["axis"], -1)
    rows[..., 0, : rows.shape[-1] // 2], rows[..., 1, -1] = -np.inf, np.inf
    incoming = {name: rng.standard_normal(labels.shape) for name in INCOMING}
    check_both_passes(
        backend, logits, labels, incoming, in_place=True, temperature=0.7, softcap=5.0, **keywords
    )


def id_lists(rng, logits, axis, count):
    """Some ids are ignored, and all of the second row's. Others repeat, or are at the max."""
    ids = rng.integers(0, logits.shape[axis], (*np.delete(logits.shape, axis), count))
    ids[rng.random(ids.shape) < 0.2] = -100
    ids[..., 1], ids[..., -1] = logits.argmax(axis), ids[..., 0]
    ids[..., 0, -2], ids[..., 1, :] = ids[..., 0, 1], -100
    return ids


@pytest.mark.parametrize("dtype", arrays.FLOATS[:3], ids=str)
@pytest.mark.parametrize("regime", CLASS_REGIMES)
def test_several_ids_in_every_regime(backend, rng, regime, dtype):
    logits, labels, keywords = class_problem(rng, regime, "plain", dtype)
    ids = id_lists(rng, logits, keywords["axis"], 70 if labels.size < 100 else 5)
    incoming = {name: rng.standard_normal(labels.shape) for name in INCOMING[1:]}
    incoming["grad_log_prob"] = np.where(ids == -100, np.nan, rng.standard_normal(ids.shape))
    check_both_passes(backend, logits, ids, incoming, in_place=True, temperature=0.7, **keywords)


@pytest.mark.parametrize("layout", arrays.LAYOUTS)
@pytest.mark.parametrize("dtype", [np.int64, np.int16, np.float32])
@pytest.mark.parametrize("shape", [(3, 4, 6), (6,), (4, 1), ()], ids=str)
def test_several_ids_and_their_gradients_in_any_layout(backend, rng, layout, dtype, shape):
    logits = rng.standard_normal((3, 4, 70), np.float32)
    ids = layout(id_lists(rng, logits, -1, 6).astype(dtype))
    incoming = {"grad_log_prob": layout(rng.standard_normal(shape)) if shape else 2.0}
    check_both_passes(backend, logits, ids, incoming, axis=-1, softcap=3.0)


@pytest.mark.parametrize("shape", [(3, 0), (3, 1), (0, 2), (2,), (3, 9)], ids=str)
def test_any_number_of_ids_and_of_rows(backend, rng, shape):
    logits, ids = rng.standard_normal((*shape[:-1], 5)), rng.integers(0, 5, shape)
    check_both_passes(backend, logits, ids, {"grad_log_prob": 2.0, "grad_entropy": 1.0})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sure_prediction_among_several_ids_keeps_its_digits(backend, rng, dtype):
    logits, ids = rng.standard_normal((50, 300)), np.tile([7, 200, 9, 200], (50, 1))
    logits[:, 200] += np.linspace(0, -np.log(np.finfo(dtype).tiny) - 10, 50)
    check_both_passes(backend, logits.astype(dtype), ids, {"grad_log_prob": np.array([0, 1, 0, 2])})


@pytest.mark.parametrize("regime", ["two classes", "few rows, split"])
def test_a_bad_id_among_several_is_named_or_else_spoils_its_row(backend, rng, regime):
    logits, labels, _ = class_problem(rng, regime, "plain", np.float32)
    ids, before, function = np.tile(labels[:, None], 40), logits.copy(), backend.token_statistics
    ids[1, 37] = -3
    with pytest.raises(ValueError, match=r"target\[1, 37\] is -3, expected a whole class id"):
        function(logits, ids)
    with pytest.raises(ValueError, match=r"target\[1, 37\] is -3"):
        function.grad(logits, ids, grad_entropy=1.0, out=logits)
    np.testing.assert_array_equal(logits, before)
    grad = function.grad(logits, ids, grad_entropy=1.0, check=False)
    log_probs, entropy, *_ = function(logits, ids, check=False)
    for result in *log_probs.T[[0, 37]], entropy, *grad.T[[0, -1]]:
        assert np.flatnonzero(np.isnan(result)).tolist() == [1]


def test_several_ids_under_vmap(backend, rng):
    logits, ids = rng.standard_normal((4, 3, 9)), rng.integers(0, 9, (4, 2))
    function = backend.vmap(backend.token_statistics, in_axes=(1, None))
    want = Tokens(logits.swapaxes(0, 1), np.broadcast_to(ids, (3, 4, 2)))
    want.check(function(logits, ids))
    incoming = rng.standard_normal((4, 2))
    want.grad(incoming).check(function.grad(logits, ids, grad_log_prob=incoming))


def test_log_probabilities_do_not_overwrite_logits_of_their_shape(backend):
    logits = np.zeros((2, 3))
    with pytest.raises(ValueError, match="out shares memory with input"):
        backend.token_statistics(logits, np.zeros((2, 3), int), out=(logits, None, None, None))


@pytest.mark.parametrize(
    ("ids", "incoming", "message"),
    [
        ((3, 4), (), r"target has shape \(3, 4\), expected \(2,\) for class ids, or that with one"),
        ((2, 4, 1), (), r"target has shape \(2, 4, 1\), expected \(2,\)"),
        ((2, 4), (2,), r"grad_log_prob has shape \(2,\), .* the shape of the ids, \(2, 4\)"),
    ],
)
def test_several_ids_that_do_not_fit_are_named(backend, ids, incoming, message):
    with pytest.raises(ValueError, match=message):
        backend.token_statistics.grad(
            np.zeros((2, 5)), np.zeros(ids, int), grad_log_prob=np.ones(incoming)
        )
