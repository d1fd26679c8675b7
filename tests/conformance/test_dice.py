"""dice_loss in every regime of the kernels, with the common keywords, and under vmap."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.conformance.test_regimes import CLASS_REGIMES, class_problem
from tests.support import arrays
from tests.support.dice import dice


def check(backend, input, target, out=None, **keywords):
    value, grad = dice(input, target, **keywords)
    keywords["reduction"] = "mean" if keywords.get("cross_entropy_weight") else "none"
    found = backend.dice_loss.value_and_grad(input, target, out=out, **keywords)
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


def target_for(rng, kind, logits, labels):
    """Return it with the keywords that it needs."""
    if kind == "masks":
        return rng.random(logits.shape) < 0.3, {"activation": "sigmoid"}
    if kind == "soft masks":
        return rng.random(logits.shape).astype(logits.dtype), {"activation": "sigmoid"}
    return labels if kind == "ids" else rng.random(logits.shape), {}


KINDS = "ids", "probabilities", "masks", "soft masks"
every_kind = pytest.mark.parametrize("kind", KINDS[:3])


@pytest.mark.parametrize("regime", CLASS_REGIMES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_regime_with_every_option(backend, rng, regime, kind):
    dtype = np.float64 if kind == "soft masks" else np.float32
    logits, labels, keywords = class_problem(rng, regime, "plain", dtype)
    labels[..., 1] = -100
    target, activation = target_for(rng, kind, logits, labels)
    keywords |= activation | {"alpha": 0.3, "beta": 0.9, "cross_entropy_weight": 0.7}
    keywords |= {"weight": rng.random(logits.shape[keywords["axis"]]), "include_background": False}
    check(backend, logits, target, per_sample=keywords["axis"] > 0, grad_output=3.0, **keywords)


@every_kind
@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("include_background", [False, True])
@pytest.mark.parametrize("shape", [(3, 5, 30, 21), (70, 3, 5), (9, 150, 3), (2, 150, 140)], ids=str)
def test_each_loss_has_its_own_gradient(backend, rng, kind, shape, per_sample, include_background):
    logits = rng.standard_normal(shape, np.float32)
    labels = rng.integers(0, shape[1], (shape[0], *shape[2:]))
    target, keywords = target_for(rng, kind, logits, labels)
    keywords |= {"per_sample": per_sample, "include_background": include_background}
    incoming = rng.standard_normal((*shape[:per_sample], shape[1] - (not include_background)))
    keywords |= {"sample_weight": rng.integers(0, 3, labels.shape), "grad_output": incoming}
    check(backend, logits, target, axis=1, weight=rng.random(shape[1]), **keywords)


@every_kind
@pytest.mark.parametrize("dtype", [np.dtype(np.float16), arrays.BFLOAT16], ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
def test_half_images_with_cross_entropy(backend, rng, kind, dtype, channels_last):
    logits = rng.standard_normal((2, 21, 20, 17)).astype(dtype)
    if channels_last:
        logits = np.moveaxis(np.moveaxis(logits, 1, -1).copy(), -1, 1)
    target, keywords = target_for(rng, kind, logits, rng.integers(0, 21, (2, 20, 17)))
    check(backend, logits, target, axis=1, cross_entropy_weight=1, grad_output=1e3, **keywords)


@pytest.mark.parametrize("layout", arrays.LAYOUTS)
def test_one_channel_in_any_layout_and_in_place(backend, rng, layout):
    logits = layout(rng.standard_normal((3, 1, 30, 21), np.float32))
    masks = layout(rng.integers(0, 2, logits.shape, np.uint8))
    out = logits if logits.flags.writeable and all(logits.strides) else None
    keywords = {"activation": "sigmoid", "per_sample": True, "cross_entropy_weight": 0.5}
    check(backend, logits, masks, out, axis=1, **keywords)


@every_kind
def test_the_cross_entropy_is_the_mean_that_cylos_has(backend, rng, kind):
    logits, labels = rng.standard_normal((3, 4, 50)), rng.integers(0, 4, (3, 50))
    labels[0, :9] = -100
    target, keywords = target_for(rng, kind, logits, labels)
    weight, of_samples = rng.random(4), rng.random((3, 50))
    keywords |= {"axis": 1, "weight": weight, "sample_weight": of_samples, "per_sample": True}
    if kind == "masks":
        weights = {"weight": weight[:, None], "sample_weight": of_samples[:, None]}
        entropy = backend.binary_cross_entropy_with_logits.value_and_grad(logits, target, **weights)
    else:
        weights = {"weight": weight, "sample_weight": of_samples}
        entropy = backend.cross_entropy.value_and_grad(logits, target, axis=1, **weights)
    alone = backend.dice_loss.value_and_grad(logits, target, **keywords)
    both = backend.dice_loss.value_and_grad(logits, target, cross_entropy_weight=2, **keywords)
    for i in range(2):
        assert_allclose(both[i], alone[i] + 2 * entropy[i], rtol=1e-10)
    # A denominator for several batches divides both terms.
    keywords |= {"cross_entropy_weight": 2, "denominator": 5 * 12}
    assert backend.dice_loss(logits, target, **keywords) == pytest.approx(both[0] / 5)


def test_a_cross_entropy_of_nothing_is_nan_with_no_gradient(backend):
    logits, keywords = np.zeros((3, 2)), {"cross_entropy_weight": 1}
    value, grad = backend.dice_loss.value_and_grad(logits, np.full(3, -100), **keywords)
    assert np.isnan(value)
    assert not grad.any()


def test_a_label_map_may_have_a_class_axis(backend, rng):
    logits, labels = rng.standard_normal((2, 3, 6, 7)), rng.integers(0, 3, (2, 6, 7))
    wanted = backend.dice_loss.value_and_grad(logits, labels, axis=1)
    for label_map in labels[:, None], labels[:, None].astype(np.float32):
        found = backend.dice_loss.value_and_grad(logits, label_map, axis=1)
        assert found[0] == wanted[0]
        assert_array_equal(found[1], wanted[1])
    labels[1, 2, 3] = 3
    with pytest.raises(ValueError, match=r"target\[1, 0, 2, 3\] is 3"):
        backend.dice_loss(logits, labels[:, None], axis=1)


def test_the_background_s_weight_may_be_left_out(backend, rng):
    logits, labels = rng.standard_normal((30, 18), np.float32), rng.integers(0, 18, 30)
    weight, keywords = (
        rng.random(18, np.float32),
        {"include_background": False, "reduction": "none"},
    )
    plain = backend.dice_loss(logits, labels, reduction="none")
    for given in weight, weight[1:], weight[::-1].copy()[::-1]:
        found = backend.dice_loss(logits, labels, weight=given, **keywords)
        assert_allclose(found, (weight * plain)[1:], rtol=1e-6)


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
    check(backend, logits.astype(dtype), labels, axis=1, smooth=0, cross_entropy_weight=1)
    logits, masks = (logits - lead / 2).astype(dtype), np.eye(3)[labels]
    for factor in 0, 1:
        keywords = {"activation": "sigmoid", "cross_entropy_weight": factor}
        check(backend, logits, masks, axis=1, smooth=0, **keywords)


def test_masked_samples_and_classes(backend, rng):
    logits, labels = rng.standard_normal((70, 4)), rng.integers(0, 3, 70)
    logits[:, 3], logits[5], labels[5] = -np.inf, np.nan, -100
    check(backend, logits, labels, axis=1)
    check(backend, logits, labels, axis=1, cross_entropy_weight=1)
    keywords = {"activation": "sigmoid", "sample_weight": labels >= 0, "cross_entropy_weight": 1}
    check(backend, logits, labels[:, None] == np.arange(4), axis=1, **keywords)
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


@pytest.mark.parametrize("in_axes", [{"input": 0, "target": 0}, {"weight": 1}, {"grad_output": 0}])
@pytest.mark.parametrize("factor", [0, 0.5])
def test_vmap_with_every_option(backend, rng, in_axes, factor):
    given = {"input": rng.standard_normal((3, 2, 4, 50)), "target": rng.integers(0, 4, (3, 2, 50))}
    given |= {"grad_output": rng.standard_normal(3), "weight": rng.random((3, 4))}
    keywords = {"axis": 1, "per_sample": True, "include_background": False}
    keywords["cross_entropy_weight"] = factor
    batch = {n: np.moveaxis(a, 0, in_axes[n]) if n in in_axes else a[0] for n, a in given.items()}
    values, grads = backend.vmap(backend.dice_loss, in_axes).value_and_grad(**batch, **keywords)
    for i in range(3):
        one = {name: array[i if name in in_axes else 0] for name, array in given.items()}
        value, grad = backend.dice_loss.value_and_grad(**one, **keywords)
        assert values[i] == pytest.approx(value, rel=1e-14)
        assert_allclose(grads[i], grad, rtol=1e-9, atol=1e-18)


def test_each_image_s_losses_reduce_along_either_axis(backend, rng):
    logits, labels = rng.standard_normal((3, 4, 50)), rng.integers(0, 4, (3, 50))
    keywords = {"axis": 1, "per_sample": True, "include_background": False}
    losses = backend.dice_loss(logits, labels, reduction="none", **keywords)
    assert losses.shape == (3, 3)
    assert backend.dice_loss.denominator(logits, labels, **keywords) == 9
    for axis in 0, 1:
        found = backend.dice_loss(logits, labels, reduce_axes=axis, **keywords)
        assert_allclose(found, losses.mean(axis))
    assert backend.dice_loss(logits[:0], labels[:0], reduction="none", **keywords).shape == (0, 3)


ENTROPY, FOREGROUND = {"cross_entropy_weight": 1}, {"include_background": False}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"activation": "tanh"}, "activation is 'tanh', expected one of 'softmax', 'sigmoid'"),
        ({"activation": "sigmoid"}, "takes a mask for each channel, and no class ids"),
        ({"per_sample": True, "axis": 0}, "expected a batch axis first for per_sample"),
        ({"alpha": -1}, "alpha is -1.0"),
        ({"weight": np.ones(2)}, r"weight has shape \(2,\), expected one per class, \(3,\)"),
        ({"weight": np.ones(1)} | FOREGROUND, r"\(3,\), or \(2,\) without the background"),
        ({"weight": np.ones(2)} | FOREGROUND | ENTROPY, "the cross-entropy counts the background"),
        ({"weight": np.array([1, 1, -2])} | FOREGROUND | ENTROPY, r"weight\[2\] is -2"),
        ({"reduction": "sum"} | ENTROPY, "cross_entropy_weight is given with reduction='sum'"),
        ({"reduce_axes": 0} | ENTROPY, "cross_entropy_weight is given with reduce_axes"),
    ],
)
def test_bad_options(backend, keywords, message):
    logits = np.zeros((3, 3))
    with pytest.raises(ValueError, match=message):
        backend.dice_loss.grad(logits, np.arange(3), out=logits, **keywords)
    assert not logits.any()


@every_kind
@pytest.mark.parametrize("shape", [(3, 4, 90), (3, 200, 5)], ids=str)
def test_a_cross_entropy_refuses_a_negative_sample_weight(backend, rng, kind, shape):
    logits, labels = rng.standard_normal(shape), rng.integers(0, 4, (3, shape[2]))
    target, keywords = target_for(rng, kind, logits, labels)
    weight, before = np.ones(labels.shape), logits.copy()
    weight[1, 3] = weight[2, 0] = -5
    keywords |= ENTROPY | {"axis": 1, "sample_weight": weight}
    with pytest.raises(ValueError, match=r"sample_weight\[1, 3\] is -5.0, expected a non-negative"):
        backend.dice_loss.grad(logits, target, out=logits, **keywords)
    assert_array_equal(logits, before)
    value, grad = backend.dice_loss.value_and_grad(logits, target, check=False, **keywords)
    assert np.isnan(value)
    assert np.isnan(grad).all()


def test_a_negative_weight_is_refused_only_if_it_counts(backend, rng):
    logits, labels = rng.standard_normal((5, 3)), np.array([1, -100, 2, 0, 1])
    keywords = ENTROPY | FOREGROUND | {"weight": np.array([-1.0, 1, 2])}
    with pytest.raises(ValueError, match=r"weight\[0\] is -1.0, expected a non-negative"):
        backend.dice_loss(logits, labels, **keywords)
    check(backend, logits, labels, axis=1, sample_weight=np.array([1, -1, 2, 0, 1]), **keywords)


def test_bad_targets(backend):
    logits = np.zeros((3, 2))
    with pytest.raises(ValueError, match=r"target\[2\] is 2, expected a whole class id"):
        backend.dice_loss.grad(logits, np.array([0, 1, 2]), out=logits)
    with pytest.raises(ValueError, match=r"target\[1, 0\] is 3.0"):
        backend.dice_loss(logits, np.array([[0, 1], [3.0, 0], [1, 0]]))
    with pytest.raises(ValueError, match=r"target\[2, 1\] is 255"):
        backend.dice_loss(logits, np.array([[0, 1], [1, 0], [1, 255]]), activation="sigmoid")
    assert not logits.any()
    assert np.isnan(backend.dice_loss(logits, np.array([0, 1, 2]), check=False))


@pytest.mark.parametrize("has_ids", [True, False])
def test_one_class_is_refused_and_the_remedy_is_a_sigmoid(backend, rng, has_ids):
    logits, mask = rng.normal(size=(2, 1, 8)), rng.integers(2, size=(2, 8))
    with pytest.raises(ValueError, match=r'two classes.*activation="sigmoid"'):
        backend.dice_loss(logits, 0 * mask if has_ids else 1.0 * mask[:, None], axis=1)
    keywords = {"axis": 1, "activation": "sigmoid"}
    p = 1 / (1 + np.exp(-logits[:, 0]))
    binary = 1 - (2 * np.sum(p * mask) + 1) / (p.sum() + mask.sum() + 1)
    assert_allclose(backend.dice_loss(logits, mask[:, None], **keywords), binary)
    with pytest.raises(ValueError, match="a class besides 0, since include_background is False"):
        backend.dice_loss(logits, mask[:, None], **keywords | FOREGROUND)
