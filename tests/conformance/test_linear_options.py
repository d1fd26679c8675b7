"""What a head's row kernel does between the products, in rows of every length, and its memory."""

import ml_dtypes
import numpy as np
import pytest

import cylos
from cylos._ops.head.layers import LAYER, TEACHER
from cylos._ops.head.products import Products
from tests.conformance.test_linear import chained, layer, unchunked
from tests.conformance.test_token_statistics import id_lists
from tests.reference.expected import expected
from tests.support import arrays
from tests.support.tokens import Tokens

HALVES = [dtype for dtype in arrays.FLOATS if dtype.itemsize == 2]
every_length = pytest.mark.parametrize("classes", [3, 130, 4201, 66001])
every_precision = pytest.mark.parametrize("dtype", [np.dtype(float), *HALVES], ids=str)


def rounded_layer(rng, dtype, classes, rows=5):
    """Return a layer of that type with a masked class, and the same numbers in float64."""
    input, weight, bias = layer(rng, (rows,), classes=classes)
    bias[1] = -np.inf
    given = [array.astype(dtype) for array in (input, weight, bias)]
    return given, [array.astype(float) for array in given]


def assert_chained(found, of_logits, input, weight, logit_scale):
    """A half's gradient may be rounded before its products, and is after them."""
    wanted = chained(of_logits, input, weight, logit_scale)
    sizes = of_logits._replace(exact=abs(of_logits.exact))
    sizes = chained(sizes, abs(input), abs(weight), logit_scale)
    for ours, exact, size in zip(found, wanted, sizes, strict=True):
        info = ml_dtypes.finfo(ours.dtype)
        tolerance = max(float(info.eps), 1e-12) * size.max() + float(info.smallest_subnormal)
        np.testing.assert_allclose(ours.astype(float), exact, 0, tolerance)


@every_length
@every_precision
@pytest.mark.parametrize(
    "options",
    [{}, {"logit_scale": 0.3}, {"logit_scale": 2.5, "softcap": 8, "z_loss": 0.01}],
    ids=len,
)
def test_cross_entropy_has_the_bias_then_the_scale_and_then_the_cap(
    backend, rng, classes, dtype, options
):
    (given, (x, w, b)), target = rounded_layer(rng, dtype, classes), np.array([0, 2, -100, 2, 0])
    of_logits = {**options}
    scale = of_logits.pop("logit_scale", 1)
    want = expected("cross_entropy", (x @ w.T + b) * scale, target, **of_logits)
    value, grads = backend.linear_cross_entropy.value_and_grad(
        *given[:2], target, linear_bias=given[2], **options
    )
    np.testing.assert_allclose(value, float(want.value.exact), 1e-6)
    assert_chained(grads, want.grad, x, w, scale)


@every_length
@every_precision
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_teacher_has_its_own_scale_and_cap(backend, rng, classes, dtype, beta):
    (student, (x, w, b)), (teacher, (y, v, c)) = (rounded_layer(rng, dtype, classes) for _ in "st")
    keywords = {"softcap": 6.0, "teacher_softcap": 9.0, "temperature": 2.0, "beta": beta}
    logits = (x @ w.T + b) * 0.5, (y @ v.T + c) * 1.5
    want = expected("distillation_loss", *logits, wrt=("input", "target"), **keywords)
    keywords |= {"logit_scale": 0.5, "teacher_logit_scale": 1.5, "wrt": (*LAYER, *TEACHER)}
    value, grads = backend.linear_distillation_loss.value_and_grad(
        *student[:2], *teacher[:2], linear_bias=student[2], teacher_bias=teacher[2], **keywords
    )
    np.testing.assert_allclose(value, float(want.value.exact), 1e-5)
    assert_chained(grads[:3], want.grad[0], x, w, 0.5)
    assert_chained(grads[3:], want.grad[1], y, v, 1.5)


@every_precision
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_student_that_equals_its_teacher_learns_nothing(backend, rng, dtype, beta):
    """On a GPU, a head of halves has formulas of its own."""
    (x, w, b), _ = rounded_layer(rng, dtype, 11)
    value, grads = backend.linear_distillation_loss.value_and_grad(
        x, w, x, w, linear_bias=b, teacher_bias=b, beta=beta
    )
    for result in value, *grads:
        np.testing.assert_allclose(result.astype(float), 0, atol=1e-5)


@every_length
@every_precision
@pytest.mark.parametrize("check", [True, False])
def test_several_ids_have_a_scale_and_a_cap(backend, rng, several_chunks, classes, dtype, check):
    given, (x, w, b) = rounded_layer(rng, dtype, classes, rows=11)
    logits, keywords = (x @ w.T + b) * 1.5, {"softcap": 7.0, "temperature": 0.8}
    ids = id_lists(rng, logits, -1, 40)
    incoming = {"grad_log_prob": rng.standard_normal(ids.shape), "grad_entropy": np.arange(11) % 2}
    incoming["grad_log_prob"][2] = 0
    wanted = cylos.token_statistics(logits, ids, **keywords)
    of_logits = Tokens(logits, ids, **keywords).grad(**incoming)

    given[0][1] = np.nan  # Its ids are all ignored.
    keywords |= {"logit_scale": 1.5, "linear_bias": given[2], "check": check}
    found = backend.linear_token_statistics(*given[:2], ids, **keywords)
    for ours, theirs in zip(found[:3], wanted, strict=False):
        np.testing.assert_allclose(ours, theirs, 1e-6, 1e-5)
    found = backend.linear_token_statistics.grad(*given[:2], ids, **keywords, **incoming)
    assert_chained(found, of_logits, x, w, 1.5)


