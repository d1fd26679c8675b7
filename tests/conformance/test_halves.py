"""Half inputs, for which a GPU has formulas and bounds of its own."""

import ml_dtypes
import numpy as np
import pytest

import cylos
from tests.conformance.test_regimes import CLASS_REGIMES, class_problem
from tests.reference.expected import check_all_methods, expected
from tests.support.arrays import BFLOAT16

BOTH = ("input", "target")
halves = pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)
some_regimes = pytest.mark.parametrize(
    "regime",
    [
        *("two classes", "wide rows, whole lines", "a row for each block of a GPU"),
        *("long rows with a tail", "rows that a GPU streams", "few rows, split", "strided classes"),
    ],
)


def every_value(dtype):
    """A GPU reads a subnormal bfloat16 as 0, so those are left out."""
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        return x[~(abs(x.astype(np.float32)) < np.finfo(np.float32).tiny) | (x == 0)]


def check_in_float32(loss, *arrays, **options):
    """A half gradient's own rounding would hide the formula's error."""
    want = expected(loss.__name__, *arrays, reduction="none", **options)
    wide = np.empty(arrays[0].shape, np.float32)
    value, _ = loss.value_and_grad(*arrays, reduction="none", wrt="input", out=wide, **options)
    want.value.check(value, "value")
    want.first_grad.check(wide, "grad")


@halves
@pytest.mark.parametrize("target", [0, 0.25, 1])
@pytest.mark.parametrize(
    ("name", "options"),
    [("log_cosh_loss", {}), *(("sigmoid_focal_loss", {"gamma": g}) for g in (0.5, 2, 5))],
    ids=str,
)
def test_at_every_logit(backend, dtype, target, name, options):
    x = every_value(dtype)
    check_in_float32(getattr(backend, name), x, np.full_like(x, target), **options)


@halves
@pytest.mark.parametrize("target", [0, 0.25, 1])
def test_log_loss_at_every_probability(backend, dtype, target):
    p = np.arange(np.array(1, dtype).view(np.uint16) + 1, dtype=np.uint16).view(dtype)
    check_in_float32(backend.binary_cross_entropy, p, np.full_like(p, target))
    check_all_methods(backend.binary_cross_entropy, p, np.full_like(p, target), wrt=BOTH)


@halves
@pytest.mark.parametrize("error", [0, 1, 60000])
def test_gaussian_at_every_variance(backend, dtype, error):
    var = every_value(dtype)
    var = var[var.astype(np.float32) >= 0]
    check_in_float32(backend.gaussian_nll_loss, np.full_like(var, error), np.zeros_like(var), var)


@halves
@pytest.mark.parametrize("softcap", [0.01, 1.0, 30.0, 128.0, 1e6])
@pytest.mark.parametrize("classes", [5, 300])
def test_caps_of_any_size(backend, rng, dtype, softcap, classes):
    spreads = np.geomspace(0.01, 1000, 60)[:, None]
    logits = (spreads * rng.standard_normal((60, classes))).astype(dtype)
    logits[::7, 0], labels = -np.inf, rng.integers(1, classes, 60)
    check_in_float32(backend.cross_entropy, logits, labels, softcap=softcap)
    check_all_methods(backend.cross_entropy, logits, labels, softcap=softcap, z_loss=0.01)


@halves
@pytest.mark.parametrize("classes", [2, 10, 300, 4201])
@pytest.mark.parametrize("options", [{}, {"softcap": 50.0}, {"z_loss": 1e-30}], ids=str)
def test_a_confident_row_keeps_its_tiny_loss(backend, rng, dtype, classes, options):
    logits, labels = rng.standard_normal((30, classes)), rng.integers(0, classes, 30)
    logits[np.arange(30), labels] += np.linspace(10, 70, 30)
    logits = logits.astype(dtype)
    keywords = {"reduction": "none", **options}
    exact = cylos.cross_entropy.value_and_grad(logits.astype(float), labels, **keywords)
    wide = np.empty(logits.shape, np.float32)
    found = backend.cross_entropy.value_and_grad(logits, labels, out=wide, **keywords)
    for ours, theirs in zip(found, exact, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4)


