"""cylos.jax against optax and against cylos itself, under JAX's transforms."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cylos
import cylos.jax
from benchmarks.jax_ports import UNREDUCED
from tests.reference import LOSSES
from tests.support.pages import run_page
from tests.support.pickles import asymmetric
from tests.support.products import counted_products

TRANSFORMS = {
    "plain": lambda f: lambda *a: f(*(x[0, 0] for x in a)),
    "jit of value_and_grad": lambda f: (
        lambda *a: jax.jit(jax.value_and_grad(f))(*(x[0, 0] for x in a))
    ),
    "vmap of vmap of grad": lambda f: jax.vmap(jax.vmap(jax.grad(f))),
    "grad of vmaps": lambda f: jax.grad(lambda *a: (jax.vmap(jax.jit(jax.vmap(f)))(*a) ** 2).sum()),
    "a shared input": lambda f: lambda x, y: jax.vmap(jax.grad(f), (None, 0))(x[0, 0], y[0]),
    "a shared target": lambda f: (
        lambda x, y: jax.vmap(jax.grad(f), (1, None))(x[:, :, 0], y[0, 0, :2])
    ),
    "scan": lambda f: jax.grad(
        lambda x, y: jax.lax.scan(lambda s, a: (s + jax.checkpoint(f)(*a), 0), 0.0, (x[0], y[0]))[0]
    ),
}


def assert_close(found, wanted, rtol=2e-5):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert ours.shape == np.shape(theirs)
        ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=rtol * abs(theirs).max())


@pytest.fixture
def problem(rng):
    logits = rng.standard_normal((2, 3, 4, 5), np.float32)
    return jnp.asarray(logits), jnp.asarray(rng.integers(0, 5, (2, 3, 4)))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("has_head", [False, True])
def test_token_statistics_are_jax_s_under_nested_transforms(problem, transform, has_head):
    head = jnp.sin(jnp.arange(25.0)).reshape(5, 5)

    def ours(x, y):
        if has_head:
            found = cylos.jax.linear_token_statistics(x, head, y, temperature=2.0)
        else:
            found = cylos.jax.token_statistics(x, y, temperature=2.0)
        return (jnp.sin(found.log_prob) + found.argmax * found.entropy).sum()

    def theirs(x, y):
        log_p = jax.nn.log_softmax((x @ head.T if has_head else x) / 2)
        log_prob = jnp.take_along_axis(log_p, y[..., None], -1)[..., 0]
        return (jnp.sin(log_prob) - log_p.argmax(-1) * (jnp.exp(log_p) * log_p).sum(-1)).sum()

    assert_close(TRANSFORMS[transform](ours)(*problem), TRANSFORMS[transform](theirs)(*problem))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy_is_optax_s_under_nested_transforms(problem, transform, reduction):
    def ours(x, y):
        return jnp.sin(cylos.jax.cross_entropy(x, y, reduction=reduction)).sum()

    def theirs(x, y):
        losses = optax.softmax_cross_entropy_with_integer_labels(x, y)
        return jnp.sin(losses.mean() if reduction == "mean" else losses).sum()

    assert_close(TRANSFORMS[transform](ours)(*problem), TRANSFORMS[transform](theirs)(*problem))


def float32_sample(entry, rng, shape):
    """Return a loss's arrays, and the places of those that it differentiates by default."""
    given = [a.astype(np.float32) if a.dtype.kind == "f" else a for a in entry.sample(rng, shape)]
    return given, tuple(map(entry.positional.index, entry.predictions))


def test_every_loss_has_cylos_s_value_and_gradients(entry, rng):
    given, wrt = float32_sample(entry, rng, (6, 5))
    wanted = entry.loss.value_and_grad(*given, reduction="sum")
    function = partial(getattr(cylos.jax, entry.name), reduction="sum")
    found = jax.jit(jax.value_and_grad(function, wrt))(*given)
    assert_close(found, wanted)
    assert found[0].dtype == jnp.float32


@pytest.mark.parametrize("name", sorted(UNREDUCED.keys() & LOSSES.keys()))
def test_losses_are_optax_s(name, rng):
    given = [jnp.asarray(array) for array in LOSSES[name].sample(rng, (6, 5))]
    ours = jax.value_and_grad(partial(getattr(cylos.jax, name), reduction="mean"))
    assert_close(ours(*given), jax.value_and_grad(lambda *a: UNREDUCED[name](*a).mean())(*given))


