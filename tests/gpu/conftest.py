import pytest
import torch

from cylos._ops.head import chunks


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def several_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_SMALL_BYTES", 0)
