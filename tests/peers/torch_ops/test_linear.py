"""linear_cross_entropy, which has three gradients."""

import inspect
from functools import partial

import pytest
import torch
from torch.func import grad, vmap
from torch.nn import functional

import cylos.torch
from cylos.torch import _backports, cross_entropy, linear_cross_entropy
from tests.peers.torch_ops.support import (
    REDUCTIONS,
    assert_same,
    check_operators,
    ran_kernels,
    value_and_grad,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports

needs_pytorchs = pytest.mark.skipif(
    not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="this PyTorch has no such loss"
)

TARGET = torch.tensor([[0, 4, -100], [2, 2, 1]])


def layer(has_bias=True, dtype=torch.float64, classes=5, features=4):
    shapes = [(*TARGET.shape, features), (classes, features), (classes,)][: 2 + has_bias]
    return tuple(torch.randn(shape).to(dtype).requires_grad_() for shape in shapes)


def fused(input, weight, bias=None, /, **options):
    return linear_cross_entropy(input, weight, TARGET, linear_bias=bias, **options)


def in_two_steps(input, weight, bias=None, /, **options):
    return cross_entropy(functional.linear(input, weight, bias), TARGET, axis=-1, **options)


def results(function, leaves, scale=3, **options):
    value = function(*leaves, **options)
    return value, *torch.autograd.grad((scale * value).sum(), leaves)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("has_bias", [False, True])
def test_it_is_cross_entropy_of_the_logits(reduction, has_bias):
    leaves = layer(has_bias)
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0, "reduction": reduction}
    options |= {"weight": torch.rand(5), "sample_weight": torch.rand(2)}
    assert_same(results(fused, leaves, **options), results(in_two_steps, leaves, **options))
    assert torch.autograd.gradcheck(partial(fused, **options), leaves, check_batched_grad=True)


