"""How many products a linear head takes in PyTorch, and how exact they are for halves."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import cylos.torch
from cylos.cpu import _backend as cpu
from cylos.torch import linear_cross_entropy, linear_token_statistics
from tests.peers.torch_ops.support import Calling, assert_same, reloaded
from tests.support.products import counted_products
from tests.support.torch_calls import (
    CLASSES,
    FEATURES,
    PRODUCTS,
    ROWS,
    assert_near,
    exact_results,
    results,
    with_products,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports
HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(params=["as on this processor", "widened"])
def either_way(request, monkeypatch):
    if request.param == "widened":
        monkeypatch.setattr(cpu, "has_fast_products", lambda: False)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("is_frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_number_of_products(compiled, several_chunks, name, is_compiled, is_frozen, dtype):
    function, tensors, count = with_products(name, dtype, is_frozen)
    with counted_products(ROWS, FEATURES, CLASSES) as products:
        found = results(compiled(function) if is_compiled else function, *tensors)
    assert products.count == count
    assert_near(found, exact_results(function, *tensors))


@pytest.mark.parametrize("max_memory", [None, 125_000])
def test_a_float32_head_that_is_large_enough_for_cyloss_own_product(either_way, max_memory):
    tensors = [torch.randn(shape).div(4).requires_grad_() for shape in [(290, 131), (201, 131)]]
    target = torch.randint(201, (290,))

    def function(input, weight):
        return cylos.torch.linear_cross_entropy(input, weight, target, max_memory=max_memory)

    assert_near(results(function, *tensors), exact_results(function, *tensors))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_inductor_with_autocast_and_accumulation_takes_three_for_each_batch(dtype):
    function, (input, weight, target), _ = with_products("linear_cross_entropy", dtype, False)
    _, *wanted = exact_results(function, input, weight, target)
    input, weight = (tensor.detach().float().requires_grad_() for tensor in (input, weight))
    torch.compiler.reset()
    step = torch.compile(lambda x, w: function(x, w, target) * 1.5, fullgraph=True)
    with counted_products(ROWS, FEATURES, CLASSES) as products:
        for _ in range(2):
            with torch.autocast("cpu", dtype):
                loss = step(input, weight)
            loss.backward()
    assert products.count == 6
    assert_near([input.grad.to(dtype), weight.grad.to(dtype)], wanted)


def test_without_gradients_there_is_one_product_even_in_an_exported_program(compiled):
    function, tensors, _ = with_products("linear_cross_entropy", torch.bfloat16, False)
    exported = reloaded(torch.export.export(Calling(function), tensors)).module()
    for each in function, compiled(function), exported:
        with counted_products(ROWS, FEATURES, CLASSES) as products, torch.no_grad():
            each(*tensors)
        assert products.count == 1
    assert_near(results(exported, *tensors), exact_results(function, *tensors))


def test_masked_rows_are_not_multiplied():
    function, (input, weight, target), _ = with_products(
        "linear_cross_entropy", torch.float16, False
    )
    target[10:] = -100
    with counted_products(10, FEATURES, CLASSES) as products:
        results(function, input, weight, target)
    assert products.count == 3


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("scale", [0, torch.inf])
def test_zero_times_infinity_is_zero_in_a_half_type_too(dtype, scale):
    function, (input, weight, target), _ = with_products("linear_cross_entropy", dtype, False)
    target[0], input.data[1] = -100, torch.nan
    (grad,) = torch.autograd.grad(
        function(input, weight, target), input, torch.tensor(scale).to(dtype)
    )
    assert not grad[0].any()
    assert grad[1].isnan().all() if scale else not grad.any()


def language_model(dtype):
    """Its logits reach 20 or so, where bfloat16's steps are an eighth."""
    input, weight = torch.randn(96, 128), torch.randn(3001, 128) / 2.5
    return input.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), torch.arange(96)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("autocasts", [False, True])
