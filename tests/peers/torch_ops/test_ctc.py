"""ctc_loss against PyTorch and a real model."""

import pytest
import torch
from torch.nn import functional
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

import cylos.torch
from tests.peers.torch_ops.support import assert_same, value_and_grad

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports


@pytest.fixture
def speech():
    logits = torch.randn(20, 3, 6, dtype=torch.float64, requires_grad=True)
    return logits, torch.randint(1, 6, (3, 5)), (20, 14, 9), (5, 0, 3)


def after_log_softmax(loss):
    return lambda logits, *rest, **options: loss(logits.log_softmax(-1), *rest, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_ctc_is_pytorch_s_after_a_log_softmax_or_with_one_inside(speech, reduction):
    wanted = value_and_grad(after_log_softmax(functional.ctc_loss), *speech, reduction=reduction)
    module = after_log_softmax(cylos.torch.CTCLoss(reduction=reduction))
    fused = cylos.torch.CTCLoss(reduction=reduction, from_logits=True)
    assert_same([value_and_grad(loss, *speech) for loss in (module, fused)], [wanted] * 2)


def test_ctc_s_own_gradient_is_the_true_one(speech):
    assert torch.autograd.gradcheck(lambda x: cylos.torch.ctc_loss(x, *speech[1:]), speech[0])


def test_ctc_compiles_and_batches(speech, compiled):
    logits, *rest = speech
    rest = [torch.as_tensor(each) for each in rest]
    wanted = value_and_grad(cylos.torch.ctc_loss, logits, *rest)
    assert_same(value_and_grad(compiled(cylos.torch.ctc_loss), logits, *rest), wanted)
    batch = torch.func.vmap(torch.func.grad(lambda x: cylos.torch.ctc_loss(x, *rest)))
    assert_same(batch(logits.expand(2, -1, -1, -1))[1] / 2, wanted[1])


@pytest.mark.parametrize("size", ["miniature", pytest.param("pretrained", marks=pytest.mark.slow)])
def test_wav2vec2_s_loss_and_gradient_are_transformers_own(size):
    if size == "pretrained":
        model = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    else:
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
        model = Wav2Vec2ForCTC(Wav2Vec2Config(conv_dim=[8] * 7, intermediate_size=8, **sizes))
    seconds, labels = torch.arange(32000) / 16000, torch.randint(4, 32, (2, 12))
    clips = torch.stack([(pitch * seconds * (1 + seconds)).sin() for pitch in (700, 1900)])
    labels[1, 7:] = -100
    output = model.eval()(clips + 0.1 * torch.randn_like(clips), labels=labels)
    lengths = [output.logits.shape[1]] * 2, (labels >= 0).sum(1)
    options = {"blank": model.config.pad_token_id, "reduction": model.config.ctc_loss_reduction}
    loss = cylos.torch.ctc_loss(
        output.logits.transpose(0, 1), labels, *lengths, from_logits=True, **options
    )
    assert loss.item() == pytest.approx(output.loss.item(), rel=1e-6)
    weights = model.lm_head.weight, model.wav2vec2.feature_projection.projection.weight
    found, wanted = (
        torch.autograd.grad(x, weights, retain_graph=True) for x in (loss, output.loss)
    )
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).norm() <= 2e-4 * theirs.norm()  # the error is mostly PyTorch's
