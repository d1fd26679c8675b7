"""cylos.torch on CUDA tensors, with host tensors in their place."""

import gc
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cylos.torch
from cylos.torch import _eager, _operators
from cylos.torch._library import CudaLibrary
from tests.peers.torch_ops.support import differentiable_sample, ours, sample, value_and_grad
from tests.support.cuda_on_host.runner import KernelError
from tests.support.cuda_on_host.tensors import pytorch_on_driver
from tests.support.products import counted_products
from tests.support.torch_calls import (
    CALLS,
    CLASSES,
    FEATURES,
    HEADS,
    ODD_HEADS,
    PRODUCTS,
    ROWS,
    assert_near,
    exact_results,
    results,
    with_products,
)

pytestmark = pytest.mark.usefixtures("several_chunks")


@pytest.fixture
def on_gpu(cupy, driver):
    """It calls a function there, with no memory of CuPy's, and counts the waits from 0."""
    stream, cupys = cupy.cuda.Stream(), cupy.cuda.Stream()

    def on_gpu(function, *args, is_capturing=False, **kwargs):
        driver.waits = 0
        with pytorch_on_driver(cupy, driver, stream.ptr, is_capturing):
            found = function(*args, **kwargs)
        assert {launch.stream for launch in driver.launches} == {stream.ptr}
        assert cupy.cuda.get_current_stream() is cupys
        return found

    cupys.use()
    yield on_gpu
    cupy.cuda.Stream.null.use()


@pytest.fixture(params=["eager", "operators"])
def route(request, monkeypatch):
    if request.param == "operators":
        monkeypatch.setattr(_eager, "evaluate", lambda *call: None)


@pytest.mark.parametrize("name", CALLS)
def test_results_are_the_hosts_after_one_wait_at_most(on_gpu, driver, route, name):
    function, make = CALLS[name]
    exact = exact_results(function, *(tensors := make()))
    for keywords, most in ({}, 1), ({"check": False}, 0), ({"is_capturing": True}, 0):
        found = on_gpu(results, function, *tensors, **keywords)
        assert driver.waits <= most
        assert_near(found, exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ODD_HEADS)
