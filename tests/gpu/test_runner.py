"""The host runner catches each kind of fault that it claims to. Each is planted in turn."""

import numpy as np
import pytest

from cylos.gpu._job import ARGUMENT
from tests.support.cuda_on_host.building import BuildError
from tests.support.cuda_on_host.runner import KernelError, check_layout
from tests.support.gpu_kernels import every_kernel

SOURCE = """
extern __shared__ uint4 shared_memory[];
struct Shift { int by; float times; };
extern "C" __global__ void rotate(const float* from, float* to, Shift shift) {
    float* staged = (float*)shared_memory;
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
CLUSTERED = """
#include <cuda_pipeline_primitives.h>
extern __shared__ uint4 shared_memory[];
extern "C" __global__ void __cluster_dims__(2) swap(const float* from, float* to) {
    int i = threadIdx.x, at = blockIdx.x * 32 + i;
    __pipeline_memcpy_async(shared_memory + i, from + 4 * at, 16);
    __pipeline_wait_prior(0);
    __cluster_barrier_wait();  // before reading
    ((uint4*)to)[at] = *(uint4*)__cluster_map_shared_rank(shared_memory + i, 1 - blockIdx.x % 2);
    __cluster_barrier_wait();  // before leaving
}
"""
EACH = """extern "C" __global__ void each(const {0}* x, {0}* y) {{
    y[threadIdx.x] = {1}(x[threadIdx.x]);
}}"""


def run(cupy, source, name, grid, block, values, *more, shared_mem=0):
    result = cupy.zeros(values.shape, values.dtype)
    arguments = cupy.asarray(values), result, *more
    cupy.RawKernel(source, name)((grid,), (block,), arguments, shared_mem=shared_mem)
    return result.get()


@pytest.fixture
def rotate(cupy):
    def rotate(source=SOURCE, shared_mem=260):
        # The pool rounds sizes up to 512 bytes. Arrays that filled those could be neighbours, and a
        # read past the end of one would then be a valid read of the other.
        values = np.arange(192, dtype="f4")
        # A pool of their own keeps them from lying next to an array that another test has left.
        with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
            return run(cupy, source, "rotate", 3, 64, values, SHIFT, shared_mem=shared_mem)

    return rotate


def test_the_sound_kernel_is_right(rotate):
    rotated = np.roll(np.arange(192).reshape(3, 64), -2, axis=1) / 2
    np.testing.assert_array_equal(rotate(), rotated.reshape(-1, 2)[:, ::-1].ravel())


@pytest.mark.parametrize(
    ("sound", "faulty", "message"),
    [
        ("__syncthreads();\n    float x", "float x", "unset shared memory"),
        ("staged[i] = from[at];", "staged[i / 2] = from[at];", "race after a write"),
        ("__syncthreads();  // before reuse", "", "race after a (read|write)"),
        ("to[at] =", "to[i] =", "race after a write in block 1"),
        ("to[at] =", "to[at] = to[at ^ 1] +", "race"),
        ("from[at]", "from[at + 1]", "out-of-bounds read in block 2, thread 63"),
        ("to[at] =", "to[at - 1] =", "out-of-bounds write in block 0, thread 0"),
        ("= staged[i];", "= staged[64];", "unset shared memory"),
        ("= staged[i];", "= staged[65];", "out-of-bounds read"),
        ("from[at]", "((const uint4*)(from + 1))->x", "misaligned"),
        ("__syncthreads();  // before", "if (i < 40) __syncthreads();  //", "divergent|absent"),
        ("staged[i] = __shfl", "if (i % 32 < 20) staged[i] = __shfl", "absent lanes"),
        ("(i + shift.by)", "(i + shift.by * 0x7fffffff)", "integer overflow"),
    ],
)
def test_planted_fault(rotate, sound, faulty, message):
    assert sound in SOURCE
    with pytest.raises(KernelError, match=message):
        rotate(SOURCE.replace(sound, faulty))
    test_the_sound_kernel_is_right(rotate)


@pytest.mark.parametrize(
    ("sound", "faulty", "message"),
    [
        ("__pipeline_wait_prior(0);", "", "unset shared memory"),
        ("__cluster_barrier_wait();  // before reading", "", "may not have started"),
        ("__cluster_barrier_wait();  // before leaving", "", "block that has left"),
        ("// before reading", "\nshared_memory[i].x = 0;", "race after a read"),
        (
            "__cluster_barrier_wait();  // before l",
            "if (blockIdx.x % 2 == 1) __cluster_barrier_wait();//",
            "left|divergent",
        ),
        ("from + 4 * at", "from + 4 * at + 1", "misaligned copy"),
    ],
)
def test_planted_fault_in_a_cluster(cupy, sound, faulty, message):
    values = np.arange(512, dtype="f4")
    with pytest.raises(KernelError, match=message):
        run(cupy, CLUSTERED.replace(sound, faulty), "swap", 4, 32, values, shared_mem=512)
    swapped = run(cupy, CLUSTERED, "swap", 4, 32, values, shared_mem=512)
    np.testing.assert_array_equal(swapped, values.reshape(2, 2, -1)[:, ::-1].ravel())


def test_a_write_to_a_block_that_may_not_have_started(cupy):
    early = "*(uint4*)__cluster_map_shared_rank(shared_memory + i, 1) = {};\n    __pipeline_memcpy"
    source = CLUSTERED.replace("__pipeline_memcpy", early)
    with pytest.raises(KernelError, match="may not have started"):
        run(cupy, source, "swap", 4, 32, np.zeros(512, "f4"), shared_mem=512)


@pytest.mark.parametrize(
    ("body", "sectors"),
    [
        ("y[i] = x[i];", 4),
        ("y[i] = x[i + 1];", 5),
        ("y[i] = x[8 * i];", 32),
        ("for (int k = 0; k < 8; k++) y[i + 32 * k] = x[i + 32 * k];", 32),
        ("for (int k = 0; k < 8; k++) y[i + 32 * k] = x[8 * i + k];", 256),
        ("((uint4*)y)[i] = ((const uint4*)x)[i];", 16),
    ],
)
def test_sectors_are_counted_for_each_instruction_of_a_warp(cupy, driver, body, sectors):
    source = 'extern "C" __global__ void f(const float* x, float* y) { int i = threadIdx.x; %s }'
    x, y = cupy.zeros(256, "f4"), cupy.zeros(256, "f4")
    with driver.counting() as traffic:
        cupy.RawKernel(source % body, "f")((1,), (32,), (x, y))
    assert traffic.sectors[x.data.ptr] == sectors


def test_shared_memory_beyond_what_was_asked_for(rotate):
    with pytest.raises(KernelError, match="were not asked for"):
        rotate(shared_mem=64 * 1024)


@pytest.mark.parametrize(("c_type", "dtype", "kept"), [("float", "f4", 0), ("double", "f8", 1)])
def test_only_float32_subnormals_are_flushed(cupy, c_type, dtype, kept):
    values = np.repeat(np.array([1, 0.25], dtype) * np.finfo(dtype).tiny, 16)
    halves = run(cupy, EACH.format(c_type, "0.5f * "), "each", 1, 32, values)
    np.testing.assert_array_equal(halves, values / 2 * kept)


def test_exponentials_err_by_two_ulps_either_way(cupy):
    x = np.linspace(-3, 0, 32, dtype="f4")
    found = run(cupy, EACH.format("float", "exp"), "each", 1, 32, x)
    errors = found.view("i4") - np.exp(x.astype(float)).astype("f4").view("i4")
    assert (set(errors[:-1]), errors[-1]) == ({-2, 2}, 0)


def test_python_and_cuda_lay_out_a_job_alike():
    check_layout(every_kernel()[0].source, "Argument", ARGUMENT)
    check_layout(SOURCE, "Shift", SHIFT.dtype)
    with pytest.raises(BuildError, match=r"Shift\.times differs"):
        check_layout(SOURCE, "Shift", np.dtype([("times", "f4"), ("by", "i4")]))
