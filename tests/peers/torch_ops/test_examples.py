"""The code in the docs and the example run, and give what they claim."""

import runpy

import pytest
import torch

import cylos.torch
from tests.support.pages import PAGES, ROOT, run_page


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports
def test_the_page_runs_and_names_every_drop_in():
    assert "grads" in run_page("torch.md")  # the blocks hold their own assertions
    namesakes = set(cylos.torch.__all__) & {*vars(torch.nn), *vars(torch.nn.functional)}
    assert [name for name in namesakes if f"`{name}`" not in PAGES["torch.md"]] == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_perplexity_is_transformers_own(capsys):
    runpy.run_path(str(ROOT / "examples/perplexity.py"), run_name="__main__")
    _, *lines = capsys.readouterr().out.splitlines()
    theirs, exact, from_logits, fused = (float(line.split()[-1]) for line in lines)
    assert 10 < theirs < 200
    assert from_logits == pytest.approx(exact, rel=1e-6)
    # The error is mostly Transformers', which sums 50257 terms in float32.
    assert [from_logits, fused] == pytest.approx([theirs] * 2, rel=5e-5)
