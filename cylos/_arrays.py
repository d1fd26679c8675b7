"""Turning arguments into arrays that the kernels can read, without copying where possible."""

import sys
from typing import Any, TypeAlias

import numpy as np

# Arguments come from many libraries, and results follow them.
Array: TypeAlias = Any

_DLPACK_HOST_DEVICES = (1, 3)  # ordinary and pinned memory


def as_array(name: str, value: object) -> Array:
    """Return `value` as an array that shares its memory, if it has any."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, float | int):
        return np.asarray(value)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _from_torch(name, value, torch)
    _refuse_unsupported(name, value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} cannot be read as an array: {error}") from error


def readable(array: Array) -> Array:
    """Return the array itself, or a copy if it is unaligned or byte-swapped."""
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    return array if array.flags.aligned else array.copy(order="K")


def address_of(array: Array) -> int:
    return int(array.ctypes.data)


def _refuse_unsupported(name: str, value: Any) -> None:
    if value is None:
        raise TypeError(f"{name} is None, expected an array")
    masked = sys.modules.get("numpy.ma")
    if masked is not None and masked.is_masked(value):
        raise TypeError(
            f"{name} has masked entries, expected a plain array: "
            "pass its .data, with sample_weight=~mask"
        )
    if hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None:
        raise TypeError(f"{name} is a Dask collection, expected an array in memory: .compute() it")
    if hasattr(type(value), "__dlpack_device__") and not isinstance(value, np.ndarray):
        device_type, _ = value.__dlpack_device__()
        if device_type not in _DLPACK_HOST_DEVICES:
            raise TypeError(f"{name} is on another device, expected an array in host memory")


def _from_torch(name: str, tensor: Any, torch: Any) -> Array:
    if tensor.requires_grad:
        raise TypeError(
            f"{name} requires grad, which cylos would not propagate: pass {name}.detach()"
        )
    if not tensor.is_cpu:
        raise TypeError(f"{name} is on another device, expected an array in host memory")
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy()
    try:
        import ml_dtypes
    except ImportError as error:
        raise TypeError(f"{name} is bfloat16, which needs the ml_dtypes package") from error
    return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
