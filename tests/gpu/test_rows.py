"""Which regime a row takes, how often it is read, and how often its threads meet."""

import numpy as np
import pytest

import cylos
from cylos.gpu import _backend
from cylos.gpu._job import ARGUMENT
from tests.conformance.test_regimes import CLASS_REGIMES, class_problem
from tests.reference.expected import expected
from tests.support.arrays import BFLOAT16
from tests.support.cuda_on_host.driver import DEVICES
from tests.support.on_device import LOW_LIMITS, upload


def regime_of(launch):
    job = np.frombuffer(launch.arguments, ARGUMENT, 1)[0]["job"]
    threads = job["threads_per_item"]
    unit = "thread" if threads == 1 else "warp" if threads <= 32 else "block"
    ways = {"split": job["sections"], "streamed": job["is_streamed"], "tiled": job["is_tiled"]}
    how = next((way for way, is_taken in ways.items() if is_taken), "kept")
    return "cluster" if launch.kernel.cluster > 1 else unit, how


def test_the_conformance_sizes_reach_every_regime(cupy, driver, rng, monkeypatch):
    monkeypatch.setattr(_backend, "LIMITS", LOW_LIMITS)
    regimes = set()
    for regime in CLASS_REGIMES:
        logits, target, keywords = class_problem(rng, regime, "plain", np.float32)
        driver.launches.clear()
        cylos.cross_entropy.grad(upload(cupy, logits), upload(cupy, target), **keywords)
        regimes.add(regime_of(next(x for x in driver.launches if "EntropyRow" in x.kernel.source)))
    assert regimes >= {
        *((unit, "tiled") for unit in ("thread", "warp")),
        *((unit, "kept") for unit in ("warp", "block", "cluster")),
        *(("thread", "split"), ("block", "split"), ("cluster", "streamed")),
    }


def row_launches(driver):
    return [launch for launch in driver.launches if "struct SoftmaxRow" in launch.kernel.source]


@pytest.mark.parametrize(
    ("capability", "classes", "dtype", "options", "most_reads"),
    [
        *((90, n, np.float32, {}, 1) for n in (1000, 32768, 50257, 131072, 200_019)),
        (90, 262144, np.float32, {}, 1.5),
        (90, 262144, BFLOAT16, {"label_smoothing": 0.1, "z_loss": 0.1}, 1),
        (90, 500_001, np.float32, {}, 2),
        (80, 20_001, np.float32, {}, 1),
        (80, 50257, BFLOAT16, {}, 1),
        (80, 128256, BFLOAT16, {"z_loss": 0.1}, 1.8),
        (75, 1000, np.float32, {}, 1),
        (75, 262144, np.float32, {}, 2),
    ],
    ids=str,
)
def test_a_wide_row_is_read_once_if_it_fits_and_at_most_twice_in_one_launch(
    cupy, driver, rng, capability, classes, dtype, options, most_reads
):
    logits, labels = rng.standard_normal((2, classes)).astype(dtype), np.array([0, classes - 1])
    with cupy.cuda.Device(list(DEVICES).index(capability)):
        arrays = cupy.asarray(logits), cupy.asarray(labels)
    with driver.counting() as traffic:
        value, grad = cylos.cross_entropy.value_and_grad(*arrays, **options)
    [launch] = row_launches(driver)
    # Each thread also reads its row's label's logit, which a cache serves.
    of_labels = launch.grid * launch.block * logits.itemsize
    reads = traffic.bytes_read[arrays[0].data.ptr]
    assert logits.nbytes <= reads <= most_reads * logits.nbytes + of_labels
    want = expected("cross_entropy", logits, labels, **options)
    want.value.check(value.get())
    want.grad.check(grad.get())


@pytest.mark.parametrize("classes", [50257, 262144])
def test_a_value_alone_takes_one_read_and_no_cluster(cupy, driver, rng, classes):
    logits, labels = rng.standard_normal((2, classes), np.float32), np.array([0, classes - 1])
    on_device = cupy.asarray(logits)
    with driver.counting() as traffic:
        value = cylos.cross_entropy(on_device, cupy.asarray(labels))
    [launch] = row_launches(driver)
    assert launch.kernel.cluster == 1
    of_labels = launch.grid * launch.block * logits.itemsize
    assert traffic.bytes_read[on_device.data.ptr] <= logits.nbytes + of_labels
    expected("cross_entropy", logits, labels).value.check(value.get())


@pytest.mark.parametrize(("capability", "most_reads"), [(90, 1), (80, 2)])
def test_so_are_a_student_and_its_teacher(cupy, driver, rng, capability, most_reads):
    logits = rng.standard_normal((2, 1, 151936)).astype(BFLOAT16)
    with cupy.cuda.Device(list(DEVICES).index(capability)):
        arrays = [*map(cupy.asarray, logits)]
    with driver.counting() as traffic:
        cylos.distillation_loss.value_and_grad(*arrays)
    assert len(row_launches(driver)) == 1
    for array in arrays:
        assert array.nbytes <= traffic.bytes_read[array.data.ptr] <= most_reads * array.nbytes


def test_strided_classes_are_read_at_most_twice(cupy, driver, rng):
    logits, labels = cupy.asarray(rng.random((3000, 16), np.float32)), cupy.zeros(16, int)
    with driver.counting() as traffic:
        cylos.cross_entropy.value_and_grad(logits, labels, axis=0)
    # The eight threads that merge a row's sections also read its label's logit.
    assert traffic.bytes_read[logits.data.ptr] == 2 * logits.nbytes + 16 * 8 * 4


@pytest.mark.parametrize("classes", [1000, 50257])
def test_an_ignored_row_is_not_read(cupy, driver, classes):
    logits = cupy.zeros((2, classes), np.float32)
    with driver.counting() as traffic:
        grad = cylos.cross_entropy.grad(logits, cupy.asarray([-100, -100]))
    assert not grad.get().any()
    assert traffic.bytes_read[logits.data.ptr] == 0


@pytest.mark.parametrize(
    ("call", "stages", "writes"),
    [
        (lambda x, ids: cylos.cross_entropy.grad(x, ids), 1, True),
        (
            lambda x, ids: cylos.cross_entropy.grad(x, ids, label_smoothing=0.1, softcap=30.0),
            1,
            True,
        ),
        (lambda x, ids: cylos.token_statistics(x, ids), 1, False),
        (lambda x, ids: cylos.token_statistics.grad(x, ids, grad_entropy=1.0), 1, True),
        (lambda x, _: cylos.distillation_loss.grad(x, x), 1, True),
        (lambda x, _: cylos.distillation_loss.grad(x, x, beta=0.5), 2, True),
    ],
)
@pytest.mark.parametrize("capability", [90, 80])
def test_a_row_has_one_barrier_for_each_stage(cupy, driver, rng, call, stages, writes, capability):
    with cupy.cuda.Device(list(DEVICES).index(capability)):
        logits = cupy.asarray(rng.standard_normal((1, 128256)).astype(BFLOAT16))
        labels = cupy.zeros(1, int)
    with driver.counting() as traffic:
        call(logits, labels)
    [launch] = row_launches(driver)
    others = sum(other.grid for other in driver.launches) - launch.grid  # these sum the weights
    assert stages * launch.grid <= traffic.block_barriers <= stages * launch.grid + others
    # A cluster also meets once when it starts, however many rows it then takes.
    assert traffic.cluster_barriers == (1 + stages if capability == 90 and writes else 0)
