"""Each operator of a linear layer equals that of the whole product, and the chain rule."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import cylos
from cylos._ops.head import products
from cylos._ops.head.layers import TEACHER
from tests.reference.expected import computing_dtype, each, expected
from tests.support import arrays
from tests.support.tokens import Tokens

CLASSES, FEATURES = 11, 6
OPTIONS = {
    "plain": lambda rng, samples: {},
    "every option": lambda rng, samples: {
        "weight": rng.random(CLASSES),
        "label_smoothing": 0.1,
        "z_loss": 0.01,
        "softcap": 3.0,
        "logit_scale": 0.6,
        "ignore_index": 2,
        "sample_weight": np.asarray(rng.integers(0, 4, samples[:1])),
    },
    "sum": lambda rng, samples: {"reduction": "sum", "grad_output": 3.0, "check": False},
    "given denominator": lambda rng, samples: {"denominator": 5},
    "some axes": lambda rng, samples: {
        "reduce_axes": tuple(range(len(samples)))[-1:],
        "grad_output": np.asarray(rng.random(samples[:-1])),
    },
    "none": lambda rng, samples: {"reduction": "none", "grad_output": rng.random(samples[-1:])},
}


pytestmark = pytest.mark.usefixtures("several_chunks", "small_blocks")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(products, "_BLOCK_BYTES", 1)
    monkeypatch.setattr(products, "_LEAST_BLOCK", 4)


def layer(rng, samples, features=FEATURES, classes=CLASSES):
    shapes = (*samples, features), (classes, features), (classes,)
    return [rng.standard_normal(shape) for shape in shapes]


def unchunked(input, weight, bias, target, /, logit_scale=1, **keywords):
    input, weight, bias = (array.astype(float) for array in (input, weight, bias))
    want = expected("cross_entropy", (input @ weight.T + bias) * logit_scale, target, **keywords)
    return want.value.exact.astype(float), chained(want.grad, input, weight, logit_scale)


def chained(bounded, input, weight, logit_scale=1):
    """Return a layer's three gradients, from that of its logits."""
    of_logits = bounded.exact.astype(float) * logit_scale
    rows = of_logits.reshape(-1, len(weight))
    return of_logits @ weight, rows.T @ input.reshape(-1, weight.shape[1]), rows.sum(axis=0)


