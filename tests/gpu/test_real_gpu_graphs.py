"""cylos.torch in each of PyTorch's CUDA graphs, with default arguments."""

import gc

import pytest
import torch
from torch._dynamo.utils import counters

import cylos.torch
from tests.support.torch_calls import CALLS, CLASSES, assert_near, exact_results, on_gpu, results

pytestmark = pytest.mark.usefixtures("several_chunks")


@pytest.fixture(autouse=True)
def no_stray_graphs():
    """PyTorch leaves graphs in reference cycles, and collecting one would spoil a later capture."""
    gc.collect()


def refill(tensors, new):
    with torch.no_grad():
        for tensor, values in zip(tensors, new, strict=True):
            tensor.copy_(values)


@pytest.mark.parametrize("name", CALLS)
def test_a_captured_step_follows_its_tensors(name):
    function, make = CALLS[name]
    tensors, graph, side = on_gpu(make()), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        results(function, *tensors)
    with torch.cuda.graph(graph, stream=side):
        found = results(function, *tensors)
    for _ in range(2):
        refill(tensors, new := make())
        graph.replay()
        assert_near(found, exact_results(function, *new))


@pytest.mark.parametrize("name", ["unreduced", "linear, unreduced"])
def test_in_a_replay_a_bad_label_gives_nan(name):
    function, make = CALLS[name]
    tensors, graph = on_gpu(make()), torch.cuda.CUDAGraph()
    function(*tensors)
    with torch.cuda.graph(graph):
        losses = function(*tensors)
    tensors[-1][5] = CLASSES
    graph.replay()
    assert losses.isnan().nonzero().tolist() == [[5]]


# make_graphed_callables keeps its warm-up's outputs alive, and then warns of their stream.
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream does not match")
@pytest.mark.parametrize("name", CALLS)
def test_make_graphed_callables(name):
    function, make = CALLS[name]
    graphed = torch.cuda.make_graphed_callables(function, on_gpu(make()))
    new = make()
    assert_near(results(graphed, *on_gpu(new)), exact_results(function, *new))


@pytest.fixture
def compiled():
    torch.compiler.reset()
    counters.clear()
    yield lambda function: torch.compile(function, mode="reduce-overhead", fullgraph=True)
    torch.compiler.reset()


@pytest.mark.parametrize("name", CALLS)
def test_reduce_overhead_replays_the_loss(compiled, name, monkeypatch):
    function, make = CALLS[name]
    replayed = compiled(lambda *tensors: function(*tensors))
    for step in range(5):
        exact = exact_results(function, *(new := make()))
        torch.compiler.cudagraph_mark_step_begin()
        with monkeypatch.context() as patch:
            if step == 4 and "denominator" not in name:  # By now no Python of ours may run.
                patch.setattr(cylos.torch._operators, "evaluate_for", None)
            assert_near(results(replayed, *on_gpu(new)), exact)
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("keyword", ["denominator", "z_loss"])
@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_reduce_overhead_follows_a_scalar_that_changes_on_the_host(compiled, keyword, kind):
    def loss(logits, labels, scalar):
        return cylos.torch.cross_entropy(2 * logits, labels, **{keyword: scalar})

    replayed, tensors = compiled(loss), on_gpu(CALLS["unreduced"][1]())
    for step in range(1, 8):
        torch.compiler.cudagraph_mark_step_begin()
        found, wanted = (results(f, *tensors, kind(step / 8)) for f in (replayed, loss))
        torch.testing.assert_close(found, wanted)
