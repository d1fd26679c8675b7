from functools import partial

import pytest
import torch

from benchmarks.catalogue import LOSSES
from cylos._loss import Loss
from cylos._plan import WANTS_GRAD, WANTS_VALUE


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
    names = {WANTS_VALUE: "value", WANTS_GRAD: "grad", WANTS_VALUE | WANTS_GRAD: "both"}
    record, evaluate = [], Loss._evaluate

    def recording(request, batching, wants):
        record.append(names[wants])
        return evaluate(request, batching, wants)

    monkeypatch.setattr(Loss, "_evaluate", staticmethod(recording))
    return record
