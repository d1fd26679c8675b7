"""Cross-entropy where the label's logit is a poor stand-in for the row's largest.

The CPU first measures each row from its label, and does it again if that overflows.
"""

import numpy as np
import pytest

from tests.reference.expected import check_all_methods, expected
from tests.support import arrays

# Across rows, along rows that share a tile, and along rows that are stored during the next.
by_classes = pytest.mark.parametrize("classes", [3, 10, 45, 81, 130, 600, 4201])
by_smoothing = pytest.mark.parametrize("smoothing", [0, 0.1, 0.5, 1])
wide_floats = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def trailing_labels(rng, lags, classes):
    """Return logits and labels, with each label about its lag below the other classes."""
    logits, labels = rng.standard_normal((len(lags), classes)), rng.integers(0, classes, len(lags))
    logits[np.arange(len(lags)), labels] -= lags
    return logits, labels


@wide_floats
@by_classes
@by_smoothing
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_label_at_any_distance(backend, rng, dtype, classes, smoothing, reduction):
    reach = 1.1 * np.log(np.finfo(dtype).max)
    logits, labels = trailing_labels(rng, np.linspace(-reach, reach, 300), classes)
    logits -= logits[np.arange(300), labels, None] / 1.2  # which keeps the label's logit moderate
    keywords = {"label_smoothing": smoothing, "reduction": reduction}
    check_all_methods(backend.cross_entropy, logits.astype(dtype), labels, **keywords)


@wide_floats
@by_classes
def test_an_offset_of_any_size(backend, rng, dtype, classes):
    logits, labels = trailing_labels(rng, np.full(384, 5), classes)
    offsets = np.r_[np.linspace(-260, 260, 320), np.geomspace(300, 1e30, 64) * ([1, -1] * 32)]
    logits += offsets[:, None]
    check_all_methods(backend.cross_entropy, logits.astype(dtype), labels, reduction="none")


@by_classes
@pytest.mark.parametrize("size", [1e-30, 1e-15, 1e20])
def test_a_weight_of_any_size_on_a_trailing_label(backend, rng, classes, size):
    logits, labels = trailing_labels(rng, np.linspace(0, 70, 200), classes)
    keywords = {"sample_weight": np.full(200, size), "reduction": "none"}
    check_all_methods(backend.cross_entropy, logits.astype(np.float32), labels, **keywords)


@pytest.mark.parametrize("dtype", arrays.FLOATS, ids=str)
@pytest.mark.parametrize("classes", [10, 81, 130, 600])
def test_a_leading_label_in_every_place(backend, rng, dtype, classes):
    logits = rng.standard_normal((classes, classes)) + 20 * np.eye(classes)
    labels = np.arange(classes)
    check_all_methods(backend.cross_entropy, logits.astype(dtype), labels, reduction="none")


@by_classes
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_rows_that_are_done_again_in_place_among_others(backend, rng, dtype, classes, smoothing):
    logits, labels = trailing_labels(rng, 150.0 * (rng.random(200) < 0.3), classes)
    logits, ignored = logits.astype(dtype), rng.random(200) < 0.2
    logits[ignored], labels[ignored] = np.nan, -100
    keywords = {"label_smoothing": smoothing, "reduction": "none"}
    want = expected("cross_entropy", logits, labels, **keywords)
    value, grad = backend.cross_entropy.value_and_grad(logits, labels, out=logits, **keywords)
    want.value.check(value)
    want.grad.check(grad)


@by_classes
@pytest.mark.parametrize("lag", [5, 150])
def test_the_focal_loss_of_a_trailing_label(backend, rng, classes, lag):
    logits, labels = trailing_labels(rng, np.linspace(-lag, lag, 150), classes)
    keywords = {"gamma": 1.5, "weight": rng.random(classes), "reduction": "none"}
    check_all_methods(backend.softmax_focal_loss, logits.astype(np.float32), labels, **keywords)


@by_classes
def test_a_class_weight_of_zero_does_not_hide_a_nan(backend, rng, classes):
    logits, weight = rng.standard_normal((2, classes)), np.arange(classes, dtype=float)
    logits[0, 1] = np.nan
    value, grad = backend.cross_entropy.value_and_grad(
        logits, np.arange(2), weight=weight, reduction="none"
    )
    assert np.isnan([value[0], *grad[0]]).all()
    assert np.isfinite([value[1], *grad[1]]).all()


@by_classes
def test_an_infinite_scale_gives_a_smoothed_gradient_its_signs(backend, classes):
    logits = np.eye(1, classes, dtype=np.float32)
    keywords = {"label_smoothing": 0.1, "grad_output": np.inf, "reduction": "sum"}
    grad = backend.cross_entropy.grad(logits, np.zeros(1, int), **keywords)
    np.testing.assert_array_equal(grad, np.where(logits, -np.inf, np.inf))
