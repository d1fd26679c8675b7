"""Whatever is done with a fused head's logits gives what a plain head's would, compiled or not."""

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.trainer_pt_utils import LabelSmoother

import cylos.torch
from tests.peers.torch_ops.fusion.support import (
    CLASSES,
    IDS,
    LABELS,
    Doubled,
    SumOfSquares,
    counted_logits,
    flat_entropy,
    pair,
    with_grads,
)
from tests.support.products import counted_products

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports

BIAS = torch.linspace(-1, 1, CLASSES, dtype=torch.float64).requires_grad_()
SCALE = torch.tensor(1.7, dtype=torch.float64, requires_grad=True)
WEIGHT = torch.linspace(0.5, 2, CLASSES, dtype=torch.float64)
SOFT = torch.linspace(0, 9, 12 * CLASSES, dtype=torch.float64).sin().view(3, 4, -1).softmax(-1)
MASK = torch.tensor([0] * 9 + [-torch.inf] * 2, dtype=torch.float64)
LISTS = torch.stack([IDS, IDS.flip(0), IDS], -1)


def in_place(logits):
    logits /= 4
    logits.add_(BIAS)
    return flat_entropy(logits.mul_(3).tanh_())


def shifted_in_an_output(logits):
    output = {"logits": logits}
    return LabelSmoother(0.2)(output, LABELS, shift_labels=True).double()


def with_accuracy(logits):
    right = (logits.detach().argmax(-1) == LABELS).sum()
    with torch.no_grad():
        right = right + (logits.argmax(dim=2, keepdim=True) == LABELS[..., None]).sum()
    return flat_entropy(logits) + right


def selective_log_softmax(logits):
    return torch.gather(logits, dim=-1, index=IDS[..., None])[..., 0] - logits.logsumexp(-1)


FUSED = {
    "view": lambda x: functional.cross_entropy(x.view(-1, x.size(-1)), LABELS.view(-1)),
    "module": lambda x: torch.nn.CrossEntropyLoss(WEIGHT, reduction="sum", label_smoothing=0.1)(
        x.flatten(0, 1), LABELS.flatten()
    ),
    "shift": lambda x: flat_entropy(x[..., :-1, :].contiguous(), LABELS[:, 1:], reduction="none"),
    "last token": lambda x: functional.cross_entropy(x[:, -1], LABELS[:, -1]),
    "one row": lambda x: functional.cross_entropy(x[1, 1], LABELS[1, 1]),
    "padded vocabulary": lambda x: flat_entropy(x[:, :, :9].clone()),
    "new axes": lambda x: flat_entropy(x[None].unsqueeze(2).squeeze(0).unflatten(2, (2, 2))),
    "chosen rows": lambda x: flat_entropy(x[torch.tensor([2, 0])], LABELS[:2]),
    "classes first": lambda x: functional.cross_entropy(x.transpose(1, 2), LABELS),
    "permuted": lambda x: functional.cross_entropy(x.permute(1, 2, 0), LABELS.T, reduction="none"),
    "probabilities": lambda x: functional.cross_entropy(x.movedim(2, 1), SOFT.movedim(2, 1)),
    "bias": lambda x: flat_entropy(BIAS[None] + x.to(x.device).double() * 0.5),
    "cap": lambda x: flat_entropy(2.0 * torch.tanh(x / 2.0) / 3),
    "learned scale": lambda x: flat_entropy(SCALE * x / SCALE.exp()),
    "negative scale": lambda x: flat_entropy(-x * -2 / -3),
    "in place": in_place,
    "masked before a cap": lambda x: flat_entropy((x + MASK).tanh(), label_smoothing=0.1),
    "gather across": lambda x: x.transpose(1, 2).gather(1, LISTS.mT).view(-1),
    "two layers": lambda x: flat_entropy(x + x[:] * 0.5),
    "nll_loss": lambda x: functional.nll_loss(x.log_softmax(-1).flatten(0, 1), LABELS.flatten()),
    "gather": lambda x: functional.log_softmax(x / 0.7, dim=-1).gather(2, LISTS),
    "gather less logsumexp": selective_log_softmax,
    "own z-loss": lambda x: flat_entropy(x) + torch.logsumexp(x, -1, keepdim=True) ** 2,
    "capped sum": lambda x: x.tanh().log_softmax(2).sum(-1),
    "Trainer's smoothing": shifted_in_an_output,
    "accuracy": with_accuracy,
    "cylos": lambda x: cylos.torch.cross_entropy(
        x, LABELS, axis=-1, z_loss=0.1, softcap=2.0, sample_weight=WEIGHT[:3], reduce_axes=1
    ),
    "causal_lm_loss": lambda x: cylos.torch.causal_lm_loss(x, LABELS, num_items_in_batch=7),
    "token_statistics": lambda x: sum(
        cylos.torch.token_statistics(x, LABELS, axis=-1, temperature=0.7)[:3]
    ),
    "distillation_loss": lambda x: cylos.torch.distillation_loss(
        x, (x * 2 + BIAS).detach(), axis=-1, beta=0.5, teacher_softcap=3.0
    ),
}


def written_through_a_view(logits):
    flat, copy = logits.view(-1, CLASSES), logits * 2
    logits.mul_(3)
    flat[:, 9] = -5.0
    return flat_entropy(flat) + logits.sin().sum() + copy.cos().sum()


