"""Which device and stream a call runs on, and what it waits for."""

import numpy as np
import pytest

import cylos
from tests.reference.expected import each


def test_without_check_nothing_waits_for_the_device(cupy, driver, entry, rng):
    input, *rest = (cupy.asarray(array) for array in entry.sample(rng, (5, 4)))
    keywords = {name: cupy.asarray(rng.random(4)) for name in entry.arrays}
    keywords |= {"sample_weight": cupy.asarray(rng.random(5)), "check": False}
    waits = driver.waits
    denominator = entry.loss.denominator(input, *rest, **keywords)
    for more in {}, {"denominator": denominator, "grad_output": 2.0, "out": entry.like_grad(input)}:
        value, grad = entry.loss.value_and_grad(input, *rest, reduction="mean", **keywords, **more)
    assert driver.waits == waits
    assert (type(value), value.shape, value.dtype) == (cupy.ndarray, (), np.float64)
    assert each(grad)[0] is input


@pytest.mark.parametrize("is_in_place", [False, True])
def test_with_check_a_call_waits_once_at_most(cupy, driver, entry, rng, is_in_place):
    input, *rest = (cupy.asarray(array) for array in entry.sample(rng, (5, 4)))
    keywords = {"reduction": "mean", "sample_weight": cupy.asarray(rng.random(5))}
    keywords |= {"out": entry.like_grad(input)} if is_in_place else {}
    waits = driver.waits
    entry.loss.value_and_grad(input, *rest, **keywords)
    assert driver.waits - waits <= 1


def test_launches_go_to_the_current_stream(cupy, driver):
    logits, labels = cupy.zeros((5000, 3)), cupy.zeros(5000, int)
    for stream in cupy.cuda.Stream(), cupy.cuda.Stream(), cupy.cuda.Stream.null:
        driver.launches.clear()
        with stream:
            cylos.cross_entropy.value_and_grad(logits, labels)
        assert {launch.stream for launch in driver.launches} == {stream.ptr}


def test_a_call_runs_on_its_arrays_device(cupy):
    with cupy.cuda.Device(1):
        x = cupy.asarray([1.0, 3.0])
    result = cylos.addcmul(x, x, 2.0)  # the runner lets a kernel touch only its own device
    assert (result.device.id, result.get().tolist()) == (1, [3, 9])
    with pytest.raises(TypeError, match="input on GPU 1, target on GPU 0"):
        cylos.mse_loss(x, cupy.asarray([1.0, 3.0]))


def test_host_and_device_arrays_do_not_mix(cupy):
    x = cupy.asarray([1.0, 3.0])
    with pytest.raises(TypeError, match="target on the host"):
        cylos.mse_loss(x, [1.0, 3.0])
    with pytest.raises(TypeError, match="out on the host"):
        cylos.mse_loss.grad(x, x, out=np.ones(2))


def test_overlap_and_alignment_are_checked_on_the_device_too(cupy):
    memory = cupy.asarray(np.arange(8.0))
    first, shifted, unaligned = (cupy.ndarray((4,), float, memory.data + n) for n in (0, 8, 3))
    with pytest.raises(ValueError, match="out shares memory with input"):
        cylos.mse_loss.grad(first, cupy.zeros((4,), float), out=shifted)
    with pytest.raises(ValueError, match="unaligned"):
        cylos.mse_loss(first, unaligned)


def test_out_may_not_overlap_an_array_of_another_step(cupy):
    logits, ids, out = cupy.zeros((4, 3)), cupy.zeros(4, int), cupy.zeros((4, 3))
    with pytest.raises(ValueError, match="out shares memory with input"):
        cylos.dice_loss(logits, ids, reduction="none", out=logits[0])
    with pytest.raises(ValueError, match="out shares memory with grad_output"):
        cylos.dice_loss.grad(logits, ids, reduction="none", grad_output=out[0], out=out)


def test_other_libraries_arrays_come_in_by_dlpack(cupy):
    class Tensor:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, **keywords):
            return cupy.asarray([1.0, 3.0]).__dlpack__(**keywords)

    assert cylos.mse_loss(Tensor(), cupy.zeros((2,), float)).get() == 5


@pytest.mark.parametrize("scalar", [-3, True, 0.1, np.uint64(2**63), np.float16(0.3), 2 - 1j])
def test_host_scalars_go_with_device_arrays(cupy, scalar):
    x = np.array([1.0, 3.0])
    result = cylos.addcmul(cupy.asarray(x), scalar, cupy.asarray(x), value=2)
    np.testing.assert_allclose(result.get(), x + 2 * complex(scalar) * x, rtol=1e-15)


def test_linear_cross_entropy_waits_only_to_check(cupy, driver, rng):
    arguments = [
        cupy.asarray(a) for a in (rng.random((5, 3)), rng.random((4, 3)), [0, -100] * 2 + [1])
    ]
    waits = driver.waits
    cylos.linear_cross_entropy.value_and_grad(*arguments, check=False)
    assert driver.waits == waits
    cylos.linear_cross_entropy.value_and_grad(*arguments)
    assert driver.waits == waits + 1  # for the labels and the number of rows that count
    with pytest.raises(TypeError, match="linear_weight on the host"):
        cylos.linear_cross_entropy(arguments[0], np.ones((4, 3)), arguments[2])
