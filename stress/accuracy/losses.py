"""The elementwise losses at their default options, with the tests' plain formulas and bounds."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from typing import Self

import numpy as np
import torch
from torch.nn import functional

import cylos
from benchmarks.torch_ports import PORTS
from cylos._engine import execute
from cylos.cpu import _backend as cpu
from stress.accuracy.subject import Case, Exact, Subject
from tests.support import formulas

_PROGRAMS: dict[str, dict] = defaultdict(dict)  # a cached program belongs to one level


def use_level(level: str) -> None:
    cpu._kernels, execute._cache = import_module(f"cylos._kernels_{level}"), _PROGRAMS[level]


@lru_cache(maxsize=4)
def filled(size: int, value: int, dtype: np.dtype) -> np.ndarray:
    return np.full(size, value, dtype)


class Unreduced(torch.Tensor):
    """The ports end in a mean, which this skips."""

    def mean(self) -> Self:
        return self


def case_of(name: str, target: int, scales: Sequence[float]) -> Case:
    def exact(x: np.ndarray) -> list[Exact]:
        terms = getattr(formulas, name)(x, x.dtype.type(target))
        results = (terms.loss, terms.loss_slack), (terms.grad, terms.grad_slack)
        bound = np.fmax(terms.eps, 1)  # and not NaN, where x is
        return [
            Exact(*np.broadcast_arrays(value, slack / bound, x)[:2], bound, scale)
            for (value, slack), scale in zip(results, scales, strict=True)
        ]

    def at_level(level: str, x: np.ndarray) -> Sequence[np.ndarray]:
        use_level(level)
        t = filled(x.size, target, x.dtype)
        # A block of inputs may reach beyond the domain.
        return getattr(cylos, name).value_and_grad(x, t, reduction="none", check=False)

    def in_torch(x: np.ndarray) -> Sequence[np.ndarray]:
        input = torch.from_numpy(x).requires_grad_()
        t = torch.full_like(input, target)
        if hasattr(functional, name):
            value = getattr(functional, name)(input, t, reduction="none")
        else:
            value = PORTS[name](input.as_subclass(Unreduced), t)
        (grad,) = torch.autograd.grad(value.sum(), input)
        return value.detach().numpy(), grad.numpy()

    return Case(target, exact, at_level, in_torch)


def loss(
    name: str,
    bound: str = "4",
    targets: Sequence[int] = (0, 1),
    scales: Sequence[float] = (1, 1),
    **domain: float,
) -> Subject:
    """`scales` has the value's and the gradient's. A dagger marks a loss that PyTorch lacks."""
    label = f"`{name}`" + ("" if hasattr(functional, name) else " †")
    cases = [case_of(name, target, scales) for target in targets]
    return Subject(name, [label, "its gradient"], bound, cases, **domain)


LOSSES = [
    loss("binary_cross_entropy_with_logits"),
    loss("binary_cross_entropy", low=0, high=1),
    loss("sigmoid_focal_loss", "12"),
    loss("soft_margin_loss", targets=(-1, 1)),
    loss("hinge_embedding_loss", targets=(-1, 1)),
    loss("poisson_nll_loss"),
    loss("tweedie_loss", "6 + \\|x\\|", scales=(2, 1)),
    loss("kl_div"),
    loss("log_cosh_loss"),
    loss("mse_loss", scales=(1, 2)),
    loss("l1_loss"),
    loss("huber_loss"),
    loss("smooth_l1_loss"),
    loss("pinball_loss"),
]
