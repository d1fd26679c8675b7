"""The losses that PyTorch also has give its results, options and denominators included."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

import cylos
from benchmarks.catalogue import LOSSES

SHARED = [entry for entry in LOSSES.values() if hasattr(functional, entry.name)]


def torch_results(name, input, target, **options):
    tensors = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    x = torch.tensor(input, requires_grad=True)
    value = getattr(functional, name)(x, torch.tensor(target), **tensors)
    return value.detach().numpy(), torch.autograd.grad(value.sum(), x)[0].numpy()


def option_sets(entry, rng, weight_shape):
    choices = {name: [None, *values] for name, values in entry.options.items()}
    choices |= {name: [None, rng.random(weight_shape) + 0.5] for name in entry.arrays}
    for values in itertools.product(*choices.values()):
        yield {k: v for k, v in zip(choices, values, strict=True) if v is not None}


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("entry", SHARED, ids=lambda entry: entry.name)
def test_same_results_as_pytorch(entry, rng, reduction):
    shape = (6, 5, 4) if entry.over_classes else (6, 5)
    input, typical = entry.sample(rng, shape, axis=1)
    axis = {"axis": 1} if entry.over_classes else {}
    for options in option_sets(entry, rng, shape[1] if entry.over_classes else shape):
        soft = [] if "ignore_index" in options else [sample(rng, shape) for sample in entry.targets]
        for target in typical, *soft:
            ours = entry.loss.value_and_grad(input, target, reduction=reduction, **options, **axis)
            theirs = torch_results(entry.name, input, target, reduction=reduction, **options)
            for our, their in zip(ours, theirs, strict=True):
                np.testing.assert_allclose(our, their, rtol=1e-11, err_msg=str(options))


def test_pytorch_rounds_a_lead_of_twenty_to_zero():
    logits, labels = np.float32([[20, 0]]), np.array([0])
    value, grad = torch_results("cross_entropy", logits, labels)
    assert value == grad[0, 0] == 0
    assert cylos.cross_entropy(logits, labels) == pytest.approx(np.exp(-20), rel=1e-6)
