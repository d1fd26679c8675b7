"""Lazy results equal the reference, however the arguments are chunked."""

import inspect

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cylos
from tests.reference.expected import at, check_all_methods, each, expected
from tests.support import arrays
from tests.support.batches import batches
from tests.support.calls import calls
from tests.support.effort import fewer_examples


def leaves(results):
    return [leaf for part in each(results) for leaf in each(part)]


class Computed:
    """A loss that is called on the given Dask arrays instead, and computes what it returns."""

    def __init__(self, loss, lazy):
        self.__wrapped__, self.__name__, self.lazy = loss, loss.__name__, lazy
        self.__signature__ = inspect.signature(loss)

    def __call__(self, *positional, method="__call__", **keywords):
        given = (
            dict(zip(inspect.signature(self.__wrapped__).parameters, positional, strict=False))
            | keywords
        )
        given |= {name: array for name, array in self.lazy.items() if name in given}
        results = getattr(self.__wrapped__, method)(**given)
        [computed] = dask.compute(results, scheduler="sync")
        for promised, found in zip(leaves(results), leaves(computed), strict=True):
            assert isinstance(promised, da.Array) == any(n in given for n in self.lazy)
            assert (promised.shape, promised.dtype) == (found.shape, found.dtype)
        return computed

    def __getattr__(self, method):
        getattr(self.__wrapped__, method)
        return lambda *args, **keywords: self(*args, method=method, **keywords)


@st.composite
def some_chunked(draw, arguments):
    """Return Dask arrays for some of the arguments, each with uneven or empty chunks of its own."""

    def lengths(length):
        cuts = sorted(draw(st.lists(st.integers(0, length), max_size=2)))
        return tuple(np.diff([0, *cuts, length]).tolist())

    def chunks(shape):  # the number of blocks is exponential in the axes that are cut
        return (*zip(shape[:-6]), *map(lengths, shape[-6:]))

    names = [name for name, value in arguments.items() if isinstance(value, np.ndarray)]
    in_memory = draw(st.sets(st.sampled_from(names), max_size=len(names) - 1))
    return {
        name: da.from_array(arguments[name], chunks(arguments[name].shape))
        for name in names
        if name not in in_memory
    }


@fewer_examples(0.12)
@given(data=st.data())
def test_every_method_with_any_mix_of_chunks(entry, data):
    positional, keywords = data.draw(calls(entry, most_elements=400))
    lazy = data.draw(some_chunked(entry.named(positional) | keywords))
    check_all_methods(Computed(entry.loss, lazy), *positional, **keywords)


@fewer_examples(0.08)
@given(data=st.data())
def test_vmap_over_any_arguments_and_axes(entry, data):
    positional, keywords = data.draw(calls(entry, [arrays.contiguous], most_elements=100))
    batch = data.draw(batches(entry.named(positional) | keywords, least_size=1))
    loss, whole = batch.mapped(entry.loss, cylos.vmap), batch.arguments

    value, grad = Computed(loss, data.draw(some_chunked(whole))).value_and_grad(**whole)
    shapes = [batch.shape + entry.named(positional)[name].shape for name in entry.predictions]
    assert [one.shape for one in each(grad)] == shapes
    for index, example in batch.examples():
        want = expected(entry.name, **example)
        want.value.check(value[index], "value")
        want.grad.check(at(grad, index), "grad")


@pytest.mark.parametrize("ignored", [np.s_[3:7], np.s_[:]], ids=["a chunk", "all"])
def test_empty_and_ignored_chunks_and_split_classes(rng, ignored):
    logits, labels, weight = rng.standard_normal((12, 5)), rng.integers(0, 5, 12), rng.random(5)
    labels[ignored] = -100
    lazy = {
        "input": da.from_array(logits, ((3, 0, 4, 5), (2, 0, 3))),
        "target": da.from_array(labels, ((1, 2, 4, 0, 5),)),
        "weight": da.from_array(weight, 4),
    }
    check_all_methods(Computed(cylos.cross_entropy, lazy), logits, labels, weight=weight)


def test_each_example_has_its_own_denominator():
    labels = da.from_array(np.array([[0, 1], [0, -100], [-100, -100]]), 1)
    loss = cylos.vmap(cylos.cross_entropy, {"target": 0, "denominator": -1})
    assert loss.denominator(np.zeros((2, 2)), labels).compute().tolist() == [2, 1, 0]
    np.testing.assert_equal(loss(np.zeros((2, 2)), labels).compute(), [np.log(2)] * 2 + [np.nan])


@pytest.mark.parametrize("weight_shape", [None, (6,), (1, 4), (6, 4)], ids=str)
def test_batchmean_counts_only_the_first_axis(rng, weight_shape):
    input, target = rng.standard_normal((6, 4)), rng.random((6, 4))
    keywords, lazy = {}, {"input": da.from_array(input, (4, 3))}
    rows = 6
    if weight_shape:
        weight = keywords["sample_weight"] = rng.integers(1, 5, weight_shape)
        lazy["sample_weight"], rows = da.from_array(weight, 3), 6 * weight.sum() / weight.size
    want, loss = expected("kl_div", input, target, denominator=rows, **keywords), cylos.kl_div
    keywords["reduction"] = "batchmean"
    value, grad = Computed(loss, lazy).value_and_grad(input, target, **keywords)
    want.value.check(value)
    want.grad.check(grad)
    assert Computed(loss, lazy).denominator(input, target, **keywords) == rows


