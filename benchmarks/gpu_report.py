"""Make the GPU page's tables from gpu_check.py's results.

cp build/gpu_check.json benchmarks/gpu_results.json
python -m benchmarks.gpu_report --record
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from . import tables

RESULTS = Path(__file__).with_name("gpu_results.json")
COPY = "A copy of 1 GiB"
# The contenders, by their headings.
OF_LOSSES = {
    "`cylos.torch`": "cylos.torch",
    "Eager": "eager",
    "`torch.compile`": "torch.compile",
    "Liger-Kernel": "Liger-Kernel",
}
OF_HEADS = OF_LOSSES | {"Cut Cross-Entropy": "Cut Cross-Entropy", "Products alone": "products"}
OF_STEP = {
    "`cylos.torch.linear_cross_entropy`": "cylos.torch",
    "`cylos.torch.causal_lm_loss`": "causal_lm_loss",
    "Transformers' own": "eager",
    "`torch.compile` of the head and loss": "torch.compile",
    "Liger-Kernel": "Liger-Kernel",
    "Cut Cross-Entropy": "Cut Cross-Entropy",
    "No head or loss": "no head",
}

Cases = Mapping[str, Any]


def _timed(cases: Cases, name: str, who: str) -> Mapping[str, float]:
    """A contender that failed, or gave a wrong result, has no figures."""
    found = cases[name].get("contenders", {}).get(who, {})
    return {} if "failure" in found else found


def _ms(found: Mapping[str, float]) -> str:
    return f"{float(format(found['ms'], '.3g')):g}" if found else ""


def _gib(found: Mapping[str, float]) -> str:
    return f"{found['MiB'] / 1024:.1f}" if found else ""


def machine(description: Mapping[str, Any]) -> Iterator[tables.Row]:
    yield ["GPU", "Libraries", "CUDA sources"]
    versions = ", ".join(f"{name} {version}" for name, version in description["versions"].items())
    yield [description["device"], versions, description["sources"]]


def losses(cases: Cases) -> Iterator[tables.Row]:
    yield ["Case, in milliseconds", "On CuPy", "Of a copy's bandwidth", *OF_LOSSES]
    copy = _timed(cases, COPY, "eager") if COPY in cases else {}
    for name in (name for name in cases if name.startswith("`") and "`linear" not in name):
        on_cupy, share = _timed(cases, name, "CuPy"), ""
        if (
            copy
            and (ours := on_cupy or _timed(cases, name, "cylos.torch"))
            and cases[name]["bytes"]
        ):
            share = f"{cases[name]['bytes'] / ours['ms'] / (cases[COPY]['bytes'] / copy['ms']):.0%}"
        others = (_ms(_timed(cases, name, who)) for who in OF_LOSSES.values())
        yield [name, _ms(on_cupy), share, *others]


def heads(cases: Cases) -> Iterator[tables.Row]:
    yield ["Tokens x features x classes, in milliseconds (GiB)", *OF_HEADS]
    for name in (name for name in cases if name.startswith("`linear")):
        found = (_timed(cases, name, who) for who in OF_HEADS.values())
        yield [name, *(f"{_ms(each)} ({_gib(each)})" if each else "" for each in found)]


def step(cases: Cases) -> Iterator[tables.Row]:
    yield ["The loss in a step of Qwen2 0.5B on 4x2048 tokens", "Milliseconds", "GiB"]
    for name in (name for name in cases if name.startswith("A step")):
        for heading, who in OF_STEP.items():
            yield [heading, _ms(found := _timed(cases, name, who)), _gib(found)]


def main() -> None:
    parser = tables.parser_for(__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    description, cases = results["machine"]["description"], results["cases"]
    tables.show("GPU machine", machine(description), arguments.record, labels=3)
    tables.show("GPU losses", losses(cases), arguments.record)
    tables.show("GPU heads", heads(cases), arguments.record)
    tables.show("GPU step", step(cases), arguments.record)


if __name__ == "__main__":
    main()
