"""When kernels are compiled, and for which GPUs."""

import threading
from unittest.mock import Mock

import numpy as np
import pytest

import cylos
from cylos.gpu._backend import Backend
from tests.support.cuda_on_host.driver import DEVICES

BATCHES = [*range(2, 12), 31, 64, 100, 257, 1000, 4096, 30_000, 2**17]


@pytest.fixture
def compiled(driver, monkeypatch):
    """The list of kernels that have been compiled. None is run."""
    kernels, compile_ = [], Backend._compile
    monkeypatch.setattr(Backend, "_compile", lambda own, k: kernels.append(k) or compile_(own, k))
    monkeypatch.setattr(driver, "runs_kernels", False)
    return kernels


def batch_of(cupy, rows, arrays):
    return [cupy.empty((rows, *array.shape[1:]), array.dtype) for array in arrays]


@pytest.mark.parametrize(
    "keywords",
    [{"reduction": "mean"}, {"reduction": "none"}, {"reduction": "sum", "reduce_axes": 0}],
    ids=str,
)
def test_a_new_batch_size_compiles_nothing(cupy, compiled, entry, rng, keywords):
    counts = set()
    for rows in BATCHES:
        arrays = batch_of(cupy, rows, entry.sample(rng, (2, 80)))
        entry.loss.value_and_grad(*arrays, check=False, **keywords)
        counts.add(len(compiled))
    assert len(counts) == 1


@pytest.mark.parametrize("classes", [3, 1000, 50257, 500_000])
@pytest.mark.parametrize("name", ["cross_entropy", "dice_loss", "linear_cross_entropy"])
def test_nor_does_it_at_any_width(cupy, compiled, name, classes):
    counts, weight = set(), cupy.empty((classes, 8), np.float32)
    for rows in (rows for rows in BATCHES if rows * classes < 2**26):
        first = cupy.empty((rows, 8 if name.startswith("linear") else classes), np.float32)
        arrays = [first, weight] if name.startswith("linear") else [first]
        getattr(cylos, name).value_and_grad(*arrays, cupy.zeros(rows, int), check=False)
        counts.add(len(compiled))
    assert len(counts) == 1


@pytest.mark.parametrize("name", ["ctc_loss", "token_statistics", "images"])
def test_nor_does_it_for_other_shapes(cupy, compiled, name):
    counts = set()
    for rows in BATCHES[:-2]:
        ids, logits = cupy.zeros((rows, 9), int), cupy.empty((rows, 9, 9), np.float32)
        if name == "ctc_loss":
            frames = cupy.empty((20, rows, 9), np.float32)
            cylos.ctc_loss.value_and_grad(frames, ids, ids[:, 0], ids[:, 1], check=False)
        elif name == "images":
            cylos.cross_entropy.value_and_grad(logits, ids, axis=1, check=False)
        else:
            cylos.token_statistics(logits, ids, axis=-1, check=False)
        counts.add(len(compiled))
    assert len(counts) == 1


def test_the_kernels_of_a_first_call_compile_side_by_side(cupy, driver, monkeypatch):
    # They sum the labels' weights, find the losses, and add up either's pieces.
    together, compile_ = threading.Barrier(3, timeout=60), Backend._compile
    monkeypatch.setattr(Backend, "_compile", lambda *a: (together.wait(), compile_(*a))[1])
    value = cylos.cross_entropy(cupy.zeros((4, 2)), cupy.zeros(4, int))
    assert value.get() == pytest.approx(np.log(2))


def test_the_compilers_error_reaches_the_caller(cupy, driver, monkeypatch):
    monkeypatch.setattr(cupy, "RawKernel", Mock(side_effect=OSError("no NVRTC")))
    with pytest.raises(OSError, match="no NVRTC"):
        cylos.mse_loss(cupy.zeros(3), cupy.zeros(3))


def test_a_gpu_that_is_too_old_is_told_the_least(cupy, driver):
    with cupy.cuda.Device(list(DEVICES).index(61)):
        x = cupy.zeros(3)
    with pytest.raises(RuntimeError, match=r"capability 6\.1, expected at least 7\.5"):
        cylos.mse_loss(x, x)