def assert_all_close(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-11, 1e-14, strict=True)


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
        assert_all_close(found, grads)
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
    # It is rounded once to its own type, from sums in the computing type.
    rounding, computing = (ml_dtypes.finfo(t).eps for t in (dtype, computing_dtype(input)))
    slack = 8 * float(computing) * abs(wanted[0]).max()
    np.testing.assert_allclose(grads[0].astype(float), wanted[0], float(rounding) / 2, slack)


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


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize(
    "keywords",
    [
        {"reduction": "none", "grad_output": np.arange(9) != 4},
        {"grad_output": 0},
        {"denominator": 0},
    ],
    ids=lambda keywords: " ".join(keywords),
)
def test_a_row_with_no_gradient_keeps_its_nan_to_itself(backend, rng, keywords, check):
    input, weight, bias = layer(rng, (9,))
    arguments = input, weight, np.arange(9)
    keywords = keywords | {"linear_bias": bias, "check": check}
    _, clean = backend.linear_cross_entropy.value_and_grad(*arguments, **keywords)
    input[4] = np.nan
    value, grads = backend.linear_cross_entropy.value_and_grad(*arguments, **keywords)
    assert np.isnan(value).sum() == 1
    for found, wanted in zip(grads, clean, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_nan_in_the_layer_does_not_reach_a_row_with_no_gradient(backend, rng):
    input, weight, _ = layer(rng, (3,))
    weight[5, 2] = np.nan
    grads = backend.linear_cross_entropy.grad(
        input, weight, np.arange(3), reduction="none", grad_output=np.array([1, 0, 1])
    )
    np.testing.assert_array_equal(grads[0], np.outer([np.nan, 0, np.nan], np.ones(FEATURES)))


def test_a_nan_weight_is_not_refused_as_a_given_denominator_of_nan_is(backend, rng):
    input, weight, bias = layer(rng, (3,))
    keywords = {"sample_weight": np.array([1, np.nan, 1])}
    found = backend.linear_cross_entropy(input, weight, np.arange(3), linear_bias=bias, **keywords)
    np.testing.assert_allclose(found, unchunked(input, weight, bias, np.arange(3), **keywords)[0])


@pytest.mark.parametrize("layout", arrays.LAYOUTS)
def test_every_product_gets_a_weight_that_blas_takes_as_it_lies(rng, monkeypatch, layout):
    input, weight, bias = layer(rng, (9,))
    operands, matmul = [], np.matmul
    monkeypatch.setattr(np, "matmul", lambda *a, **k: operands.extend(a) or matmul(*a, **k))
    _, grads = cylos.linear_cross_entropy.value_and_grad(input, layout(weight), np.arange(9))
    assert operands
    assert all(a.flags.aligned and a.dtype.isnative and min(a.strides) == 8 for a in operands)
    np.testing.assert_allclose(grads[1], unchunked(input, weight, 0 * bias, np.arange(9))[1][1])


@pytest.mark.parametrize("wrt", ["input", "linear_weight", ("linear_bias", "input")], ids=str)
def test_wrt_chooses_among_the_layers_gradients(backend, rng, wrt):
    input, weight, bias = layer(rng, (9,))
    wanted = unchunked(input, weight, bias, np.arange(9))[1]
    wanted = dict(zip(["input", "linear_weight", "linear_bias"], wanted, strict=True))
    found = backend.linear_cross_entropy.grad(
        input, weight, np.arange(9), linear_bias=bias, wrt=wrt
    )
    assert isinstance(found, tuple) == isinstance(wrt, tuple)
    for name, grad in zip(each(wrt), each(found), strict=True):
        np.testing.assert_allclose(grad, wanted[name], 1e-11, 1e-14, strict=True)


@pytest.mark.parametrize("dtype", [d for d in arrays.FLOATS if d.itemsize == 2], ids=str)
@pytest.mark.parametrize("layout", [arrays.contiguous, arrays.fortran, arrays.sliced])
@pytest.mark.parametrize("size", [1, 2**-14], ids=["plain", "tiny gradient of the logits"])
def test_a_layer_of_a_half_type_keeps_float32_logits(backend, rng, dtype, layout, size):
    input, weight, bias = layer(rng, (23,))
    input, weight = (input / 2**7).astype(dtype), layout((weight * 2**7).astype(dtype))
    bias, target, keywords = bias.astype(np.float32), np.arange(23) % CLASSES, {"grad_output": size}
    wanted_value, wanted = unchunked(input, weight, bias, target, **keywords)
    value, grads = backend.linear_cross_entropy.value_and_grad(
        input, weight, target, linear_bias=bias, **keywords
    )
    np.testing.assert_allclose(value, wanted_value, 1e-6)
    # A GPU rounds the logits' gradient to the half type, and all round the results.
    info = ml_dtypes.finfo(dtype)
    of_terms = 0 if backend is cylos else float(info.eps) * abs(wanted[2]).max()
    np.testing.assert_allclose(grads[2], wanted[2], atol=1e-6 * size + of_terms)
    for found, exact in zip(grads[:2], wanted, strict=False):
        tolerance = float(info.eps) * abs(exact).max() + float(info.smallest_subnormal)
        assert found.dtype == dtype
        np.testing.assert_allclose(found.astype(float), exact, 0, tolerance)


@pytest.mark.parametrize("dtype", [d for d in arrays.FLOATS if d.itemsize == 2], ids=str)
def test_a_row_of_nan_in_a_half_type_spoils_only_its_own_input_gradient(backend, rng, dtype):
    input, weight, _ = (array.astype(dtype) for array in layer(rng, (3,)))
    input[1] = np.nan
    of_input, _, _ = backend.linear_cross_entropy.grad(input, weight, np.arange(3))
    assert np.isnan(of_input.astype(float)).all(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize("samples", [(), (0,), (3, 7)], ids=str)
@pytest.mark.parametrize("options", [name for name in OPTIONS if name != "every option"])
def test_distillation_matches_the_unchunked_loss(backend, rng, samples, options):
    (x, w, b), (y, v, c) = layer(rng, samples), layer(rng, samples, 4)
    keywords = OPTIONS[options](rng, samples) | {"beta": 0.3, "temperature": 2.0}
    keywords["sample_weight"] = np.asarray(rng.integers(0, 3, samples))
    check = keywords.pop("check", True)
    want = expected(
        "distillation_loss", x @ w.T + b, y @ v.T + c, wrt=("input", "target"), **keywords
    )
    y[keywords["sample_weight"] == 0] = np.nan
    keywords |= {"linear_bias": b, "teacher_bias": c, "check": check}

    loss = backend.linear_distillation_loss
    value, grads = loss.value_and_grad(x, w, y, v, **keywords)
    np.testing.assert_allclose(value, want.value.exact.astype(float), 1e-12, strict=True)
    assert_all_close(grads, chained(want.grad[0], x, w))
    grads = loss.grad(x, w, y, v, wrt=TEACHER, **keywords)
    assert_all_close(grads, chained(want.grad[1], np.nan_to_num(y), v))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 2), (5, 2)], r"teacher_input has shape \(3, 2\), expected \(4, 2\)"),
        ([(4, 2), (6, 2)], "teacher_weight has 6 classes, expected linear_weight's 5"),
        ([(4, 2), (5, 3)], r"teacher_weight has shape \(5, 3\), expected \(C, 2\)"),
    ],
)
def test_a_teacher_that_does_not_fit_is_named(backend, shapes, message):
    with pytest.raises(ValueError, match=message):
        backend.linear_distillation_loss(*map(np.ones, [(4, 3), (5, 3), *shapes]))


