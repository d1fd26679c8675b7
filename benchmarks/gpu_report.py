"""Make the tables of the GPU's performance page from gpu_check.py's results.

cp build/gpu_check.json benchmarks/gpu_results.json
python -m benchmarks.gpu_report --record
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from . import gpu_names as names
from . import tables
from .gpu_names import COPY, STEP

RESULTS = Path(__file__).with_name("gpu_results.json")
# The contenders, by their headings.
OF_LOSSES = {
    "`cylos.torch`": names.TORCH,
    "With `check=False`": names.UNCHECKED,
    "Eager": names.EAGER,
    "`torch.compile`": names.COMPILED,
    "Liger-Kernel": names.LIGER,
}
OF_HEADS = OF_LOSSES | {"Cut Cross-Entropy": names.CUT, "Products alone": names.PRODUCTS}
OF_STEP = {
    "`cylos.torch.fuse_head`": names.FUSED,
    "`cylos.torch.linear_cross_entropy`": names.TORCH,
    "`cylos.torch.causal_lm_loss`": names.OF_LOGITS,
    "Transformers' own": names.EAGER,
    "`torch.compile` of the head and loss": names.COMPILED,
    "Liger-Kernel": names.LIGER,
    "Cut Cross-Entropy": names.CUT,
    "No head or loss": names.NO_HEAD,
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
    copy = _timed(cases, COPY, names.EAGER) if COPY in cases else {}
    for name in (name for name in cases if name.startswith("`") and "`linear" not in name):
        on_cupy, share = _timed(cases, name, names.CUPY), ""
        if copy and (ours := on_cupy or _timed(cases, name, names.TORCH)) and cases[name]["bytes"]:
            share = f"{cases[name]['bytes'] / ours['ms'] / (cases[COPY]['bytes'] / copy['ms']):.0%}"
        others = (_ms(_timed(cases, name, who)) for who in OF_LOSSES.values())
        yield [name, _ms(on_cupy), share, *others]


def heads(cases: Cases) -> Iterator[tables.Row]:
    yield ["Tokens x features x classes, in milliseconds (GiB)", *OF_HEADS]
    for name in (name for name in cases if name.startswith("`linear")):
        found = (_timed(cases, name, who) for who in OF_HEADS.values())
        yield [name, *(f"{_ms(each)} ({_gib(each)})" if each else "" for each in found)]


def step(cases: Cases) -> Iterator[tables.Row]:
    yield [STEP, "Milliseconds", "GiB"]
    if STEP in cases:
        for heading, who in OF_STEP.items():
            yield [heading, _ms(found := _timed(cases, STEP, who)), _gib(found)]


def main() -> None:
    parser = tables.parser_for(__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    description, cases = results["machine"]["description"], results["cases"]
    tables.show("GPU machine", machine(description), arguments.record, labels=3)
    tables.show("GPU step", step(cases), arguments.record)
    tables.show("GPU heads", heads(cases), arguments.record)
    tables.show("GPU losses", losses(cases), arguments.record)


if __name__ == "__main__":
    main()
