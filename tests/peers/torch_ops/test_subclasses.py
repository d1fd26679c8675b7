"""Tensors whose classes have rules of their own, which may hold no data at all."""

import pytest
import torch
from torch import distributed
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor

from cylos.torch import cross_entropy, l1_loss, linear_cross_entropy, log_cosh_loss, mse_loss
from tests.peers.torch_ops.support import assert_same, sample, value_and_grad


@pytest.fixture(scope="module")
def mesh():
    """One process, with no network. Its collectives move no data, and its shards are whole."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


class Tagged(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    """Has its own rule for one of PyTorch's losses."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result if function is functional.mse_loss else result


class Hollow(torch.Tensor):
    """Has no data, and yet passes itself on to any kernel."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return super().__torch_dispatch__(operator, types, args, kwargs or {})


def test_distributed_tensors_go_to_pytorch(mesh):
    input, target = sample("cross_entropy")
    expected = value_and_grad(functional.cross_entropy, input, target)
    call = [DTensor.from_local(tensor, mesh, [Shard(0)]) for tensor in (input, target)]
    actual = value_and_grad(lambda *call: cross_entropy(*call).to_local(), *call)
    assert_same([actual[0], actual[1].to_local()], expected)
    with loss_parallel():
        loss = cross_entropy(DTensor.from_local(input, mesh, [Shard(1)]), target)
    assert_same(loss.to_local(), expected[0])


def test_a_distributed_linear_layer_goes_to_pytorch(mesh):
    call = torch.randn(3, 2).double(), torch.randn(4, 2).double(), torch.tensor([0, 3, 1])
    loss = linear_cross_entropy(*(DTensor.from_local(tensor, mesh) for tensor in call))
    assert_same(loss.to_local(), linear_cross_entropy(*call))


@pytest.mark.parametrize("spread", ["input", "target", "sample_weight", "denominator"])
def test_a_distributed_tensor_with_our_keywords_is_named(mesh, spread):
    arguments = dict(zip(["input", "target"], sample("mse_loss"), strict=True))
    arguments |= {"sample_weight": torch.ones(3), "denominator": torch.tensor(2.0)}
    arguments[spread] = DTensor.from_local(arguments[spread], mesh)
    with pytest.raises(NotImplementedError, match=f"{spread} is a DTensor, .* no sample_weight"):
        mse_loss(**arguments)


@pytest.mark.parametrize("options", [{}, {"z_loss": 0.1}], ids=str)
def test_logits_that_a_collective_is_still_sending(options):
    input, target = sample("cross_entropy")
    pending = AsyncCollectiveTensor(input.detach()).requires_grad_()
    expected = value_and_grad(cross_entropy, input, target, **options)
    assert_same(value_and_grad(cross_entropy, pending, target, **options), expected)


def test_a_denominator_that_a_collective_is_still_summing(mesh):
    call, total = sample("cross_entropy"), all_reduce(torch.tensor(7.0), "sum", mesh)
    assert isinstance(total, AsyncCollectiveTensor)
    expected = value_and_grad(cross_entropy, *call, denominator=7)
    assert_same(value_and_grad(cross_entropy, *call, denominator=total), expected)


@pytest.mark.parametrize("loss", [mse_loss, log_cosh_loss])
def test_a_wrapper_runs_the_loss_on_what_it_holds(loss):
    input, target = (tensor.detach() for tensor in sample("mse_loss"))
    both = loss(TwoTensor(input, -input), target)
    assert_same([both.a, both.b], [loss(input, target), loss(-input, target)])


@pytest.mark.filterwarnings("ignore:.*MaskedTensor", "ignore:.*is not implemented in __torch")
def test_masked_tensors_are_refused_as_by_pytorch():
    input, target = (tensor.detach() for tensor in sample("mse_loss"))
    masked = torch.masked.masked_tensor(input, input > 0)
    for loss in functional.mse_loss, mse_loss:
        with pytest.raises(TypeError, match="Multiple dispatch failed"):
            loss(masked, target)
    with pytest.raises(NotImplementedError, match="input is a MaskedTensor"):
        mse_loss(masked, target, denominator=2)


def test_a_tensor_without_data_is_never_read():
    hollow = torch.Tensor._make_wrapper_subclass(Hollow, (3, 4))
    with pytest.raises(NotImplementedError, match="input is a Hollow"):
        log_cosh_loss(hollow, torch.zeros(3, 4))


def test_a_subclass_without_rules_keeps_the_kernels_and_its_type(passes):
    input, target = sample("mse_loss")
    loss = mse_loss(input, target.as_subclass(Tagged))
    assert (type(loss), passes) == (Tagged, ["value input_grad"])
    assert_same(loss.item(), functional.mse_loss(input, target).item())


def test_a_subclass_has_its_rule_for_pytorchs_loss():
    input, target = sample("mse_loss")
    doubling, expected = input.as_subclass(Doubling), functional.mse_loss(input, target).item()
    assert_same(mse_loss(doubling, target).item(), 2 * expected)
    assert_same(mse_loss(doubling, target, denominator=12).item(), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports
def test_subclasses_compile(compiled):
    input, target = (tensor.detach() for tensor in sample("mse_loss"))
    expected, both = mse_loss(input, target), TwoTensor(input, -input)
    tagged = compiled(mse_loss, backend="eager")(input.as_subclass(Tagged), target)
    assert_same(tagged.item(), expected.item())
    assert_same(compiled(mse_loss)(both, target, denominator=12).a, expected)


def test_the_weight_that_pytorch_would_drop_for_a_subclass_is_kept():
    (input, target), weight = sample("l1_loss"), torch.rand(3, 4).double()
    loss = l1_loss(input.as_subclass(Doubling), target, weight=weight)
    assert_same(loss.item(), functional.l1_loss(input, target, weight=weight).item())


def test_what_is_only_like_a_tensor_goes_to_pytorch():
    class Spy:
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function

    assert mse_loss(Spy(), torch.ones(2)) is functional.mse_loss
    with pytest.raises(NotImplementedError, match="input is a Spy"):
        mse_loss(Spy(), torch.ones(2), denominator=2)
