"""What only a real GPU can show. Collected with --backend=cuda, as benchmarks/gpu_check.py does."""

import numpy as np
import pytest
import torch

import cylos
from tests.reference.expected import each, expected
from tests.support.arrays import FLOATS
from tests.support.on_device import OnDevice, fetched, problem


def test_results_repeat_bit_for_bit(cupy, entry, rng):
    input, *rest = map(cupy.asarray, entry.sample(rng, (4099, 1031)))
    runs = [entry.loss.value_and_grad(input, *rest, reduction="mean") for _ in range(5)]
    assert (
        len({tuple(a.get().tobytes() for a in (value, *each(grad))) for value, grad in runs}) == 1
    )


def test_work_goes_to_the_current_stream(cupy, entry, rng):
    input, rest, want = problem(cupy, entry, rng, (300, 200))
    entry.loss.value_and_grad(input, *rest, reduction="mean")  # compiles the kernels
    busy, results = cupy.ones(2**27, np.float32), []
    cupy.cuda.Device().synchronize()
    for stream in [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]:
        with stream:
            late = cupy.full(input.shape, np.nan, input.dtype)
            for _ in range(20):  # a kernel on any other stream would still see the NaN
                cupy.sqrt(busy, out=busy)
            late[...] = input
            pair = entry.loss.value_and_grad(late, *rest, reduction="mean", check=False)
            results.append((stream, late, pair))
    for stream, _, (value, grad) in results:
        stream.synchronize()
        want.value.check(value.get())
        want.grad.check(fetched(grad))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("classes", [10, 1000, 32768, 50257, 131072, 300_001])
def test_large_calls_at_every_width(cupy, rng, classes, dtype):
    logits = (3 * rng.standard_normal((2**20 // classes, classes))).astype(dtype)
    labels = rng.integers(0, classes, len(logits))
    want = expected("cross_entropy", logits, labels)
    value, grad = OnDevice(cupy).cross_entropy.value_and_grad(logits, labels)
    want.value.check(value)
    want.grad.check(grad)


def test_a_large_call_of_each_loss(cupy, entry, rng):
    input, rest, want = problem(cupy, entry, rng, (2**12, 64))
    value, grad = entry.loss.value_and_grad(input, *rest, reduction="mean")
    want.value.check(value.get())
    want.grad.check(fetched(grad))


def test_more_than_two_to_the_31_elements(cupy):
    rows, classes = 2**16 + 1, 2**15
    x = cupy.zeros((rows, classes), np.float16)
    x[-1, -1] = 3
    zeros = cupy.broadcast_to(cupy.zeros((), np.float16), x.shape)
    value, grad = cylos.mse_loss.value_and_grad(x, zeros, reduction="sum")
    assert (float(value), float(grad[-1, -1]), float(grad[-1, -2])) == (9, 6, 0)

    labels = cupy.full(rows, classes - 1)
    losses, _ = cylos.cross_entropy.value_and_grad(x, labels, reduction="none", out=grad)
    want = expected("cross_entropy", x[-1].get(), classes - 1)
    want.value.check(losses[-1].get())
    want.grad.check(grad[-1].get())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pytorch_tensors_come_in_by_dlpack(cupy, dtype):
    tensor = torch.arange(6, device="cuda").to(dtype)
    grad = cylos.mse_loss.grad(tensor, torch.zeros_like(tensor), reduction="sum")
    assert isinstance(grad, cupy.ndarray)
    assert torch.equal(torch.from_dlpack(grad), 2 * tensor)
