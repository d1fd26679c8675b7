"""The CPU's own product of matrices, which cylos.torch gives its linear heads."""

from importlib import import_module

import numpy as np
import pytest

from cylos.cpu import _backend as cpu
from tests.support import arrays


@pytest.fixture(autouse=True, params=cpu.SIMD_LEVELS)
def level(request, monkeypatch):
    monkeypatch.setattr(cpu, "_kernels", import_module(f"cylos._kernels_{request.param}"))
    if request.param == "avx512" and not cpu.has_fast_products():
        pytest.skip("this processor is not given that instruction")


@pytest.fixture(params=[arrays.BFLOAT16, np.float32], ids=["bfloat16", "float32"])
def factors(request, rng):
    def factors(rows, length, columns):
        shapes = (rows, length), (length, columns)
        return [rng.standard_normal(shape).astype(request.param) for shape in shapes]

    return factors


def product(a, b, order="C", threads=2):
    out = np.full((len(a), b.shape[1]), np.nan, np.float32, order)
    cpu.multiply_matrices(a, b, out, False, threads)
    return out


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (3, 7, 1), (1, 6, 70), (64, 512, 64), (65, 1031, 130), (600, 18, 529)],
    ids=str,
)
@pytest.mark.parametrize("first", [arrays.contiguous, arrays.fortran, arrays.sliced])
@pytest.mark.parametrize("second", [arrays.contiguous, arrays.fortran, arrays.sliced])
@pytest.mark.parametrize("order", "CF")
def test_whole_numbers_are_multiplied_and_added_exactly(factors, shape, first, second, order):
    a, b = (np.rint(8 * each).astype(each.dtype) for each in factors(*shape))
    a, b = first(a), second(b)
    out, exact = product(a, b, order), a.astype(float) @ b.astype(float)
    np.testing.assert_array_equal(out, exact)
    cpu.multiply_matrices(a, b, out, True, 2)
    np.testing.assert_array_equal(out, 2 * exact)


def test_a_rows_bits_depend_on_neither_the_other_rows_nor_the_threads(factors):
    a, b = factors(200, 777, 300)
    whole = product(a, b, threads=1)
    np.testing.assert_allclose(whole, a.astype(float) @ b.astype(float), 0, 1e-4)
    again = product(a, b, threads=5), product(a[70:71], b)
    assert arrays.bits(*again) == arrays.bits(whole, whole[70:71])


def test_a_nan_or_an_infinity_stays_in_its_row_and_its_column(factors):
    a, b = factors(70, 9, 70)
    a[3, 8], b[0, 66] = np.nan, np.inf
    rows, columns = np.indices((70, 70))
    np.testing.assert_array_equal(~np.isfinite(product(a, b)), (rows == 3) | (columns == 66))