@pytest.mark.parametrize("samples", [(), (0,), (3, 7)], ids=str)
@pytest.mark.parametrize("check", [True, False])
def test_token_statistics_match_the_unchunked_ones(backend, rng, samples, check):
    input, weight, bias = layer(rng, samples)
    target, logits = np.asarray(rng.integers(0, CLASSES, samples)), input @ weight.T + bias
    keywords = {"temperature": 0.7, "ignore_index": 2}
    incoming = {"grad_log_prob": np.asarray(rng.integers(-1, 2, samples))}
    incoming["grad_entropy"] = np.asarray(rng.integers(0, 2, samples[-1:]))
    wanted = cylos.token_statistics(logits, target, axis=-1, **keywords)
    grads = chained(Tokens(logits, target, **keywords).grad(**incoming), input, weight)

    input[target == 2] = np.nan
    function, keywords = backend.linear_token_statistics, keywords | {"linear_bias": bias}
    found = function(input, weight, target, check=check, **keywords)
    assert found._fields == wanted._fields
    assert_all_close(found, wanted)
    assert_all_close(
        function.grad(input, weight, target, check=check, **keywords, **incoming), grads
    )
    assert_all_close(
        [function.grad(input, weight, target, wrt="input", **keywords, **incoming)], grads[:1]
    )


def test_token_statistics_name_a_bad_label_by_its_place_in_the_whole(backend, rng):
    (input, weight, _), target = layer(rng, (3, 7)), np.zeros((3, 7), int)
    target[2, 5], function = 11, backend.linear_token_statistics
    for call in function, partial(function.grad, grad_entropy=1.0):
        with pytest.raises(ValueError, match=r"target\[2, 5\] is 11"):
            call(input, weight, target)
    log_probs = function(input, weight, target, check=False).log_prob
    assert np.argwhere(np.isnan(log_probs)).tolist() == [[2, 5]]
