"""Traces whose shapes or scalars are symbolic, and what exported programs can do."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch import fx
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.export import Dim, export
from torch.func import functionalize, grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

import cylos.torch
from cylos.torch import cross_entropy, linear_cross_entropy
from cylos.torch._modules import MODULES
from tests.peers.torch_ops.support import (
    Calling,
    assert_same,
    differentiable_sample,
    ours,
    reloaded,
    sample,
    value_and_grad,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.script",  # the compiler's imports
    "ignore:.*LeafSpec",  # PyTorch's own, as it copies an exported program
)


@pytest.fixture(params=["as exported", "decomposed"])
def exported(request):
    program = export(cylos.torch.CrossEntropyLoss(), sample("cross_entropy"))
    return (program.run_decompositions() if request.param == "decomposed" else program).module()


def test_an_exported_graph_can_be_trained(exported):
    call = sample("cross_entropy")
    assert_same(value_and_grad(exported, *call), value_and_grad(cross_entropy, *call))


def test_an_exported_graph_can_be_transformed(exported):
    call = [tensor.detach() for tensor in sample("cross_entropy", (3, 4, 2))]
    assert_same(*(vmap(grad(loss), (2, 1))(*call) for loss in (exported, cross_entropy)))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_forward_mode_through_an_exported_graph(exported, compiled, is_compiled, requires_grad):
    input, target = sample("cross_entropy")
    input, tangent = input.requires_grad_(requires_grad), torch.randn_like(input)
    wanted = (grad(lambda x: exported(x, target))(input) * tangent).sum()

    def by_transform():
        return jvp(lambda x: exported(x, target), (input,), (tangent,))[1]

    def by_dual():
        with forward_ad.dual_level():
            loss = exported(forward_ad.make_dual(input, tangent), target)
            return forward_ad.unpack_dual(loss).tangent

    for derivative in by_transform, by_dual:
        assert_same(
            (compiled(derivative, fullgraph=False) if is_compiled else derivative)(), wanted
        )


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_any_number_of_samples_and_classes(strict):
    def losses(input, weight, target):
        fused = linear_cross_entropy(input, weight, target, denominator=input.shape[0] / 2)
        return fused, cross_entropy(input @ weight.T, target, denominator=weight.shape[0])

    def call(samples, classes):
        return torch.randn(samples, 5), torch.randn(classes, 5), torch.randint(classes, (samples,))

    samples, classes = {0: Dim("samples")}, {0: Dim("classes")}
    shapes = ((samples, classes, samples),)
    program = export(Calling(losses), call(6, 7), dynamic_shapes=shapes, strict=strict).module()
    for arguments in call(3, 9), call(4, 4):
        torch.testing.assert_close(program(*arguments), losses(*arguments))


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_that_keeps_axes_trains_every_array(strict):
    module, samples = cylos.torch.GaussianNLLLoss(reduce_axes=-1), {0: Dim("samples")}
    example = tuple(tensor.detach() for tensor in sample("gaussian_nll_loss"))
    program = export(Calling(module), example, dynamic_shapes=((samples,) * 3,), strict=strict)
    call = differentiable_sample("gaussian_nll_loss", (5, 4))
    assert_same(value_and_grad(reloaded(program).module(), *call), value_and_grad(module, *call))


@pytest.mark.parametrize("name", ["mse_loss", "multilabel_soft_margin_loss", "cross_entropy"])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_compile_with_rows_that_the_data_selects(name, compiled):
    def loss(input, target, kept):
        return ours(name)(input[kept > 0], target[kept > 0])

    function = compiled(loss)
    for kept in [1, 0, 1], [0, 1, 0]:
        call = *sample(name), torch.tensor(kept)
        assert_same(value_and_grad(function, *call), value_and_grad(loss, *call))


@pytest.mark.parametrize("kind", [float, int, np.float64, np.int32, np.array, torch.tensor])
def test_a_changing_denominator_is_not_compiled_again(kind, compiled):
    counter, call = CompileCounterWithBackend("aot_eager"), sample("cross_entropy")
    function = compiled(lambda d: cross_entropy(*call, denominator=d), backend=counter)
    for denominator in map(kind, [2.1, 3.1, 4.1, 5.1, 6.1]):
        assert_same(function(denominator), cross_entropy(*call, denominator=denominator))
    assert counter.frame_count <= 3  # a constant, and then a symbol, whose analysis may restart


def test_a_changing_variance_is_not_compiled_again(compiled):
    counter, call = CompileCounterWithBackend("aot_eager"), sample("mse_loss")
    loss = cylos.torch.gaussian_nll_loss
    function = compiled(lambda var: loss(*call, var), backend=counter)
    for var in 2.1, 3.1, 4.1, 5.1, 6.1:
        assert_same(function(var), loss(*call, var))
    assert counter.frame_count <= 3


def test_every_module_has_a_symbolic_trace(name):
    module, call = MODULES[name](reduction="sum", reduce_axes=0), sample(name)
    assert_same(fx.symbolic_trace(module)(*call), module(*call))


def test_a_symbolic_trace_keeps_the_kernels_and_our_keywords(passes):
    input, target = sample("cross_entropy")
    module = cylos.torch.CrossEntropyLoss(torch.rand(4), z_loss=0.1)

    class Model(Calling):
        def forward(self, input, target, total):
            return self.function(input, target, denominator=total) + cross_entropy(input, target)

    traced = pickle.loads(pickle.dumps(fx.symbolic_trace(Model(module))))
    actual = traced(input, target, 2), fx.symbolic_trace(module)(input, target, denominator=2)
    assert passes == ["value input_grad"] * 3
    assert_same(actual, (Model(module)(input, target, 2), module(input, target, denominator=2)))


def test_a_symbolic_trace_of_a_linear_layer():
    module = cylos.torch.LinearCrossEntropyLoss(4, 4, bias=True).double()
    call = sample("cross_entropy")
    assert_same(fx.symbolic_trace(module)(*call), module(*call))


def test_a_trace_of_real_tensors_keeps_no_value():
    step = partial(value_and_grad, partial(cross_entropy, z_loss=0.1))
    traced = make_fx(lambda input, target: step(input, target))(*sample("cross_entropy"))
    call = sample("cross_entropy", seed=1)
    assert_same(traced(*call), step(*call))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch has removed it")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("z_loss", [0.0, 0.1])
def test_torchscripts_tracer_takes_pytorchs_loss_where_it_can(z_loss):
    module, call = cylos.torch.CrossEntropyLoss(z_loss=z_loss), sample("cross_entropy", seed=1)
    traced = torch.jit.trace(module, sample("cross_entropy"))
    assert ("cylos::" in str(traced.graph)) == bool(z_loss)
    assert_same(value_and_grad(traced, *call), value_and_grad(module, *call))


def test_functionalize(name):
    input, *rest = sample(name)

    def loss(input):
        return ours(name)(input.clone().mul_(0.5), *rest, sample_weight=torch.arange(3)).sum()

    assert_same(functionalize(grad(loss))(input), grad(loss)(input))
    assert_same(value_and_grad(functionalize(loss), input), value_and_grad(loss, input))
