"""Turning arguments into arrays that the kernels can read, without copying where possible."""

import sys
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from cylos._core.arrays.dtypes import is_real
from cylos._core.arrays.tables import from_table
from cylos._core.arrays.tensors import plain_tensor
from cylos._core.arrays.views import MOST_AXES

# Arguments come from many libraries, and results follow them.
Array: TypeAlias = Any

_DLPACK_HOST_DEVICES = (1, 3)  # ordinary and pinned memory
_DLPACK_CUDA_DEVICES = (2, 13)  # ordinary and managed memory

_SEQUENCES = (list, tuple, deque)
_SCALARS = (float, int, np.generic, complex, str, bytes)


class DaskArrayError(TypeError):
    """`as_array` met a Dask array. Operators catch this, so other calls never look for one."""


def as_array(name: str, value: Any) -> Array:
    """Return `value` as an array that shares its memory, if it has any."""
    if type(value) is np.ndarray or is_on_gpu(value):
        return value
    if isinstance(value, float | int):
        return np.asarray(value)
    if isinstance(value, _SEQUENCES):
        return _from_sequence(name, value)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _from_torch(name, value, torch)
    _refuse_unsupported(name, value)
    if (array := from_table(name, value)) is not None:
        return array
    if hasattr(type(value), "__dlpack_device__") and not isinstance(value, np.ndarray):
        device_type, _ = value.__dlpack_device__()
        if device_type in _DLPACK_CUDA_DEVICES:
            return _from_cuda(value)
        if device_type not in _DLPACK_HOST_DEVICES:
            raise TypeError(f"{name} is on another device, expected the host or a CUDA GPU")
    return _from_array_like(name, value)


def real_array(name: str, value: object) -> Array:
    array = as_array(name, value)
    if not is_real(array.dtype):
        raise TypeError(f"{name} has dtype {array.dtype}, expected real numbers")
    return array


def is_on_gpu(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def is_dask_array(value: object) -> bool:
    dask_array = sys.modules.get("dask.array")
    return dask_array is not None and isinstance(value, dask_array.Array)


def is_masked(value: object) -> bool:
    masked = sys.modules.get("numpy.ma")
    if masked is None or not isinstance(value, masked.MaskedArray):
        return False
    return value.dtype.names is None and bool(masked.is_masked(value))  # it fails on records


def cupy_module() -> Any:
    try:
        return import_module("cupy")
    except ImportError as error:
        raise ImportError("GPU arrays need CuPy: install cylos[cuda12] or cylos[cuda13]") from error


def module_of(array: Array) -> Any:
    """NumPy or CuPy."""
    return cupy_module() if is_on_gpu(array) else np


def device_of(array: Array) -> AbstractContextManager[object]:
    """A context in which new arrays are on the same device."""
    return array.device if is_on_gpu(array) else nullcontext()


def stand_in(shape: Sequence[int], dtype: object, xp: Any = np) -> Array:
    """An array of which only the shape and dtype matter, and which takes no memory."""
    return xp.broadcast_to(xp.full((), 0, dtype), shape)


def address_of(array: Array) -> int:
    return int(array.data.ptr if is_on_gpu(array) else array.ctypes.data)


def _refuse_unsupported(name: str, value: Any) -> None:
    if value is None:
        raise TypeError(f"{name} is None, expected an array")
    if is_masked(value):
        raise TypeError(
            f"{name} has masked entries, expected a plain array: "
            "pass its .data, with sample_weight=~mask"
        )
    sparse = sys.modules.get("scipy.sparse")
    if sparse is not None and sparse.issparse(value):
        raise TypeError(
            f"{name} is a sparse {type(value).__name__}, expected a dense array: "
            "pass its .toarray(), or class ids in place of one-hot rows"
        )
    if is_dask_array(value) and not isinstance(value, sys.modules["dask.array.core"].Array):
        # Planned arrays lack parts that lazy losses are built from, such as a graph's layers.
        raise TypeError(
            f"{name} is a Dask array with query planning, expected a plain one: "
            'set Dask\'s "array.query-planning" to False before dask.array is imported'
        )
    if hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None:
        if is_dask_array(value):
            raise DaskArrayError(
                f"{name} is a Dask array, which this function does not take: "
                ".compute() it, or call the function on each chunk with map_blocks"
            )
        raise TypeError(
            f"{name} is a Dask collection of type {type(value).__name__}, expected an array"
        )


def _from_array_like(name: str, value: Any) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name} cannot be read as an array: {error}") from error


def _from_sequence(name: str, items: Sequence[Any]) -> Array:
    """NumPy would drop the items' masks and nulls, so each is read as an argument of its own."""
    if _holds_containers(items):
        items = [
            item if is_dask_array(item) else as_array(f"{name}[{i}]", item)
            for i, item in enumerate(items)
        ]
    return _from_array_like(name, items)


def _holds_containers(items: Sequence[Any]) -> bool:
    # Level by level, since a Python call for each row would outlast the conversion.
    for _ in range(MOST_AXES):
        kinds = {k for k in set(map(type, items)) if not issubclass(k, _SCALARS)} - {np.ndarray}
        if not kinds or not kinds.issubset(_SEQUENCES):
            return bool(kinds)
        items = list(chain.from_iterable([item for item in items if type(item) in kinds]))
    return False


def _from_cuda(value: Any) -> Array:
    cupy = cupy_module()
    # The exchange makes CuPy's current stream wait for the one that produced the values.
    with cupy.cuda.Device(value.__dlpack_device__()[1]):
        return cupy.from_dlpack(value)


def bfloat16() -> Any:
    try:
        return import_module("ml_dtypes").bfloat16
    except ImportError as error:
        raise ImportError("bfloat16 arrays need the ml_dtypes package") from error


def _from_torch(name: str, tensor: Any, torch: Any) -> Array:
    tensor = plain_tensor(name, tensor, torch)
    if tensor.is_cuda:
        return _from_cuda(tensor)
    if tensor.dtype == torch.bfloat16:  # which NumPy cannot take directly
        return _shared_with(tensor.view(torch.int16)).view(bfloat16())
    try:
        return _shared_with(tensor)
    except (BufferError, RuntimeError) as error:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}, expected one that NumPy has: pass its .float()"
        ) from error


def _shared_with(tensor: Any) -> Array:
    # .numpy() keeps the storage from ever being resized, but early NumPy 2's DLPack is read-only.
    array = np.from_dlpack(tensor)
    return array if array.flags.writeable else tensor.numpy()
