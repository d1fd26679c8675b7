"""Whatever it is given, a loss gives the core's result, or PyTorch's outcome, or a clear error."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cylos
from cylos.torch._catalogue import CATALOGUE
from tests.peers.torch_ops.support import ours
from tests.reference import LOSSES
from tests.support import arrays, misuse
from tests.support.calls import calls
from tests.support.effort import fewer_examples
from tests.support.operators import Call, flat, random_call

LEAVES = {name for entry in CATALOGUE.values() for name in entry.predictions}
every_operator = pytest.mark.parametrize("name", CATALOGUE)


def as_tensor(array):
    """With the array's strides, where PyTorch has them. Other dtypes are left as arrays."""
    if type(array) is not np.ndarray:
        return array
    if array.dtype == arrays.BFLOAT16:
        return as_tensor(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype.name == "float8_e5m2":
        return as_tensor(array.view(np.int8)).view(torch.float8_e5m2)
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG" or not array.dtype.isnative:
        return array
    if array.dtype.char == "Q":
        array = array.view(np.uint64)
    if min(array.strides, default=0) < 0:
        array = array.copy()
    with warnings.catch_warnings(action="ignore"):  # of read-only arrays
        return torch.from_numpy(array)


def valid_call(name, rng, shape, dtype=arrays.FLOATS[0]):
    """Return the arguments of a forward call, with a reduction if the operator has one."""
    while (call := random_call(name, rng, shape, dtype)).function.__name__ == "denominator":
        pass
    return {key: value for key, value in call.arguments.items() if key in CATALOGUE[name].types}


def backward(function, arguments, grad_output=None):
    """Return the value, and the gradient of each argument that can have one."""
    tensors = {key: as_tensor(value) for key, value in arguments.items()}
    leaves = [
        tensor.requires_grad_()
        for key, tensor in tensors.items()
        if key in LEAVES and torch.is_tensor(tensor) and tensor.is_floating_point()
    ]
    value = function(**tensors)
    value = value[0] if isinstance(value, tuple) else value
    if not value.requires_grad:
        return [value]
    incoming = torch.ones_like(value) if grad_output is None else grad_output.to(value.dtype)
    return [value, *torch.autograd.grad(value, leaves, incoming.expand(value.shape))]


def check_is_the_cores(name, arguments, grad_output):
    value, *grads = backward(ours(name), arguments, as_tensor(grad_output))
    if value.dtype == torch.float64:  # the kernels then work in that precision
        first = next(iter(arguments))
        arguments = arguments | {first: arguments[first].astype(np.float64)}
    incoming = as_tensor(grad_output).to(value.dtype)
    operator = getattr(cylos, name)
    keyword, *_ = operator._declaration.incoming.values()
    expected = flat(operator(**arguments))[0], operator.grad(**arguments, **{keyword: incoming})
    for actual, wanted in zip([value, *grads], flat(expected), strict=True):
        wanted = as_tensor(wanted).to(actual.dtype)
        torch.testing.assert_close(actual, wanted, equal_nan=True)


def outcome(function, arguments):
    with warnings.catch_warnings(action="ignore"):  # PyTorch's, of broadcasting and the like
        try:
            return backward(function, arguments)
        except Exception as error:
            return error


def check_outcome(name, arguments):
    """An error names its argument, unless the call went to PyTorch and the error is PyTorch's."""
    entry, error = CATALOGUE[name], outcome(ours(name), arguments)
    if not isinstance(error, Exception) or isinstance(error, MemoryError):
        return
    if misuse.is_clear(error, entry.types):
        return
    if type(error) is NotImplementedError and str(error).split()[0] in entry.types:
        return
    shared = {key: value for key, value in arguments.items() if key not in entry.extras}
    if not (entry.counterpart and repr(outcome(entry.counterpart, shared)) == repr(error)):
        raise error


@pytest.mark.parametrize("name", LOSSES)
@fewer_examples(0.3)
@given(data=st.data())
def test_any_valid_call_gives_the_cores_results(name, data):
    entry, arguments = LOSSES[name], {}
    positional, keywords = data.draw(calls(entry, arrays.STRIDED_LAYOUTS, 2000))
    for key, value in (entry.named(positional) | keywords).items():
        if key in entry.predictions:  # only floats have gradients in PyTorch
            value = value.astype(np.float32 if value.dtype.kind in "iub" else value.dtype)
        is_extended = isinstance(value, np.ndarray) and value.dtype.char == "g"
        arguments[key] = value.astype(np.float64) if is_extended else value
    check_is_the_cores(name, arguments, arguments.pop("grad_output", np.array(1.0)))


@pytest.mark.parametrize("name", sorted(CATALOGUE.keys() - LOSSES.keys()))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])  # halves' gradients may be rounded
def test_any_valid_call_without_a_reference_gives_the_cores_results(rng, name, dtype):
    for shape in [(4, 3), (4, 3, 2), (0, 3)] * 5:
        arguments = valid_call(name, rng, shape, np.dtype(dtype))
        if arguments.get("ignore_index", 0) is None:  # which is -100 here, as in PyTorch
            del arguments["ignore_index"]
        if name.startswith("linear"):  # A wider gradient would show the products' rounding.
            arguments |= {key: arguments[key].astype(dtype) for key in LEAVES & arguments.keys()}
        if "teacher_input" in arguments:  # So would a teacher that is narrower than the loss.
            arguments["teacher_input"] = arguments["teacher_input"].astype(np.float64)
        check_is_the_cores(name, arguments, np.array(2.0))


@every_operator
def test_every_odd_value_for_every_argument(name, rng):
    arguments = valid_call(name, rng, (4, 3))
    arguments |= {"reduction": "mean"} if "reduction" in arguments else {}
    for parameter in CATALOGUE[name].types:
        for value in misuse.ODD_VALUES:
            check_outcome(name, arguments | {parameter: value})


@every_operator
def test_every_odd_array_for_every_array(name, rng):
    for dtype, check in (arrays.FLOATS[0], True), (arrays.BFLOAT16, False):
        arguments = valid_call(name, rng, (4, 3, 2), dtype) | {"check": check}
        for key, array in Call(None, arguments).arrays.items():
            for make in misuse.odd_arrays(array):
                check_outcome(name, arguments | {key: make()})


@every_operator
def test_empty_and_high_ranked_shapes(name, rng):
    for _ in range(3):
        call = Call(None, valid_call(name, rng, (4, 3, 2)))
        for length in 4, 3, 2:
            empty = call.with_arrays(lambda array, n=length: misuse.stretched(array, n, 0))
            check_outcome(name, empty.arguments)
        for rank in 33, 64:
            high = call.with_arrays(lambda array, r=rank: misuse.with_rank(array, r))
            check_outcome(name, high.arguments)
