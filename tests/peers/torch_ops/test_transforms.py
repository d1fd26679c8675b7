"""torch.func, torch.compile, torch.export, and PyTorch's checks of custom operators."""

from functools import partial

import pytest
import torch
from torch.func import grad, grad_and_value, vmap
from torch.nn import functional

import cylos.torch
from benchmarks.catalogue import LOSSES
from cylos.torch import _operators, cross_entropy, mse_loss
from tests.peers.torch_ops.support import REDUCTIONS, assert_same, ours, sample, value_and_grad

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("in_dims", [(0, 0), (1, None), (None, 0)], ids=str)
def test_vmap_of_grad_is_a_loop_in_one_call(name, reduction, in_dims, passes):
    def total(input, *rest):
        losses = ours(name)(input, *rest, reduction=reduction)
        return losses.square().sum(), losses

    in_dims = (in_dims[0], *in_dims[1:] * len(LOSSES[name].positional[1:]))
    examples = zip(*(sample(name, seed=seed) for seed in range(2)), strict=True)
    lists = [both[:1] * 2 if d is None else both for both, d in zip(examples, in_dims, strict=True)]
    stacks = [x[0] if d is None else torch.stack(x, d) for x, d in zip(lists, in_dims, strict=True)]
    function = grad(total, has_aux=True)
    actual = vmap(function, in_dims)(*stacks)
    assert passes == ["value", "grad"]
    assert_same(actual, [torch.stack(r) for r in zip(*map(function, *lists), strict=True)])


def test_nested_vmap_over_weights_and_backward_through_it():
    input, target = sample("cross_entropy", (3, 4, 5))
    weights, denominators = torch.rand(2, 4).double(), torch.tensor([2.0, 3, 5])

    def grid(loss):
        inner = vmap(loss, (None, 0, None))
        return lambda input: vmap(inner, (None, None, 0))(input, weights, denominators)

    actual = grid(lambda x, w, d: cross_entropy(x, target, w, denominator=d))
    expected = grid(lambda x, w, d: functional.cross_entropy(x, target, w, reduction="sum") / d)
    assert_same(value_and_grad(actual, input), value_and_grad(expected, input))


def test_jacobians():
    input, target = sample("cross_entropy")
    actual, expected = (
        torch.func.jacrev(partial(loss, reduction="none"))(input, target)
        for loss in (cross_entropy, functional.cross_entropy)
    )
    assert_same(actual, expected)


def test_a_target_that_vmap_hides_the_gradient_of_raises():
    input, target = sample("mse_loss")
    losses = vmap(mse_loss)(input, target.requires_grad_())
    with pytest.raises(NotImplementedError, match="target requires grad"):
        losses.sum().backward()


@pytest.mark.parametrize(
    ("name", "reduction"),
    [(name, "mean") for name in LOSSES]
    + [(name, "none") for name in ("mse_loss", "multilabel_margin_loss", "cross_entropy")],
)
def test_opcheck(name, reduction, monkeypatch):
    """Each operator is checked with the arguments that a real call gives it."""
    calls, run = {}, _operators.Operator._run

    def recording(operator, *arguments):
        calls[operator] = [a.detach() if torch.is_tensor(a) else a for a in arguments]
        return run(operator, *arguments)

    input, *rest = sample(name, dtype=torch.float32)
    input = input.T.contiguous().T
    with monkeypatch.context() as patch:
        patch.setattr(_operators.Operator, "_run", recording)

        def loss(input):
            return ours(name)(input, *rest, reduction=reduction)

        loss(input)
        vmap(grad(lambda x: loss(x).sum()))(input.detach().expand(2, -1, -1))
    assert len(calls) == (2 if reduction == "none" else 3)
    for operator, arguments in calls.items():
        arguments[1].requires_grad_(operator is _operators.VALUE[name])
        assert set(torch.library.opcheck(operator.op, arguments).values()) == {"SUCCESS"}


def test_compile(name, compiled):
    def losses(input, *rest):
        mean, each = (ours(name)(input, *rest, reduction=r) for r in ("mean", "none"))
        return mean * each

    input, *rest = sample(name)
    assert_same(
        value_and_grad(compiled(losses), input, *rest), value_and_grad(losses, input, *rest)
    )


def test_compile_follows_changing_shapes_and_options(compiled):
    function = compiled(cross_entropy, dynamic=True)
    for rows, smoothing, denominator in (5, 0.1, 2), (6, 0.2, 3), (7, 0.2, 0.5):
        call = sample("cross_entropy", (rows, 4))
        options = {"label_smoothing": smoothing, "denominator": denominator}
        expected = value_and_grad(cross_entropy, *call, **options)
        assert_same(value_and_grad(function, *call, **options), expected)


def test_compile_over_torch_func(compiled):
    input, target = (tensor.detach() for tensor in sample("cross_entropy", (3, 4, 5)))
    actual = compiled(vmap(grad_and_value(cross_entropy), (2, 1)))(input, target)
    assert_same(actual, vmap(grad_and_value(functional.cross_entropy), (2, 1))(input, target))


def test_compiled_calls_check_labels_and_compute_no_gradient_unasked(compiled, passes):
    input, target = sample("cross_entropy")
    with torch.no_grad(), pytest.raises(ValueError, match=r"target\[0\] is 9"):
        compiled(cross_entropy)(input, torch.full_like(target, 9))
    assert passes == ["value"]


def test_inductor_under_autocast(compiled):
    """Inductor asserts each result's strides and alignment. The gradient is in huge pages."""
    input, target = sample("cross_entropy", (2, 64, 130, 130), torch.bfloat16)
    input = input.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    loss = cylos.torch.CrossEntropyLoss(torch.rand(64))
    with torch.autocast("cpu"):
        actual = value_and_grad(compiled(loss, backend="inductor"), input, target)
        torch.testing.assert_close(actual, value_and_grad(loss, input, target), rtol=0, atol=0)
