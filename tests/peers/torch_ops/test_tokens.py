"""token_statistics and its linear form, beside the same statistics by PyTorch's operators."""

from functools import partial
from itertools import combinations

import pytest
import torch
from torch import fx
from torch.func import grad, vmap
from torch.nn import functional

from cylos.torch import linear_token_statistics, token_statistics
from tests.peers.torch_ops.support import assert_same, check_operators, value_and_grad
from tests.support.torch_calls import assert_near

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports

TARGET = torch.tensor([[0, 4, -100], [2, 2, 1]])
SUBSETS = [list(subset) for n in (1, 2, 3) for subset in combinations(range(3), n)]


def plain(logits, temperature=1.0):
    logits, counts = logits / temperature, TARGET >= 0
    log_p = logits.log_softmax(-1)
    at_label = log_p.gather(-1, TARGET.relu()[..., None])[..., 0]
    floats = at_label, -(log_p.exp() * log_p).sum(-1), logits.logsumexp(-1)
    return *(each * counts for each in floats), logits.argmax(-1).where(counts, -1)


def plain_linear(*layer, **options):
    return plain(functional.linear(*layer), **options)


def of_logits(logits, **options):
    return token_statistics(logits, TARGET, axis=-1, **options)


def of_layer(input, weight, bias=None, **options):
    return linear_token_statistics(input, weight, TARGET, linear_bias=bias, **options)


FORMS = {
    "logits": (of_logits, plain, [(2, 3, 5)]),
    "layer": (of_layer, plain_linear, [(2, 3, 4), (5, 4)]),
    "biased layer": (of_layer, plain_linear, [(2, 3, 4), (5, 4), (5,)]),
}


@pytest.fixture(params=FORMS)
def form(request):
    ours, theirs, shapes = FORMS[request.param]
    return ours, theirs, [torch.randn(shape).double().requires_grad_() for shape in shapes]


def stacked(function, used=(0, 1, 2)):
    def call(*tensors, **options):
        found = function(*tensors, **options)
        return torch.stack([found[i] for i in used])

    return call


@pytest.mark.parametrize("used", SUBSETS, ids=str)
def test_values_and_gradients(form, used):
    ours, theirs, leaves = form
    assert_same(tuple(ours(*leaves, temperature=0.7)), theirs(*leaves, temperature=0.7))
    assert_same(*(value_and_grad(stacked(f, used), *leaves, temperature=0.7) for f in form[:2]))


def test_gradcheck(form):
    ours, _, leaves = form
    assert torch.autograd.gradcheck(stacked(ours), leaves, check_batched_grad=True)
    assert not ours(*leaves).argmax.requires_grad


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_logits_give_float32_results(dtype):
    logits = torch.randn(2, 3, 5).to(dtype).requires_grad_()
    value, gradient = value_and_grad(stacked(of_logits), logits)
    wanted = value_and_grad(stacked(plain), logits.float())
    torch.testing.assert_close((value, gradient), (wanted[0], wanted[1].to(dtype)))


def test_autocast_rounds_the_factors_as_a_linear_layer_does_but_not_the_logits():
    layer = [torch.randn(shape).requires_grad_() for shape in FORMS["layer"][2]]
    with torch.autocast("cpu"):
        found = value_and_grad(stacked(of_layer), *layer)
    rounded = [tensor.bfloat16().double() for tensor in layer[:2]]
    wanted = value_and_grad(stacked(plain_linear), *rounded, *(b.double() for b in layer[2:]))
    torch.testing.assert_close(found[0], wanted[0].float())
    assert_near([grad.bfloat16() for grad in found[1:]], wanted[1:])


def test_a_frozen_layer_has_no_gradient_computed(passes):
    layer = torch.randn(2, 3, 4).double().requires_grad_(), torch.randn(5, 4).double()
    assert_same(*(value_and_grad(stacked(f), *layer) for f in (of_layer, plain_linear)))
    assert passes == ["log_prob entropy logsumexp argmax", "input_grad"]


def test_any_axis():
    logits = torch.randn(2, 5, 3).double().requires_grad_()
    found = value_and_grad(stacked(token_statistics), logits, TARGET, axis=1)
    assert_same(found, value_and_grad(stacked(lambda x: plain(x.movedim(1, -1))), logits))


def test_vmap_of_grad(form):
    ours, theirs, (first, *rest) = form

    def for_each(function):
        total = lambda *tensors: stacked(function)(*tensors).square().sum()  # noqa: E731
        every = grad(total, tuple(range(1 + len(rest))))
        return vmap(every, (1, *[None] * len(rest)))(torch.stack([first, -first], 1), *rest)

    assert_same(for_each(ours), for_each(theirs))


def test_compiled_and_traced(form, compiled):
    ours, theirs, leaves = form
    wanted = value_and_grad(stacked(theirs), *leaves)
    assert_same(value_and_grad(compiled(stacked(ours)), *leaves), wanted)


def test_a_symbolic_trace_records_the_call():
    traced = fx.symbolic_trace(lambda x, ids: token_statistics(x, ids, axis=-1).entropy)
    logits = torch.randn(2, 3, 5).double()
    assert_same(traced(logits, TARGET), plain(logits)[1])


def test_opcheck(form):
    ours, _, leaves = form
    assert check_operators(lambda: value_and_grad(stacked(ours), *leaves)) == 2


def test_bad_calls():
    logits = torch.randn(2, 3, 5)
    call = partial(token_statistics, target=TARGET, axis=-1)
    with pytest.raises(ValueError, match="axis is required"):
        call(logits, axis=None)
    with pytest.raises(ValueError, match="axis is 3"):
        call(logits, axis=3)
    with pytest.raises(ValueError, match=r"target\[0, 1\] is 4"):
        call(logits[..., :4])
    with pytest.raises(ValueError, match="temperature"):
        call(logits, temperature=0)
    with pytest.raises(TypeError, match="input is a ndarray, expected a tensor"):
        call(logits.numpy())
    with pytest.raises(NotImplementedError, match=r"input has dtype torch\.int64"):
        call(logits.long())
    entropy = call(logits.requires_grad_()).entropy.sum()
    [first] = torch.autograd.grad(entropy, logits, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        first.sum().backward()


def test_vmap_of_a_layer_over_no_examples():
    def logprob(x):
        return linear_token_statistics(x, torch.ones(3, 2), torch.zeros(4).long())[0]

    assert vmap(logprob)(torch.ones(0, 4, 2)).shape == (0, 4)
    slopes = grad(lambda x: logprob(x).sum())
    assert vmap(slopes)(torch.ones(0, 4, 2)).shape == (0, 4, 2)
