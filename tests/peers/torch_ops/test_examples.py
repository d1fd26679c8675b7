"""The code in the docs and the example run, and give what they claim."""

import re
import runpy
from pathlib import Path

import pytest

import cylos.torch

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/torch.md").read_text()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # the compiler's imports
def test_the_page_runs_and_names_everything():
    blocks = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec("".join(blocks), {})  # they hold their own assertions
    assert blocks
    assert [name for name in cylos.torch.__all__ if f"`{name}`" not in PAGE] == []


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_perplexity_is_transformers_own(capsys):
    runpy.run_path(str(ROOT / "examples/perplexity.py"), run_name="__main__")
    _, *lines = capsys.readouterr().out.splitlines()
    theirs, exact, from_logits, fused = (float(line.split()[-1]) for line in lines)
    assert 10 < theirs < 200
    assert from_logits == pytest.approx(exact, rel=1e-6)
    # The error is mostly Transformers', which sums 50257 terms in float32.
    assert [from_logits, fused] == pytest.approx([theirs] * 2, rel=5e-5)
