"""Which device a call runs on, what it waits for, and which regime it takes."""

import numpy as np
import pytest

import cylos
from cylos._declarations.kernel import COMMON_ROLES
from cylos.gpu import _backend
from tests.conformance.test_regimes import CLASS_REGIMES, class_problem
from tests.support.cuda_on_host import fake_cupy
from tests.support.on_device import LOW_LIMITS, upload
from tests.support.reference import each


def test_without_check_nothing_waits_for_the_device(cupy, entry, rng):
    input, *rest = (cupy.asarray(array) for array in entry.sample(rng, (5, 4)))
    keywords = {name: cupy.asarray(rng.random(4)) for name in entry.arrays}
    keywords |= {"sample_weight": cupy.asarray(rng.random(5)), "check": False}
    waits = fake_cupy.events["waits"]
    denominator = entry.loss.denominator(input, *rest, **keywords)
    for more in {}, {"denominator": denominator, "grad_output": 2.0, "out": entry.like_grad(input)}:
        value, grad = entry.loss.value_and_grad(input, *rest, reduction="mean", **keywords, **more)
    assert fake_cupy.events["waits"] == waits
    assert (type(value), value.shape, value.dtype) == (cupy.ndarray, (), np.float64)
    assert each(grad)[0] is input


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


def test_other_libraries_arrays_come_in_by_dlpack(cupy):
    class Tensor:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self):
            return cupy.asarray([1.0, 3.0])

    assert cylos.mse_loss(Tensor(), cupy.zeros((2,), float)).get() == 5


@pytest.mark.parametrize("classes", [3, 5000])
def test_an_ignored_row_is_not_read(cupy, classes):
    # The second row lies outside the allocation, where the runner would catch a read.
    logits = cupy.zeros((2, classes), np.float32)
    logits.data = cupy.zeros((classes,), np.float32).data
    grad = cylos.cross_entropy.grad(logits, cupy.asarray([0, -100]))
    assert not grad.get()[1].any()


def test_the_conformance_sizes_reach_every_regime(cupy, rng, monkeypatch):
    regimes = set()

    def note(self, launch, job):
        fields, classes = launch.fields, int(job["classes"][0])
        if "_rows" not in launch.kernel.call or fields.get("round"):
            return
        on_chip = fields["cached_packs"] * launch.block * 4 >= fields.get("segment_size", classes)
        threads = fields["threads_per_item"]
        unit = "thread" if threads == 1 else "warp" if threads <= 32 else "block"
        regimes.add((unit, "split" if "segments" in fields else "on chip" if on_chip else "cached"))

    monkeypatch.setattr(_backend.Backend, "launch", note)
    monkeypatch.setattr(_backend, "_backend_of", lambda _: _backend.Backend(0))
    for limits in LOW_LIMITS, _backend.LIMITS:
        monkeypatch.setattr(_backend, "LIMITS", limits)
        for regime in CLASS_REGIMES:
            logits, target, keywords = class_problem(rng, regime, "plain", np.float32)
            cylos.cross_entropy(upload(cupy, logits), upload(cupy, target), **keywords)
    assert regimes >= {
        *(("thread", "cached"), ("thread", "split"), ("warp", "cached")),
        *(("block", "on chip"), ("block", "cached"), ("block", "split")),
    }


@pytest.mark.parametrize("scalar", [-3, True, 0.1, np.uint64(2**63), np.float16(0.3), 2 - 1j])
def test_host_scalars_go_with_device_arrays(cupy, scalar):
    x = np.array([1.0, 3.0])
    result = cylos.addcmul(cupy.asarray(x), scalar, cupy.asarray(x), value=2)
    np.testing.assert_allclose(result.get(), x + 2 * complex(scalar) * x, rtol=1e-15)


def test_linear_cross_entropy_waits_only_to_check(cupy, rng):
    arguments = [
        cupy.asarray(a) for a in (rng.random((5, 3)), rng.random((4, 3)), [0, -100] * 2 + [1])
    ]
    waits = fake_cupy.events["waits"]
    cylos.linear_cross_entropy.value_and_grad(*arguments, check=False)
    assert fake_cupy.events["waits"] == waits
    with pytest.raises(TypeError, match="linear_weight on the host"):
        cylos.linear_cross_entropy(arguments[0], np.ones((4, 3)), arguments[2])


@pytest.mark.parametrize("is_capturing", [False, True])
def test_a_captured_call_keeps_the_memory_that_its_caller_never_sees(
    cupy, rng, monkeypatch, is_capturing
):
    addresses = set()

    def note(self, launch, job):
        totals = job["operands"][0, [*map(COMMON_ROLES.index, ["denominator", "value"])]]["data"]
        addresses.update(map(int, [*totals, *job["piece_sums"], *job["scratch"]]))

    monkeypatch.setattr(_backend.Backend, "launch", note)
    monkeypatch.setattr(_backend, "_captured", [])
    monkeypatch.setattr(cupy.stream, "is_capturing", lambda: is_capturing)
    for rows, classes in (50_000, 3), (2, 100_000):  # sums in two stages, and split rows
        logits, labels = cupy.zeros((rows, classes), np.float32), cupy.zeros((rows,), int)
        cylos.cross_entropy.value_and_grad(logits, labels, check=False)
    kept = {array.data.ptr for array in _backend._captured}
    assert len(addresses) > 4
    assert kept == (addresses - {0} if is_capturing else set())
