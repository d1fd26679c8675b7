"""What cuBLAS is given for a linear layer of a half type."""

import ml_dtypes
import numpy as np
import pytest

import cylos
from tests.support.arrays import FLOATS
from tests.support.cuda_on_host.driver import DEVICES
from tests.support.on_device import OnDevice

HALVES = [dtype for dtype in FLOATS if dtype.itemsize == 2]


def products_of(cupy, dtype):
    from cupy_backends.cuda.libs import cublas

    input, weight = cupy.zeros((16, 8), dtype), cupy.zeros((21, 8), dtype)
    cublas.products.clear()
    cylos.linear_cross_entropy.value_and_grad(input, weight, cupy.zeros(16, int))
    return weight, list(cublas.products)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_halves_are_multiplied_where_they_lie_into_float32(cupy, dtype):
    weight, products = products_of(cupy, dtype)
    assert {(a.dtype, b.dtype, c.dtype) for a, b, c in products} == {(dtype, dtype, np.dtype("f4"))}
    assert [a.ctypes.data for a, _, _ in products].count(weight.data.ptr) == 2
    matrices = [matrix for product in products for matrix in product]
    assert not any(matrix.ctypes.data % 16 or max(matrix.strides) % 16 for matrix in matrices)


def test_bfloat16_is_widened_on_a_device_without_tensor_cores_for_it(cupy):
    with cupy.cuda.Device(list(DEVICES).index(75)):
        found = {
            str(dtype): {a.dtype.name for a, _, _ in products_of(cupy, dtype)[1]}
            for dtype in HALVES
        }
    assert found == {"float16": {"float16"}, "bfloat16": {"float32"}}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_weights_total_goes_straight_into_a_float32_out(
    cupy, several_chunks, rng, dtype, order
):
    """The chunks' gradients grow, so that float16's unit has to as well."""
    input, weight = (rng.standard_normal((n, 8)).astype(dtype) for n in (40, 21))
    call, scales = (input, weight, np.arange(40) % 21), {"sample_weight": np.geomspace(1, 100, 40)}
    out, keywords = np.empty((21, 8), np.float32, order), {"wrt": "linear_weight", **scales}
    OnDevice(cupy).linear_cross_entropy.grad(*call, out=out, **keywords)
    wanted = cylos.linear_cross_entropy.grad(*(a.astype(float) for a in call), **keywords)
    eps = float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(out, wanted, 0, eps * abs(wanted).max())
