"""addcmul and addcdiv, the fused updates that optimisers are made of."""

from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import zip_longest
from typing import Any

import numpy as np

from cylos._core.arrays import dtypes
from cylos._core.arrays.conversion import Array, as_array
from cylos._core.arrays.dimensions import require_aligned, with_dimensions
from cylos._core.arrays.dtypes import Dtype
from cylos._core.arrays.views import Shape, View, memory_order, require_countable
from cylos._core.calls.front import result_of
from cylos._core.calls.prepared import Call
from cylos._core.declarations.kernel import Kernel
from cylos._core.declarations.options import is_scalar, shown
from cylos._core.plan import Pipeline, Plan, Space
from cylos._core.planning.results import Results
from cylos.gpu._drivers import in_strips
from cylos.gpu._grid import Launch, Limits, c_type_of
from cylos.gpu._source import CudaKernel

_TENSORS = ("input", "tensor1", "tensor2")
_PYTHON_SCALARS = (bool, int, float, complex)


def _on_gpu(divides: str, plan: Plan, limits: Limits) -> list[Launch]:
    result = plan.operands["result"]
    if result.dtype.kind in "iu":
        c_type, call = "double", "combine_integers(job)"
    elif result.dtype.kind == "c":
        c_type = c_type_of(plan)
        call = f"combine_complexes<{divides}>(job)"
    else:
        c_type = c_type_of(plan, result)
        call = f"combine_reals<{divides}>(job)"
    kernel = CudaKernel(plan.kernel, ("elementwise/strips", "ops/arithmetic"), call, c_type)
    return in_strips(plan, limits, kernel)


_ADDCMUL, _ADDCDIV = (
    Kernel(
        name,
        cpu=f"arithmetic.run_{name}",
        gpu=partial(_on_gpu, divides),
        # `value` is an array to the kernels, since it may be complex, or an integer of 64 bits.
        reads=[*_TENSORS, "coefficient"],
        writes=["result"],
    )
    for name, divides in [("addcmul", "false"), ("addcdiv", "true")]
)


def addcmul(
    input: Array, tensor1: Array, tensor2: Array, *, value: complex = 1, out: Array | None = None
) -> Array:
    """Return input + (value * tensor1) * tensor2, in one pass.

    Parameters
    ----------
    input, tensor1, tensor2 : array_like
        They broadcast and promote as in NumPy. Floating-point, complex, or integers, which wrap.
    value : number
        It never promotes.
    out : ndarray, optional
        Receives the result. May be any one of the arrays.

    Returns
    -------
    ndarray
        Of the shape that the arrays broadcast to, and the dtype that they promote to.

    References
    ----------
    PyTorch, `torch.addcmul`.
    https://docs.pytorch.org/docs/stable/generated/torch.addcmul.html

    Examples
    --------
    >>> cylos.addcmul([1, 2], [3, 4], 10, value=2)
    array([61, 82])
    """
    return _combine(_ADDCMUL, (input, tensor1, tensor2), value, out)


def addcdiv(
    input: Array, tensor1: Array, tensor2: Array, *, value: complex = 1, out: Array | None = None
) -> Array:
    """Return input + (value * tensor1) / tensor2, in one pass.

    Parameters
    ----------
    input, tensor1, tensor2 : array_like
        They broadcast and promote as in NumPy. At least one is floating-point or complex.
    value : number
        It never promotes.
    out : ndarray, optional
        Receives the result. May be any one of the arrays.

    Returns
    -------
    ndarray
        Of the shape that the arrays broadcast to, and the dtype that they promote to.

    References
    ----------
    PyTorch, `torch.addcdiv`.
    https://docs.pytorch.org/docs/stable/generated/torch.addcdiv.html

    Examples
    --------
    >>> cylos.addcdiv([1.0, 2.0], [3, 4], 8, value=2)
    array([1.75, 3.  ])
    """
    return _combine(_ADDCDIV, (input, tensor1, tensor2), value, out)


def _combine(kernel: Kernel, tensors: tuple[Any, ...], value: Any, out: Array | None) -> Array:
    input, tensor1, tensor2 = tensors
    arrays = {"input": input, "tensor1": tensor1, "tensor2": tensor2}
    if type(input) is type(tensor1) is type(tensor2) is np.ndarray:
        dtype = _promote(kernel, input.dtype, tensor1.dtype, tensor2.dtype)
    else:
        dtype = _convert(kernel, arrays)
    arrays["coefficient"] = _coefficient(value, dtype)
    outs = {} if out is None else {"result": out}
    return result_of(Call((kernel, dtype), arrays, {}, outs, planner=_plan), _TENSORS)