def test_repeated_backward_into_a_layer_alone():
    input, weight, bias = layer()
    loss = fused(input.detach(), weight, bias)
    for scale in 2, 1:
        (scale * loss).backward(retain_graph=True)
    assert_same((weight.grad, bias.grad), results(in_two_steps, (input, weight, bias))[2:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_large_gradients_are_a_linear_layers_in_any_precision(dtype, autocasts, is_transposed):
    input, weight = layer(False, dtype, classes=2**15, features=64)
    weight = weight.T.contiguous().T if is_transposed else weight
    with torch.autocast("cpu", enabled=autocasts):
        value, *grads = results(fused, (input, weight), 1024)
    # The factors are rounded as a linear layer's are, but the logits are not.
    factors = [t.to(torch.bfloat16 if autocasts else dtype).float() for t in (input, weight)]
    wanted_value, *expected = results(in_two_steps, factors, 1024)
    torch.testing.assert_close(value, wanted_value.to(torch.float32 if autocasts else dtype))
    for actual, wanted, argument in zip(grads, expected, (input, weight), strict=True):
        assert (actual.dtype, actual.stride()) == (dtype, argument.stride())
        # Logits near 32 are off by several float32 ulps of that, and so are the probabilities.
        eps = torch.finfo(torch.bfloat16 if autocasts else dtype).eps
        assert (actual - wanted).abs().max() < (eps + 128 * 2**-23) * wanted.abs().max()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_gradients_of_many_chunks_add_up(dtype, several_chunks):
    # In halves, a total would stop growing long before the last of these equal parts.
    input, target = torch.ones(1000, 2, dtype=dtype), torch.zeros(1000, dtype=torch.int64)
    weight, bias = (torch.zeros(s, dtype=dtype, requires_grad=True) for s in [(4, 2), 4])
    linear_cross_entropy(input, weight, target, linear_bias=bias, reduction="sum").backward()
    wanted = torch.tensor([-750, 250, 250, 250]).to(dtype)
    assert torch.equal(bias.grad, wanted)
    assert torch.equal(weight.grad, wanted[:, None].expand(4, 2))


@pytest.mark.parametrize("has_bias", [False, True])
def test_nested_vmap_of_grad(has_bias):
    input, weight, *bias = (leaf.detach() for leaf in layer(has_bias))
    inputs, weights = torch.stack([input, -input]), torch.stack([weight, 2 * weight, -weight], 1)

    def grid(loss):
        grads = grad(lambda x, w: loss(x, w, *bias), (0, 1))
        return vmap(vmap(grads, (0, None)), (None, 1))(inputs, weights)

    assert_same(grid(fused), grid(in_two_steps))


@pytest.mark.parametrize("has_bias", [False, True])
def test_opcheck(has_bias):
    leaves = layer(has_bias)

    def calls():
        fused(*leaves)
        results(fused, leaves, reduce_axes=1)

    assert check_operators(calls) == 3


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_frozen_layer_has_no_gradient_computed(reduction, passes):
    input, weight, bias = layer()
    expected = value_and_grad(in_two_steps, input, weight.detach(), bias, reduction=reduction)
    passes.clear()
    assert_same(value_and_grad(fused, input, weight.detach(), bias, reduction=reduction), expected)
    assert " ".join(passes) == "value input_grad linear_bias_grad"


@pytest.mark.parametrize("axes", [0, -1, (0, 1), ()], ids=str)
def test_reduce_axes(axes):
    leaves, options = layer(), {"reduce_axes": axes, "weight": torch.rand(5), "reduction": "sum"}
    assert_same(*(value_and_grad(loss, *leaves, **options) for loss in (fused, in_two_steps)))


@pytest.mark.parametrize("out_features", [(), (3,)], ids=str)
def test_the_module_is_a_layer_and_then_cross_entropy(out_features):
    options = {"weight": torch.rand(5).double(), "ignore_index": 2, "label_smoothing": 0.1}
    module = cylos.torch.LinearCrossEntropyLoss(
        4, 5, out_features=out_features, bias=True, dtype=torch.float64, **options
    )
    input, target = torch.randn(2, 4).double(), TARGET.relu() if out_features else TARGET[:, 0]
    logits = module.linear(input).reshape(2, 5, *out_features)
    assert_same(module(input, target), functional.cross_entropy(logits, target, **options))
    assert list(module.state_dict()) == ["weight", "linear.weight", "linear.bias"]


@needs_pytorchs
@pytest.mark.parametrize("out_features", [(), (3,)], ids=str)
def test_the_backports_are_pytorchs(out_features):
    def described(module):
        arguments = inspect.signature(type(module)).parameters.values()
        state = {key: tensor.shape for key, tensor in module.state_dict().items()}
        return [(a.name, a.kind, a.default) for a in arguments], state, vars(module).keys()

    classes = _backports._LinearCrossEntropyLoss, torch.nn.LinearCrossEntropyLoss
    backport, theirs = (c(4, 5, out_features=out_features, bias=True) for c in classes)
    assert described(backport) == described(theirs)

    input, weight, bias = (
        torch.randn(s) for s in [(2, 4), (5, *out_features, 4), (5, *out_features)]
    )
    call = input, weight, TARGET if out_features else TARGET[:, 0]
    options = {"linear_bias": bias, "weight": torch.rand(5), "reduction": "none"}
    expected = functional.linear_cross_entropy(*call, **options)
    assert_same(_backports._linear_cross_entropy(*call, **options), expected)


@needs_pytorchs
@pytest.mark.parametrize("out_features", [(), (3,)], ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_the_module_loads_pytorchs_and_compiles(out_features, bias):
    theirs, module = (
        library.LinearCrossEntropyLoss(4, 5, out_features=out_features, bias=bias).double()
        for library in (torch.nn, cylos.torch)
    )
    module.load_state_dict(theirs.state_dict())
    call = torch.randn(2, 4).double().requires_grad_(), TARGET if out_features else TARGET[:, 0]
    assert ran_kernels(module(*call)) == (not out_features)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_same(value_and_grad(compiled, *call), value_and_grad(theirs, *call))
    for each in theirs, compiled:
        each(*call).backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (module, theirs)))


def test_the_module_has_our_options():
    module = cylos.torch.LinearCrossEntropyLoss(4, 5, z_loss=0.5, softcap=0.25).double()
    input, _ = layer(False)
    expected = in_two_steps(input, module.linear.weight, z_loss=0.5, softcap=0.25, denominator=2)
    assert_same(module(input, TARGET, denominator=2), expected)