def test_a_head_takes_unusual_tensors(on_gpu, driver, name, dtype):
    tensors = HEADS[f"linear, {dtype}"][1]()
    found = on_gpu(results, ODD_HEADS[name], *tensors)
    assert driver.waits <= 1
    assert_near(found, exact_results(ODD_HEADS[name], *tensors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("is_frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_scaled_loss_takes_no_more_products_and_no_wait(on_gpu, driver, name, is_frozen, dtype):
    function, tensors, count = with_products(name, dtype, is_frozen)
    with counted_products(ROWS, FEATURES, CLASSES) as products:
        found = on_gpu(results, function, *tensors, is_capturing=True)
    assert (products.count, driver.waits) == (count, 0)
    assert_near(found, exact_results(function, *tensors))


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, [a.shape for a in tree_leaves(args) if torch.is_tensor(a)]))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_only_the_products_and_one_kernel_touch_a_chunks_logits(on_gpu, driver, monkeypatch, dtype):
    _, (input, weight, target), _ = with_products("linear_cross_entropy", dtype, False)
    bias, recording = torch.ones(CLASSES, requires_grad=True), Recording()

    def recorded(*call, evaluate=_operators.evaluate_for):
        with recording:  # A mode does not see into an operator, so this one starts inside.
            return evaluate(*call)

    monkeypatch.setattr(_operators, "evaluate_for", recorded)
    monkeypatch.setattr(CudaLibrary, "multiply_matrices", lambda *call: None)
    options = {"linear_bias": bias, "logit_scale": 0.5, "softcap": 3.0}
    on_gpu(results, cylos.torch.linear_cross_entropy, input, weight, target, **options)
    of_logits = [op for op, shapes in recording.calls if {(8, CLASSES), (CLASSES, 8)} & {*shapes}]
    assert of_logits
    assert all(op.is_view for op in of_logits)
    assert sum("EntropyRow<" in each.kernel.source[-200:] for each in driver.launches) == ROWS / 8


@pytest.mark.parametrize("name", ["labels", "unreduced", "linear, torch.bfloat16"])
def test_a_bad_label_is_named_or_in_a_capture_gives_nan(on_gpu, name):
    function, make = CALLS[name]
    *tensors, labels = make()
    labels[1] = CLASSES
    with pytest.raises(ValueError, match=rf"target\[1\] is {CLASSES}, expected"):
        on_gpu(function, *tensors, labels)
    assert on_gpu(function, *tensors, labels, is_capturing=True).isnan().any()


def test_a_bad_probability_is_named_by_its_place_in_the_whole(on_gpu):
    function, make = HEADS["linear, probabilities"]
    *tensors, target = make()
    target[33, 2] = 1.1
    with pytest.raises(ValueError, match=r"target\[33, 2\] is 1.1, expected"):
        on_gpu(function, *tensors, target)


def test_the_one_wait_also_leaves_out_ignored_rows(on_gpu, monkeypatch):
    function, make = HEADS["linear, torch.float32"]
    *tensors, labels = make()
    heights, mm = [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: heights.append(len(a)) or mm(a, b, out=out))
    with torch.no_grad():
        on_gpu(function, *tensors, labels)
    assert sum(heights) == (labels != -100).sum() < len(labels)


@pytest.mark.parametrize("name", HEADS)
def test_no_tensor_is_left_for_the_garbage_collector(on_gpu, name):
    """It would hold a chunk's memory, and the compiler's CUDA graphs refuse to leave one alive."""
    function, make = HEADS[name]
    on_gpu(results, function, *make())
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        on_gpu(results, function, *make())
        gc.collect()
    finally:
        gc.set_debug(0)
        garbage, gc.garbage[:] = [*gc.garbage], []
    assert not [each for each in garbage if type(each) is torch.Tensor]


def test_the_stand_in_refuses_what_a_capture_does(on_gpu, cupy):
    for mistake in lambda: torch.ones(()).item(), lambda: cupy.cuda.runtime.malloc(8):
        with pytest.raises(KernelError, match="during a capture"):
            on_gpu(mistake, is_capturing=True)
    with pytest.raises(AssertionError, match="CuPy's pool"):
        on_gpu(cupy.empty, 8)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_views_keywords_and_half_types(on_gpu, driver, dtype):
    logits, labels = sample("cross_entropy", (7, 20), dtype)
    call = ours("cross_entropy"), logits.detach().T.contiguous().T[1:].requires_grad_(), labels[1:]
    keywords = {"weight": torch.rand(20, dtype=dtype), "denominator": 5, "label_smoothing": 0.1}
    found = on_gpu(value_and_grad, *call, **keywords)
    assert driver.waits == 1
    torch.testing.assert_close(found, value_and_grad(*call, **keywords))


def test_autocast_gives_a_float32_loss(on_gpu, monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: device == "cuda")
    tensors = sample("cross_entropy", dtype=torch.float16)
    value, grad = on_gpu(value_and_grad, ours("cross_entropy"), *tensors)
    assert (value.dtype, grad.dtype) == (torch.float32, torch.float16)


def test_a_planned_call_takes_new_tensors_and_denominators(on_gpu):
    for seed, denominator in enumerate([2.0, 7.5, 3]):
        call = ours("cross_entropy"), *sample("cross_entropy", seed=seed)
        found = on_gpu(value_and_grad, *call, denominator=denominator)
        torch.testing.assert_close(found, value_and_grad(*call, denominator=denominator))


@pytest.mark.parametrize("name", ["cross_entropy", "gaussian_nll_loss"])
def test_each_element_may_have_its_own_incoming_gradient(on_gpu, name):
    call = ours(name), *differentiable_sample(name)
    found = on_gpu(value_and_grad, *call, reduction="none")
    torch.testing.assert_close(found, value_and_grad(*call, reduction="none"))


@pytest.mark.parametrize(
    ("keywords", "is_unsafe"),
    [
        (dict, False),
        (lambda: {"z_loss": 0.1, "denominator": torch.ones((), device="cuda")}, False),
        (lambda: {"denominator": 7}, True),
        (lambda: {"z_loss": torch.ones(())}, True),
    ],
)
def test_only_a_scalar_from_the_host_keeps_a_call_out_of_the_compilers_graphs(keywords, is_unsafe):
    with FakeTensorMode():
        logits, labels = torch.ones(4, 3, device="cuda"), torch.ones(4, dtype=int, device="cuda")
        graph = make_fx(lambda x, t: cylos.torch.cross_entropy(x, t, **keywords()))(logits, labels)
    [op] = [node.target for node in graph.graph.nodes if str(node.target).startswith("cylos")]
    assert (torch.Tag.cudagraph_unsafe in op.tags) == is_unsafe


def test_labels_on_the_host_are_refused_in_a_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with FakeTensorMode(), pytest.raises(RuntimeError, match="expected it on the GPU"):
        cylos.torch.causal_lm_loss(torch.ones(2, 3, device="cuda"), torch.ones(2, dtype=int))


def test_without_cupy_the_message_names_the_extras(on_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r"cylos\[cuda12\] or cylos\[cuda13\]"):
        on_gpu(cylos.torch.cross_entropy, *sample("cross_entropy"))
