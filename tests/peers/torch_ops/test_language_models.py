"""The guide's examples give the losses and gradients of Transformers and of plain PyTorch."""

import textwrap
from pathlib import Path

import pytest
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

from benchmarks import language_models
from examples import language_models as example
from examples import sharded_head
from tests.support.pages import code_blocks

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports


@pytest.fixture(params=["miniatures", pytest.param("pretrained", marks=pytest.mark.slow)])
def models(request, tmp_path, monkeypatch):
    """Transformers looks for a folder of a model's name before it asks the hub."""
    monkeypatch.chdir(tmp_path)
    language_models._load_once.cache_clear()
    if request.param == "miniatures":
        vocabulary = {c: i for i, c in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
        GPT2Tokenizer(vocabulary, []).save_pretrained(example.STUDENT)
        for name, width in (example.STUDENT, 8), (example.TEACHER, 12):
            sizes = {"n_embd": width, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
            config = GPT2Config(vocab_size=257, bos_token_id=256, eos_token_id=256, **sizes)
            GPT2LMHeadModel(config).save_pretrained(name)


@pytest.mark.parametrize("name", language_models.STEPS)
def test_a_step_is_the_same_without_cylos(models, name, passes):
    def step(with_cylos):
        model, grads = language_models.load(example.STUDENT), {}
        if name == "GRPO" and not with_cylos:
            model.double()  # PyTorch's gradient of DistilGPT2's entropy errs by 1e-3 in float32
        for key, parameter in model.named_parameters():
            parameter.register_post_accumulate_grad_hook(
                lambda parameter, key=key: grads.update({key: parameter.grad.clone()})
            )
        return language_models.step(name, model, example.batch_of(example.TEXTS), with_cylos), grads

    wanted_loss, wanted = step(False)
    assert passes == []
    loss, grads = step(True)
    assert passes
    # The error is mostly PyTorch's, which sums a row's terms in float32.
    assert loss == pytest.approx(wanted_loss, rel=1e-4)
    assert grads.keys() == wanted.keys() != set()
    for key, grad in grads.items():
        assert (grad - wanted[key]).norm() <= 1e-3 * wanted[key].norm(), key


def test_the_example_runs_and_learns(models, capsys):
    example.main()
    before, divergence, _, _, after = capsys.readouterr().out.splitlines()[-5:]
    assert float(after.split()[-1]) < float(before.split()[-1])
    assert float(divergence.split()[-1]) > 0


def test_the_readmes_lines_fuse_the_head(models, passes):
    [block] = [block for block in code_blocks("README.md") if "fuse_head" in block]
    model = language_models.load(example.STUDENT)
    exec(block, {"model": model, "batch": example.batch_of(example.TEXTS)})
    assert passes == ["value input_grad linear_weight_grad"]


def test_the_guide_quotes_the_example():
    source = "".join(Path(each.__file__).read_text() for each in (example, sharded_head))
    for block in code_blocks("language_models.md"):
        is_quoted = block in source or textwrap.indent(block, " " * 4) in source
        assert is_quoted or block.startswith(">>>"), block
