"""dice_loss against MONAI's three losses, and under PyTorch's transforms."""

from functools import partial

import pytest
import torch
from monai import losses
from monai.data import MetaTensor

import cylos.torch
from benchmarks import torch_ports
from tests.peers.torch_ops.support import assert_same, value_and_grad

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports

AS_MONAI = {"smooth": 1e-5, "per_sample": True}
WEIGHT = torch.tensor([0.2, 1.0, 3.0, 0.5], dtype=torch.float64)
EVERY_OPTION = AS_MONAI | {"include_background": False, "weight": WEIGHT, "alpha": 0.3}


@pytest.fixture(params=["2-d", "3-d", "2-d, channels last", "3-d, channels last"])
def logits(request):
    images = torch.randn(3, 4, *(9, 8, 5)[: int(request.param[0])], dtype=torch.float64)
    if "last" in request.param:
        images = images.movedim(1, -1).contiguous().movedim(-1, 1)
    return images.requires_grad_()


def target_for(kind, logits):
    """Return it with MONAI's keywords and ours."""
    ids = torch.randint(4, logits[:, :1].shape)
    if kind == "label map":
        return ids.double(), {"softmax": True, "to_onehot_y": True}, {}
    if kind == "one-hot":
        return torch.zeros_like(logits, dtype=torch.uint8).scatter(1, ids, 1), {"softmax": True}, {}
    if kind == "soft":
        return torch.randn_like(logits).softmax(1), {"softmax": True}, {}
    return (torch.rand_like(logits) < 0.3).double(), {"sigmoid": True}, {"activation": "sigmoid"}


def assert_alike(ours, theirs, logits, target):
    """MONAI's unreduced losses keep axes of length 1. Each loss gets a gradient of its own."""

    def spread(module, x):
        found = module(x, target).flatten()
        return found * torch.arange(1, len(found) + 1)

    assert_same(*(value_and_grad(partial(spread, f), logits) for f in (ours, theirs)))


every_target = pytest.mark.parametrize("kind", ["label map", "one-hot", "soft", "masks"])


@every_target
@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_it_is_monai_s_dice_and_tversky(logits, kind, batch, background, reduction):
    target, theirs, ours = target_for(kind, logits)
    shared = {"include_background": background, "reduction": reduction}
    theirs |= shared | {"batch": batch}
    ours |= shared | {"per_sample": not batch}
    weight, dice = WEIGHT[not background :], cylos.torch.DiceLoss
    pairs = [
        (dice(smooth=1e-5, weight=weight, **ours), losses.DiceLoss(weight=weight, **theirs)),
        (
            dice(smooth=2e-5, alpha=0.3, beta=0.7, **ours),
            losses.TverskyLoss(alpha=0.3, beta=0.7, **theirs),
        ),
        (
            dice(smooth=1e-5, alpha=1, beta=1, **ours),
            losses.DiceLoss(jaccard=True, **theirs),
        ),
    ]
    for pair in pairs:
        assert_alike(*pair, logits, target)


@pytest.mark.parametrize("kind", ["label map", "one-hot", "soft"])
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
def test_it_is_monai_s_dice_with_cross_entropy(logits, kind, background, weight):
    target, theirs, _ = target_for(kind, logits)
    shared = {"include_background": background, "weight": weight}
    ours = cylos.torch.DiceLoss(cross_entropy_weight=0.6, **AS_MONAI, **shared)
    assert_alike(ours, losses.DiceCELoss(lambda_ce=0.6, **theirs, **shared), logits, target)


def test_and_for_one_channel(logits):
    single = logits.detach()[:, :1].requires_grad_()
    target, theirs, ours = target_for("masks", single)
    ours = cylos.torch.DiceLoss(cross_entropy_weight=1, **AS_MONAI, **ours)
    assert_alike(ours, losses.DiceCELoss(**theirs), single, target)


def test_it_takes_the_tensors_of_monai_s_transforms(logits):
    target, theirs, _ = target_for("label map", logits)
    ours = cylos.torch.DiceLoss(cross_entropy_weight=1, **AS_MONAI)
    wanted = value_and_grad(losses.DiceCELoss(**theirs), logits, target)
    found = value_and_grad(lambda x: ours(MetaTensor(target) * 0 + x, MetaTensor(target)), logits)
    assert_same([torch.as_tensor(each).as_subclass(torch.Tensor) for each in found], [*wanted])


def test_a_step_reads_the_logits_in_one_call(logits, passes):
    target, *_ = target_for("label map", logits)
    cylos.torch.dice_loss(logits, target, cross_entropy_weight=1, **EVERY_OPTION).backward()
    assert passes == ["value input_grad"]


@every_target
@pytest.mark.parametrize("own", [{"cross_entropy_weight": 0.5}, {"reduction": "none"}], ids=str)
def test_every_option_compiles_and_exports(compiled, kind, own):
    logits = torch.randn(2, 4, 5, 6, dtype=torch.float64, requires_grad=True)
    target, _, ours = target_for(kind, logits)
    module = cylos.torch.DiceLoss(**EVERY_OPTION, **ours, **own)
    exported = torch.export.export(module, (logits, target)).module()
    wanted = value_and_grad(module, logits, target)
    for traced in compiled(module), compiled(module, dynamic=True), exported:
        assert_same(value_and_grad(traced, logits, target), wanted)
    assert torch.autograd.gradcheck(lambda x: module(x, target), logits, fast_mode=True)


@pytest.mark.parametrize("is_soft", [False, True])
def test_the_defaults_are_the_plain_formula_also_under_vmap(is_soft):
    logits = torch.randn(2, 4, 5, 6, dtype=torch.float64, requires_grad=True)
    target = torch.rand_like(logits) if is_soft else torch.randint(4, (2, 5, 6))
    pair = cylos.torch.dice_loss, torch_ports.dice_loss
    assert_same(*(value_and_grad(f, logits, target) for f in pair))
    per_image = torch.func.vmap(lambda x, t: cylos.torch.dice_loss(x, t, axis=0))
    plain = torch.func.vmap(lambda x, t: torch_ports.dice_loss(x[None], t[None]))
    assert_same(*(value_and_grad(f, logits, target) for f in (per_image, plain)))


def test_an_ensemble_s_losses_are_each_member_s():
    logits = torch.randn(3, 2, 4, 5, dtype=torch.float64, requires_grad=True)
    target = torch.randint(4, (2, 1, 5))
    loss = partial(cylos.torch.dice_loss, target=target, cross_entropy_weight=1, **EVERY_OPTION)
    in_turn = lambda members: torch.stack([*map(loss, members)])  # noqa: E731
    assert_same(*(value_and_grad(f, logits) for f in (torch.func.vmap(loss), in_turn)))
