"""How each contender computes a case. Each imports its library only when asked.

A contender takes a case and its arguments. It returns a function that gives the value and
the gradients, or None if the library has no such operator.
"""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tests.reference import LOSSES

from .cases import Case

Call = Callable[[], Any]
THREADS = int(os.environ.get("OMP_NUM_THREADS", "1"))


class Scaled(NamedTuple):
    """Results that are the same as cylos's once they are multiplied by these factors."""

    results: tuple[Any, ...]
    factors: tuple[float, ...]


def to_torch(array: np.ndarray) -> Any:
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _torch_lacks(case: Case) -> bool:
    from torch.nn import functional

    from .torch_ports import PORTS

    return case.product or case.function in LOSSES.keys() - PORTS.keys() - set(dir(functional))


def _wrt(case: Case) -> tuple[int, ...]:
    """The positions of the arguments whose gradients cylos returns."""
    if (entry := LOSSES.get(case.function)) is None:
        return (0,)
    return tuple(map(entry.positional.index, entry.predictions))


def _torch_function(case: Case) -> Callable[..., Any]:
    import torch

    from .torch_ports import PORTS

    library = torch.nn.functional if case.is_loss else torch
    function = PORTS.get(case.function) or getattr(library, case.function)
    function = partial(function, **{k: v for k, v in case.options.items() if k != "axis"})
    return torch.func.vmap(function) if case.vmapped else function


def torch_eager(case: Case, *arrays: np.ndarray) -> Call | None:
    # With that many labels, it would take seconds for each call.
    is_slow = case.function != "ctc_loss" and (case.labels or 0) * arrays[0].size > 10**8
    if _torch_lacks(case) or case.hessian or is_slow:
        return None
    call = eager_on(case, *map(to_torch, arrays))
    # Its CTC gradient has exp(log_probs) added, so only the values can be compared.
    return (lambda: call()[0]) if case.function == "ctc_loss" else call


def eager_on(case: Case, *tensors: Any) -> Call:
    import torch

    function = _torch_function(case)
    if not case.is_loss:
        return lambda: function(*tensors)
    tensors = tuple(tensor.detach() for tensor in tensors)
    leaves = [tensors[position].requires_grad_() for position in _wrt(case)]
    ones = torch.ones_like(function(*tensors))

    def call() -> tuple[Any, Any]:
        value = function(*tensors)
        return value, torch.autograd.grad(value, leaves, ones)

    return call


def torch_compile(case: Case, *arrays: np.ndarray) -> Call | None:
    # With labels, it calls the eager kernel, or builds a tensor of classes^2 for each row.
    if _torch_lacks(case) or case.hessian or case.labels:
        return None
    import torch

    function, tensors = _torch_function(case), [*map(to_torch, arrays)]

    def total_and_value(*tensors: Any) -> tuple[Any, Any]:
        value = function(*tensors)
        return value.sum(), value

    torch.compiler.reset()
    if not case.is_loss:
        return partial(torch.compile(function, dynamic=False), *tensors)
    # One graph for both passes lets the compiler fuse them.
    if function(*tensors).ndim:
        both = torch.func.grad(total_and_value, _wrt(case), has_aux=True)
    else:
        both = torch.func.grad_and_value(lambda *tensors: function(*tensors), _wrt(case))
    compiled = torch.compile(both, dynamic=False)
    return lambda: compiled(*tensors)[::-1]


def jitted_optax(case: Case, *arrays: np.ndarray) -> Call | None:
    import jax

    from .jax_ports import OPERATORS, UNREDUCED

    jax.config.update("jax_enable_x64", case.dtype == "float64")
    if case.function in OPERATORS:
        function = OPERATORS[case.function]
    elif case.function not in UNREDUCED or case.hessian or case.product or case.dtype == "float16":
        return None  # float16 overflows in its mean
    else:
        unreduced = partial(UNREDUCED[case.function], **case.options)
        function = jax.value_and_grad(lambda *arrays: unreduced(*arrays).mean(), _wrt(case))
        if case.vmapped or case.function == "sigmoid_cross_entropy_with_logits":
            function = jax.vmap(function)
    jitted, on_device = jax.jit(function), [jax.numpy.asarray(array) for array in arrays]
    return lambda: jax.block_until_ready(jitted(*on_device))