def _convert(kernel: Kernel, arguments: dict[str, Any]) -> Dtype:
    """Make arrays of the arguments. A Python scalar takes the dtype that the others lead to."""
    if named := with_dimensions(arguments):
        require_aligned(named, {name: (*range(-a.ndim, 0),) for name, a in named.items()})
    scalars = {name: value for name, value in arguments.items() if type(value) in _PYTHON_SCALARS}
    arguments |= {name: as_array(name, v) for name, v in arguments.items() if name not in scalars}
    kinds: list[Any] = [getattr(value, "dtype", type(value)) for value in arguments.values()]
    dtype = _promote(kernel, *kinds)
    arguments |= {name: _scalar_array(name, value, dtype) for name, value in scalars.items()}
    return dtype


@lru_cache(maxsize=256, typed=True)
def _promote(kernel: Kernel, *kinds: Dtype | type) -> Dtype:
    for name, kind in zip(_TENSORS, kinds, strict=True):
        if isinstance(kind, type):
            continue
        if not dtypes.is_number(kind):
            raise TypeError(f"{name} has dtype {kind}, expected numbers")
        dtypes.float_dtype(name, kind)  # refuses long double
    dtype: Dtype = np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds))
    if dtype.kind == "b" or (kernel is _ADDCDIV and dtypes.is_integer(dtype)):
        raise TypeError(
            f"input, tensor1 and tensor2 promote to {dtype}, expected one of them to be a float"
        )
    return dtype.newbyteorder("=")


def _scalar_array(name: str, scalar: complex, dtype: Dtype) -> Array:
    try:
        with np.errstate(over="ignore"):  # a float becomes inf, as it does in the kernels
            return np.asarray(scalar, dtype)
    except (OverflowError, TypeError) as error:  # bfloat16 raises the second
        raise ValueError(
            f"{name} is {shown(scalar)}, expected a value that {dtype} holds"
        ) from error


def _coefficient(value: Any, dtype: Dtype) -> Array:
    if dtype.kind == "f" and (type(value) is float or (type(value) is int and abs(value) < 2**53)):
        return np.asarray(float(value))
    if type(value) not in _PYTHON_SCALARS:
        if not is_scalar(value, dtypes.is_number):
            raise TypeError(f"value is {shown(value)}, expected a number")
        value = np.asarray(value).item()
    if dtype.kind == "c":
        return _scalar_array("value", value, np.dtype(np.complex128))
    if isinstance(value, complex):
        raise TypeError(f"value is {value}, expected a real number for arrays of {dtype}")
    if not dtypes.is_integer(dtype):
        return _scalar_array("value", value, dtypes.FLOAT64)
    if value % 1 != 0:
        raise ValueError(f"value is {value}, expected a whole number for arrays of {dtype}")
    return np.asarray(int(value) % 2**64, np.uint64)


def _broadcast_shape(views: Mapping[str, View]) -> Shape:
    """np.broadcast_shapes would fail beyond 32 axes."""
    axes = zip_longest(*(views[name].shape[::-1] for name in _TENSORS), fillvalue=1)
    lengths = [set(axis) - {1} or {1} for axis in axes]
    if any(len(different) > 1 for different in lengths):
        found = ", ".join(f"{views[name].shape} for {name}" for name in _TENSORS)
        raise ValueError(f"shapes are {found}, expected them to broadcast together")
    return tuple(length for (length,) in reversed(lengths))


def _plan(
    views: Mapping[str, View], outs: Mapping[str, View], query: tuple[Kernel, Dtype]
) -> Pipeline:
    kernel, dtype = query
    shape, results = _broadcast_shape(views), Results(outs)
    require_countable("input, as broadcast,", shape)
    read = {name: view.broadcast_to(shape, "the result's shape") for name, view in views.items()}
    order = memory_order(max(read.values(), key=lambda view: np.count_nonzero(view.strides)))
    written = {"result": results.add("result", [dtype], shape, order)}
    is_double = dtype in (np.float64, np.complex128)
    plan = Plan(kernel, is_double, Space(shape, order), read | written)
    return Pipeline([plan], results.allocations)
