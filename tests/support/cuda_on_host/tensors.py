"""Host tensors that pass for CUDA's, since the driver's device memory is the host's."""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch

from cylos.torch import _private

# On a GPU, each of these has the host wait for the device.
_WAITING = ["__bool__", "__float__", "__index__", "__int__", "cpu", "item", "nonzero", "tolist"]


@contextmanager
def tensors_as_cuda(stream, is_capturing=False):
    """`stream` is the address of PyTorch's current one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cuda", True)
        patch.setattr(torch.Tensor, "is_cpu", False)
        patch.setattr(torch.Tensor, "get_device", lambda _: 0)
        patch.setattr(torch.cuda, "device", nullcontext)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
        patch.setattr(_private, "raw_stream", lambda _: stream)
        yield patch


@contextmanager
def pytorch_on_driver(cupy, driver, stream, is_capturing=False):
    """Let kernels touch tensors, count PyTorch's waits as the driver's, and forbid other memory.

    Work is still done at once in a capture, but the driver refuses what a real one would.
    """
    data_ptr, assign, reached = torch.Tensor.data_ptr, torch.Tensor.__setitem__, []

    def reachable(tensor):
        storage = tensor.untyped_storage()
        driver.allocations[storage.data_ptr()] = 0, storage.nbytes()
        reached.append(storage)
        return data_ptr(tensor)

    def waiting(function):
        return lambda *args, **kwargs: driver.streamSynchronize() or function(*args, **kwargs)

    def assigning(tensor, index, value):
        if not isinstance(
            value, torch.Tensor
        ):  # PyTorch may copy a number from the host, and wait.
            driver.streamSynchronize()
        assign(tensor, index, value)

    no_pool = Mock(side_effect=AssertionError("memory was taken from CuPy's pool"))
    with (
        tensors_as_cuda(stream, is_capturing) as patch,
        cupy.cuda.using_allocator(no_pool),
        driver.global_capture() if is_capturing else nullcontext(),
    ):
        patch.setattr(torch.Tensor, "data_ptr", reachable)
        for name in _WAITING:
            patch.setattr(torch.Tensor, name, waiting(getattr(torch.Tensor, name)))
        patch.setattr(torch.Tensor, "__setitem__", assigning)
        for name in "as_tensor", "asarray", "nonzero", "tensor":
            patch.setattr(torch, name, waiting(getattr(torch, name)))
        for name in "mm", "addmm":
            patch.setattr(torch, name, _with_out_dtype(getattr(torch, name)))
        try:
            yield
        finally:
            for storage in reached:
                driver.allocations.pop(storage.data_ptr(), None)


def _with_out_dtype(product):
    """PyTorch multiplies halves into float32 only on a GPU."""

    def widening(*matrices, out, out_dtype=None):
        *_, a, b = matrices
        assert a.dtype == b.dtype
        assert out.dtype == (out_dtype or a.dtype)
        assert out_dtype is None or (out_dtype, a.itemsize) == (torch.float32, 2)
        return product(*(matrix.to(out.dtype) for matrix in matrices), out=out)

    return widening