def test_a_bad_id_among_several_is_named_by_its_place_in_the_whole(backend, rng, several_chunks):
    (input, weight, _), ids = layer(rng, (3, 7)), np.zeros((3, 7, 4), int)
    ids[2, 5, 1] = 11
    with pytest.raises(ValueError, match=r"target\[2, 5, 1\] is 11"):
        backend.linear_token_statistics(input, weight, ids)


@pytest.mark.parametrize("size", [2.0**-30, 1, 2.0**30])
def test_float16_keeps_the_gradients_of_unseen_classes_at_any_scale(
    backend, rng, several_chunks, size
):
    """Most of the logits' gradient is far below float16's least number, or above its largest."""
    input, weight, bias = layer(rng, (20,), classes=3000)
    input, weight = abs(input).astype(np.float16), weight.astype(np.float16)
    target, keywords = np.zeros(20, int), {"grad_output": size, "denominator": 4096}
    out = np.empty(weight.shape, np.float32)
    backend.linear_cross_entropy.grad(
        input, weight, target, wrt="linear_weight", out=out, **keywords
    )
    wanted = unchunked(input, weight, 0 * bias, target, **keywords)[1][1]
    is_in_range = abs(wanted) > 2.0**-26 * abs(wanted).max()
    assert is_in_range.mean() > 0.8
    np.testing.assert_allclose(out[is_in_range], wanted[is_in_range], 2**-7)


def test_float16_takes_a_reverse_divergence_of_any_size(backend, rng):
    (x, w, b), (y, v, c) = layer(rng, (4,)), layer(rng, (4,))
    x, w, y, v = (array.astype(np.float16) for array in (x, w, y, v))
    c[3], keywords = -1e9, {"beta": 1, "linear_bias": b, "teacher_bias": c, "wrt": "linear_weight"}
    out = np.empty(w.shape, np.float32)
    backend.linear_distillation_loss.grad(x, w, y, v, out=out, **keywords)
    wanted = cylos.linear_distillation_loss.grad(
        *(a.astype(float) for a in (x, w, y, v)), **keywords
    )
    np.testing.assert_allclose(out, wanted, 0, 2**-10 * abs(wanted).max())


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), *HALVES], ids=str)
def test_a_tokens_log_probability_depends_on_its_batch_by_float32s_rounding_at_most(
    backend, rng, dtype
):
    input, weight, _ = (a.astype(dtype) for a in layer(rng, (33,), features=64, classes=500))
    ids, function = rng.integers(0, 500, 33), backend.linear_token_statistics
    whole = function(input, weight, ids).log_prob
    alone = [function(input[i], weight, ids[i, ...]).log_prob for i in (0, 32)]
    in_chunks = function(input[::-1], weight, ids[::-1], max_memory=9000).log_prob[::-1]
    tolerance = 8 * np.finfo(np.float32).eps * abs(whole).max()
    np.testing.assert_allclose(alone, whole[[0, 32]], 0, tolerance)
    np.testing.assert_allclose(in_chunks, whole, 0, tolerance)


@pytest.fixture
def rooms(monkeypatch):
    """The bytes of each array that is made for logits or their gradient."""
    sizes, room_for = [], Products._room_for

    def recording(products, rows, dtype):
        room = room_for(products, rows, dtype)
        sizes.append(rows * room.strides[0])
        return room

    monkeypatch.setattr(Products, "_room_for", recording)
    return sizes


@pytest.mark.parametrize("dtype", arrays.FLOATS, ids=str)
@pytest.mark.parametrize("max_memory", [2000, 9000, 10**6])
@pytest.mark.parametrize("layers", [1, 2])
def test_max_memory_holds_for_few_tokens_of_a_wide_model(
    backend, rng, rooms, dtype, max_memory, layers
):
    x, w, _ = (array.astype(dtype) for array in layer(rng, (20,), features=300, classes=100))
    loss, arguments = backend.linear_cross_entropy, (x, w, np.arange(20))
    if layers == 2:
        loss, arguments = backend.linear_distillation_loss, (x, w, x[::-1], w)
    value, grads = loss.value_and_grad(*arguments, logit_scale=0.1, max_memory=max_memory)
    assert 0 < sum(rooms) <= max_memory
    wanted_value, wanted = loss.value_and_grad(*arguments, logit_scale=0.1)
    np.testing.assert_allclose(value, wanted_value, 1e-6)
    for found, whole in zip(grads[:2], wanted, strict=False):
        tolerance = max(float(ml_dtypes.finfo(dtype).eps), 1e-5) * float(abs(whole).max())
        np.testing.assert_allclose(found.astype(float), whole.astype(float), 0, tolerance)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        (
            {"max_memory": 87},
            ValueError,
            "max_memory is 87, expected at least 88: the bytes for one",
        ),
        ({"max_memory": 0}, ValueError, "max_memory is 0, expected a positive number of bytes"),
        ({"max_memory": 1.5}, ValueError, "max_memory is 1.5, expected a whole number"),
        ({"max_memory": "1GB"}, TypeError, "max_memory is '1GB', expected a real number"),
        ({"logit_scale": 0}, ValueError, "logit_scale is 0.0, expected a positive number"),
        ({"logit_scale": np.inf}, ValueError, "logit_scale is inf, expected a finite number"),
    ],
    ids=str,
)
def test_a_bad_option_is_named(backend, rng, keywords, error, message):
    input, weight, _ = layer(rng, (3,))
    for function in backend.linear_cross_entropy, backend.linear_token_statistics:
        with pytest.raises(error, match=message):
            function(input, weight, np.arange(3), **keywords)
