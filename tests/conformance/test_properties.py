"""What holds for every loss in the table."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import arrays
from tests.support.calls import calls
from tests.support.reference import check_all_methods, expected, float_dtype


@given(data=st.data())
def test_any_call_matches_the_reference(loss, entry, data):
    input, target, keywords = data.draw(calls(entry))
    before = arrays.bits(input, target)
    check_all_methods(loss, input, target, **keywords)
    assert arrays.bits(input, target) == before


@given(data=st.data())
def test_out_receives_the_gradient_in_any_layout_or_in_place(loss, entry, data):
    writable = [layout for layout in arrays.LAYOUTS if layout is not arrays.read_only]
    input, target, keywords = data.draw(calls(entry, writable))
    want = expected(entry.name, input, target, **keywords)
    separate = data.draw(st.sampled_from(writable))(np.zeros(input.shape, float_dtype(input)))
    for out in [separate] if input.dtype.kind == "i" else [separate, input]:
        value, grad = loss.value_and_grad(input, target, out=out, **keywords)
        assert grad is out
        want.value.check(value)
        want.grad.check(grad)


def test_gradient_is_the_derivative_of_the_value(loss, entry, rng):
    input, target = entry.sample(rng, (5, 4))
    variants = [{}, {"sample_weight": rng.random(5)}]
    variants += [{name: value} for name, values in entry.options.items() for value in values]
    variants += [{name: rng.random(4) + 0.5} for name in entry.arrays]
    for keywords in variants:
        direction, step = rng.standard_normal(input.shape), 1e-6
        ahead, behind = (
            loss(input + sign * step * direction, target, reduction="sum", **keywords)
            for sign in (1, -1)
        )
        slope = (loss.grad(input, target, reduction="sum", **keywords) * direction).sum()
        assert slope == pytest.approx((ahead - behind) / (2 * step), rel=1e-6)


def test_integer_sample_weights_repeat_samples(loss, entry, rng):
    input, target = entry.sample(rng, (6, 5))
    counts = np.array([2, 0, 1, 3, 1, 4])
    keywords = {name: rng.random(5) for name in entry.arrays} | {"reduction": "mean"}
    repeated = loss(input.repeat(counts, axis=0), target.repeat(counts, axis=0), **keywords)
    assert loss(input, target, sample_weight=counts, **keywords) == pytest.approx(repeated, 1e-14)


def test_shards_that_share_a_denominator_add_up_to_the_whole(loss, entry, rng):
    input, target = entry.sample(rng, (9, 5))
    weights = rng.random(9)
    keywords = {name: rng.random(5) for name in entry.arrays} | {"reduction": "mean"}
    total = loss.denominator(input * np.nan, target, sample_weight=weights, **keywords)
    shards = [
        loss.value_and_grad(
            input[s], target[s], sample_weight=weights[s], denominator=total, **keywords
        )
        for s in (slice(0, 2), slice(2, 9))
    ]
    value, grad = loss.value_and_grad(input, target, sample_weight=weights, **keywords)
    assert sum(part for part, _ in shards) == pytest.approx(value, 1e-14)
    np.testing.assert_allclose(np.concatenate([part for _, part in shards]), grad, 1e-14)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_gradient_has_the_inputs_memory_order(loss, entry, rng, order):
    order = [axis for axis in order if axis < entry.max_ndim]
    input, target = entry.sample(rng, (3, 4, 5)[: len(order)])
    input = input.transpose(order).copy().transpose(np.argsort(order))
    keywords = {"axis": -1} if entry.has_axis else {}
    assert loss.grad(input, target, **keywords).strides == input.strides


def test_out_receives_unreduced_losses(loss, entry, rng):
    input, target = entry.sample(rng, (70, 4))
    input = input.astype(np.float16)
    want = expected(entry.name, input, target, reduction="none").value
    out = arrays.step2(np.zeros(want.exact.shape, np.float32))
    assert loss(input, target, reduction="none", out=out) is out
    want.check(out)


@pytest.mark.parametrize("half", arrays.FLOATS[2:], ids=str)
def test_half_gradients_are_the_float32_ones_rounded_once(loss, entry, rng, half):
    input, target = entry.sample(rng, (70, 9))
    input, wide = input.astype(half), np.zeros(input.shape, np.float32)
    loss.grad(input, target, reduction="mean", out=wide)
    expected(entry.name, input, target).grad.check(wide)
    np.testing.assert_array_equal(loss.grad(input, target, reduction="mean"), wide.astype(half))


def test_broadcast_input_gets_a_whole_gradient(loss, entry, rng):
    input, target = entry.sample(rng, (70, 6))
    check_all_methods(loss, np.broadcast_to(input[0], input.shape), target, reduction="sum")
