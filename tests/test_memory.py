"""Beyond its results, a call allocates under 1% of its input, plus a few rows for each thread."""

from functools import partial

import numpy as np
import pytest

import cylos
from tests.support.allocations import extra_bytes


@pytest.mark.parametrize("method", ["__call__", "value_and_grad"])
def test_shifted_half_precision_logits_are_not_copied(set_threads, method):
    set_threads(2)
    logits, labels = np.zeros((4, 256, 50257), np.float16), np.zeros((4, 256), int)
    function = getattr(cylos.cross_entropy, method)
    extra = extra_bytes(function, logits[:, :-1], labels[:, 1:], axis=-1)
    assert 50257 * 4 < extra < logits.nbytes / 100


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(2_000_000, 8), (2000, 8000)], ids=str)
def test_strides_dtypes_and_weights_cost_no_copies(entry, rng, set_threads, shape, order):
    set_threads(2)
    _, *rest = entry.sample(rng, (1, shape[1]))
    input = np.zeros(shape, np.float32, order)[::-1]
    rest = [np.repeat(np.ceil(array).astype(np.int16), shape[0], axis=0) for array in rest]
    keywords = {name: np.ones(shape[1], np.int8) for name in entry.arrays}
    keywords["sample_weight"] = np.ones(shape[0], bool)
    keywords["reduction"] = "mean"
    softmaxes = 2 if entry.name == "distillation_loss" else 1
    tiles = 2 * softmaxes * 2048 * 64 * 4 * (order == "F")
    extra = extra_bytes(entry.loss.value_and_grad, input, *rest, **keywords)
    rows = 2 * 10 * input[0].nbytes
    assert extra < input.nbytes / 100 + tiles + rows


@pytest.mark.parametrize(
    ("backward", "layers"),
    [
        (cylos.linear_cross_entropy.grad, 1),
        (partial(cylos.linear_token_statistics.grad, grad_entropy=1.0), 1),
        (lambda x, w, ids: cylos.linear_distillation_loss.grad(x, w, x, w), 2),
    ],
)
def test_a_linear_head_holds_under_a_quarter_of_the_logits(backward, layers):
    tokens, features, classes = 4096, 96, 50257
    input, weight = np.zeros((tokens, features), "f4"), np.zeros((classes, features), "f4")
    extra = extra_bytes(lambda: backward(input, weight, np.zeros(tokens, int))[:2])
    assert extra < layers * tokens * classes * 4 / 4


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("ids", [(), (128,)], ids=["one id", "128 ids"])
def test_little_is_allocated_beyond_max_memory(set_threads, dtype, ids):
    """A float16 weight is not widened whole, and several ids add nothing of the logits' size."""
    set_threads(2)
    tokens, features, classes, max_memory = 256, 512, 20000, 4 << 20
    input, weight = np.zeros((tokens, features), dtype), np.zeros((classes, features), dtype)
    call, keywords = (input, weight, np.zeros((tokens, *ids), int)), {"max_memory": max_memory}
    keywords |= {"grad_log_prob": 1.0, "wrt": "input", "softcap": 30.0}
    assert extra_bytes(cylos.linear_token_statistics.grad, *call, **keywords) < 1.5 * max_memory


def test_max_memory_counts_the_copy_of_probabilities(set_threads):
    set_threads(2)
    input, weight, target = np.zeros((200, 16)), np.zeros((20000, 16)), np.zeros((200, 20000))
    extra = extra_bytes(cylos.linear_cross_entropy, input, weight, target, max_memory=16 << 20)
    assert extra < 1.1 * (16 << 20)
