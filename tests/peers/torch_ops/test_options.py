"""Options that are tensors, that are differentiated, or that change from call to call."""

from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.export import Dim, export
from torch.func import grad, jvp, vmap
from torch.nn import Parameter, functional

import cylos.torch
from cylos.torch._catalogue import CATALOGUE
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
    "ignore:The given buffer is not writable",  # PyTorch 2.10's, as it loads one's constants
)

FLOAT_OPTIONS = [
    (name, option)
    for name in MODULES
    for option, type_ in CATALOGUE[name].types.items()
    if type_.startswith("float")
]
LABELS, WEIGHT = torch.tensor([0, 3, 1]), torch.linspace(-1, 1, 16).double().reshape(4, 4)
SCALED = cylos.torch.wrap(cylos.custom_loss(lambda a, b, *, j=2.0, k: j * abs(a - b) ** (1 + k)))
# Of an input of shape (3, 4) and an option.
CALLS = {
    "huber_loss": lambda x, k: cylos.torch.huber_loss(x, WEIGHT[:3], delta=k),
    "softcap": lambda x, k: cylos.torch.cross_entropy(x, LABELS, softcap=k),
    "distillation_loss": lambda x, k: cylos.torch.distillation_loss(x, WEIGHT[:3], temperature=k),
    "linear": lambda x, k: cylos.torch.linear_cross_entropy(x, WEIGHT, LABELS, z_loss=k),
    "custom": lambda x, k: SCALED(x, WEIGHT[:3], k=k),
    "tokens": lambda x, k: cylos.torch.token_statistics(x, LABELS, temperature=k).entropy.sum(),
    "linear tokens": lambda x, k: cylos.torch.linear_token_statistics(
        x, WEIGHT, LABELS, temperature=k
    ).log_prob.sum(),
}
SCHEDULE = [0.3, 0.7, 1.0, 1.1, 1.7, 2.3]

refused = partial(pytest.raises, TypeError, match="scale the input .* array argument")


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


@pytest.fixture
def x():
    return torch.randn(3, 4, dtype=torch.float64, requires_grad=True)


def scalar(value):
    return torch.tensor(value, dtype=torch.float64)


def arrays_for(name):
    input = sample("cross_entropy")[0]
    if name == "linear_distillation_loss":
        return input, WEIGHT, input.detach().flip(0), WEIGHT
    if name == "linear_cross_entropy":
        return input, WEIGHT, LABELS
    return (input, LABELS) if name == "dice_loss" else sample(name)


@pytest.mark.parametrize(("name", "option"), FLOAT_OPTIONS)
def test_every_option_may_be_a_tensor_but_not_a_parameter(name, option):
    function, arrays = ours(name), arrays_for(name)
    number = 1.25 if option in ("p", "power") else 0.25
    expected = value_and_grad(function, *arrays, **{option: number})
    assert_same(value_and_grad(function, *arrays, **{option: torch.tensor([number])}), expected)
    learnt = {option: Parameter(torch.tensor(number))}
    with pytest.raises(TypeError, match=f"^{option} requires grad"):
        function(*arrays, **learnt)
    with torch.no_grad():
        assert_same(function(*arrays, **learnt), expected[0])


def test_a_modules_option_that_is_a_parameter_is_refused(x):
    with refused():
        cylos.torch.DistillationLoss(temperature=Parameter(scalar(2.0)))(x, x)
    with refused():
        cylos.torch.multi_margin_loss(x, LABELS, p=Parameter(scalar(2.0)))


def test_it_is_refused_where_pytorchs_function_would_run(x):
    with refused():
        cylos.torch.gaussian_nll_loss(x, x[0], x.exp(), eps=Parameter(scalar(2.0)))


def test_a_differentiated_option_is_refused(call, x):
    k, of_option = scalar(0.5), partial(call, x)
    with refused():
        of_option(Parameter(k))
    with refused():
        grad(of_option)(k)
    with refused():
        jvp(of_option, (k,), (k,))
    with forward_ad.dual_level(), refused():
        of_option(forward_ad.make_dual(k, k))


def test_an_inner_transform_does_not_hide_it(call, x):
    def slope(k):
        return grad(lambda x: call(x, 2 * k))(x.detach()).sum()

    with refused():
        grad(slope)(scalar(0.5))
    with refused():
        jvp(slope, (scalar(0.5),), (scalar(1.0),))
    with refused():
        slope(Parameter(scalar(0.5)))


def test_compiled_code_refuses_it(call, x, compiled):
    with refused():
        compiled(call, fullgraph=False)(x, Parameter(scalar(0.5)))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_reads_a_tensor_and_refuses_a_parameter(call, x, strict):
    program = reloaded(export(Calling(call), (x, scalar(0.5)), strict=strict)).module()
    assert_same(value_and_grad(program, x, scalar(1.5)), value_and_grad(call, x, 1.5))
    with refused():
        program(x, Parameter(scalar(1.5)))


def test_exporting_refuses_a_parameter(x):
    with refused():
        export(cylos.torch.DistillationLoss(temperature=Parameter(scalar(0.5))), (x, x))


