"""The inline functions of math.pxi, each with its domain and the bound that it is held to."""

import re

import numpy as np
import torch

from stress.accuracy.building import probe
from stress.accuracy.subject import Case, Exact, Subject

IN_BOTH = "exp", "expm1", "tanh", "log1p", "log"
PLAIN = {name: getattr(np, name) for name in IN_BOTH}
PLAIN["slope"] = lambda x: np.cosh(x) ** -2
IN_TORCH = {name: getattr(torch, name) for name in IN_BOTH}
IN_TORCH["slope"] = lambda x: torch.ops.aten.tanh_backward(torch.ones_like(x), x.tanh())


def helper(
    name: str,
    function: str,
    bound: float,
    low: float = -np.inf,
    high: float = np.inf,
    takes_nan: bool = True,
    growth: float = 0,  # of the bound, with |x|
    scale: float = 1,
) -> Subject:
    def exact(x: np.ndarray) -> list[Exact]:
        value = PLAIN[function](x)
        bounds = bound + growth * np.fmin(abs(x), 1000) if growth else bound
        return [Exact(value, abs(value), bounds, scale)]

    def at_level(level: str, x: np.ndarray) -> list[np.ndarray]:
        return [probe(level).apply(name, x)]

    def in_torch(x: np.ndarray) -> list[np.ndarray]:
        return [IN_TORCH[function](torch.from_numpy(x)).numpy()]

    stated = f"{bound:g} + {growth:g}\\|x\\|" if growth else f"{bound:g}"
    label = re.sub(r"^\w+", r"`\g<0>`", name)
    case = Case(None, exact, at_level, in_torch)
    return Subject(name, [label], stated, [case], low, high, takes_nan)


def helpers(dtype: type) -> list[Subject]:
    above_minus_one, huge = np.nextafter(dtype(-1), 0), np.nextafter(dtype(2.0**126), 0)
    return [
        helper("exp_nonpositive", "exp", 1, high=0),
        helper("upscaled_exp", "exp", 1, high=0, growth=0.2),
        helper("quick_exp", "exp", 2, high=0, growth=0.2),
        helper("expm1_nonpositive", "expm1", 1, high=0),
        helper("exp_any", "exp", 1),
        helper("tanh_any", "tanh", 2.5),
        helper("sech_squared", "slope", 3.5, scale=4),
        helper("log1p_near_zero", "log1p", 1, 0.5**0.5 - 1, 2**0.5 - 1),
        helper("log1p_to_one", "log1p", 1.5, 0, 1),
        helper("log1p_from_minus_half", "log1p", 1.5, -0.5, 0),
        helper("log1p_finite", "log1p", 1.5, above_minus_one, huge),
        helper("log_normal", "log", 1.5, np.finfo(dtype).tiny, huge, takes_nan=False),
        helper("log_any", "log", 1.5),
    ]
