from functools import partial

import pytest
import torch

from benchmarks.catalogue import LOSSES
from cylos._losses.loss import Loss


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=list(LOSSES))
def name(request):
    return request.param


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture
def passes(monkeypatch):
    """The list of what each call to the core has computed, such as "value input_grad"."""
    record, results = [], Loss._results

    def recording(self, method, args, kwargs, names, receivers):
        record.append(" ".join(names))
        return results(self, method, args, kwargs, names, receivers)

    monkeypatch.setattr(Loss, "_results", recording)
    return record
