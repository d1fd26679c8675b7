"""What distillation_loss promises beyond the tests that every loss gets."""

import mpmath
import numpy as np
import pytest

from tests.conformance.test_regimes import CLASS_REGIMES, class_problem
from tests.reference.expected import check_all_methods, expected
from tests.support import arrays

BOTH = ("input", "target")
every_divergence = pytest.mark.parametrize("beta", [0, 0.3, 1])


def pair(rng, regime, dtype):
    student, _, keywords = class_problem(rng, regime, "plain", dtype)
    return student, (3 * rng.standard_normal(student.shape)).astype(dtype), keywords["axis"]


@pytest.mark.parametrize(
    ("dtype", "beta"), [(np.float32, 0), (np.float64, 0.75), (np.float16, 1)], ids=str
)
@pytest.mark.parametrize("regime", CLASS_REGIMES)
def test_every_regime(backend, rng, regime, dtype, beta):
    student, teacher, axis = pair(rng, regime, dtype)
    samples = np.delete(student.shape, axis)
    keywords = {"sample_weight": rng.random(samples) * (np.arange(samples[-1]) != 1)}
    keywords |= {"axis": axis, "beta": beta, "temperature": 1.3, "wrt": BOTH}
    check_all_methods(backend.distillation_loss, student, teacher, **keywords)


@pytest.mark.parametrize(
    ("dtype", "beta", "caps"),
    [(np.float32, 1, (5, None)), (np.float64, 0, (None, 4)), (np.float16, 0.3, (5, 4))],
    ids=str,
)
@pytest.mark.parametrize("regime", CLASS_REGIMES)
def test_each_side_has_its_own_cap_in_every_regime(backend, rng, regime, dtype, beta, caps):
    student, teacher, axis = pair(rng, regime, dtype)
    for logits in student, teacher:
        np.moveaxis(logits, axis, -1)[..., 0, : logits.shape[axis] // 2] = -np.inf
    keywords = {"axis": axis, "beta": beta, "temperature": 1.3, "wrt": BOTH}
    keywords |= {"softcap": caps[0], "teacher_softcap": caps[1]}
    check_all_methods(backend.distillation_loss, student, teacher, **keywords)


@every_divergence
@pytest.mark.parametrize("regime", CLASS_REGIMES)
def test_in_place_with_infinities(backend, rng, regime, beta):
    student, teacher, axis = pair(rng, regime, np.float32)
    ours, theirs = (np.moveaxis(logits, axis, -1) for logits in (student, teacher))
    half = ours.shape[-1] // 2
    ours[..., 0, :half] = theirs[..., 0, :half] = -np.inf  # whole segments of the row
    theirs[..., 1, :half] = ours[..., 2:3, half:] = -np.inf
    ours[..., 3:4, -1] = theirs[..., 4:5, 0] = np.inf
    ours[..., 5:6, :] = -np.inf
    theirs[..., 6:7, 0] = np.nan
    keywords = {"axis": axis, "beta": beta, "reduction": "none", "wrt": BOTH}
    want = expected("distillation_loss", student, teacher, **keywords)
    loss = backend.distillation_loss
    value, grads = loss.value_and_grad(student, teacher, out=(student, teacher), **keywords)
    want.value.check(value)
    want.grad.check(grads)


@every_divergence
def test_a_class_that_both_mask_changes_nothing(backend, rng, beta):
    logits = rng.standard_normal((2, 3, 6))
    padded = np.concatenate([logits, np.full((2, 3, 2), -np.inf)], axis=-1)
    value, grad = backend.distillation_loss.value_and_grad(*padded, beta=beta)
    want = expected("distillation_loss", *logits, beta=beta)
    want.value.check(value)
    want.grad.check(grad[:, :6])
    assert not grad[:, 6:].any()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_wider_teacher_is_not_rounded_to_the_students_type(backend, rng, dtype):
    student, teacher = rng.standard_normal((2, 5, 401))
    arguments = student.astype(dtype), arrays.sliced(teacher.astype(np.float32))
    check_all_methods(backend.distillation_loss, *arguments, wrt=BOTH)


@mpmath.workdps(60)
def exactly(student, teacher, beta, temperature):
    """Return one row's loss and the student's gradient."""
    beta = mpmath.mpf(beta)

    def softmax(logits):
        exps = [mpmath.exp(mpmath.mpf(float(x)) / temperature) for x in logits]
        return np.array(exps) / mpmath.fsum(exps)

    s, t, log = softmax(student), softmax(teacher), np.vectorize(mpmath.log)
    if beta == 0:
        return float(t @ log(t / s)), ((s - t) / temperature).astype(float)
    m = t if beta == 1 else t * beta + s * (1 - beta)
    pull = s * log(s / m) * (1 if beta == 1 else 1 - beta)
    loss = pull.sum() + (t @ log(t / m)) * beta
    return float(loss), ((pull - s * pull.sum()) / temperature).astype(float)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("beta", [0, 1e-4, 0.5, 1])
@pytest.mark.parametrize("classes", [5, 200])
def test_a_close_student_keeps_every_digit(backend, rng, dtype, beta, classes):
    # Subtracting log-probabilities would leave none once the distance is under sqrt(eps).
    eps = np.finfo(dtype).eps
    distances = np.array([0.1, eps**0.25, eps**0.5, 100 * eps])[:, None]
    teacher = (2 * rng.standard_normal((4, classes))).astype(dtype)
    student = (teacher + distances * rng.standard_normal(teacher.shape)).astype(dtype)
    found = backend.distillation_loss.value_and_grad(
        student, teacher, beta=beta, temperature=1.5, reduction="none"
    )
    for value, grad, *logits in zip(*found, student, teacher, strict=True):
        exact_value, exact_grad = exactly(*logits, beta, 1.5)
        np.testing.assert_allclose(value, exact_value, 32 * eps)
        np.testing.assert_allclose(grad, exact_grad, 0, 32 * eps * abs(exact_grad).max())


@every_divergence
@pytest.mark.parametrize("regime", CLASS_REGIMES)
def test_equal_softmaxes_give_zero_and_never_less(backend, rng, regime, beta):
    teacher, _, axis = pair(rng, regime, np.float32)
    keywords = {"axis": axis, "beta": beta, "reduction": "none"}
    value, grad = backend.distillation_loss.value_and_grad(teacher.copy(), teacher, **keywords)
    assert not value.any()
    assert not grad.any()
    shifted = backend.distillation_loss(teacher + np.float32(0.3), teacher, **keywords)
    assert shifted.min() >= 0
    assert shifted.max() < 1e-11


@every_divergence
def test_two_sure_predictions_keep_their_digits(backend, beta):
    student, teacher = np.float32([60, 0, 1]), np.float32([62, 0, -1])
    value, grad = backend.distillation_loss.value_and_grad(student, teacher, beta=beta)
    exact_value, exact_grad = exactly(student, teacher, beta, 1)
    np.testing.assert_allclose([value, *grad], [exact_value, *exact_grad], 2e-5)


@pytest.mark.parametrize(
    "keywords", [{"temperature": 0}, {"temperature": np.inf}, {"beta": -0.1}, {"beta": 1.5}]
)
def test_an_option_out_of_range_is_named(backend, keywords):
    with pytest.raises(ValueError, match=f"{next(iter(keywords))} is .*, expected"):
        backend.distillation_loss(np.zeros(3), np.zeros(3), **keywords)