@pytest.mark.parametrize("shape", [(), (5,), (1, 4, 5), (3, 4), (3, 1, 5), (3, 4, 5)], ids=str)
def test_a_chunk_of_var_lines_up_as_the_whole_does(rng, shape):
    input, target = rng.standard_normal((2, 3, 4, 5))
    var = np.asarray(rng.uniform(0.5, 2, shape))
    lazy = {"input": da.from_array(input, 2), "var": da.from_array(var, 2)}
    loss = Computed(cylos.gaussian_nll_loss, lazy)
    check_all_methods(loss, input, target, var, wrt=("var", "target", "input"))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("reduce_axes", [0, -1, (0, 1), ()], ids=str)
def test_each_result_of_reduce_axes_has_its_own_denominator(rng, reduce_axes, reduction):
    logits, labels = rng.standard_normal((5, 6, 3)), rng.integers(0, 3, (5, 6))
    labels[1], labels[:, 2] = -100, -100
    keywords = {"axis": -1, "reduce_axes": reduce_axes, "reduction": reduction}
    lazy = {"input": da.from_array(logits, 2), "target": da.from_array(labels, 4)}
    for names in ["input"], ["target"], ["input", "target"]:
        loss = Computed(cylos.cross_entropy, {name: lazy[name] for name in names})
        check_all_methods(loss, logits, labels, weight=rng.random(3), **keywords)


def test_signed_weights_work_with_a_given_denominator():
    keywords = {"weight": da.from_array(np.array([1.0, -3.0]), 1), "denominator": 2}
    assert cylos.mse_loss(da.ones(2, chunks=1), [0, 3], **keywords).compute() == -5.5


def test_infinities_of_both_signs_add_up_without_a_warning():
    input = da.from_array(np.array([[np.inf], [-np.inf]]), 1)
    assert np.isnan(cylos.nll_loss(input, [0, 0]).compute())


def test_results_keep_the_chunks_of_input_with_rows_joined():
    logits, labels = da.zeros((9, 6), chunks=((2, 7), 4)), da.zeros(9, chunks=3, dtype=int)
    losses, grad = cylos.cross_entropy.value_and_grad(logits, labels, reduction="none")
    assert (losses.chunks, grad.chunks) == (((2, 7),), ((2, 7), (6,)))
    assert cylos.mse_loss.grad(logits, logits.rechunk(1)).chunks == logits.chunks


def test_joining_rows_does_not_make_larger_chunks(rng):
    logits, labels = rng.standard_normal((40, 8)), rng.integers(0, 8, 40)
    columns = da.from_array(logits, (40, 2))
    with dask.config.set({"array.chunk-size": "64B"}):
        grad = cylos.cross_entropy.grad(columns, labels)
    assert grad.chunks == ((10,) * 4, (8,))
    expected("cross_entropy", logits, labels).grad.check(grad.compute())


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("own", [{"cross_entropy_weight": 0.5}, {"reduction": "none"}], ids=str)
def test_dice_with_every_option(rng, activation, per_sample, own):
    logits, weight = rng.standard_normal((4, 3, 10)), rng.random(3)
    target = logits < 0.3 if activation == "sigmoid" else rng.integers(0, 3, (4, 1, 10))
    keywords = {"axis": 1, "activation": activation, "per_sample": per_sample, "alpha": 0.2}
    keywords |= {"include_background": False, **own}
    wanted = cylos.dice_loss.value_and_grad(logits, target, weight=weight, **keywords)
    lazy = da.from_array(logits, (3, 2, 4)), da.from_array(target, 2)
    for held in weight, da.from_array(weight, 2):
        found = da.compute(*cylos.dice_loss.value_and_grad(*lazy, weight=held, **keywords))
        for ours, theirs in zip(found, wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-11, strict=True)


def test_dice_sums_over_all_chunks(rng):
    logits, ids = rng.standard_normal((6, 3, 8), np.float32), rng.integers(0, 3, (6, 8))
    lazy = cylos.dice_loss.value_and_grad(da.from_array(logits, (2, 2, 4)), ids, axis=1)
    (value, grad), wanted = da.compute(*lazy), cylos.dice_loss.value_and_grad(logits, ids, axis=1)
    assert value == pytest.approx(wanted[0], rel=1e-6)
    np.testing.assert_allclose(grad, wanted[1], atol=1e-8)
    per_image = cylos.vmap(cylos.dice_loss)(da.from_array(logits, 2), ids, axis=0, reduction="none")
    wanted = cylos.vmap(cylos.dice_loss)(logits, ids, axis=0, reduction="none")
    np.testing.assert_allclose(per_image.compute(), wanted, rtol=1e-6)


@pytest.mark.parametrize("chunks", [(0, 1), (1, 0), (0, 1, 0)])
def test_empty_chunks_beside_one_element_add_nothing_to_a_gradient(chunks):
    input, target, var = np.array([[3.0], [1.0], [2.0]])
    grad = cylos.gaussian_nll_loss.grad(da.from_array(input, (chunks,)), target, var, wrt="var")
    assert grad.compute().tolist() == [-0.25]
