"""The real-number options of cylos.jax, and what its compiled calls keep alive."""

import gc
import weakref
from functools import partial

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import cylos
import cylos.jax
from tests.peers.test_jax import assert_close, float32_sample
from tests.support.pickles import asymmetric

X, T = np.float32([[0, 2, 1], [3, 1, -1]]), np.float32([[1, 1, 1], [0, 2, 0]])


@pytest.fixture
def compilations():
    """Return a function that counts XLA's compilations since it was last called."""
    events = []

    def record(event, *_, **__):
        events.append(event)

    def count():
        found = sum(event.endswith("backend_compile_duration") for event in events)
        events.clear()
        return found

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(record)
    yield count
    jax.monitoring.clear_event_listeners()


def real_options(loss):
    """Those whose check takes a fraction."""
    for name, check in loss._declaration.options.items():
        try:
            check(name, 0.5)
        except (TypeError, ValueError):
            continue
        yield name


@pytest.mark.parametrize(
    ("loss", "name"),
    [(cylos.distillation_loss, "temperature"), (cylos.huber_loss, "delta"), (asymmetric, "under")],
)
def test_another_value_of_an_option_compiles_nothing(loss, name, compilations):
    def check(number):
        function = partial(cylos.jax.wrap(loss), **{name: number})
        value, grad = loss.value_and_grad(X, T, **{name: float(number)})
        assert_close(function(X, T), value)
        assert_close(jax.value_and_grad(function)(X, T), (value, grad))
        assert_close(jax.vmap(function)(X, T), cylos.vmap(loss)(X, T, **{name: float(number)}))

    numbers = [0.7, 2, np.float32(1.5), np.array(0.3), jnp.asarray(2.5)]
    check(0.5)
    assert compilations() > 0
    for number in numbers:
        check(number)
    assert compilations() == 0


@pytest.mark.parametrize("compiled", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_an_option_keeps_its_float64_value(compiled):
    """float32 would make these 2, which refuses a target of 0, and 0, which is no delta."""
    x, t = jnp.zeros(2), jnp.array([0.0, 1.0])
    for name, keywords in ("tweedie_loss", {"power": 2 - 1e-9}), ("huber_loss", {"delta": 1e-50}):
        found = compiled(partial(getattr(cylos.jax, name), **keywords))(x, t)
        assert_close(found, getattr(cylos, name)(np.asarray(x), np.asarray(t), **keywords))


def test_a_batch_of_options_beside_a_shared_one():
    def step(z_loss, x):
        loss = partial(cylos.jax.cross_entropy, z_loss=z_loss, label_smoothing=0.1)
        return jax.value_and_grad(loss)(x, T[0] / 3)

    z_losses = np.float32([0, 0.5, 2])
    values, grads = jax.vmap(jax.vmap(step, (None, 0)), (0, None))(z_losses, X)
    for i, j in np.ndindex(3, 2):
        keywords = {"z_loss": z_losses[i], "label_smoothing": 0.1}
        wanted = cylos.cross_entropy.value_and_grad(X[j], T[0] / 3, **keywords)
        assert_close((values[i, j], grads[i, j]), wanted)
    assert jax.vmap(step, (0, None))(z_losses[:0], X[0])[1].shape == (0, 3)


def test_every_real_option_is_an_operand_and_refuses_differentiation(entry, rng):
    given, _ = float32_sample(entry, rng, (6, 5))
    function = getattr(cylos.jax, entry.name)
    assert function._numbers == set(real_options(entry.loss))
    for name in function._numbers:
        with pytest.raises(TypeError, match=f"{name} is differentiated.*scale the input"):
            jax.grad(lambda n, name=name: function(*given, reduction="sum", **{name: n}))(1.0)


def distilled(x, temperature):
    return cylos.jax.distillation_loss(x, T, temperature=temperature)


def in_a_loop(x, temperature):
    return jax.lax.scan(lambda t, _: (t / 2, distilled(x, t)), temperature, length=2)[1][0]


ROUTES = {
    "eager": distilled,
    "jit": jax.jit(distilled),
    "checkpoint": jax.checkpoint(distilled),
    "vmap": lambda x, t: jax.vmap(distilled, (None, 0))(x, t[None])[0],
    "scan": in_a_loop,
    "cond": lambda x, t: jax.lax.cond(t > 0, distilled, lambda x, t: t, x, t),
}


@pytest.mark.parametrize("route", ROUTES)
def test_an_option_raises_only_if_it_is_differentiated(route):
    loss, two = ROUTES[route], jnp.float32(2)
    for wrt in 1, (0, 1), 1:  # JAX's caches must not change the error the second time
        with pytest.raises(TypeError, match=r"temperature is differentiated.*array argument"):
            jax.grad(loss, wrt)(X, two)
    wanted = cylos.distillation_loss.grad(X, T, temperature=2)
    assert_close(jax.jit(jax.grad(loss))(X, two), wanted)
    assert_close(
        jax.grad(lambda x, t: loss(x, jax.lax.stop_gradient(t)), (0, 1))(X, two)[0], wanted
    )


def test_a_custom_option_raises_and_an_array_in_its_place_learns():
    with pytest.raises(TypeError, match="under is differentiated"):
        jax.grad(lambda under: cylos.jax.wrap(asymmetric)(X, T, under=under))(2.0)
    scaled = cylos.jax.wrap(cylos.custom_loss(lambda x, t, k: k * (x - t) ** 2))
    assert_close(jax.grad(scaled, 2)(X, T, 2.0), np.mean((X - T) ** 2))


class Model:
    def __init__(self):
        self.loss = cylos.custom_loss(self.formula)
        self.function = cylos.jax.wrap(self.loss)

    def formula(self, x, t, *, k=1.0):
        return k * (x - t) ** 2


USES = {
    "eager": lambda f: f,
    "grad": jax.grad,
    "jit": lambda f: jax.jit(jax.grad(f)),
    "vmap": lambda f: jax.vmap(jax.grad(f)),
}


@pytest.mark.parametrize("use", USES)
def test_a_custom_loss_goes_with_its_model_and_takes_its_compiled_calls_along(use):
    def executables_after_a_model():
        model = Model()
        USES[use](model.function)(X, T).block_until_ready()
        references = weakref.ref(model), weakref.ref(model.loss)
        del model
        while gc.collect():
            pass
        assert [reference() for reference in references] == [None, None]
        return len(jax.extend.backend.get_backend().live_executables())

    first = executables_after_a_model()  # JAX keeps what it compiles for its own operations
    assert executables_after_a_model() <= first


def test_a_compiled_call_outlives_its_loss():
    model = Model()
    compiled = jax.jit(model.function).lower(X, T).compile()
    _, pullback = jax.vjp(partial(model.function, T, reduction="none"), X)
    del model
    gc.collect()
    assert_close((compiled(X, T), pullback(X)[0]), (np.mean((X - T) ** 2), 2 * (X - T) * X))
