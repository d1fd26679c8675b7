"""Measurements as rows of Markdown tables."""

from collections.abc import Iterable, Iterator

import numpy as np

from stress.accuracy.errors import Tally
from stress.accuracy.measure import ORDINARY, Effort, Measurement


def row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def table_top(caption: str, cells: list[str]) -> str:
    return f"### {caption}\n\n{row(cells)}\n{'|---' * len(cells)}|"


def title(dtype: type, effort: Effort) -> str:
    if dtype is np.float64:
        return f"float64: {effort.samples:,} samples a function"
    sampled = f"one input in {effort.stride:,}"
    if not effort.exhaustive_levels:
        return f"float32: {sampled}"
    return f"float32: every input on {' and '.join(effort.exhaustive_levels)}, else {sampled}"


def heading(dtype: type, effort: Effort) -> str:
    ordinary = "For {:g} ≤ \\|x\\| ≤ {:g}".format(*ORDINARY)
    cells = ["Result", "Bound", *effort.levels, "At", "PyTorch", "At", ordinary, "Beyond the bound"]
    return table_top(title(dtype, effort), cells)


def worst(tally: Tally) -> str:
    if not np.isfinite(tally.found) and np.isinf(tally.worst):
        return f"gives {tally.found}".replace("nan", "NaN")
    if tally.found == 0 and tally.worst > 1e6:
        return "gives 0"
    return f"{tally.worst:.2f}" if tally.worst < 1000 else f"{tally.worst:.0e}"


def place(tally: Tally) -> str:
    if tally.worst < 0.005:
        return ""
    return f"{tally.input:.7g}" + ("" if tally.target is None else f", t = {tally.target}")


def share_beyond(tally: Tally) -> str:
    percent = 100 * tally.beyond / tally.count
    return "< 0.01%" if 0 < percent < 0.01 else f"{percent:.2g}%"


def rows(measurement: Measurement) -> Iterator[str]:
    subject = measurement.subject
    for i, label in enumerate(subject.results):
        ours = [tallies[i] for tallies in measurement.of_level.values()]
        theirs = measurement.of_torch[i]
        cells = [f"**{worst(t)}, {t.beyond} beyond**" if t.beyond else worst(t) for t in ours]
        cells.append(place(max(ours, key=lambda tally: tally.worst)))
        if theirs.count:
            ordinary = measurement.of_torch_if_ordinary[i]
            cells += [worst(theirs), place(theirs), worst(ordinary), share_beyond(theirs)]
        yield row([label, subject.bound, *cells])


def heading_of_roundings(effort: Effort) -> str:
    cells = ["Inputs that are rounded otherwise than by PyTorch", *effort.levels]
    return table_top(title(np.float32, effort).replace("float32", "Half types"), cells)
