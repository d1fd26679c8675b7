"""One line fuses each of Transformers' architectures, and changes no loss or gradient."""

import warnings

import pytest
import torch

import cylos.torch
from tests.peers.torch_ops.fusion.support import counted_logits
from tests.support.architectures import CLASSES, NAMES, batch_for, miniature

pytestmark = pytest.mark.filterwarnings("ignore", "error:fuse_head")  # The rest are the models'.

UNLIKE = [
    "causal/gpt2",
    "causal/llama",
    "causal/gemma2",  # a cap
    "causal/cohere",  # a scale
    "causal/phi",  # a bias
    "causal/mixtral",  # a loss of its routers
    "causal/mamba",
    "seq2seq/t5",
    "seq2seq/bart",  # a bias outside of the head
    "masked/bert",
    "speech/whisper",
    "vision/gemma3",
    "vision/llava",
]
# Its model multiplies by the head's weight itself.
UNFUSED = ["masked/mobilebert"]


def results(model, batch, run=None):
    torch.manual_seed(0)
    output = (model if run is None else run)(**batch)
    wanted = {name: each for name, each in model.named_parameters() if each.requires_grad}
    grads = torch.autograd.grad(output.loss, [*wanted.values()], materialize_grads=True)
    return output, dict(zip(wanted, grads, strict=True))


def assert_alike(found, wanted):
    """Each gradient is compared by its own size, unless it is only the others' rounding."""
    torch.testing.assert_close(found[0].loss, wanted[0].loss)
    torch.testing.assert_close(found[0].logits, wanted[0].logits)
    largest = max(grad.norm() for grad in wanted[1].values())
    for name, grad in wanted[1].items():
        assert (found[1][name] - grad).norm() <= 1e-4 * grad.norm() + 1e-6 * largest, name


def check_fused(model, batch, wanted):
    with counted_logits(CLASSES) as logits:
        found = results(model, batch)
    assert logits.count == 0
    assert_alike(found, wanted)


@pytest.mark.parametrize("name", UNLIKE)
def test_unlike_architectures(name):
    wanted = results(model := miniature(name), batch := batch_for(model))
    cylos.torch.fuse_head(model)
    check_fused(model, batch, wanted)


@pytest.mark.parametrize(
    ("name", "compiler"),
    [("causal/gemma2", "inductor"), ("seq2seq/bart", "aot_eager"), ("masked/bert", "eager")],
)
def test_compiled_with_no_break_and_no_logits(name, compiler, compiled):
    model = miniature(name)
    cylos.torch.fuse_head(model, label_smoothing=0.1)
    wanted = results(model, batch := batch_for(model))
    found = results(model, batch, compiled(model, backend=compiler))
    assert not found[0].logits.logits.values.is_exposed()
    assert_alike(found, wanted)


@pytest.mark.parametrize("name", UNFUSED)
def test_a_model_that_cannot_be_fused_is_right_and_says_so(name):
    wanted = results(model := miniature(name), batch := batch_for(model))
    cylos.torch.fuse_head(model)
    with pytest.warns(match="never called the fused head"):
        assert_alike(results(model, batch), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(NAMES) - {*UNLIKE, *UNFUSED}))
def test_every_other_architecture(name):
    try:
        with warnings.catch_warnings(action="ignore"):
            wanted = results(model := miniature(name), batch := batch_for(model))
    except Exception as error:
        pytest.skip(f"it has no miniature: {error!r:.80}")
    if type(model.get_output_embeddings()).forward is not torch.nn.Linear.forward:
        with pytest.raises(TypeError, match="cannot be fused"):
            cylos.torch.fuse_head(model)
    else:
        cylos.torch.fuse_head(model)
        check_fused(model, batch, wanted)
