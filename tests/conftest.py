from importlib import import_module

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import cylos
from benchmarks.catalogue import LOSSES
from cylos import _cpu, _execute

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=list(LOSSES))
def entry(request):
    """Each row of the table of losses."""
    return LOSSES[request.param]


@pytest.fixture(params=_cpu.SIMD_LEVELS)
def backend(request, monkeypatch):
    """cylos, on each SIMD level that this processor has."""
    monkeypatch.setattr(_cpu, "_kernels", import_module(f"cylos._kernels_{request.param}"))
    _execute._steps_for.cache_clear()
    yield cylos
    _execute._steps_for.cache_clear()


@pytest.fixture
def loss(backend, entry):
    return getattr(backend, entry.name)


@pytest.fixture
def set_threads():
    yield cylos.set_num_threads
    cylos.set_num_threads(None)