def test_a_linear_head_under_vmap(problem, rng):
    hidden, labels = problem
    head = jnp.asarray(rng.standard_normal((7, 5), np.float32))

    def plain(hidden, head, labels):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ head.T, labels).mean()

    found, wanted = (
        jax.vmap(jax.value_and_grad(f, (0, 1)), (0, None, 0))(hidden, head, labels)
        for f in (cylos.jax.linear_cross_entropy, plain)
    )
    assert_close(found, wanted)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_a_scaled_linear_loss_takes_three_products_and_is_rounded_once(rng, dtype):
    hidden, head = (jnp.asarray(rng.standard_normal((n, 5)), dtype) for n in (6, 7))
    keywords = {"target": np.arange(6), "denominator": 2.0**20, "logit_scale": 0.5}

    def scaled(hidden, head):
        return 2**16 * cylos.jax.linear_cross_entropy(hidden, head, **keywords)

    with counted_products(6, 5, 7) as products:
        _, found = jax.block_until_ready(jax.jit(jax.value_and_grad(scaled, (0, 1)))(hidden, head))
    assert products.count == 3
    wanted = cylos.linear_cross_entropy.grad(hidden, head, grad_output=2**16, **keywords)
    for ours, theirs in zip(found, wanted, strict=False):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_several_ids_for_each_token(rng):
    logits, ids = rng.standard_normal((3, 4, 9), np.float32), rng.integers(0, 9, (3, 4, 2))

    def ours(logits, ids):
        return cylos.jax.token_statistics(logits, ids, softcap=2.0).log_prob.prod(-1).sum()

    def plain(logits, ids):
        log_probs = jax.nn.log_softmax(2 * jnp.tanh(logits / 2))
        return jnp.take_along_axis(log_probs, ids, -1).prod(-1).sum()

    assert_close(*(jax.vmap(jax.value_and_grad(f))(logits, ids) for f in (ours, plain)))


def test_keywords_and_a_broadcast_gradient(rng):
    x, t, var = rng.random((4, 3), "f"), rng.random((4, 3), "f"), 1 + rng.random((1, 3), "f")
    keywords = {"sample_weight": [1, 0, 2, 1], "reduce_axes": [1], "denominator": 2.0, "full": True}
    loss, incoming = cylos.gaussian_nll_loss, np.float32([1, 2, 3, 4])
    value, pullback = jax.vjp(lambda v: cylos.jax.gaussian_nll_loss(x, t, v, **keywords), var)
    wanted = loss.value_and_grad(x, t, var, wrt="var", grad_output=incoming, **keywords)
    assert_close((value, pullback(incoming)), wanted)


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_half_types_are_scaled_before_they_are_rounded(half):
    logits = jnp.array([[0, -18]], half)
    value, grad = jax.value_and_grad(lambda x: 2.0**15 * cylos.jax.cross_entropy(x, [0]))(logits)
    assert (value.dtype, grad.dtype) == (jnp.float32, half)
    assert float(grad[0, 1]) == pytest.approx(2**15 * np.exp(-18), rel=1e-2)


def test_a_zero_cotangent_cancels_nan_and_keeps_its_own_derivative():
    """Differentiating a pullback at 0 is the usual way to get a jvp from reverse mode."""
    loss, zero = partial(cylos.jax.mse_loss, target=jnp.zeros(2)), jnp.zeros(())
    _, pullback = jax.vjp(loss, jnp.array([jnp.inf, jnp.nan]))
    assert pullback(zero)[0].tolist() == [0, 0]
    _, pullback = jax.vjp(loss, jnp.array([1.0, 2.0]))
    assert jax.grad(lambda factor: pullback(factor)[0] @ jnp.array([3.0, 4.0]))(zero) == 11


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_gradients_by_one_argument_and_then_by_another(reduction, dtype):
    """Each step is a new function, and they all share JAX's one trace of the loss."""
    loss = jax.jit(lambda x, t: cylos.jax.mse_loss(x, t, reduction=reduction).sum())
    for wrt in (0,), (1,), (0,), (0, 1), (1,), (0,):
        grads = jax.jit(jax.grad(lambda x, t: loss(x, t), wrt))(
            jnp.full(1, 3.0), jnp.ones(1, dtype)
        )
        assert [grad.item() for grad in grads] == [(4, -4)[i] for i in wrt]


def test_integers():
    assert cylos.jax.mse_loss(jnp.arange(3), [0, 0, 0], reduction="none").tolist() == [0, 1, 4]


@pytest.mark.usefixtures("jax_float64")
def test_float64():
    value = cylos.jax.mse_loss(jnp.array([1 + 1e-12]), jnp.ones(1))
    assert (value.dtype, float(value)) == (jnp.float64, pytest.approx(1e-24, rel=1e-3, abs=0))


