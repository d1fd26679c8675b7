"""Find one function's worst errors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stress.accuracy import inputs
from stress.accuracy.errors import Tally
from stress.accuracy.screen import NODES, RUN, Screen
from stress.accuracy.subject import Case, Exact, Subject

BLOCK = 2**22  # inputs that are screened together
CALL = 2**16  # and computed together
RUNS_AT_ONCE = inputs.BATCH // RUN
RESOLUTION = 0.005  # eps, by which an error may exceed the worst that an exhaustive search reports
ORDINARY = 0.01, 10  # sizes of input

_STEPS = np.arange(CALL, dtype=np.uint32)


class Effort(NamedTuple):
    levels: Sequence[str]
    exhaustive_levels: Sequence[str]  # those of them that take every float32
    stride: int  # between the float32 inputs of the others, and of PyTorch
    samples: int  # of float64


def exact_at(case: Case, x: np.ndarray) -> Sequence[Exact]:
    return case.exact(x.astype(np.float64 if x.dtype == np.float32 else np.longdouble))


def chosen(exact: Exact, mask: np.ndarray) -> Exact:
    return Exact(*(part[mask] if np.ndim(part) else part for part in exact))


class Measurement:
    """A tally of each result, for each SIMD level and for PyTorch."""

    def __init__(self, subject: Subject, levels: Sequence[str]) -> None:
        self.subject = subject
        self.of_level = {level: [Tally() for _ in subject.results] for level in levels}
        self.of_torch = [Tally() for _ in subject.results]
        self.of_torch_if_ordinary = [Tally() for _ in subject.results]

    def add_cylos(
        self, case: Case, levels: Sequence[str], x: np.ndarray, exacts: Sequence[Exact]
    ) -> None:
        for level in levels:
            results = case.at_level(level, x)
            for tally, found, exact in zip(self.of_level[level], results, exacts, strict=True):
                tally.add(x, case.target, found, exact)

    def add_torch(self, case: Case, x: np.ndarray, exacts: Sequence[Exact]) -> None:
        """PyTorch promises no limits at infinity, so it is judged on finite inputs alone."""
        if not (finite := np.isfinite(x)).all():
            x, exacts = x[finite], [chosen(exact, finite) for exact in exacts]
        ordinary = (abs(x) >= ORDINARY[0]) & (abs(x) <= ORDINARY[1])
        for i, (found, exact) in enumerate(zip(case.in_torch(x), exacts, strict=True)):
            self.of_torch[i].add(x, case.target, found, exact)
            if ordinary.any():
                parts = x[ordinary], case.target, found[ordinary], chosen(exact, ordinary)
                self.of_torch_if_ordinary[i].add(*parts)

    def add_block(self, case: Case, levels: Sequence[str], first: int) -> None:
        """Cover a block of float32 bit patterns, measuring each run that the screen cannot pass."""
        starts = np.arange(first, first + BLOCK, RUN).astype(np.uint32)
        nodes = (NODES[:, None] + starts).view(np.float32)
        pending = self.subject.takes(nodes).any(axis=0)
        if not pending.any():
            return

        screens = [Screen(exact) for exact in exact_at(case, nodes)]
        limits = []
        for level in levels:
            for start in range(0, BLOCK, CALL):
                x = (_STEPS + np.uint32(first + start)).view(np.float32)
                for screen, found in zip(screens, case.at_level(level, x), strict=True):
                    screen.compare(slice(start // RUN, (start + CALL) // RUN), found)
            limits += [
                (s.caps(), s.bound, t) for s, t in zip(screens, self.of_level[level], strict=True)
            ]

        # The highest caps go first, since the errors that they reveal let most others pass.
        while True:
            excess = np.max(
                [caps - np.fmin(bound, tally.worst + RESOLUTION) for caps, bound, tally in limits],
                axis=0,
            )
            suspects = np.flatnonzero(pending & ~(excess <= 0))
            if not suspects.size:
                return
            runs = suspects[np.argsort(-excess[suspects])[:RUNS_AT_ONCE]]
            self._add_runs(case, levels, starts[runs])
            pending[runs] = False

    def _add_runs(self, case: Case, levels: Sequence[str], starts: np.ndarray) -> None:
        x = (starts[:, None] + _STEPS[:RUN]).view(np.float32).ravel()
        if (x := x[self.subject.takes(x)]).size:
            self.add_cylos(case, levels, x, exact_at(case, x))


@np.errstate(all="ignore")
def measure(subject: Subject, dtype: type, effort: Effort) -> Measurement:
    measurement = Measurement(subject, effort.levels)
    exhaustive = effort.exhaustive_levels if dtype is np.float32 else []
    sampled = [level for level in effort.levels if level not in exhaustive]
    for case in subject.cases:
        x = inputs.landmarks(subject, dtype)
        measurement.add_cylos(case, sampled, x, exact_at(case, x))
        if dtype is np.float32:
            batches = inputs.every_nth_float32(subject, effort.stride)
        else:
            batches = inputs.float64_samples(subject, effort.samples // len(subject.cases))
        for x in batches:
            exacts = exact_at(case, x)
            measurement.add_cylos(case, sampled, x, exacts)
            if case.in_torch:
                measurement.add_torch(case, x, exacts)
        if exhaustive:
            for first in range(0, 2**32, BLOCK):
                measurement.add_block(case, exhaustive, first)
    return measurement
