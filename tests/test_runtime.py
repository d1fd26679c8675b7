"""Threads, SIMD levels and importing."""

import os
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import cylos
from cylos import _runtime, _threads
from cylos.cpu import _backend as cpu
from tests.reference.expected import nameable
from tests.support import arrays
from tests.support.operators import flat
from tests.support.processes import output_of, python

needs_openmp = pytest.mark.skipif(_runtime.openmp() is None, reason="a serial build")


@pytest.mark.parametrize("shape", [(30011, 7), (100, 2003), (2, 100003)], ids=str)
@pytest.mark.parametrize("layout", [arrays.contiguous, arrays.fortran])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_same_bits_at_any_thread_count(entry, rng, set_threads, shape, layout, dtype):
    input, *rest = entry.sample(rng, shape)
    input, weights = layout(input.astype(dtype)), rng.random(shape[0])
    results = []
    for threads in 1, 2, 3, 2:
        set_threads(threads)
        pair = entry.loss.value_and_grad(input, *rest, sample_weight=weights, reduction="mean")
        results.append(arrays.bits(*flat(pair)))
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("shape", [(30011, 7), (3, 40009), (30, 70, 50)], ids=str)
@pytest.mark.parametrize("axis", [0, -1])
def test_partial_sums_have_the_same_bits_at_any_thread_count(entry, rng, set_threads, shape, axis):
    given = entry.named(entry.sample(rng, shape[: entry.max_ndim]))
    if entry.over_classes and entry.targets:
        given["target"] = entry.targets[0](rng, shape)
    given |= {name: given[name].take([0], axis) for name in entry.broadcasts}
    keywords = {"wrt": nameable(entry, list(given.values())), "reduce_axes": axis}
    keywords |= {"sample_weight": rng.random(shape[0]), "reduction": "mean"}
    keywords |= {"axis": -1} if entry.has_axis else {}
    results = []
    for threads in 1, 2, 3:
        set_threads(threads)
        results.append(arrays.bits(*flat(entry.loss.value_and_grad(**given, **keywords))))
    assert all(result == results[0] for result in results)


def test_rows_with_bad_labels_have_the_same_bits_at_any_thread_count(rng, set_threads):
    logits, labels = rng.standard_normal((4000, 100), np.float32), rng.integers(100, size=4000)
    labels[::7], logits[::5, 3], logits[::11, 3] = 100, -np.nan, np.nan
    results = []
    for threads in 1, 2, 3:
        set_threads(threads)
        pair = cylos.cross_entropy.value_and_grad(logits, labels, reduction="none", check=False)
        results.append([array.tobytes() for array in pair])
    assert all(result == results[0] for result in results)


def test_the_callers_floating_point_mode_is_restored():
    cylos.binary_cross_entropy_with_logits(np.full(100_000, 90, np.float32), np.ones(100_000))
    assert (np.float32(1e-38) / 4).view(np.uint32) > 0


def test_set_num_threads_holds_for_the_process_and_leaves_openmp_alone(set_threads):
    requested = _runtime.requested_threads()
    set_threads(5)
    cylos.mse_loss(np.ones(1 << 18), np.ones(1 << 18))
    with ThreadPoolExecutor(1) as pool, threadpool_limits(1):
        assert pool.submit(cylos.get_num_threads).result() == cylos.get_num_threads() == 5
    assert _runtime.requested_threads() == requested


@needs_openmp
@needs_openmp
@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it reads Linux's list of threads")
def test_a_call_with_few_tasks_keeps_the_other_threads_alive():
    script = """if True:
        import os, numpy as np, cylos
        seen = []
        for size in [2**20, 2**15] * 3:
            cylos.set_num_threads(8)  # which also ends any pause that too few cores have caused
            cylos.mse_loss(np.ones(size), np.zeros(size))
            seen.append(set(os.listdir("/proc/self/task")))
        print(len(seen[0]) >= 8, all(threads == seen[0] for threads in seen))
    """
    assert output_of(script) == "True True\n"


def test_the_default_follows_the_environment():
    script = "import cylos; print(cylos.get_num_threads())"
    assert python("-c", script, OMP_NUM_THREADS="3").stdout == "3\n"


@needs_openmp
@pytest.mark.skipif(os.name == "nt", reason="threadpoolctl cannot see a runtime that is built in")
def test_the_default_follows_threadpoolctl():
    with threadpool_limits(1, user_api="openmp"):
        assert cylos.get_num_threads() == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_follows_affinity():
    script = """
import os, cylos
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(cylos.get_num_threads())
"""
    assert python("-c", script).stdout == "1\n"


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/hidden", {"cpu.max": "50000 100000"}, 1),
        (
            "4:memory:/m\n3:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 1024),
    ],
)
def test_container_quota(tmp_path, groups, files, cpus):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert _threads._quota(tmp_path) == cpus


@pytest.mark.parametrize("level", ["", *cpu.SIMD_LEVELS])
def test_the_report_names_the_chosen_level(level):
    report = python("-m", "cylos", CYLOS_SIMD=level).stdout
    facts = dict(line.split(maxsplit=1) for line in report.splitlines())
    assert facts["SIMD:"].startswith(level or cpu.SIMD_LEVELS[-1])
    assert facts["cylos:"] == cylos.__version__
    assert {"OpenMP:", "threads:", "GPU:"} <= set(facts)


def test_a_level_that_the_processor_lacks_is_an_error():
    assert "CYLOS_SIMD is 'neon', expected" in python("-m", "cylos", CYLOS_SIMD="neon").stderr
    with pytest.raises(ImportError, match="supports: baseline, avx2"):
        cpu._choose_level(["baseline", "avx2"], "avx512")


def test_a_source_tree_that_is_not_built_says_so(tmp_path):
    unbuilt = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
    shutil.copytree(Path(cylos.__file__).parent, tmp_path / "cylos", ignore=unbuilt)
    # An editable install's finder would supply the missing modules.
    script = f"""
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
sys.path.insert(0, {str(tmp_path)!r})
import cylos
"""
    assert "is not compiled for this Python" in python("-c", script).stderr


def test_importing_loads_no_third_party_package_but_numpy():
    script = """
import sys
before = set(sys.modules)
import cylos
loaded = {n.split(".")[0] for n in set(sys.modules) - before if hasattr(sys.modules[n], "__file__")}
print(*sorted(n for n in loaded - sys.stdlib_module_names if not n.startswith("_sysconfig")))
"""
    assert python("-c", script).stdout == "cylos numpy\n"


def test_import_leaves_the_gil_as_the_build_has_it():
    is_enabled = getattr(sys, "_is_gil_enabled", lambda: True)()
    assert is_enabled != bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
