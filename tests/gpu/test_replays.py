"""A call that is like an earlier one is not planned again, and is still checked."""

import numpy as np
import pytest

import cylos
from cylos._core.calls import prepared
from tests.reference.expected import expected
from tests.support.cuda_on_host import sharing
from tests.support.on_device import OnDevice


def test_new_arrays_and_scalars_need_no_new_plan(cupy, driver, rng):
    for denominator in 2.0, 3.5, 0.5:
        x, y = rng.random((2, 5))
        on_gpu = cupy.asarray(x), cupy.asarray(y)
        value, grad = cylos.mse_loss.value_and_grad(*on_gpu, denominator=denominator, out=on_gpu[0])
        assert grad is on_gpu[0]
        np.testing.assert_allclose(value.get(), ((x - y) ** 2).sum() / denominator)
        np.testing.assert_allclose(grad.get(), 2 * (x - y) / denominator)
    assert len(prepared.cache) == 1


def test_a_changing_option_needs_no_new_plan(cupy, driver):
    x, y = cupy.asarray([10.0]), cupy.zeros(1)
    for delta in 0.5, 1, 1.5:
        assert cylos.huber_loss(x, y, delta=delta).get() == delta * (10 - delta / 2)
    assert len(prepared.cache) == 1


def test_what_a_layout_does_not_show_is_checked_each_time(cupy, driver):
    memory, labels = cupy.zeros((3, 4)), cupy.zeros(2, int)
    logits = memory[:2]
    cylos.cross_entropy.grad(logits, labels, denominator=1.0, out=cupy.empty((2, 4)))
    with pytest.raises(ValueError, match="out shares memory with input"):
        cylos.cross_entropy.grad(logits, labels, denominator=1.0, out=memory[1:])
    with pytest.raises(ValueError, match="denominator is -1"):
        cylos.cross_entropy.grad(logits, labels, denominator=-1.0, out=cupy.empty((2, 4)))
    with pytest.raises(ValueError, match=r"target\[1\] is 4"):
        cylos.cross_entropy.grad(
            logits, cupy.asarray([0, 4]), denominator=1.0, out=cupy.empty((2, 4))
        )
    unaligned = cupy.ndarray((2, 4), float, memory.data + 3)
    with pytest.raises(ValueError, match="unaligned"):
        cylos.cross_entropy.grad(unaligned, labels, denominator=1.0, out=cupy.empty((2, 4)))


def test_options_that_python_finds_equal_are_told_apart(cupy, driver):
    logits, labels = cupy.zeros((2, 4)), cupy.zeros(2, int)
    cylos.cross_entropy(logits, labels, axis=1)
    with pytest.raises(TypeError, match="axis"):
        cylos.cross_entropy(logits, labels, axis=1.0)


def test_kernels_that_are_compiled_with_constants_give_the_same(cupy, driver, rng, monkeypatch):
    """Elsewhere the host runner drops the constants, so as to share builds."""
    monkeypatch.setattr(sharing, "keeps_constants", True)
    logits, labels = rng.standard_normal((6, 40), np.float32), rng.integers(0, 40, 6)
    calls = [
        ("cross_entropy", labels, {"z_loss": 0.1, "denominator": 3}),
        ("cross_entropy", labels, {"z_loss": 0.1, "softcap": 2.0, "denominator": 3}),
        ("binary_cross_entropy_with_logits", logits > 0, {"pos_weight": 2.0, "weight": logits[0]}),
    ]
    for name, target, keywords in calls:
        want = expected(name, logits, target, **keywords)
        value, grad = getattr(OnDevice(cupy), name).value_and_grad(logits, target, **keywords)
        want.value.check(value)
        want.grad.check(grad)
        assert "].dtype = " in driver.launches[-1].kernel.source
