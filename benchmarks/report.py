"""Make the tables of single calls from compare.py's results, and the README's headline figures."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

from . import tables

Runs = Sequence[Mapping[str, float]]  # each contender's seconds, in each run of a case

RESULTS = Path(__file__).with_name("results.json")
LIMIT = "memory limit"
COLUMNS = ["cylos", "PyTorch", "torch.compile", "optax", "sklearn", "NumPy", LIMIT]
_LOGITS = "binary_cross_entropy_with_logits"
HEADLINES = [
    *(f"cross_entropy {shape}" for shape in ("512x50257", "512x50257 bfloat16", "1024x1024")),
    *(f"cross_entropy {shape}" for shape in ("100000x10", "8x21x256x256 axis=1", "32x10")),
    *(f"{name} 2^20" for name in (_LOGITS, "binary_cross_entropy", "mse_loss")),
    "mse_loss 2^24",
    "softmax 1024x1024",
    "nll_loss 1024x1024",
]


def lead(runs: Runs) -> float | None:
    """Return how many times as fast as its fastest peer cylos is."""
    peers = runs[0].keys() - {"cylos", LIMIT}
    return median(min(run[p] for p in peers) / run["cylos"] for run in runs) if peers else None


def heading(columns: Sequence[str]) -> tables.Row:
    return ["case", *columns, "against the fastest peer", "of the memory limit"]


def row(name: str, runs: Runs, columns: Iterable[str]) -> tables.Row:
    ms = {who: float(f"{1e3 * median(run[who] for run in runs):.3g}") for who in runs[0]}
    cells = [f"{ms[who]:g}" if who in ms else "" for who in columns]
    cells.append(f"{ratio:.1f}x" if (ratio := lead(runs)) else "")
    cells.append(f"{median(run[LIMIT] / run['cylos'] for run in runs):.0%}" if LIMIT in ms else "")
    return [name, *cells]


def read(path: Path = RESULTS) -> dict[str, Runs]:
    return dict(json.loads(path.read_text()))


def calls(headlines: bool) -> list[tables.Row]:
    results = read()
    everyone = dict.fromkeys(who for runs in results.values() for who in runs[0])
    columns = sorted(everyone, key=COLUMNS.index)
    names = HEADLINES if headlines else [name for name in results if name not in HEADLINES]
    return [heading(columns), *(row(name, results[name], columns) for name in names)]


def _gains(table: str) -> dict[str, float]:
    top, *rows = tables.recorded(table)
    return {cells[0]: float(cells[top.index("gain")].removesuffix("x")) for cells in rows}


def _figures(table: str) -> dict[str, list[float]]:
    return {name: [*map(float, rest)] for name, *rest in tables.recorded(table)[1:]}


def _lengths(name: str) -> list[int]:
    """Return the shape in a name, which is written as 512x50257 or 2^20."""
    shape = next(word for word in name.split() if word[0].isdigit())
    return [2 ** int(n[2:]) if n.startswith("2^") else int(n) for n in shape.split("x")]


def _span(ratios: Sequence[float]) -> str:
    return f"{min(ratios):.1f} to {max(ratios):.1f} times as fast"


def summary() -> list[tables.Row]:
    """The README's figures come from the results, and from the other pages' recorded tables.

    The jobs that win come first, and those that lose last.
    """
    steps, torch, jax = map(_gains, ["steps", "PyTorch", "JAX"])
    narrow = [gain for name, gain in steps.items() if "NumPy" in name and _lengths(name)[1] <= 256]
    in_jax = {math.prod(_lengths(name)): gain for name, gain in jax.items()}
    large_in_jax = [gain for logits, gain in in_jax.items() if logits >= 256_000]
    small_in_jax = [gain for logits, gain in in_jax.items() if logits <= 25_600]
    models = _figures("language models")
    tuning, distilling = models["The model's own loss"], models["Distilling GPT-2"]
    plain = re.compile(r"(binary_)?cross_entropy(_with_logits)? \S+( axis=1| b?float\d+)?")
    leads = {name: lead(runs) for name, runs in read().items()}
    alone = [
        ratio
        for name, ratio in leads.items()
        if plain.fullmatch(name) and math.prod(_lengths(name)) >= 10**6
    ]
    return [
        ["Job", "With cylos"],
        [
            "A binary or softmax cross-entropy alone, from a million elements up",
            f"{_span(alone)} as the best of PyTorch, `torch.compile`, optax and scikit-learn",
        ],
        ["A step of a linear model on NumPy, with up to 256 features", _span(narrow)],
        [
            "The same with 768 features and 50257 classes",
            f"{steps['NumPy, cross-entropy, 512x768x50257']:.1f} times as fast, "
            "since the products dominate",
        ],
        ["Cross-entropy in JAX, from 256,000 logits up", f"{_span(large_in_jax)} as optax"],
        [
            "[A training step of DistilGPT2](docs/language_models.md#time-and-memory)",
            f"{tuning[1] / tuning[0]:.1f} times as fast with `fuse_head`. "
            f"Distilling is {distilling[1] / distilling[0]:.1f} times as fast, "
            f"in {distilling[2] / distilling[3]:.0%} of the memory.",
        ],
        *_of_the_gpu(),
        [
            "A step of a small MLP in PyTorch",
            f"{torch['MLP step, 1024x10000']:.1f} times as fast with 10,000 classes, "
            f"but {torch['MLP step, 64x10']:.1f} times with 10",
        ],
        ["Cross-entropy in JAX, up to 25,600 logits", f"{_span(small_in_jax)} as optax"],
        [
            "Your own loss of plain arithmetic, such as Huber's",
            f"{leads['custom_loss(huber_loss) 2^20']:.1f} times as fast as the best peer",
        ],
    ]


def _of_the_gpu() -> list[tables.Row]:
    steps = _figures("GPU step")
    (ms, gib), (own_ms, own_gib) = steps["`cylos.torch.fuse_head`"], steps["Transformers' own"]
    top, *rows = tables.recorded("GPU losses")
    ours, compiled = top.index("On CuPy"), top.index("`torch.compile`")
    vocabulary = re.compile(r"`cross_entropy` \d+x\d{5,} \w+")
    gains = [float(r[compiled]) / float(r[ours]) for r in rows if vocabulary.fullmatch(r[0])]
    return [
        [
            "On the GPU, [a training step of Qwen2 0.5B](docs/gpu_performance.md#a-training-step)",
            f"{own_ms / ms:.1f} times as fast with `fuse_head`, "
            f"in {gib / own_gib:.0%} of the memory",
        ],
        [
            "On the GPU, cross-entropy of CuPy arrays over a vocabulary",
            f"{_span(gains)} as `torch.compile`",
        ],
    ]


def main() -> None:
    record = tables.parser_for(__doc__).parse_args().record
    tables.show("single calls", calls(headlines=True), record)
    tables.show("other cases", calls(headlines=False), record)
    tables.show("summary", summary(), record, labels=2)


if __name__ == "__main__":
    main()