def sklearn_loss(case: Case, *arrays: np.ndarray) -> Call | None:
    from sklearn._loss import loss as losses

    input, target = arrays[0], arrays[-1]
    loss, factor = {
        "mse_loss": (losses.HalfSquaredError(), 2),
        "l1_loss": (losses.AbsoluteError(), 1),
        "huber_loss": (losses.HuberLoss(delta=1.0), 1),
        "smooth_l1_loss": (losses.HuberLoss(delta=1.0), 1),
        "pinball_loss": (losses.PinballLoss(), 1),
        "poisson_nll_loss": (losses.HalfPoissonLoss(), 1),
        "tweedie_loss": (losses.HalfTweedieLoss(), 1),
        "binary_cross_entropy_with_logits": (losses.HalfBinomialLoss(), 1),
        "cross_entropy": (losses.HalfMultinomialLoss(n_classes=input.shape[-1]), 1),
    }.get(case.function, (None, 0))
    if loss is None or case.options or case.vmapped or case.product or input.itemsize < 4:
        return None
    if input.shape == target.shape:
        input, target = input.ravel(), target.ravel()
    target = target.astype(input.dtype)
    # Its users can fold the derivatives' scale into their next step, so that is not timed.
    # Nor is the Tweedie term that depends on the target alone.
    scale = factor / len(target)
    constant = loss.constant_to_optimal_zero(target).mean() * (case.function == "tweedie_loss")

    def call() -> Scaled:
        if case.hessian:
            return Scaled(loss.gradient_hessian(target, input, n_threads=THREADS), (scale, scale))
        values, grad = loss.loss_gradient(target, input, n_threads=THREADS)
        return Scaled((values.mean() + constant, grad), (factor, scale))

    return call


def plain_numpy(case: Case, *arrays: np.ndarray) -> Call | None:
    from scipy import special

    from .formulas import BY_HAND

    if case.custom:
        return partial(BY_HAND[case.function], *arrays)
    if case.function in ("softmax", "log_softmax", "logsumexp"):
        return partial(getattr(special, case.function), *arrays, axis=-1)
    return None


@cache
def _memory_loops() -> ctypes.CDLL:
    source = Path(__file__).with_name("memory_limit.c")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "memory_limit.so")
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def _all_of(calls: list[Any]) -> None:
    _held = [call(keeps=True) for call in calls]  # so that none reuses the last one's memory


def memory_limit(case: Case, *arrays: np.ndarray, loop: str) -> Call | None:
    if arrays[0].size < 2**16:  # only the cost of calling would be measured
        return None
    moves_other_bytes = ("nll_loss", "logsumexp", "token_statistics", "ctc_loss", "dice_loss")
    if case.hessian or case.product or case.function in moves_other_bytes:
        return None
    # The loop writes one array. Several gradients are as many copies, if each input has one.
    copies = len(_wrt(case)) if case.is_loss else 1
    if copies > 1 and sum(a.nbytes == arrays[0].nbytes for a in arrays) > copies:
        return None
    if copies > 1:
        each = [
            memory_limit(case._replace(function="softmax"), a, loop=loop) for a in arrays[:copies]
        ]
        return partial(_all_of, each)
    loops, size = _memory_loops(), arrays[0].nbytes
    write = getattr(loops, loop)
    read = [a.ctypes.data for a in arrays if a.nbytes == size]
    inputs = (ctypes.c_void_p * len(read))(*read)
    scanned = [
        (ctypes.c_void_p(a.ctypes.data), ctypes.c_ssize_t(a.nbytes // 8))
        for a in arrays
        if a.nbytes != size
    ]

    def call(keeps: bool = False) -> Any:
        out = np.empty_like(arrays[0])
        address = ctypes.c_void_p(out.ctypes.data)
        write(address, inputs, len(read), ctypes.c_ssize_t(size // 8))
        for argument in scanned:
            loops.scan(*argument)
        return out if keeps else None

    return call


PEERS = {
    "PyTorch": torch_eager,
    "torch.compile": torch_compile,
    "optax": jitted_optax,
    "sklearn": sklearn_loss,
    "NumPy": plain_numpy,
}
# The memory limit is the faster of these.
LIMITS = {loop: partial(memory_limit, loop=loop) for loop in ("store", "stream")}
CONTENDERS = {"cylos": Case.call, **PEERS, **LIMITS}
