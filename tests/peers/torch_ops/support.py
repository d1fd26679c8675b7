"""Sample calls, and comparisons of their results."""

import numpy as np
import torch
from torch.nn import functional

import cylos.torch
from benchmarks.catalogue import LOSSES

REDUCTIONS = ["mean", "sum", "none"]
SHARED = [name for name in LOSSES if hasattr(functional, name)]


def ours(name):
    return getattr(cylos.torch, name)


def sample(name, shape=(3, 4), dtype=torch.float64, seed=0):
    """Return an input that requires grad, and the other positional arrays. Classes are on axis 1."""
    input, *rest = map(torch.tensor, LOSSES[name].sample(np.random.default_rng(seed), shape, 1))
    return input.to(dtype).requires_grad_(), *cast(rest, dtype)


def cast(tensors, dtype):
    return [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors]


def predictions(name, positional):
    """Return the tensors whose gradients the core gives by default, made to require them."""
    return [
        LOSSES[name].named(positional)[key].requires_grad_() for key in LOSSES[name].predictions
    ]


def value_and_grad(function, input, *args, **kwargs):
    """The incoming gradient differs from element to element."""
    value = function(input, *args, **kwargs)
    incoming = torch.linspace(0.5, 2, value.numel()).to(value).reshape(value.shape)
    return value.detach(), *torch.autograd.grad(value, input, incoming)


def assert_same(actual, expected):
    """For float64 results, which differ by rounding alone."""
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-13, equal_nan=True)


def ran_kernels(value):
    return type(value.grad_fn).__name__ == "_ValueBackward"
