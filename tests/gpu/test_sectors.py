"""A warp's loads and stores fill the 32-byte sectors that they touch, in the awkward layouts too.

Sectors are counted for each instruction, so one that two instructions share counts twice.
"""

import re

import numpy as np
import pytest

import cylos
from tests import reference
from tests.reference import LOSSES
from tests.reference.expected import expected
from tests.support.arrays import BFLOAT16

both_widths = pytest.mark.parametrize("dtype", [np.dtype(np.float32), BFLOAT16], ids=str)


@pytest.fixture(autouse=True)
def bounds_of_a_gpu(monkeypatch):
    monkeypatch.setattr(reference.expected, "HALVES_ARE_ROUGH", True)


def on_device(cupy, array, offset=0):
    """Return a copy in the same order, which starts that many elements into its allocation."""
    memory = cupy.empty(array.size + offset, array.dtype)[offset:]
    memory.set(array.ravel("K"))
    return cupy.ndarray(array.shape, array.dtype, memory.data, array.strides)


def check(cupy, driver, name, arrays, offsets=(0, 0, 0, 0), **keywords):
    """The last offset is the gradient's. Class ids are small beside the rest, and are left out."""
    entry = LOSSES[name]
    given = [on_device(cupy, *each) for each in zip(arrays, offsets, strict=False)]
    grad = on_device(cupy, np.empty_like(arrays[0]), offsets[-1])
    with driver.counting() as traffic:
        value, _ = entry.loss.value_and_grad(
            *given, out=grad, wrt=entry.first, check=False, **keywords
        )
    for array in [array for array in given if array.shape == grad.shape] + [grad]:
        assert 1 <= traffic.sectors[array.data.mem.ptr] / (array.nbytes // 32) <= 1.1
    want = expected(name, *arrays, **{"reduction": "mean"} | keywords)
    want.value.check(value.get())
    flat = cupy.ndarray(grad.size, grad.dtype, grad.data).get()
    want.first_grad.check(np.ndarray(grad.shape, grad.dtype, flat, 0, grad.strides))


@both_widths
@pytest.mark.parametrize("classes", [2, 3, 4, 7, 10, 16, 21, 32])
def test_few_dense_classes(cupy, driver, rng, dtype, classes):
    logits, labels = LOSSES["cross_entropy"].sample(rng, (3001, classes))
    check(cupy, driver, "cross_entropy", [logits.astype(dtype), labels])


@pytest.mark.parametrize(
    "name", ["softmax_focal_loss", "multi_margin_loss", "sparsemax_loss", "distillation_loss"]
)
def test_other_losses_of_few_classes(cupy, driver, rng, name):
    arrays = LOSSES[name].sample(rng, (3001, 5))
    check(cupy, driver, name, [x.astype(BFLOAT16) if x.ndim == 2 else x for x in arrays])


@both_widths
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "shape", [(2, 3, 48, 48), (2, 21, 40, 40), (2, 19, 65, 65), (1, 150, 32, 32)], ids=str
)
def test_images(cupy, driver, rng, dtype, shape, channels_last):
    logits, labels = LOSSES["cross_entropy"].sample(rng, shape, 1)
    logits = logits.astype(dtype)
    if channels_last:
        logits = np.moveaxis(np.moveaxis(logits, 1, -1).copy(), -1, 1)
    check(cupy, driver, "cross_entropy", [logits, labels], axis=1)


@both_widths
@pytest.mark.parametrize("length", [1, 3, 10, 50, 333])
def test_short_rows_of_caffe2s_loss(cupy, driver, rng, dtype, length):
    name = "sigmoid_cross_entropy_with_logits"
    arrays = [x.astype(dtype) for x in LOSSES[name].sample(rng, (30_000 // length, length))]
    check(cupy, driver, name, arrays, reduction="none")


@both_widths
@pytest.mark.parametrize("offsets", [(1, 0, 0), (0, 3, 0), (0, 0, 1), (1, 2, 3)], ids=str)
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("mse_loss", (30_001,)),
        ("cross_entropy", (3, 50257)),
        ("cross_entropy", (3001, 10)),
        ("distillation_loss", (2, 32001)),
        ("cosine_embedding_loss", (40, 768)),
    ],
    ids=str,
)
def test_arrays_that_are_aligned_differently(cupy, driver, rng, dtype, offsets, name, shape):
    arrays = [x.astype(dtype) if x.shape == shape else x for x in LOSSES[name].sample(rng, shape)]
    check(cupy, driver, name, arrays, offsets)


@both_widths
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("classes", [2, 21, 150])
def test_dice_with_cross_entropy_takes_two_reads_and_a_write(
    cupy, driver, rng, dtype, activation, channels_last, classes
):
    logits, labels = LOSSES["cross_entropy"].sample(rng, (2, classes, 16, 32), 1)
    if channels_last:
        logits = np.moveaxis(np.moveaxis(logits, 1, -1).copy(), -1, 1)
    target = (logits > 0).astype(dtype) if activation == "sigmoid" else labels
    logits, target = on_device(cupy, logits.astype(dtype)), on_device(cupy, target)
    keywords = {"activation": activation, "per_sample": True, "cross_entropy_weight": 1.0}
    with driver.counting() as traffic:
        _, grad = cylos.dice_loss.value_and_grad(logits, target, axis=1, **keywords)
    for array, passes in (logits, 2), (target, 2), (grad, 1):
        assert 1 <= traffic.sectors[array.data.mem.ptr] / (passes * array.nbytes // 32) <= 1.1


@pytest.mark.parametrize(
    "shape", [(64, 1000), (8, 20000), (2, 150, 32, 32), (1, 2000, 64)], ids=str
)
def test_the_dice_sums_share_a_row_of_many_classes_among_threads(cupy, driver, monkeypatch, shape):
    monkeypatch.setattr(driver, "runs_kernels", False)
    labels = cupy.empty((shape[0], *shape[2:]), int)
    cylos.dice_loss(cupy.empty(shape, np.float32), labels, axis=1, check=False)
    [source] = {
        each.kernel.source for each in driver.launches if "dice_sums<OF" in each.kernel.source
    }
    assert int(re.search(r"threads_per_item = (\d+);", source)[1]) > 1
    assert int(re.search(r"dice_sums<OF_IDS, (\d+)>", source)[1]) >= min(shape[1] / 4, 256)
