"""Calls captured in a CUDA graph. These run on a GPU too."""

import time

import numpy as np
import pytest

import cylos
from tests.support.on_device import fetched, problem


def test_a_call_can_be_captured_in_a_graph(cupy, entry, rng):
    input, rest, _ = problem(cupy, entry, rng, (30, 20))
    new_input, new_rest, want = problem(cupy, entry, rng, (30, 20))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        value, grad = entry.loss.value_and_grad(input, *rest, reduction="mean")
        graph = stream.end_capture()
        for old, new in zip([input, *rest], [new_input, *new_rest], strict=True):
            old.data.copy_from_device_async(new.data, new.nbytes)
        graph.launch(stream)
        stream.synchronize()
    want.value.check(value.get())
    want.grad.check(fetched(grad))


@pytest.mark.parametrize("shape", [(5000, 3), (1, 500_000)], ids=["many rows", "split rows"])
def test_a_graph_keeps_what_it_touches_until_it_is_gone(cupy, shape):
    pool = cupy.get_default_memory_pool()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        before = pool.used_bytes()
        logits, labels = cupy.zeros(shape, np.float32), cupy.zeros(shape[0], int)
        stream.begin_capture()
        cylos.cross_entropy.value_and_grad(logits, labels)
        graph = stream.end_capture()
        del logits, labels
        # These take whatever the pool has free.
        later = [cupy.zeros(n, np.float32) for n in [np.prod(shape)] * 3 + [128] * 1024]
        graph.launch(stream)
        assert not any(array.get().any() for array in later)
        del later, graph
    deadline = time.monotonic() + 60  # CUDA calls the destructor from a thread of its own.
    while pool.used_bytes() > before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert pool.used_bytes() <= before


def test_in_a_replay_a_bad_label_gives_nan(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        logits, labels = cupy.zeros((2, 3), np.float32), cupy.asarray([0, 3])
        stream.begin_capture()
        losses = cylos.cross_entropy(logits, labels, reduction="none")
        stream.end_capture().launch(stream)
        assert np.isnan(losses.get()).tolist() == [False, True]
