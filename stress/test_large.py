"""More than 2**31 elements, in real memory. Each test takes 4.3 GB."""

import numpy as np
import pytest

import cylos

SIZE = 2**31 + 65
HALF = {"rel": 2**-10}


@pytest.fixture(scope="module")
def memory():
    return np.empty(2**31 + 2**11, np.float16)


def filled(memory, shape, value, last, order="C"):
    flat = memory[: np.prod(shape)]
    flat.fill(value)
    flat[-1] = last
    return flat.reshape(shape, order=order)


def zeros_ending_in(last, length, dtype):
    """Pages that are only read take no memory."""
    array = np.zeros(length, dtype)
    array[-1] = last
    return array


def all_equal(array, value):
    patterns = array.view(np.uint16)  # which NumPy compares far faster than halves
    return patterns.min() == patterns.max() and float(array[0]) == pytest.approx(value, **HALF)


def test_elementwise(memory):
    input, target = filled(memory, [SIZE], 0.5, 2), zeros_ending_in(1, SIZE, np.uint8)
    loss = cylos.binary_cross_entropy
    with pytest.raises(ValueError, match=rf"input\[{SIZE - 1}\] is 2.0"):
        loss.grad(input, target, out=input)
    input[-1] = 0.25
    value, grad = loss.value_and_grad(input, target, reduction="sum", out=input)
    assert value == pytest.approx((SIZE + 1) * np.log(2), rel=1e-6)
    assert all_equal(grad[:-1], 2)
    assert grad[-1] == -4

    cylos.addcmul(grad, grad, target, value=2, out=grad)
    assert grad[-2:].tolist() == [2, -12]
    print(f"{SIZE} elements: the last is right")


@pytest.mark.parametrize(("classes", "order"), [(1024, "C"), (16, "C"), (16, "F")])
def test_many_rows(memory, classes, order):
    rows = 2**31 // classes + 1
    logits, labels = filled(memory, (rows, classes), 0, 1, order), zeros_ending_in(-5, rows, "i2")
    with pytest.raises(ValueError, match=rf"target\[{rows - 1}\] is -5"):
        cylos.cross_entropy.grad(logits, labels, out=logits)
    labels[-1], total = classes - 1, classes - 1 + np.e
    value, grad = cylos.cross_entropy.value_and_grad(logits, labels, reduction="sum", out=logits)
    assert value == pytest.approx((rows - 1) * np.log(classes) + np.log(total) - 1, rel=1e-6)
    assert all_equal(grad[:-1, -1], 1 / classes)
    assert all_equal(grad[-1, :-1], 1 / total)
    assert float(grad[-1, -1]) == pytest.approx(np.e / total - 1, **HALF)
    print(f"{rows} rows of {classes} classes in {order} order: the last is right")


def test_one_row_with_its_label_last(memory):
    logits, total = filled(memory, (1, SIZE), 0, 23), SIZE - 1 + np.exp(23)
    with pytest.raises(ValueError, match=rf"target\[0\] is {SIZE}, .* in \[0, {SIZE}\)"):
        cylos.cross_entropy(logits, [SIZE])
    with pytest.raises(ValueError, match=rf"target\[0, {SIZE - 1}\] is 2.0"):
        cylos.cross_entropy(logits, zeros_ending_in(2, SIZE, np.float16)[None])
    assert cylos.nll_loss(logits, [SIZE - 1]) == -23
    assert cylos.logsumexp(logits)[0] == pytest.approx(np.log(total), rel=1e-6)
    margin = cylos.multi_margin_loss(logits, [SIZE - 1], margin=24)
    assert margin == pytest.approx(1, rel=1e-6)

    scale = 2**18  # so that the label's gradient is near float16's largest, and others show
    loss = cylos.cross_entropy
    value, grad = loss.value_and_grad(logits, [SIZE - 1], grad_output=scale, out=logits)
    assert value == pytest.approx(np.log(total) - 23, rel=1e-6)
    assert all_equal(grad[0, :-1], float(np.float16(scale / total)))
    assert float(grad[0, -1]) == pytest.approx(scale * (np.exp(23) / total - 1), **HALF)
    print(f"one row of {SIZE} classes: the last is right")
