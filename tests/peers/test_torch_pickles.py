"""Saved models hold pickles of cylos.torch that earlier releases wrote."""

import numpy as np
import pytest
import torch

import cylos.torch
from tests.support.pickles import released, stored_file


@pytest.mark.parametrize(("format", "count"), [(1, 21), (2, 35)])
def test_functions_are_the_present_ones(format, count):
    stored = released(format, "torch_functions")
    assert len(stored) == count
    assert all(function is getattr(cylos.torch, name) for name, function in stored.items())


@pytest.mark.parametrize(("format", "count"), [(1, 21), (2, 31)])
def test_modules_return_what_they_did(format, count):
    stored = released(format, "torch_modules")
    assert len(stored) == count
    for name, (module, input, *others, value, grad) in stored.items():
        assert type(module) is getattr(cylos.torch, name)
        input = torch.tensor(input, dtype=torch.float64, requires_grad=True)
        found = module(input, *(torch.from_numpy(np.array(other)) for other in others)).sum()
        found.backward()
        assert found.item() == pytest.approx(value, rel=1e-13, abs=0), name
        np.testing.assert_allclose(input.grad, grad, 1e-12, 1e-15, err_msg=name)


def test_a_saved_model_with_a_custom_loss():
    model = torch.load(stored_file(2, "model.pt"), weights_only=False)
    input, target = torch.tensor([[0.0], [3.0]]), torch.ones(2, 1)
    assert model.loss(input, target) == 3.5
    assert model.criterion(input, target).tolist() == [0.375, 0.875]
