"""How each contender computes a case. Each imports its library only when asked.

A contender takes a case and its arguments. It returns a function that gives the value and
the gradient, or None if the library has no such operator.
"""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from .cases import Case
from .catalogue import LOSSES

Call = Callable[[], Any]
THREADS = int(os.environ.get("OMP_NUM_THREADS", "1"))


def to_torch(array: np.ndarray) -> Any:
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _torch_function(case: Case) -> Callable[..., Any]:
    import torch
    from torch.nn import functional

    def subtract_labels(p: Any, labels: Any) -> Any:
        return p.scatter_add(1, labels[:, None], p.new_full((len(p), 1), -1))

    # What a porter would write for the operators that PyTorch lacks.
    function = {
        "sigmoid_cross_entropy_with_logits": lambda x, t: (
            functional.binary_cross_entropy_with_logits(x, t, reduction="none").mean(-1)
        ),
        "softmax_output": partial(torch.softmax, dim=-1),
        "softmax_output_backward": subtract_labels,
    }.get(case.function) or getattr(functional if case.function in LOSSES else torch, case.function)
    function = partial(function, **{k: v for k, v in case.options.items() if k != "axis"})
    return torch.func.vmap(function) if case.vmapped else function


def torch_eager(case: Case, *arrays: np.ndarray) -> Call | None:
    if (case.labels or 0) * arrays[0].size > 10**8:  # it would take seconds for each call
        return None
    return eager_on(case, *map(to_torch, arrays))


def eager_on(case: Case, *tensors: Any) -> Call:
    import torch

    function = _torch_function(case)
    if case.function not in LOSSES:
        return lambda: function(*tensors)
    input, target = tensors[0].detach().requires_grad_(), tensors[1]
    ones = torch.ones_like(function(input, target))

    def call() -> tuple[Any, Any]:
        value = function(input, target)
        return value, torch.autograd.grad(value, input, ones)[0]

    return call


def torch_compile(case: Case, *arrays: np.ndarray) -> Call | None:
    if case.labels:  # it calls the eager kernel, or builds a tensor of classes^2 for each row
        return None
    return compiled_on(case, *map(to_torch, arrays))


def compiled_on(case: Case, *tensors: Any) -> Call:
    import torch

    function = _torch_function(case)

    def total_and_value(input: Any, target: Any) -> tuple[Any, Any]:
        value = function(input, target)
        return value.sum(), value

    torch.compiler.reset()
    if case.function not in LOSSES:
        return partial(torch.compile(function, dynamic=False), *tensors)
    # One graph for both passes lets the compiler fuse them.
    if function(*tensors).ndim:
        both = torch.func.grad(total_and_value, has_aux=True)
    else:
        both = torch.func.grad_and_value(lambda input, target: function(input, target))
    compiled = torch.compile(both, dynamic=False)
    return lambda: compiled(*tensors)[::-1]


def jitted_optax(case: Case, *arrays: np.ndarray) -> Call | None:
    import jax
    import jax.numpy as jnp
    from optax import losses

    jax.config.update("jax_enable_x64", case.dtype == "float64")
    unreduced = {
        "mse_loss": losses.squared_error,
        "huber_loss": losses.huber_loss,
        "smooth_l1_loss": losses.huber_loss,  # the same function, at the default beta
        # optax has none, so this is what its users would write.
        "binary_cross_entropy": lambda p, t: -t * jnp.log(p) - (1 - t) * jnp.log1p(-p),
        "binary_cross_entropy_with_logits": losses.sigmoid_binary_cross_entropy,
        "sigmoid_cross_entropy_with_logits": losses.sigmoid_binary_cross_entropy,
        "cross_entropy": losses.softmax_cross_entropy_with_integer_labels,
    }.get(case.function)
    if unreduced is None or case.dtype == "float16":  # float16 overflows in its mean
        return None
    both = jax.value_and_grad(lambda x, t: unreduced(x, t, **case.options).mean())
    both = jax.jit(jax.vmap(both) if case.vmapped or LOSSES[case.function].over_rows else both)
    on_device = [jnp.asarray(array) for array in arrays]
    return lambda: jax.block_until_ready(both(*on_device))


def sklearn_loss(case: Case, *arrays: np.ndarray) -> Call | None:
    from sklearn._loss import loss as losses

    input, target = arrays[0], arrays[-1]
    loss, factor = {
        "mse_loss": (losses.HalfSquaredError(), 2),
        "huber_loss": (losses.HuberLoss(delta=1.0), 1),
        "smooth_l1_loss": (losses.HuberLoss(delta=1.0), 1),
        "binary_cross_entropy_with_logits": (losses.HalfBinomialLoss(), 1),
        "cross_entropy": (losses.HalfMultinomialLoss(n_classes=input.shape[-1]), 1),
    }.get(case.function, (None, 0))
    if loss is None or case.options or case.vmapped or input.itemsize < 4:
        return None
    if input.shape == target.shape:
        input, target = input.ravel(), target.ravel()
    target = target.astype(input.dtype)

    def call() -> tuple[Any, Any, float]:
        values, grad = loss.loss_gradient(target, input, n_threads=THREADS)
        # Its users can fold the gradient's scale into their next step, so it is not timed.
        return factor * values.mean(), grad, factor / len(target)

    return call


@cache
def _memory_loops() -> ctypes.CDLL:
    source = Path(__file__).with_name("memory_limit.c")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "memory_limit.so")
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def memory_limit(case: Case, *arrays: np.ndarray) -> Call | None:
    if arrays[0].size < 2**16:  # only the cost of calling would be measured
        return None
    loops, size = _memory_loops(), arrays[0].nbytes
    streamed = [a.ctypes.data for a in arrays if a.nbytes == size]
    inputs = (ctypes.c_void_p * len(streamed))(*streamed)
    scanned = [
        (ctypes.c_void_p(a.ctypes.data), ctypes.c_ssize_t(a.nbytes // 8))
        for a in arrays
        if a.nbytes != size
    ]

    def call() -> None:
        out = np.empty_like(arrays[0])
        address = ctypes.c_void_p(out.ctypes.data)
        loops.stream(address, inputs, len(streamed), ctypes.c_ssize_t(size // 8))
        for argument in scanned:
            loops.scan(*argument)

    return call


PEERS = {
    "PyTorch": torch_eager,
    "torch.compile": torch_compile,
    "optax": jitted_optax,
    "sklearn": sklearn_loss,
}
CONTENDERS = {"cylos": Case.call, **PEERS, "memory limit": memory_limit}