def test_the_functions_of_arrays_refuse_it():
    k, ones = Parameter(scalar(0.5)), np.ones((2, 2))
    with refused():
        cylos.huber_loss(ones, ones, delta=k)
    with refused():
        cylos.token_statistics(ones, [0, 1], temperature=k)
    with refused():
        cylos.addcmul(ones, ones, ones, value=k)
    with forward_ad.dual_level(), refused():
        cylos.huber_loss(ones, ones, delta=forward_ad.make_dual(scalar(0.5), scalar(1.0)))
    with torch.no_grad():
        assert cylos.huber_loss([2.0], [0.0], delta=k) == 0.875


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_custom_formula_cannot_hold_a_parameter(mode):
    k = Parameter(scalar(0.5))
    for formula in (
        lambda a, b: k * (a - b),
        lambda a, b: (a - b) * k.exp(),
        lambda a, b: np.where(a > b, k, 0),
        lambda a, b, *, scale=k: scale * (a - b),
    ):
        with mode(), refused():
            cylos.custom_loss(formula)
    assert cylos.custom_loss(lambda a, b: (a - b) * k.detach())([3.0], [1.0]) == 1


def test_a_tensor_may_change_before_the_backward_pass(call, x):
    k = scalar(0.5)
    loss = call(x, k)
    k.mul_(3)
    assert_same(*(torch.autograd.grad(y, x, create_graph=True) for y in (loss, call(x, 0.5))))


def test_vmap_shares_a_tensor_and_refuses_a_batch_of_them(call, x):
    batch = torch.stack([x, 2 * x]).detach()
    assert_same(*(vmap(grad(call), (0, None))(batch, k) for k in (scalar(0.5), 0.5)))
    with pytest.raises(TypeError, match="batched by vmap"):
        vmap(call)(batch, scalar([0.5, 1.5]))


def test_a_tensor_that_is_not_in_use_leaves_a_call_to_pytorch(x):
    weight = torch.rand(4, dtype=torch.float64, requires_grad=True)
    target = x.detach().softmax(1)
    found = cylos.torch.cross_entropy(x, target, weight, z_loss=scalar(0.0))
    assert_same(found, functional.cross_entropy(x, target, weight))
    with pytest.raises(NotImplementedError, match="z_loss"):
        cylos.torch.cross_entropy(x, target, weight, z_loss=scalar(0.1))


def slope_by_target(function, input, target, delta):
    return grad(lambda t: grad(function)(input, t, delta=delta).square().sum())(target)


def test_second_derivatives_by_a_target_take_a_tensor_or_a_changing_number(compiled):
    arrays = [tensor.detach() for tensor in differentiable_sample("huber_loss")]
    found = partial(slope_by_target, cylos.torch.huber_loss, *arrays)
    expected = partial(slope_by_target, functional.huber_loss, *arrays)
    assert_same(found(scalar(0.9)), expected(0.9))
    function = compiled(lambda delta: found(delta))
    for delta in 0.9, 1.9:
        assert_same(function(delta), expected(delta))


def check_schedule(function, x, compiled, backend="aot_eager", kind=float):
    counter = CompileCounterWithBackend(backend)
    step = compiled(function, backend=counter)
    for k in SCHEDULE:
        assert_same(value_and_grad(step, x, kind(k)), value_and_grad(function, x, k))
    assert counter.frame_count <= 3  # a constant, and then a symbol, whose analysis may restart


@pytest.mark.parametrize("kind", [float, np.float64, scalar])
def test_a_changing_option_is_not_compiled_again(call, x, compiled, kind):
    check_schedule(call, x, compiled, kind=kind)


def test_nor_by_inductor(x, compiled):
    check_schedule(lambda x, k: sum(f(x, k) for f in CALLS.values()), x, compiled, "inductor")


def test_nor_for_per_sample_gradients(x, compiled):
    def per_sample(x, k):
        return vmap(grad(partial(cylos.torch.cross_entropy, z_loss=k)))(x, LABELS)

    check_schedule(per_sample, x, compiled)


@pytest.mark.parametrize("dynamic", [None, True])
def test_nor_is_a_modules_changing_attribute(x, compiled, dynamic):
    module, counter = cylos.torch.DistillationLoss(), CompileCounterWithBackend("aot_eager")
    step = compiled(module, backend=counter, dynamic=dynamic)
    for module.temperature in SCHEDULE:
        assert_same(value_and_grad(step, x, WEIGHT[:3]), value_and_grad(module, x, WEIGHT[:3]))
    assert counter.frame_count <= 3


def test_compiled_code_checks_each_value(x, compiled):
    step = compiled(CALLS["distillation_loss"])
    step(x, 0.5), step(x, 1.5)
    with pytest.raises(ValueError, match=r"temperature is -2\.5"):
        step(x, -2.5)


def test_an_exported_option_may_follow_a_length(x):
    def loss(x):
        return cylos.torch.huber_loss(x, -x, delta=x.shape[0])

    program = export(Calling(loss), (x,), dynamic_shapes=(({0: Dim("samples")},),)).module()
    longer = 9 * torch.randn(7, 4, dtype=torch.float64)
    assert_same(program(longer), loss(longer))
