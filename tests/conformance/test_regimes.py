"""Sizes chosen to reach each way that the kernels split their work."""

import numpy as np
import pytest

from tests.reference.expected import check_all_methods, expected
from tests.support import arrays

CLASS_REGIMES = {
    "two classes": ((300, 2), 1),
    "few classes, several tasks": ((3001, 10), 1),
    "few classes, more than a block of them": ((70, 37), 1),
    "rows that share a tile, with tails": ((75, 130), 1),
    "wide rows, whole lines": ((70, 256), 1),
    "a row for each block of a GPU": ((9, 401), 1),
    "wide rows with a tail": ((19, 2100), 1),
    "long rows, in whole runs": ((5, 4096), 1),
    "long rows with a tail": ((5, 4201), 1),
    "rows that a GPU streams": ((3, 23001), 1),
    "few rows, split": ((2, 66001), 1),
    "strided classes": ((3, 21, 15, 17), 1),
    "strided classes, split": ((2100, 67), 0),
    "strided classes in short runs": ((5, 200, 3), 1),
}
VARIANTS = {
    "plain": (False, {}),
    "smoothed": (False, {"label_smoothing": 0.2, "reduction": "none"}),
    "probabilities": (True, {"reduction": "sum"}),
    "smoothed probabilities": (True, {"label_smoothing": 0.2}),
    "capped": (False, {"softcap": 5.0, "z_loss": 0.01}),
}


def class_problem(rng, regime, variant, dtype):
    (shape, axis), (soft, keywords) = CLASS_REGIMES[regime], VARIANTS[variant]
    logits = (3 * rng.standard_normal(shape)).astype(dtype)
    target = rng.integers(0, shape[axis], np.delete(shape, axis))
    if soft:
        target = rng.random(shape) * (rng.random(shape) < 0.5)
    return logits, target, {"axis": axis, **keywords}


@pytest.mark.parametrize("dtype", arrays.FLOATS[:3], ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("regime", CLASS_REGIMES)
def test_cross_entropy_with_weights(backend, rng, regime, variant, dtype):
    logits, target, keywords = class_problem(rng, regime, variant, dtype)
    samples = np.delete(logits.shape, keywords["axis"])
    keywords["weight"] = rng.random(logits.shape[keywords["axis"]])
    keywords["sample_weight"] = rng.random(samples) * (np.arange(samples[-1]) != 1)
    check_all_methods(backend.cross_entropy, logits, target, **keywords)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("regime", CLASS_REGIMES)
def test_cross_entropy_in_place_with_infinities(backend, rng, regime, variant):
    logits, target, keywords = class_problem(rng, regime, variant, np.float32)
    keywords["reduction"] = "none"
    rows = np.moveaxis(logits, keywords["axis"], -1)
    rows[..., 0, : rows.shape[-1] // 2] = -np.inf  # whole segments of the row
    rows[..., 1, -1] = np.inf
    rows[..., 2:3, :] = -np.inf
    rows[..., 3:4, 0] = np.nan
    want = expected("cross_entropy", logits, target, **keywords)
    value, grad = backend.cross_entropy.value_and_grad(logits, target, out=logits, **keywords)
    want.value.check(value)
    want.grad.check(grad)


@pytest.mark.parametrize("dtype", arrays.FLOATS[:3], ids=str)
@pytest.mark.parametrize("name", ["nll_loss", "multi_margin_loss"])
@pytest.mark.parametrize("regime", CLASS_REGIMES)
def test_one_pass_losses_in_place_with_a_bad_label(backend, rng, regime, name, dtype):
    scores, labels, keywords = class_problem(rng, regime, "plain", dtype)
    if name == "multi_margin_loss":
        scores = np.moveaxis(scores, keywords.pop("axis"), -1)[(0,) * (scores.ndim - 2)]
        labels, keywords["p"] = labels[(0,) * (labels.ndim - 1)], 2
    axis = keywords.get("axis", -1)
    keywords |= {"reduction": "none", "weight": rng.random(scores.shape[axis])}
    want = expected(name, scores, labels, **keywords)
    last = (-1,) * labels.ndim
    labels[last] = -1
    want.value.exact[last] = np.moveaxis(want.grad.exact, axis, -1)[last] = np.nan
    pair = getattr(backend, name).value_and_grad(
        scores, labels, out=scores, check=False, **keywords
    )
    want.value.check(pair[0])
    want.grad.check(pair[1])


@pytest.mark.parametrize("variant", ["plain", "probabilities"])
@pytest.mark.parametrize("regime", CLASS_REGIMES)
def test_a_bad_target_is_found_in_every_regime(backend, rng, regime, variant):
    logits, target, keywords = class_problem(rng, regime, variant, np.float32)
    at = tuple(n - 1 for n in target.shape)
    target[at] = -7
    before = logits.copy()
    with pytest.raises(ValueError, match=rf"target\[{', '.join(map(str, at))}\] is -7"):
        backend.cross_entropy.grad(logits, target, out=logits, **keywords)
    np.testing.assert_array_equal(logits, before)


@pytest.mark.parametrize("layout", [arrays.contiguous, arrays.sliced, arrays.fortran])
@pytest.mark.parametrize("shape", [(35, 521), (4501, 4)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_several_tasks_with_tails(loss, entry, rng, shape, layout, reduction):
    input, *rest = entry.sample(rng, shape)
    input = layout(input.astype(np.float32))
    keywords = {"reduction": reduction, "sample_weight": rng.random(shape[0])}
    check_all_methods(loss, input, *rest, **keywords)


@pytest.mark.parametrize("regime", CLASS_REGIMES)
def test_a_cap_leaves_a_masked_class_masked(backend, rng, regime):
    shape, axis = CLASS_REGIMES[regime]
    logits = (3 * rng.standard_normal(shape) - 20).astype(np.float32)
    labels = rng.integers(1, shape[axis], np.delete(shape, axis))
    vector = rng.standard_normal(shape)
    masked, kept = ((slice(None),) * axis + (part,) for part in (0, slice(1, None)))
    logits[masked] = -np.inf

    def results(logits, labels, vector):
        loss, keywords = backend.cross_entropy, {"softcap": 15.0, "axis": axis, "reduction": "sum"}
        product = loss.hessian_vector_product(logits, labels, vector=vector, **keywords)
        derivatives = *loss.grad_and_hessian_diag(logits, labels, **keywords), product
        return loss(logits, labels, **keywords), np.array(derivatives)

    value, derivatives = results(logits, labels, vector)
    wanted_value, wanted = results(logits[kept].astype(float), labels - 1, vector[kept])
    np.testing.assert_allclose(value, wanted_value, 1e-5)
    np.testing.assert_allclose(derivatives[:, *kept], wanted, 1e-4, 1e-6)
    assert not derivatives[:, *masked].any()


@pytest.mark.parametrize("name", ["mse_loss", "binary_cross_entropy_with_logits"])
@pytest.mark.parametrize("columns", [512, 1001, 20000])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("weighted", ["rows", "columns", "elements"])
def test_weights_that_lie_in_long_runs(backend, rng, name, columns, reduction, weighted):
    shape = 60000 // columns, columns
    x, t = rng.standard_normal(shape, np.float32), rng.random(shape, np.float32)
    size = {"rows": (shape[0], 1), "columns": columns, "elements": shape}[weighted]
    weights = rng.random(size, np.float32)
    weights.flat[1::5] = 0
    x[np.broadcast_to(weights == 0, shape)] = np.nan
    keywords = {"sample_weight": weights[:, 0]} if weighted == "rows" else {"weight": weights}
    check_all_methods(getattr(backend, name), x, t, reduction=reduction, **keywords)
