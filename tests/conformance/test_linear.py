"""linear_cross_entropy equals cross_entropy of the whole product, and the chain rule."""

import numpy as np
import pytest

from cylos import _chunked_logits
from tests.support import arrays
from tests.support.reference import expected

CLASSES, FEATURES = 11, 6
OPTIONS = {
    "plain": lambda rng, samples: {},
    "every option": lambda rng, samples: {
        "weight": rng.random(CLASSES),
        "label_smoothing": 0.1,
        "z_loss": 0.01,
        "softcap": 3.0,
        "ignore_index": 2,
        "sample_weight": np.asarray(rng.integers(0, 4, samples[:1])),
    },
    "sum": lambda rng, samples: {"reduction": "sum", "grad_output": 3.0, "check": False},
    "given denominator": lambda rng, samples: {"denominator": 5},
    "none": lambda rng, samples: {"reduction": "none", "grad_output": rng.random(samples[-1:])},
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_chunked_logits, "_SMALL_BYTES", 1)
    monkeypatch.setattr(_chunked_logits, "_ENOUGH_ROWS", 4)


def layer(rng, samples):
    shapes = (*samples, FEATURES), (CLASSES, FEATURES), (CLASSES,)
    return [rng.standard_normal(shape) for shape in shapes]


def unchunked(input, weight, bias, target, /, **keywords):
    input, weight, bias = (array.astype(float) for array in (input, weight, bias))
    want = expected("cross_entropy", input @ weight.T + bias, target, **keywords)
    of_logits = want.grad.exact.astype(float)
    rows = of_logits.reshape(-1, CLASSES)
    grads = of_logits @ weight, rows.T @ input.reshape(-1, FEATURES), rows.sum(axis=0)
    return want.value.exact.astype(float), grads


@pytest.mark.parametrize("samples", [(), (0,), (23,), (3, 7)], ids=str)
@pytest.mark.parametrize("soft", [False, True], ids=["ids", "probabilities"])
@pytest.mark.parametrize("options", OPTIONS)
def test_every_method_matches_the_unchunked_loss(backend, rng, samples, soft, options):
    input, weight, bias = layer(rng, samples)
    keywords = OPTIONS[options](rng, samples)
    target = rng.integers(0, CLASSES, samples)
    target = np.where(rng.random(samples) < 0.3, keywords.get("ignore_index", -100), target)
    target = rng.random((*samples, CLASSES)) if soft else target
    value, grads = unchunked(
        input, weight, bias, target, **{k: v for k, v in keywords.items() if k != "check"}
    )

    loss, arguments = (
        backend.linear_cross_entropy,
        (arrays.sliced(input), weight.T.copy().T, target),
    )
    keywords["linear_bias"] = bias
    fused = loss.value_and_grad(*arguments, **keywords)
    for found in fused[1], loss.grad(*arguments, **keywords):
        for ours, theirs in zip(found, grads, strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-11, 1e-14, strict=True)
    keywords.pop("grad_output", None)
    for found in fused[0], loss(*arguments, **keywords):
        np.testing.assert_allclose(found, value, 1e-12, strict=True)


@pytest.mark.parametrize("dtype", arrays.FLOATS, ids=str)
def test_each_gradient_has_its_arguments_dtype(backend, rng, dtype):
    input, weight, _ = layer(rng, (20,))
    input, weight, target = input.astype(dtype), weight.astype(np.float32), np.arange(20) % CLASSES
    value, grads = backend.linear_cross_entropy.value_and_grad(input, weight, target)
    wanted_value, wanted = unchunked(input, weight, np.zeros(CLASSES), target)
    assert (value.dtype, grads[0].dtype, grads[1].dtype) == (np.float64, dtype, np.float32)
    assert grads[2] is None
    np.testing.assert_allclose(value, wanted_value, 1e-6)
    np.testing.assert_allclose(grads[1], wanted[1], atol=1e-6)
    np.testing.assert_allclose(grads[0].astype(float), wanted[0], 2**-8, 1e-6)


@pytest.mark.parametrize("check", [True, False])
def test_masked_rows_may_hold_anything(backend, rng, check):
    input, weight, _ = layer(rng, (9,))
    target, mask = np.arange(9), np.arange(9) != 4
    target[7] = -100
    keywords = {"sample_weight": mask, "check": check}
    clean = backend.linear_cross_entropy.value_and_grad(input, weight, target, **keywords)
    input[[4, 7]], target[4] = np.nan, 999
    value, grads = backend.linear_cross_entropy.value_and_grad(input, weight, target, **keywords)
    assert arrays.bits(value, *grads[:2]) == arrays.bits(clean[0], *clean[1][:2])
    assert not grads[0][[4, 7]].any()
    assert backend.linear_cross_entropy.denominator(input, weight, target, **keywords) == 7


def test_a_bad_target_is_named_by_its_place_in_the_whole(backend, rng):
    input, weight, _ = layer(rng, (3, 7))
    for target, at in (np.zeros((3, 7)), (2, 5)), (np.zeros((3, 7, CLASSES)), (2, 5, 1)):
        target[at] = 11
        with pytest.raises(ValueError, match=rf"target\[{str(at)[1:-1]}\] is 11"):
            backend.linear_cross_entropy(input, weight, target)
        losses = backend.linear_cross_entropy(input, weight, target, reduction="none", check=False)
        assert np.argwhere(np.isnan(losses)).tolist() == [[2, 5]]
