"""cylos.jax on four devices, against plain JAX or the NumPy functions on one."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import cylos
import cylos.jax
from tests.peers.test_jax import assert_close, float32_sample
from tests.support.pickles import asymmetric

# JAX starts at its first array, and every pytest process imports this before it runs any test.
# The other tests go on using the first device alone.
jax.config.update("jax_num_cpu_devices", 4)

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((8, 6), np.float32), RNG.standard_normal((4, 6), np.float32)
Y, WEIGHTS = RNG.integers(0, 4, 8, np.int32), RNG.random(8, np.float32)

on_either_mesh = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
checked_or_not = pytest.mark.parametrize("check_vma", [True, False])
eager_or_jit = pytest.mark.parametrize("compiled", [lambda f: f, jax.jit], ids=["eager", "jit"])


def square_mesh(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind))


def placed(mesh, arrays, specs):
    return [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]


def summed_over_shards(function, mesh, specs, axes=("a", "b"), **keywords):
    def total(*arrays):
        return jax.lax.psum(function(*arrays), axes)

    return jax.shard_map(total, mesh=mesh, in_specs=specs, out_specs=P(), **keywords)


def plain_head(x, w, y):
    return optax.softmax_cross_entropy_with_integer_labels(x @ w.T, y)


def fused_head(x, w, y):
    return cylos.jax.linear_cross_entropy(x, w, y, reduction="sum")


def plain_total(x, w, y):
    return plain_head(x, w, y).sum()


def with_grads(function):
    return jax.value_and_grad(function, (0, 1))


ROWS = P(("a", "b"))


@on_either_mesh
@checked_or_not
@eager_or_jit
def test_shard_map_sums_a_shared_weight_s_gradient(kind, check_vma, compiled):
    mesh, specs = square_mesh(kind), (ROWS, P(), ROWS)
    step = with_grads(summed_over_shards(fused_head, mesh, specs, check_vma=check_vma))
    with jax.set_mesh(mesh):
        found = compiled(step)(*placed(mesh, (X, W, Y), specs))
    assert_close(found, with_grads(plain_total)(X, W, Y))


@checked_or_not
def test_a_gradient_inside_shard_map_is_plain_jax_s(check_vma):
    def step(loss):
        specs = {"in_specs": (ROWS, P(), ROWS), "out_specs": (ROWS, ROWS)}
        grads = jax.shard_map(
            jax.grad(loss, (0, 1)), mesh=square_mesh(), check_vma=check_vma, **specs
        )
        return jax.jit(grads)(X, W, Y)

    assert_close(step(fused_head), step(plain_total))


@checked_or_not
def test_arrays_that_vary_along_different_axes(check_vma):
    """Each of two heads meets each half of the batch."""
    heads, specs = np.concatenate([W, -2 * W]), (P("a"), P("b"), P("a"))
    found = summed_over_shards(fused_head, square_mesh(), specs, check_vma=check_vma)
    wanted = with_grads(lambda x, w, y: plain_total(x, w[:4], y) + plain_total(x, w[4:], y))
    assert_close(jax.jit(with_grads(found))(X, heads, Y), wanted(X, heads, Y))


def test_a_value_does_not_vary_along_an_axis_that_no_array_does():
    found = summed_over_shards(fused_head, square_mesh(), (P("a"), P(), P("a")), "a")
    assert_close(jax.jit(with_grads(found))(X, W, Y), with_grads(plain_total)(X, W, Y))


def test_shard_map_sees_that_the_value_varies():
    forgets_to_sum = jax.shard_map(
        cylos.jax.cross_entropy, mesh=square_mesh(), in_specs=ROWS, out_specs=P()
    )
    with pytest.raises(ValueError, match="out_specs"):
        jax.eval_shape(forgets_to_sum, X, Y)


@on_either_mesh
def test_shard_map_over_one_axis_of_two(kind):
    mesh = square_mesh(kind)
    found = summed_over_shards(fused_head, mesh, (P("a"), P(), P("a")), "a", axis_names={"a"})
    with jax.set_mesh(mesh):
        found = jax.jit(with_grads(found))(*placed(mesh, (X, W, Y), (P("a", "b"), P("b"), P("a"))))
    assert_close(found, with_grads(plain_total)(X, W, Y))


@checked_or_not
def test_shared_weights_denominators_and_options(check_vma):
    classes = np.arange(1, 7, dtype=np.float32)

    def loss(x, y, weight, sample_weight, denominator, smoothing, of=cylos.jax.cross_entropy):
        keywords = {"weight": weight, "sample_weight": sample_weight, "denominator": denominator}
        return of(x, y, label_smoothing=smoothing, z_loss=0.25, **keywords)

    specs = (ROWS, ROWS, P(), P(), P(), P())
    step = jax.value_and_grad(summed_over_shards(loss, square_mesh(), specs, check_vma=check_vma))
    wanted = loss(
        X, Y, classes, np.tile(WEIGHTS[:2], 4), 3, 0.1, cylos.cross_entropy.value_and_grad
    )
    assert_close(jax.jit(step)(X, Y, classes, WEIGHTS[:2], 3.0, 0.1), wanted)


@pytest.mark.parametrize("varying", ["sample_weight", "denominator", "under"])
def test_a_custom_loss_of_which_one_keyword_alone_varies(varying):
    def loss(x, t, number):
        return cylos.jax.wrap(asymmetric)(x, t, **{varying: number[0]}) * number[0]

    numbers, target = np.float32([1, 2, 3, 5]), X[::-1]
    found = summed_over_shards(loss, square_mesh(), (P(), P(), ROWS))
    parts = [
        (n * asymmetric(X, target, **keyword), n * asymmetric.grad(X, target, **keyword))
        for n in numbers
        for keyword in [{varying: n}]
    ]
    wanted = [sum(part) for part in zip(*parts, strict=True)]
    assert_close(jax.jit(jax.value_and_grad(found))(X, target, numbers), wanted)


@checked_or_not
@pytest.mark.parametrize("keywords", [{"reduction": "none"}, {"reduce_axes": 1}], ids=str)
def test_values_with_axes_and_a_shared_variance(check_vma, keywords):
    def total(loss):
        return with_grads(lambda x, var: jnp.sin(loss(x, X[::-1], var)).sum())

    loss, var = partial(cylos.jax.gaussian_nll_loss, **keywords), 1 + W[:1] ** 2
    specs = {"in_specs": (ROWS, ROWS, P()), "out_specs": ROWS}
    sharded = jax.shard_map(loss, mesh=square_mesh(), check_vma=check_vma, **specs)
    assert_close(jax.jit(total(sharded))(X, var), total(loss)(X, var))


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_half_types(half):
    """These numbers, and all their sums, are exact in both types."""
    x, shared = np.arange(8).astype(half), np.array([1, 3], half)
    loss = partial(cylos.jax.mse_loss, reduction="sum")
    step = with_grads(summed_over_shards(loss, square_mesh(), (ROWS, P())))
    value, (by_x, by_shared) = jax.jit(step)(x, shared)
    assert (value.dtype, by_x.dtype, by_shared.dtype) == (jnp.float32, half, half)
    assert (value, by_shared.tolist()) == (60, [-16, -8])
    assert by_x.tolist() == [-2, -4, 2, 0, 6, 4, 10, 8]


HEADS = {
    "in a loop": fused_head,
    "in one call": lambda x, w, y: cylos.jax.cross_entropy(x @ w.T, y),
}


@checked_or_not
@pytest.mark.parametrize("head", HEADS)
def test_vmap_inside_shard_map(check_vma, head):
    def loss(x, w, y):
        return jax.vmap(HEADS[head], (0, None, 0))(x, w, y).sum()

    found = summed_over_shards(loss, square_mesh(), (ROWS, P(), ROWS), check_vma=check_vma)
    assert_close(jax.jit(with_grads(found))(X, W, Y), with_grads(plain_total)(X, W, Y))


def test_scan_and_checkpoint_inside_shard_map():
    def loss(x, w, y):
        return jax.lax.map(lambda row: jax.checkpoint(fused_head)(row[0], w, row[1]), (x, y)).sum()

    found = summed_over_shards(loss, square_mesh(), (ROWS, P(), ROWS))
    assert_close(jax.jit(with_grads(found))(X, W, Y), with_grads(plain_total)(X, W, Y))


def test_pmap():
    step = jax.pmap(jax.grad(fused_head, 1), in_axes=(0, None, 0))
    found = np.sum(np.asarray(step(X.reshape(4, 2, 6), W, Y.reshape(4, 2))), axis=0)
    assert_close(found, jax.grad(plain_total, 1)(X, W, Y))


LAYOUTS = {
    "rows": (ROWS, P(), ROWS),
    "classes": (P(), ROWS, P()),
    "rows, classes and features": (P("a", "b"), P("a", "b"), P("b")),
}


@on_either_mesh
@eager_or_jit
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_head_of_sharded_arrays(kind, compiled, layout):
    mesh = square_mesh(kind)
    with jax.set_mesh(mesh):
        x, w, y = placed(mesh, (X, W, Y), LAYOUTS[layout])
        value, grads = compiled(with_grads(fused_head))(x, w, y)
    assert_close((value, grads), with_grads(plain_total)(X, W, Y))
    assert [*map(jax.typeof, grads)] == [jax.typeof(x), jax.typeof(w)]


@on_either_mesh
@eager_or_jit
def test_logits_sharded_by_row_and_class_beside_plain_labels(kind, compiled):
    def total(x, weights):
        losses = cylos.jax.cross_entropy(x, Y, reduction="none", label_smoothing=0.1)
        return jnp.where(weights > 0.5, losses * weights, losses).sum()

    mesh = square_mesh(kind)
    with jax.set_mesh(mesh):
        arrays = placed(mesh, (X, WEIGHTS), (P("a", "b"), P("a")))
        found = compiled(jax.value_and_grad(total))(*arrays)
    assert_close(found, jax.value_and_grad(total)(X, WEIGHTS))


@on_either_mesh
@eager_or_jit
@pytest.mark.parametrize("head", HEADS)
def test_vmap_over_a_sharded_axis(kind, compiled, head):
    def each(loss):
        return jax.vmap(with_grads(loss), (0, None, 0))

    mesh = square_mesh(kind)
    with jax.set_mesh(mesh):
        found = compiled(each(HEADS[head]))(*placed(mesh, (X, W, Y), (ROWS, P(), ROWS)))
    assert_close(found, each(plain_total)(X, W, Y))


@on_either_mesh
@pytest.mark.parametrize("head", HEADS)
def test_the_gradient_of_a_vmap_over_a_sharded_axis(kind, head):
    step = with_grads(lambda *arrays: jax.vmap(HEADS[head], (0, None, 0))(*arrays).sum())
    mesh = square_mesh(kind)
    with jax.set_mesh(mesh):
        found = jax.jit(step)(*placed(mesh, (X, W, Y), (ROWS, P(), ROWS)))
    assert_close(found, with_grads(plain_total)(X, W, Y))


def test_explicit_axes_of_a_mesh_that_is_not_set():
    x, y = placed(square_mesh(AxisType.Explicit), (X, Y), (P("a", "b"), P("a")))
    found = cylos.jax.cross_entropy(x, y), jax.jit(jax.grad(cylos.jax.cross_entropy))(x, y)
    assert_close(found, cylos.cross_entropy.value_and_grad(X, Y))


@pytest.mark.parametrize("head", HEADS)
def test_vmap_over_sharded_labels_beside_plain_arrays(head):
    def total(x, w, labels):
        return jax.vmap(HEADS[head], (None, None, 0))(x, w, labels).sum()

    mesh, labels = square_mesh(AxisType.Explicit), (Y + np.arange(4)[:, None]) % 4
    with jax.set_mesh(mesh):
        found = jax.jit(with_grads(total))(X, W, *placed(mesh, [labels], [ROWS]))
    assert_close(found, with_grads(total)(X, W, labels))


def test_a_weight_that_is_marked_as_reduced():
    mesh = square_mesh(AxisType.Explicit)

    def loss(x, w, y):
        return fused_head(x, jax.sharding.reshard(w, P(reduced={"a", "b"})), y)

    with jax.set_mesh(mesh):
        found = jax.jit(with_grads(loss))(*placed(mesh, (X, W, Y), (ROWS, P(), ROWS)))
    assert_close(found, with_grads(plain_total)(X, W, Y))


@pytest.mark.parametrize(
    ("name", "keywords", "spec"),
    [
        ("mse_loss", {"reduction": "none"}, P("a", None, "b")),
        ("mse_loss", {"reduce_axes": 0}, P(None, "b")),
        ("cross_entropy", {"reduction": "none", "axis": 1}, P("a", "b")),
        ("cross_entropy", {"reduce_axes": 1, "axis": 0}, P(None)),
        ("dice_loss", {"reduction": "none", "axis": -1}, P("b")),
    ],
    ids=str,
)
def test_a_value_is_sharded_as_the_axes_that_it_keeps(name, keywords, spec, rng):
    mesh, cubes = square_mesh(AxisType.Explicit), rng.random((2, 4, 4, 4), np.float32)
    with jax.set_mesh(mesh):
        found = getattr(cylos.jax, name)(*placed(mesh, cubes, (P("a", None, "b"), P())), **keywords)
    assert jax.typeof(found).sharding.spec == spec
    assert_close(found, getattr(cylos, name)(*cubes, **keywords))


def assert_right_on_every_mesh(function, given, wrt, specs):
    """The function sums over the samples, whose axis `specs` shards."""
    wanted = jax.jit(jax.value_and_grad(function, wrt))(*given)
    auto, explicit = square_mesh(), square_mesh(AxisType.Explicit)
    by_hand = summed_over_shards(function, auto, specs)
    for mesh, total in (auto, by_hand), (auto, function), (explicit, function):
        with jax.set_mesh(mesh):
            found = jax.jit(jax.value_and_grad(total, wrt))(*placed(mesh, given, specs))
        assert_close(found, wanted)


def test_every_loss_of_sharded_samples(entry, rng):
    given, wrt = float32_sample(entry, rng, (8, 5))
    function = partial(getattr(cylos.jax, entry.name), reduction="sum")
    assert_right_on_every_mesh(function, given, wrt, (ROWS,) * len(given))


def test_every_loss_of_a_first_array_that_the_shards_share(entry, rng):
    (first, *others), wrt = float32_sample(entry, rng, (8, 5))
    function = partial(getattr(cylos.jax, entry.name), reduction="sum")
    found = summed_over_shards(function, square_mesh(), (P(), *[ROWS] * len(others)))

    def repeated(first, *others):
        return function(jnp.concatenate([first] * 4), *others)

    steps = (jax.jit(jax.value_and_grad(f, wrt)) for f in (found, repeated))
    assert_close(*(step(first[:2], *others) for step in steps))


def test_distillation_from_shared_heads():
    def loss(x, w, bias, teacher_input, teacher_weight):
        keywords = {"linear_bias": bias, "temperature": 2.0, "reduction": "sum"}
        return cylos.jax.linear_distillation_loss(x, w, teacher_input, teacher_weight, **keywords)

    given = X, W, WEIGHTS[:4], X[::-1, :3], W[:, :3]
    assert_right_on_every_mesh(loss, given, (0, 1, 2, 3, 4), (ROWS, P(), P(), ROWS, P()))


def test_ctc_of_sharded_sequences(rng):
    given = rng.standard_normal((6, 8, 5), np.float32), rng.integers(1, 5, (8, 3)), Y + 3, Y // 2
    loss = partial(cylos.jax.ctc_loss, from_logits=True, reduction="sum")
    assert_right_on_every_mesh(loss, given, 0, (P(None, ("a", "b")), ROWS, ROWS, ROWS))


@on_either_mesh
def test_dice_sums_over_all_shards(kind):
    mesh = square_mesh(kind)
    with jax.set_mesh(mesh):
        found = jax.jit(jax.value_and_grad(cylos.jax.dice_loss))(*placed(mesh, (X, Y), [ROWS] * 2))
    assert_close(found, cylos.dice_loss.value_and_grad(X, Y))


def test_a_custom_loss_with_a_shared_broadcast_array():
    laplace = cylos.custom_loss(lambda x, t, scale: abs(x - t) / scale + np.log(scale))
    loss, given = partial(cylos.jax.wrap(laplace), reduction="sum"), (X, X[::-1], 1 + W[0] ** 2)
    assert_right_on_every_mesh(loss, given, (0, 1, 2), (ROWS, ROWS, P()))


@on_either_mesh
def test_vmap_over_sharded_options(kind):
    mesh, smooth = square_mesh(kind), jax.value_and_grad(cylos.jax.cross_entropy)
    with jax.set_mesh(mesh):
        step = jax.jit(jax.vmap(lambda s: smooth(X, Y, label_smoothing=s)))
        found = step(*placed(mesh, [WEIGHTS], [ROWS]))
    wanted = [cylos.cross_entropy.value_and_grad(X, Y, label_smoothing=s) for s in WEIGHTS]
    assert_close(found, [*map(np.stack, zip(*wanted, strict=True))])


@pytest.mark.parametrize("how", ["checked", "unchecked", "auto", "explicit"])
def test_what_raises_on_one_device_raises_on_many(how):
    def loss(x, y, z_loss, weight):
        return cylos.jax.cross_entropy(x, y, z_loss=z_loss, weight=weight, reduction="sum")

    mesh = square_mesh(AxisType.Explicit if how == "explicit" else AxisType.Auto)
    specs = ROWS, ROWS, P(), P()
    if how in ("checked", "unchecked"):
        loss = summed_over_shards(loss, mesh, specs, check_vma=how == "checked")
    with jax.set_mesh(mesh):
        x, *others = placed(mesh, (X, Y, np.float32(0.5), WEIGHTS[:6]), specs)
        with pytest.raises(TypeError, match="z_loss is differentiated"):
            jax.jit(jax.grad(loss, 2))(x, *others)
        with pytest.raises(NotImplementedError, match="no gradient by weight"):
            jax.jit(jax.grad(loss, 3))(x, *others)
        with pytest.raises(NotImplementedError, match="no second derivatives"):
            jax.jit(jax.grad(lambda x: jax.grad(loss)(x, *others).sum()))(x)
        with pytest.raises(TypeError, match="forward-mode"):
            jax.jit(lambda x, *others: jax.jvp(lambda x: loss(x, *others), [x], [x]))(x, *others)


def test_a_bad_label_in_one_shard_is_logged_or_gives_nan(caplog):
    labels, specs = np.int32([*Y[:-1], 99]), (ROWS, ROWS)
    unchecked = summed_over_shards(
        partial(cylos.jax.cross_entropy, check=False), square_mesh(), specs
    )
    assert jnp.isnan(jax.jit(unchecked)(X, labels))
    # With a second device, the sum would wait for the shard that raised.
    alone = jax.make_mesh((1, 1), ("a", "b"), (AxisType.Auto,) * 2)
    with pytest.raises(Exception, match=r"target\[7\] is 99"):
        jax.jit(summed_over_shards(cylos.jax.cross_entropy, alone, specs))(X, labels).item()
    assert "cross_entropy failed on a shard: target[7] is 99" in caplog.text
