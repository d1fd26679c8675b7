"""The same values in awkward layouts."""

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.float16), BFLOAT16]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]


def _placed(array, holder):
    holder[...] = array
    return holder


def _inside(array, outer_shape, index):
    """A view of a larger array whose other elements would spoil a result that read them."""
    outer = np.full(outer_shape, 77 if array.dtype.kind in "iub" else np.nan, array.dtype)
    return _placed(array, outer[(*index, ...)])


def contiguous(array):
    return array.copy()


def fortran(array):
    return array.copy(order="F")


def rotated(array):
    """The first axis is innermost."""
    return np.moveaxis(np.moveaxis(array, 0, -1).copy(), -1, 0) if array.ndim else array.copy()


def step2(array):
    return _inside(array, [2 * n for n in array.shape], [slice(None, None, 2)] * array.ndim)


def sliced(array):
    return _inside(array, [n + 1 for n in array.shape], [slice(1, None)] * array.ndim)


def backwards(array):
    return _inside(array, array.shape, [slice(None, None, -1)] * array.ndim)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    raw = np.zeros(array.nbytes + 1, np.uint8)
    return _placed(array, raw[1:].view(array.dtype).reshape(array.shape))


def byte_swapped(array):
    return array.copy() if array.dtype == BFLOAT16 else array.astype(array.dtype.newbyteorder())


STRIDED_LAYOUTS = [contiguous, fortran, rotated, step2, sliced, backwards]
LAYOUTS = [*STRIDED_LAYOUTS, read_only, unaligned, byte_swapped]


def bits(*results):
    return [np.asarray(result).tobytes() for result in results]
