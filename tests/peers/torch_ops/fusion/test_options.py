"""What `fuse_head` takes, what it says of a loss that it cannot fuse, and how it is undone."""

import copy
import io
import pickle
import pickletools
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import cylos.torch
from cylos.torch import fuse_head
from tests.peers.torch_ops.fusion.support import (
    IDS,
    LABELS,
    Doubled,
    counted_logits,
    flat_entropy,
    pair,
    with_grads,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports
assert_close = torch.testing.assert_close

OPTIONS = {"z_loss": 0.1, "label_smoothing": 0.2}


def with_options(logits, labels=LABELS):
    z_loss = logits.logsumexp(-1)[labels != -100].square().mean()
    return flat_entropy(logits, labels, label_smoothing=0.2) + 0.1 * z_loss


def by_a_new_module(logits):
    return nn.CrossEntropyLoss(ignore_index=-100)(logits.flatten(0, 1), LABELS.flatten())


@pytest.mark.parametrize("loss", [flat_entropy, by_a_new_module])
@pytest.mark.parametrize("compiles", [False, True])
def test_the_options_change_the_loss(loss, compiles, compiled):
    fused, plain, input = pair(**OPTIONS, max_memory=200)
    step = (compiled if compiles else lambda f: f)(lambda input: loss(fused(input)))
    wanted = with_grads(with_options(plain(input)), plain, input)
    assert_close(with_grads(step(input), fused, input), wanted)


@pytest.mark.parametrize("length", [1, 4])
def test_they_hold_in_evaluation(length):
    fused, plain, input = pair(**OPTIONS)
    input, labels = input[:, :length], LABELS[:, :length]
    with torch.no_grad():
        logits, wanted = fused(input) / 2, plain(input) / 2
        fused.weight.zero_()
        assert_close(flat_entropy(logits, labels), with_options(wanted, labels))
        assert_close((logits.logsumexp(-1), logits), (wanted.logsumexp(-1), wanted))


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("compiles", [False, True])
def test_they_hold_for_a_loss_that_comes_after_the_logits_are_computed(learns, compiles, compiled):
    def in_turn(head, loss):
        logits, total = head(input), 0
        for i in range(3):
            total = total + loss(logits[i] * 2, LABELS[i]) + logits[i].detach().max()
        return total

    fused, plain, input = pair(**OPTIONS)
    with torch.set_grad_enabled(learns):
        found = (compiled(in_turn) if compiles else in_turn)(fused, flat_entropy)
        wanted = in_turn(plain, with_options)
    assert_close(found, wanted)
    if learns:
        assert_close(with_grads(found, fused), with_grads(wanted, plain))


def test_a_frozen_head_and_a_sum_of_heads_do_not_lose_them():
    (fused, _, input), (other, _, _) = pair(z_loss=0.1), pair()
    with pytest.raises(RuntimeError, match="z_loss"), warnings.catch_warnings(action="ignore"):
        flat_entropy(other(input) + fused(input)).backward()
    term = torch.zeros(3, 4, 11, requires_grad=True)
    with pytest.raises(RuntimeError, match="z_loss"):
        flat_entropy(fused.requires_grad_(False)(input.detach()) + term).backward()


def test_max_memory_and_check_reach_the_loss():
    fused, _, input = pair(max_memory=8)
    with pytest.raises(ValueError, match="max_memory is 8"):
        flat_entropy(fused(input))
    fused, _, input = pair(check=False)
    assert flat_entropy(fused(input), IDS + 3).isnan()


def test_an_option_is_not_given_twice():
    fused, _, input = pair(label_smoothing=0.2)
    assert flat_entropy(fused(input), label_smoothing=0.2) == flat_entropy(fused(input))
    with pytest.raises(ValueError, match=r"label_smoothing is 0.1 in this loss and 0.2 in fuse"):
        flat_entropy(fused(input), label_smoothing=0.1)


UNFUSED = {
    "clamp": lambda x: flat_entropy(x.clamp(-1, 1)),
    "custom autograd.Function": lambda x: flat_entropy(Doubled.apply(x)),
}


@pytest.mark.parametrize("cause", UNFUSED)
def test_a_loss_that_is_not_fused_warns_once(cause):
    fused, _, input = pair()
    with pytest.warns(match=f"could not fuse the loss, since .*{cause}") as caught:
        [UNFUSED[cause](fused(input)).backward() for _ in range(2)]
    assert len(caught) == 1


def test_compiled_code_warns_too(compiled):
    fused, _, input = pair()
    with pytest.warns(match="since clamp needs"):
        compiled(lambda input: UNFUSED["clamp"](fused(input)))(input).backward()


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore:.*should not be instantiated")
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("cause", [*UNFUSED, "gather"])
def test_with_options_it_raises_instead(cause, compiles, compiled):
    fused, _, input = pair(z_loss=0.1)
    use = UNFUSED.get(cause, lambda x: x.log_softmax(-1).gather(-1, IDS[..., None]).sum())

    def step(input):
        return use(fused(input))

    with pytest.raises(RuntimeError, match=f"{cause}.* fuse_head's z_loss needs one"):
        (compiled(step, fullgraph=False) if compiles else step)(input).backward()


def test_a_transform_does_not_lose_the_options():
    fused, _, input = pair(z_loss=0.1)
    with pytest.raises(RuntimeError, match=r"transformed.*z_loss"):
        torch.func.grad(lambda input: flat_entropy(fused(input)))(input)


def test_other_uses_beside_a_fused_loss_say_nothing():
    fused, plain, input = pair(**OPTIONS)
    fused(input).softmax(-1)  # which leads to no gradient
    with torch.no_grad():
        reference = fused(input)
    functional.mse_loss(plain(input), reference).backward()
    logits, wanted = fused(input), plain(input)
    loss = logits.logsumexp(-1).mean() + flat_entropy(logits) + logits.sin().mean()
    total = wanted.logsumexp(-1).mean() + with_options(wanted) + wanted.sin().mean()
    assert_close(with_grads(loss, fused, input), with_grads(total, plain, input))


class Model(nn.Module):
    def __init__(self, head, calls_head=True):
        super().__init__()
        self.head, self.calls_head = head, calls_head

    def get_output_embeddings(self):
        return self.head

    def forward(self, input):
        head = self.head
        logits = head(input) if self.calls_head else functional.linear(input, head.weight)
        return {"loss": flat_entropy(logits)}


def test_a_model_that_never_calls_its_head_does_not_lose_the_options():
    _, plain, input = pair()
    fuse_head(model := Model(plain, calls_head=False), z_loss=0.1)
    with pytest.raises(RuntimeError, match="never called the fused head"):
        model(input)["loss"].backward()


def test_nor_does_one_whose_head_is_replaced():
    _, plain, input = pair()
    fuse_head(model := Model(copy.deepcopy(plain)), z_loss=0.1)
    model(input)["loss"].backward()
    model.head = plain
    with pytest.raises(RuntimeError, match="never called the fused head"):
        model(input)["loss"].backward()


class Subclass(nn.Linear):
    pass


def by_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("kind", [nn.Linear, Subclass])
@pytest.mark.parametrize("copied", [copy.deepcopy, by_torch_save])
def test_a_copy_is_fused_and_is_its_own(kind, copied):
    _, plain, input = pair()
    plain.__class__ = kind
    model = Model(copy.deepcopy(plain))
    handle = fuse_head(model, **OPTIONS)
    twin = copied(model)
    assert_close(model.head.state_dict(), plain.state_dict())
    handle.remove()
    model.head.weight.data.zero_()
    assert isinstance(twin.head, kind)
    assert_close(twin(input)["loss"], with_options(plain(input)))
    fuse_head(twin).remove()
    assert (type(twin.head), len(twin._forward_hooks)) == (kind, 0)
    assert_close(twin(input)["loss"], flat_entropy(plain(input)))


def test_a_pickle_names_only_public_paths():
    fuse_head(model := Model(nn.Linear(2, 3)))
    texts = [text for _, text, _ in pickletools.genops(pickle.dumps(model)) if type(text) is str]
    assert {text for text in texts if "cylos" in text} == {"cylos.torch"}


def test_the_last_call_holds_and_removing_twice_is_harmless():
    _, plain, input = pair()
    model = Model(copy.deepcopy(plain))
    handles = fuse_head(model, z_loss=0.5), fuse_head(nn.DataParallel(model), **OPTIONS)
    (loss := model(input)["loss"]).backward()
    assert_close(loss, with_options(plain(input)))
    for handle in handles:
        handle.remove()
    assert vars(model.head).keys() == vars(plain).keys()
    assert type(model.head(input)) is torch.Tensor
    fuse_head(model, **OPTIONS)
    handles[0].remove()
    assert_close(model(input)["loss"], loss)


def test_a_parametrized_head_and_a_replica():
    _, plain, input = pair()
    head = nn.utils.parametrizations.weight_norm(plain)
    wanted = with_grads(flat_entropy(head(input)), head)
    fuse_head(head)
    with counted_logits() as logits:
        assert_close(with_grads(flat_entropy(head(input)), head), wanted)
    assert logits.count == 0
    fused, plain, input = pair()
    replica = fused._replicate_for_data_parallel()
    replica.weight, replica.bias = plain.weight * 2, plain.bias * 2
    assert_close(flat_entropy(replica(input)), flat_entropy(plain(input) * 2))


class Scaled(nn.Linear):
    def forward(self, input):
        return super().forward(input) * 2


def test_a_head_that_cannot_be_fused_is_refused():
    with warnings.catch_warnings(action="ignore"):  # PyTorch is retiring it.
        quantised = torch.ao.nn.quantized.dynamic.Linear(2, 3)
    for model in Model(quantised), Model(None), Scaled(2, 3), nn.Sequential(nn.Linear(2, 3)), 3:
        with pytest.raises(TypeError, match=r"cannot be fused: expected a torch.nn.Linear"):
            fuse_head(model)


@pytest.mark.parametrize(
    "options", [{"z_loss": -1}, {"label_smoothing": 2}, {"max_memory": 0}, {"check": 1}, {"x": 1}]
)
def test_a_bad_option_leaves_the_head_as_it_was(options):
    head = nn.Linear(2, 3)
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        cylos.torch.fuse_head(head, **options)
    assert type(head) is nn.Linear