def test_halves_have_float32_logits(either_way, dtype, autocasts):
    input, weight, target = language_model(dtype)
    exact = -functional.cross_entropy(input.double() @ weight.double().T, target, reduction="none")
    with torch.autocast("cpu", dtype, enabled=autocasts):
        given = (input.float(), weight.float()) if autocasts else (input, weight)
        found = linear_token_statistics(*given, target).log_prob
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=2e-5)


def test_a_scaled_loss_keeps_float16s_gradients_of_unseen_classes():
    input, weight, target = language_model(torch.float16)
    loss = linear_cross_entropy(input, weight, target, denominator=8192, dtype=torch.float32)
    (found,) = torch.autograd.grad(2**16 * loss, weight)
    wide = weight.double()
    loss = functional.cross_entropy(input.double() @ wide.T, target, reduction="sum")
    (exact,) = torch.autograd.grad(8 * loss, wide)
    errors = (found - exact).abs().amax(1) - 2**-24
    assert (errors <= 2**-10 * exact.abs().amax(1)).all()


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_bfloat16_weights_gradient_over_many_chunks_is_rounded_once(either_way, is_transposed):
    input, weight, target = language_model(torch.bfloat16)
    weight = weight.T.contiguous().T if is_transposed else weight
    whole, in_chunks = (
        torch.autograd.grad(linear_cross_entropy(input, weight, target, max_memory=m) / 3, weight)[
            0
        ]
        for m in (None, 40_000)
    )
    # Only a sum that float32's own rounding moves across a boundary may differ.
    assert (whole != in_chunks).float().mean() < 1e-3


def test_several_ids_distil_from_a_top_k_and_renormalise_over_a_kept_set(compiled):
    shapes = (2, 3, FEATURES), (CLASSES, FEATURES), (CLASSES,)
    leaves = [torch.randn(shape, dtype=torch.float64).requires_grad_() for shape in shapes]
    teachers, ids = torch.randn(2, 3, CLASSES).double().log_softmax(-1).topk(4)
    options = {"logit_scale": 0.5, "softcap": 3.0, "temperature": 0.8}

    def fused(input, weight, bias):
        return linear_token_statistics(input, weight, ids, linear_bias=bias, **options).log_prob

    def from_logits(input, weight, bias):
        logits = functional.linear(input, weight, bias) / 2
        return cylos.torch.token_statistics(logits, ids, axis=-1, softcap=3, temperature=0.8)[0]

    def plain(input, weight, bias):
        logits = 3 * torch.tanh(functional.linear(input, weight, bias) / 6)
        return (logits / 0.8).log_softmax(-1).gather(-1, ids)

    def losses(log_probs_of, *leaves):
        log_probs = log_probs_of(*leaves)
        return (teachers.exp() * (teachers - log_probs)).sum(-1) + log_probs.log_softmax(-1)[..., 0]

    wanted = results(partial(losses, plain), *leaves)
    for function in fused, from_logits, compiled(fused), compiled(from_logits, dynamic=True):
        assert_same(results(partial(losses, function), *leaves), wanted)
    assert torch.autograd.gradcheck(fused, leaves, check_batched_grad=True)


def test_the_modules_take_a_scale_caps_and_a_limit():
    module = cylos.torch.LinearCrossEntropyLoss(4, 5, logit_scale=0.5, max_memory=80).double()
    input, target = torch.randn(7, 4).double(), torch.arange(7) % 5
    assert_same(module(input, target), functional.cross_entropy(module.linear(input) / 2, target))
    module.max_memory = 39
    with pytest.raises(ValueError, match="max_memory is 39, expected at least 40"):
        module(input, target)

    weight, caps = module.linear.weight, {"softcap": 1.0, "teacher_softcap": 2.0}
    module = cylos.torch.LinearDistillationLoss(teacher_logit_scale=3.0, **caps)
    wanted = cylos.torch.DistillationLoss(**caps)(input @ weight.T, 3 * input @ weight.T)
    assert_same(module(input, weight, input, weight), wanted)
