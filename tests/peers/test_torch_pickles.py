"""Saved models hold pickles of cylos.torch that the first release wrote."""

import numpy as np
import pytest
import torch

import cylos.torch
from tests.support.pickles import released


def test_functions_are_the_present_ones():
    stored = released("torch_functions")
    assert len(stored) == 21
    assert all(function is getattr(cylos.torch, name) for name, function in stored.items())


def test_modules_return_what_they_did():
    stored = released("torch_modules")
    assert len(stored) == 21
    for name, (module, input, target, value, grad) in stored.items():
        assert type(module) is getattr(cylos.torch, name)
        input = torch.tensor(input, dtype=torch.float64, requires_grad=True)
        found = module(input, torch.from_numpy(np.array(target)))
        found.backward()
        assert found.item() == pytest.approx(value, 1e-13), name
        np.testing.assert_allclose(input.grad, grad, 1e-12, 1e-15, err_msg=name)
