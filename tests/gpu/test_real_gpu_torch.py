"""cylos.torch on CUDA tensors, which only a real GPU can show."""

import warnings
from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional

import cylos.torch
from tests.peers.torch_ops.support import REDUCTIONS, assert_same, ours, sample, value_and_grad
from tests.peers.torch_ops.test_linear import TARGET, layer
from tests.reference import LOSSES
from tests.support.torch_calls import CALLS, ODD_HEADS, assert_near, exact_results, on_gpu, results


def on(device, input, *rest):
    return input.detach().to(device).requires_grad_(), *(tensor.to(device) for tensor in rest)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("name", LOSSES)
def test_results_are_the_hosts_on_every_device(name, reduction):
    call = sample(name, (30, 20))
    expected = value_and_grad(ours(name), *call, reduction=reduction)
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        actual = value_and_grad(ours(name), *on(device, *call), reduction=reduction)
        assert_same(actual, [result.to(device) for result in expected])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("check", [False, True])
def test_a_linear_layers_results_are_the_hosts(dtype, check):
    def loss(input, weight, bias, target):
        return cylos.torch.linear_cross_entropy(
            input, weight, target, linear_bias=bias, check=check
        )

    tensors = *layer(dtype=dtype), TARGET
    assert_near(results(loss, *on_gpu(tensors)), exact_results(loss, *tensors))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_loss_scaling_under_autocast(dtype):
    logits = torch.zeros(1024, 50257, dtype=dtype, device="cuda", requires_grad=True)
    with torch.autocast("cuda", dtype):
        loss = cylos.torch.cross_entropy(logits, torch.zeros(1024, dtype=torch.long, device="cuda"))
    (loss * 2**16).backward()
    assert loss.dtype == torch.float32
    assert logits.grad[-1, -1].item() == torch.tensor(2**16 / (50257 * 1024), dtype=dtype).item()


def test_work_goes_to_pytorchs_current_stream():
    input, target = on("cuda", *sample("cross_entropy", (300, 200)))
    expected = value_and_grad(functional.cross_entropy, input, target)
    value_and_grad(cylos.torch.cross_entropy, input, target, check=False)  # compiles the kernels
    busy, found = torch.ones(2**27, device="cuda"), []
    torch.cuda.synchronize()
    for _ in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.full_like(input, torch.nan)
            for _ in range(20):  # a kernel on any other stream would still see the NaN
                busy.sqrt_()
            late.copy_(input.detach()).requires_grad_()
            found.append(value_and_grad(cylos.torch.cross_entropy, late, target, check=False))
            del late
            torch.full_like(input, torch.nan)  # takes over the memory that was just freed
    torch.cuda.synchronize()
    assert_same(found, [expected] * 3)


def test_the_gradient_is_all_that_pytorch_allocates():
    input, target = on("cuda", *sample("cross_entropy", (2048, 4096), torch.float32))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    cylos.torch.cross_entropy(input, target).backward()
    assert input.nbytes <= torch.cuda.max_memory_allocated() - before < 1.1 * input.nbytes


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_compiled_vmap_of_grad_with_a_denominator_from_the_host():
    input, target = (tensor.detach() for tensor in sample("cross_entropy", (3, 4, 5)))
    grad = torch.func.grad(lambda x, t: cylos.torch.cross_entropy(x, t, denominator=7))
    function = torch.func.vmap(grad, (2, 1))
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same(compiled(input.cuda(), target.cuda()).cpu(), function(input, target))


def test_mistakes_raise_and_leave_the_device_usable():
    input, target = on("cuda", *sample("cross_entropy"))
    with pytest.raises(ValueError, match=r"target\[0\] is 9"):
        cylos.torch.cross_entropy(input, torch.full_like(target, 9))
    with pytest.raises(TypeError, match="expected all arrays on one device"):
        cylos.torch.cross_entropy(input, target.cpu())
    assert_same(cylos.torch.cross_entropy(input, target), functional.cross_entropy(input, target))


@pytest.mark.parametrize(("check", "most"), [(True, 1), (False, 0)])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_waits_once_at_most_and_takes_nothing_of_cupys(
    cupy, several_chunks, name, check, most
):
    function, make = CALLS[name]
    tensors = on_gpu(make())
    with (
        cupy.cuda.using_allocator(Mock(side_effect=MemoryError)),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            found = results(function, *tensors, check=check)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) <= most
    assert_near(found, exact_results(function, *tensors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ODD_HEADS)
def test_a_head_takes_unusual_tensors(several_chunks, name, dtype):
    tensors = CALLS[f"linear, {dtype}"][1]()
    found = results(ODD_HEADS[name], *on_gpu(tensors))
    assert_near(found, exact_results(ODD_HEADS[name], *tensors))


def test_what_comes_from_the_host_is_copied_without_a_wait():
    log_probs, *rest = CALLS["ctc_loss"][1]()
    logits, labels = CALLS["causal_lm_loss"][1]()

    def losses(log_probs, logits):
        return (
            cylos.torch.ctc_loss(log_probs, *rest, check=False),
            cylos.torch.causal_lm_loss(logits, labels, None, torch.tensor(7), check=False),
        )

    tensors = on_gpu([log_probs, logits])
    losses(*tensors)
    torch.cuda._sleep(10**9)  # cycles
    (slept := torch.cuda.Event()).record()
    found = losses(*tensors)
    assert not slept.query()
    torch.testing.assert_close(found, losses(log_probs, logits), check_device=False)


def test_a_head_that_finds_no_memory_raises_pytorchs_error():
    """Libraries that search for a batch size catch no other."""
    one = torch.ones((), device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        cylos.torch.linear_cross_entropy(
            one.expand(4, 8), one.expand(2**36, 8), one.long().expand(4)
        )


def test_a_float32_head_follows_pytorchs_precision_for_products():
    """TensorFloat-32 drops these inputs' last bits, which make all of the logits' difference."""
    input = torch.full((256, 256), 1 + 2**-13, device="cuda")
    input[:, 128:] = -1
    weight, labels = torch.zeros_like(input), torch.zeros(256, dtype=int, device="cuda")
    weight[0] = 64
    before, found = torch.get_float32_matmul_precision(), []
    try:
        for precision in "highest", "high":
            torch.set_float32_matmul_precision(precision)
            found.append(cylos.torch.linear_cross_entropy(input, weight, labels))
            torch.testing.assert_close(
                found[-1], functional.cross_entropy(input @ weight.T, labels)
            )
    finally:
        torch.set_float32_matmul_precision(before)
    assert found[1] - found[0] > 0.5
