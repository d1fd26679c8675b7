"""Other libraries' arrays as arguments."""

import dask
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import cylos
from cylos._arrays import as_array
from tests.support import arrays

FLOAT_NAMES = [dtype.name for dtype in arrays.FLOATS[:1] + arrays.FLOATS[2:]]


@pytest.mark.parametrize("dtype", FLOAT_NAMES)
def test_torch_tensors_are_read_in_place(dtype):
    tensor = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype)).T
    grad = cylos.mse_loss.grad(tensor, torch.zeros(3, 2), reduction="sum")
    assert (grad.dtype.name, grad.tolist()) == (dtype, (2 * tensor).tolist())
    assert as_array("input", tensor).ctypes.data == tensor.data_ptr()


@pytest.mark.parametrize("dtype", FLOAT_NAMES)
def test_jax_arrays_are_read_in_place(dtype):
    array = jnp.arange(6, dtype=dtype)
    grad = cylos.mse_loss.grad(array, jnp.zeros(6), reduction="sum")
    assert (grad.dtype.name, grad.tolist()) == (dtype, (2 * array).tolist())
    assert as_array("input", array).ctypes.data == array.unsafe_buffer_pointer()


def test_data_frames_go_by_position():
    assert cylos.mse_loss(pd.Series([1.0, 2.0], index=[1, 0]), pd.Series([1.0, 2.0])) == 0
    columns = {"a": [0.0, 1.0], "b": [2.0, 5.0]}
    wanted = cylos.cross_entropy([[0.0, 2.0], [1.0, 5.0]], [1, 0])
    for library in pd, pl:
        assert cylos.cross_entropy(library.DataFrame(columns), library.Series([1, 0])) == wanted


@pytest.mark.parametrize(
    ("input", "message"),
    [
        (torch.ones(2, requires_grad=True), r"input\.detach\(\)"),
        (torch.ones(2, device="meta"), "input is on another device"),
        (dask.delayed(np.ones)(2), "input is a Dask collection of type Delayed"),
    ],
)
def test_what_would_be_silently_wrong_or_slow_is_refused(input, message):
    with pytest.raises(TypeError, match=message):
        cylos.mse_loss(input, np.ones(2))
