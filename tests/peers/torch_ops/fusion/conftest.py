import warnings

import pytest
import torch


@pytest.fixture
def compiled(compiled):
    """On PyTorch 2.10 a fused head ends the graph, and the compiler then warns of its own code."""
    if torch.__version__ >= "2.11":
        return compiled
    warnings.filterwarnings("ignore", "The .grad attribute|Dynamo does not know how to trace")
    return lambda function, **settings: compiled(function, **settings | {"fullgraph": False})
