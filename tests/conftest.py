import os
from importlib import import_module

import numpy as np
import pytest
from hypothesis import HealthCheck, is_hypothesis_test, settings

import cylos
from cylos._core.calls import front
from cylos._ops.head import loop
from cylos.cpu import _backend as cpu
from cylos.gpu import _backend
from cylos.gpu._source import CudaKernel
from tests.reference import LOSSES, expected
from tests.support.cuda_on_host.driver import install
from tests.support.cuda_on_host.libraries import cupy_on_host
from tests.support.on_device import LOW_LIMITS, OnDevice

ONE_FOR_EACH = [
    *("binary_cross_entropy_with_logits", "sigmoid_cross_entropy_with_logits", "cross_entropy"),
    *("nll_loss", "multi_margin_loss", "multilabel_margin_loss"),
]

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=50,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("seeded"), max_examples=int(os.environ.get("CYLOS_EXAMPLES", 1000))
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["cpu", "cuda-on-host", "cuda"],
        default="cpu",
        help="where the conformance tests run",
    )
    parser.addoption("--every-kernel", action="store_true", help="have NVRTC compile them all")
    parser.addoption("--rewrite-snapshots", action="store_true", help="accept new signatures")


def pytest_ignore_collect(collection_path, config):
    needs_gpu = collection_path.name.startswith("test_real_gpu")
    return (needs_gpu and config.getoption("backend") != "cuda") or None


def pytest_collection_modifyitems(config, items):
    """On the slow host runner, one loss stands for each driver at the real thresholds."""

    def repeats_another(item):
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        name = parameters.get("entry") or parameters.get("second_order_entry")
        return parameters.get("backend") == "real_limits" and name not in (None, *ONE_FOR_EACH)

    if config.getoption("backend") == "cuda-on-host":
        config.hook.pytest_deselected(items=list(filter(repeats_another, items)))
        items[:] = [item for item in items if not repeats_another(item)]


@pytest.hookimpl(trylast=True)  # so that one case's backends are neighbours, and share a reference
def pytest_generate_tests(metafunc):
    """Random calls are long, and try the planning more than the loops, so one level takes them."""
    if "backend" in metafunc.fixturenames:
        option = metafunc.config.getoption
        is_long = is_hypothesis_test(metafunc.function) and option("hypothesis_profile") != "long"
        levels = [cpu.SIMD_LEVEL] if is_long or os.environ.get("CYLOS_SIMD") else cpu.SIMD_LEVELS
        variants = levels if option("backend") == "cpu" else ["low_limits", "real_limits"]
        metafunc.parametrize("backend", variants, indirect=True)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=list(LOSSES))
def entry(request):
    """Each row of the table of losses."""
    return LOSSES[request.param]


@pytest.fixture(params=[name for name, entry in LOSSES.items() if entry.has_hessian])
def second_order_entry(request):
    return LOSSES[request.param]


@pytest.fixture
def cupy(request):
    """CuPy on a GPU with --backend=cuda, and otherwise on the host."""
    return (
        import_module("cupy") if request.config.getoption("backend") == "cuda" else cupy_on_host()
    )


@pytest.fixture
def driver(cupy):
    """What stands in for CUDA's, with nothing planned or launched yet."""
    front.forget()
    install().launches.clear()
    yield install()
    front.forget()


@pytest.fixture
def backend(request, monkeypatch):
    """cylos, on one SIMD level or on the GPU."""
    front.forget()
    if request.param in cpu.SIMD_LEVELS:
        monkeypatch.setattr(cpu, "_kernels", import_module(f"cylos._kernels_{request.param}"))
        yield cylos
    else:
        if request.param == "low_limits":
            monkeypatch.setattr(_backend, "LIMITS", LOW_LIMITS)
            # These share a few kernels. With the real limits, each form of call has its own.
            monkeypatch.setattr(CudaKernel, "specialised", lambda kernel, constants: kernel)
        monkeypatch.setattr(expected, "HALVES_ARE_ROUGH", True)
        yield OnDevice(request.getfixturevalue("cupy"))
    front.forget()


@pytest.fixture
def loss(backend, entry):
    return getattr(backend, entry.name)


@pytest.fixture
def several_chunks(monkeypatch):
    """A linear head takes at most 8 rows at once."""
    most_rows = loop.most_rows
    monkeypatch.setattr(loop, "most_rows", lambda *call: min(most_rows(*call), 8))


@pytest.fixture
def set_threads():
    yield cylos.set_num_threads
    cylos.set_num_threads(None)
