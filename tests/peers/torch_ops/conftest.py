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
    """The list of what each kernel call has computed."""
    record, evaluate = [], Loss._evaluate

    def recording(self, request):
        kinds = {"value" if name == "value" else "grad" for name in request.query.results}
        record.append("both" if len(kinds) == 2 else kinds.pop())
        return evaluate(self, request)

    monkeypatch.setattr(Loss, "_evaluate", recording)
    return record