@halves
@pytest.mark.parametrize("beta", [0, 1e-4, 0.5, 1])
def test_two_sure_predictions_keep_their_tiny_divergence(backend, dtype, beta):
    student, teacher = np.array([[60, 0, 1], [62, 0, -1]], dtype)
    exact = cylos.distillation_loss(student.astype(float), teacher.astype(float), beta=beta)
    np.testing.assert_allclose(backend.distillation_loss(student, teacher, beta=beta), exact, 1e-4)


@halves
@pytest.mark.parametrize("beta", [0, 0.001, 0.05, 0.5, 0.9, 1])
@pytest.mark.parametrize("classes", [3, 300])
def test_students_near_and_far(backend, rng, dtype, beta, classes):
    teacher = np.geomspace(0.1, 30, 10)[:, None, None] * rng.standard_normal((10, 12, classes))
    distances = np.r_[0, np.geomspace(1e-3, 10, 11)][:, None]
    student = teacher + distances * rng.standard_normal(teacher.shape)
    logits, options = (
        np.array([student, teacher], dtype),
        {"beta": beta, "temperature": 0.7, "axis": -1},
    )
    check_in_float32(backend.distillation_loss, *logits, **options)
    values = backend.distillation_loss(*logits, reduction="none", **options)
    assert values.min() >= 0
    assert not values[:, 0].any()


def with_special_rows(logits, axis, low):
    rows = np.moveaxis(logits, axis, -1)
    half = rows.shape[-1] // 2
    rows[..., 0, :half] = -np.inf
    rows[..., 1, half:] = low  # as models mask
    rows[..., 2:3, -1] = np.inf
    rows[..., 3:4, :] = -np.inf
    rows[..., 4:5, 0] = np.nan
    return logits


@halves
@some_regimes
@pytest.mark.parametrize("variant", ["plain", "smoothed", "capped"])
def test_cross_entropy_with_special_values(backend, rng, dtype, regime, variant):
    logits, labels, keywords = class_problem(rng, regime, variant, dtype)
    logits = with_special_rows(logits, keywords["axis"], ml_dtypes.finfo(dtype).min)
    check_all_methods(backend.cross_entropy, logits, labels, **keywords | {"reduction": "none"})


@halves
@some_regimes
@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("special", [(0,), (1,), (0, 1)], ids=["student", "teacher", "both"])
def test_distillation_with_special_values(backend, rng, dtype, regime, beta, special):
    shape, axis = CLASS_REGIMES[regime]
    logits = (3 * rng.standard_normal((2, *shape))).astype(dtype)
    lowest = float(ml_dtypes.finfo(dtype).min)
    for i in special:
        with_special_rows(logits[i], axis, lowest if len(special) == 2 else max(lowest, -1e27))
    keywords = {"axis": axis, "beta": beta, "reduction": "none", "wrt": BOTH}
    want = expected("distillation_loss", *logits, **keywords)
    value, grads = backend.distillation_loss.value_and_grad(*logits, **keywords)
    want.value.check(value, "value")
    want.grad.check(grads, "grad")


@some_regimes
def test_a_divergence_that_may_overflow_leaves_the_student_its_gradient(backend, rng, regime):
    shape, axis = CLASS_REGIMES[regime]
    student, teacher = rng.standard_normal((2, *shape)).astype(BFLOAT16)
    np.moveaxis(student, axis, 0)[shape[axis] // 2 :] = ml_dtypes.finfo(BFLOAT16).min
    keywords = {"axis": axis, "reduction": "none"}
    value, grad = backend.distillation_loss.value_and_grad(student, teacher, **keywords)
    assert (value > 1e35).all()
    expected("distillation_loss", student, teacher, **keywords).grad.check(grad)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize("temperature", [1e-20, 1e37])
def test_distillation_at_extreme_temperatures(backend, beta, temperature):
    logits = np.array([[[1, 2, 3, -np.inf]], [[0, 2, 1, -np.inf]]], BFLOAT16)
    check_in_float32(backend.distillation_loss, *logits, beta=beta, temperature=temperature)
