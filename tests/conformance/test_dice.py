"""dice_loss in every regime of the kernels, with the common keywords, and under vmap."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.conformance.test_regimes import CLASS_REGIMES, class_problem
from tests.support import arrays
from tests.support.dice import dice


def check(backend, input, target, out=None, **keywords):
    value, grad = dice(input, target, **keywords)
    found = backend.dice_loss.value_and_grad(input, target, reduction="none", out=out, **keywords)
    value.check(found[0], "value")
    grad.check(found[1], "grad")
    assert found[1].dtype == (input.dtype if out is input else input.dtype.newbyteorder("="))


@pytest.mark.parametrize("dtype", arrays.FLOATS[:3], ids=str)
@pytest.mark.parametrize("regime", CLASS_REGIMES)
@pytest.mark.parametrize("is_soft", [False, True])
def test_every_regime(backend, rng, regime, dtype, is_soft):
    logits, labels, keywords = class_problem(rng, regime, "plain", dtype)
    labels[..., 1] = -100
    target = rng.random(logits.shape) if is_soft else labels
    incoming = rng.standard_normal(logits.shape[keywords["axis"]]) * 2.0**10
    check(backend, logits, target, smooth=0.5, grad_output=incoming, **keywords)


@pytest.mark.parametrize("layout", arrays.LAYOUTS)
def test_images_in_any_layout_with_weights_and_in_place(backend, rng, layout):
    logits = layout(rng.standard_normal((3, 5, 30, 21), np.float32))
    labels, weight = layout(rng.integers(0, 5, (3, 30, 21), np.uint8)), rng.integers(0, 3, (3, 30))
    out = logits if logits.flags.writeable and all(logits.strides) else None
    check(backend, logits, labels, out, axis=1, ignore_index=4, sample_weight=weight)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("lead", [20, 60])
def test_a_sure_prediction_keeps_its_digits(backend, rng, dtype, lead):
    labels = rng.integers(0, 3, 200)
    logits = rng.standard_normal((200, 3)) + lead * np.eye(3)[labels]
    check(backend, logits.astype(dtype), labels, axis=1, smooth=0)


def test_masked_samples_and_classes(backend, rng):
    logits, labels = rng.standard_normal((70, 4)), rng.integers(0, 3, 70)
    logits[:, 3], logits[5], labels[5] = -np.inf, np.nan, -100
    check(backend, logits, labels, axis=1)
    value, grad = backend.dice_loss.value_and_grad(logits[:0], labels[:0])
    assert (value, grad.shape) == (0, (0, 4))


def test_reductions_are_over_the_classes(backend, rng):
    logits, labels, loss = rng.standard_normal((9, 4)), rng.integers(0, 4, 9), backend.dice_loss
    losses, grad = loss.value_and_grad(logits, labels, reduction="none")
    for keywords, by in (
        ({}, 4),
        ({"reduction": "sum"}, 1),
        ({"denominator": 5, "reduce_axes": 0}, 5),
    ):
        assert loss(logits, labels, **keywords) == pytest.approx(losses.sum() / by)
        assert_allclose(loss.grad(logits, labels, **keywords), grad / by, rtol=1e-12)
    assert loss.denominator(logits, labels, sample_weight=np.arange(9)) == 4
    assert_array_equal(loss(logits, labels, reduction="none", out=np.empty(4)), losses)


@pytest.mark.parametrize("in_axes", [{"input": 0, "target": 0}, {"target": 0}, {"grad_output": 0}])
def test_vmap_gives_each_image_s_loss(backend, rng, in_axes):
    given = {
        "input": rng.standard_normal((3, 4, 40, 20)),
        "target": rng.integers(0, 4, (3, 40, 20)),
    }
    given["grad_output"] = rng.standard_normal(3)
    batch = {name: array if name in in_axes else array[0] for name, array in given.items()}
    values, grads = backend.vmap(backend.dice_loss, in_axes).value_and_grad(**batch, axis=0)
    for i in range(3):
        one = {name: array[i if name in in_axes else 0] for name, array in given.items()}
        value, grad = backend.dice_loss.value_and_grad(**one, axis=0)
        assert values[i] == pytest.approx(value, rel=1e-14)
        assert_allclose(grads[i], grad, rtol=1e-9, atol=1e-18)


def test_bad_targets(backend):
    logits = np.zeros((3, 2))
    with pytest.raises(ValueError, match=r"target\[2\] is 2, expected a whole class id"):
        backend.dice_loss.grad(logits, np.array([0, 1, 2]), out=logits)
    with pytest.raises(ValueError, match=r"target\[1, 0\] is 3.0"):
        backend.dice_loss(logits, np.array([[0, 1], [3.0, 0], [1, 0]]))
    assert not logits.any()
    assert np.isnan(backend.dice_loss(logits, np.array([0, 1, 2]), check=False))


@pytest.mark.parametrize("has_ids", [True, False])
def test_one_class_is_refused_and_the_remedy_is_a_sigmoid(backend, rng, has_ids):
    logits, mask = rng.normal(size=(2, 1, 8)), rng.integers(2, size=(2, 8))
    with pytest.raises(ValueError, match=r'two classes.*activation="sigmoid"'):
        backend.dice_loss(logits, 0 * mask if has_ids else 1.0 * mask[:, None], axis=1)
    p, both = 1 / (1 + np.exp(-logits[:, 0])), np.concatenate([0 * logits, logits], 1)
    binary = 1 - (2 * np.sum(p * mask) + 1) / (p.sum() + mask.sum() + 1)
    assert_allclose(backend.dice_loss(both, mask, axis=1, reduction="none")[1], binary)