def test_ctc_is_optax_s(rng):
    logits, targets = rng.standard_normal((20, 3, 6), np.float32), rng.integers(1, 6, (3, 5))
    frames, labels = np.array([20, 14, 9]), np.array([5, 0, 3])

    def ours(x):
        return cylos.jax.ctc_loss(x, targets, frames, labels, from_logits=True, reduction="sum")

    def theirs(x):
        paddings = np.arange(20) >= frames[:, None], np.arange(5) >= labels[:, None]
        return optax.ctc_loss(x.swapaxes(0, 1), 1.0 * paddings[0], targets, 1.0 * paddings[1]).sum()

    for found, wanted in zip(*(jax.value_and_grad(f)(logits) for f in (ours, theirs)), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("own", [{"cross_entropy_weight": 0.5}, {"reduction": "none"}], ids=str)
def test_dice_has_the_shapes_that_its_options_give(rng, own):
    logits, ids = rng.standard_normal((2, 4, 9), np.float32), rng.integers(0, 4, (2, 1, 9))
    keywords = {"axis": 1, "per_sample": True, "include_background": False, **own}
    keywords["weight"] = rng.random(4, np.float32)
    value, back = jax.vjp(jax.jit(lambda x: cylos.jax.dice_loss(x, ids, **keywords)), logits)
    wanted = cylos.dice_loss.value_and_grad(logits, ids, grad_output=np.asarray(value), **keywords)
    for ours, theirs in zip([value, *back(value)], wanted, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-8)


def test_dice_is_the_core_s(rng):
    logits, ids = rng.standard_normal((6, 3, 8), np.float32), rng.integers(0, 3, (6, 8))
    value, grad = jax.jit(jax.value_and_grad(lambda x: cylos.jax.dice_loss(x, ids, axis=1)))(logits)
    wanted = cylos.dice_loss.value_and_grad(logits, ids, axis=1)
    assert value == pytest.approx(wanted[0], rel=1e-6)
    np.testing.assert_allclose(grad, wanted[1], atol=1e-8)


def test_a_custom_loss_with_a_traced_option():
    loss, x, t = cylos.jax.wrap(asymmetric), jnp.array([0.0, 2.0]), jnp.ones(2)
    step = jax.jit(jax.vmap(lambda under: jax.value_and_grad(loss)(x, t, under=under)))
    assert_close(step(jnp.array([5.0, 1.0])), ([3, 1] * np.ones(2), np.array([[-5, 1], [-1, 1]])))
    assert pickle.loads(pickle.dumps(loss))(x, t) == 2


def test_the_compiled_step_holds_no_other_array_of_the_logits_size():
    logits, labels = jnp.zeros((64, 1000)), jnp.zeros(64, int)
    compiled = jax.jit(jax.value_and_grad(cylos.jax.cross_entropy)).lower(logits, labels).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < logits.nbytes / 10
    assert "64,1000" not in "".join(
        line for line in compiled.as_text().splitlines() if "fusion(" in line or "copy(" in line
    )


def test_what_is_not_supported_raises(problem):
    x, y = problem[0][0, 0], problem[1][0, 0]
    loss = partial(cylos.jax.cross_entropy, target=y)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        jax.grad(lambda x: jax.grad(loss)(x).sum())(x)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(loss, (x,), (x,))
    with pytest.raises(NotImplementedError, match=r"stop_gradient\(sample_weight\)"):
        jax.grad(lambda w: loss(x, sample_weight=w))(jnp.ones(4))
    with pytest.raises(TypeError, match=r"axis is traced.*static"):
        jax.jit(loss)(x, axis=1)
    with pytest.raises(Exception, match=r"(?i)platform"):
        jax.jit(loss).trace(x).lower(lowering_platforms=("cuda",))
    with pytest.raises(TypeError, match=r"use jax\.vmap"):
        cylos.jax.wrap(cylos.vmap(cylos.mse_loss))


def test_errors_are_cylos_s(problem):
    x, y = problem[0][0, 0], problem[1][0, 0]
    with pytest.raises(ValueError, match=r"target has shape \(2,\)"):
        jax.eval_shape(cylos.jax.cross_entropy, x, y[:2])
    with pytest.raises(ValueError, match="label_smoothing is 2"):
        cylos.jax.cross_entropy(x, y, label_smoothing=2)
    with pytest.raises(Exception, match=r"target\[0\] is 9"):
        cylos.jax.cross_entropy(x, y.at[0].set(9)).block_until_ready()
    assert jnp.isnan(cylos.jax.cross_entropy(x, y.at[0].set(9), check=False))


def test_the_page_runs():
    assert run_page("jax.md")["grad"].shape == (8, 1000)
