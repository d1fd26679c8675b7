"""The host runner catches each kind of fault that it claims to. Each is planted in turn."""

import numpy as np
import pytest

from tests.support.cuda_on_host import fake_cupy
from tests.support.cuda_on_host.runner import KernelError

SOURCE = """
extern __shared__ uint4 shared[];
struct Shift { int by; float times; };
extern "C" __global__ void rotate(const float* from, float* to, Shift shift) {
    float* staged = (float*)shared;
    int i = threadIdx.x, at = blockIdx.x * 64 + i;
    staged[i] = from[at];
    __syncthreads();
    float x = staged[(i + shift.by) % 64] * shift.times;
    __syncthreads();  // before reuse
    staged[i] = __shfl_xor_sync(~0u, x, 1);
    to[at] = staged[i];
}
"""
SHIFT = np.array([(2, 0.5)], [("by", np.int32), ("times", np.float32)])


def rotate(source=SOURCE, shift=SHIFT, shared_mem=260):
    values, result = fake_cupy.asarray(np.arange(128, dtype="f4")), fake_cupy.zeros(128, "f4")
    fake_cupy.RawKernel(source, "rotate")(
        (2,), (64,), (values, result, shift), shared_mem=shared_mem
    )
    return result.get()


def test_the_sound_kernel_is_right():
    rotated = np.roll(np.arange(128).reshape(2, 64), -2, axis=1) / 2
    np.testing.assert_array_equal(rotate(), rotated.reshape(-1, 2)[:, ::-1].ravel())


@pytest.mark.parametrize(
    ("sound", "faulty", "message"),
    [
        ("__syncthreads();\n    float x", "float x", "unset shared memory"),
        ("staged[i] = from[at];", "staged[i / 2] = from[at];", "race after a write"),
        ("__syncthreads();  // before reuse", "", "race after a (read|write)"),
        ("to[at] =", "to[i] =", "race after a write in block 1"),
        ("to[at] =", "to[at] = to[at ^ 1] +", "race"),
        ("from[at]", "from[at + 1]", "out-of-bounds read in block 1, thread 63"),
        ("to[at] =", "to[at - 1] =", "out-of-bounds write in block 0, thread 0"),
        ("= staged[i];", "= staged[64];", "unset shared memory"),
        ("= staged[i];", "= staged[65];", "out-of-bounds read"),
        ("from[at]", "((const uint4*)(from + 1))->x", "misaligned"),
        ("__syncthreads();  // before", "if (i < 40) __syncthreads();  //", "divergent|absent"),
        ("staged[i] = __shfl", "if (i % 32 < 20) staged[i] = __shfl", "absent lanes"),
        ("(i + shift.by)", "(i + shift.by * 0x7fffffff)", "integer overflow"),
    ],
)
def test_planted_fault(sound, faulty, message):
    assert sound in SOURCE
    with pytest.raises(KernelError, match=message):
        rotate(SOURCE.replace(sound, faulty))
    test_the_sound_kernel_is_right()


@pytest.mark.parametrize(
    ("shift", "message"),
    [
        (1.0, "argument 2 has the wrong type"),
        (SHIFT.astype([("by", "f4"), ("times", "f4")]), r"argument 2\.by"),
        (SHIFT.astype([("times", "f4"), ("by", "i4")]), r"argument 2\.times"),
    ],
)
def test_wrong_argument_type(shift, message):
    with pytest.raises(TypeError, match=message):
        rotate(shift=shift)


def test_shared_memory_beyond_what_was_asked_for():
    with pytest.raises(KernelError, match="were not asked for"):
        rotate(shared_mem=64 * 1024)