def masked_in_place(logits):
    logits[..., 10] = -torch.inf
    return flat_entropy(logits)


def read_without_grad_first(logits):
    with torch.no_grad():
        top = logits.max()
    return flat_entropy(logits) * top


COMPUTED = {
    "clamp": lambda x: flat_entropy(x.clamp(-1, 1)),
    "several uses": lambda x: x.sin().sum() + (x / 2).softmax(-1)[0, 0, 0] + x[:, 1].cos().sum(),
    "copies first": lambda x: torch.stack([x / 2, x, x.view(3, 4, -1) + BIAS]).square(),
    "across rows": lambda x: x.log_softmax(1).gather(1, IDS[..., None] % 4) + x.view(3, -1).sum(),
    "one class": lambda x: x[..., 3] + x.log_softmax(-1)[..., :4].sum(-1),
    "two caps": lambda x: flat_entropy(x.tanh().tanh() + BIAS),
    "a bias for each row": lambda x: flat_entropy(x + SOFT),
    "a target that learns": lambda x: functional.cross_entropy(x[0], SOFT[0] * SCALE / 2),
    "keywords": lambda x: torch.add(x, BIAS, alpha=2).div(2, rounding_mode="floor") + x,
    "another of cylos's": lambda x: cylos.torch.softmax_focal_loss(x, LABELS, axis=-1),
    "written through a view": written_through_a_view,
    "masked in place": masked_in_place,
    "read without grad first": read_without_grad_first,
}


def masked_and_then_custom(logits):
    logits[..., 10] = SCALE
    return SumOfSquares.apply(logits)


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.mark_dirty(logits)
        return logits.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


# These are eager, or break the compiler's graph.
OUTSIDE = {
    "custom function": lambda x: flat_entropy(Doubled.apply(x)),
    "custom function of a cap": lambda x: SumOfSquares.apply((x[:, 1:] + BIAS).tanh() * 2),
    "custom function of log_softmax": lambda x: SumOfSquares.apply(-x.mT.log_softmax(1)),
    "custom function in place": lambda x: flat_entropy(DoubledInPlace.apply(x * 1)),
    "masked and then custom": masked_and_then_custom,
    "mask": lambda x: functional.cross_entropy(x[LABELS != -100], LABELS[LABELS != -100]),
    "checkpoint": lambda x: checkpoint(lambda y: flat_entropy(y.sin()), x, use_reentrant=False),
    "fused in a checkpoint": lambda x: checkpoint(flat_entropy, x, use_reentrant=False),
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float32).double() + x.sin(),
    "rows in turn": lambda x: sum(map(flat_entropy, x, LABELS)),
}


# From PyTorch 2.14, these end the graph too.
ASSIGNING = ["written through a view", "masked in place"] * (torch.__version__ >= "2.14")


def check(use, run, **options):
    fused, plain, input = pair(**options)
    wanted = with_grads(use(plain(input)), plain, input, BIAS, SCALE)
    found = with_grads(run(fused, use, input), fused, input, BIAS, SCALE)
    # Trainer's smoothing sums in float32.
    tolerances = {"rtol": 1e-5, "atol": 1e-6} if use is shifted_in_an_output else {}
    torch.testing.assert_close(found, wanted, **tolerances)


def eagerly(head, use, input):
    return use(head(input))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("use", [*FUSED.values(), OUTSIDE["mask"]], ids=[*FUSED, "mask"])
def test_these_never_make_the_logits(use, bias):
    with counted_logits() as logits:
        check(use, eagerly, bias=bias)
    assert logits.count == 1  # the plain head's


@pytest.mark.parametrize("use", COMPUTED.values(), ids=COMPUTED)
def test_these_make_them_once_and_say_so(use):
    with counted_logits() as logits, pytest.warns(match="could not fuse") as caught:
        check(use, eagerly)
    assert (logits.count, len(caught)) == (2, 1)


@pytest.mark.filterwarnings("ignore:fuse_head could not")
@pytest.mark.parametrize("use", OUTSIDE.values(), ids=OUTSIDE)
def test_code_that_pytorch_does_not_announce_gets_values_and_gives_gradients(use):
    check(use, eagerly)


@pytest.mark.filterwarnings("ignore:fuse_head could not")
@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore:.*should not be instantiated")
@pytest.mark.parametrize("part", ["both", "head", "use"])
@pytest.mark.parametrize("name", [*FUSED, *COMPUTED, *OUTSIDE])
def test_compiled(name, part, compiled, monkeypatch):
    def run(head, use, input):
        whole = name not in (*OUTSIDE, *ASSIGNING)
        if part == "both":
            return compiled(eagerly, fullgraph=whole)(head, use, input)
        if part == "head":
            return use(compiled(lambda input: head(input))(input))
        return compiled(use, fullgraph=whole)(head(input))

    with counted_products(1, 1, 1) as products:
        check((FUSED | COMPUTED | OUTSIDE)[name], run)
    assert products.count or name not in FUSED


@pytest.mark.parametrize(
    ("name", "rows"),
    [("view", 3 * 10), ("Trainer's smoothing", 9 + 3 * 7), ("gather less logsumexp", 4 * 12)],
)
def test_the_rows_that_a_step_multiplies(name, rows):
    with counted_products(1, 5, CLASSES) as products:
        check(FUSED[name], eagerly, bias=False)
    assert products.count == rows
