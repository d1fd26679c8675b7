"""Inputs, in batches that stay in the cache."""

from collections.abc import Iterator

import numpy as np

from stress.accuracy.subject import Subject

BATCH = 2**13


def float32_patterns(stride: int, batch: int) -> Iterator[np.ndarray]:
    steps = np.arange(0, min(batch * stride, 2**32), stride).astype(np.uint32)
    for start in range(0, 2**32, batch * stride):
        yield (steps[: len(range(start, 2**32, stride))] + np.uint32(start)).view(np.float32)


def every_nth_float32(subject: Subject, stride: int) -> Iterator[np.ndarray]:
    for x in float32_patterns(stride, BATCH):
        if (x := x[subject.takes(x)]).size:
            yield x


def cutoffs(dtype: type) -> np.ndarray:
    """Where a kernel changes its method, or a result starts to underflow or overflow."""
    info = np.finfo(dtype)
    ends = np.float64([info.tiny, info.max])
    exponents = np.outer([1 / 3, 1 / 2, 1, 2], np.log(ends)).ravel()
    reductions = [0.5**0.5, 2**0.5, 1 - 0.5**0.5, 2**0.5 - 1, *np.log(2) * np.r_[0.25, 0.5, 1.5]]
    others = [0.5, 1, 2, 20, 1e-12, np.exp(-100), 2.0**126, 2 * info.tiny]
    sizes = np.r_[ends, np.sqrt(ends), exponents, reductions, others].astype(dtype)
    return np.r_[sizes, -sizes]


def landmarks(subject: Subject, dtype: type) -> np.ndarray:
    """The cutoffs and special values, with their neighbours."""
    centres = np.r_[cutoffs(dtype), 0, -0.0, np.inf, -np.inf, np.nan].astype(dtype)
    whole = f"i{centres.itemsize}"
    x = (centres.view(whole)[:, None] + np.arange(-8, 9, dtype=whole)).view(dtype).ravel()
    return x[subject.takes(x)]


def float64_samples(subject: Subject, count: int) -> Iterator[np.ndarray]:
    """Equal shares, uniform in bits, within ±4, within ±1500, and around the cutoffs."""
    rng, share = np.random.default_rng(0), min(BATCH, count) // 4
    centres = cutoffs(np.float64)

    def uniform_within(reach: float) -> np.ndarray:
        return rng.uniform(max(subject.low, -reach), min(subject.high, reach), share)

    def taken(x: np.ndarray) -> np.ndarray:
        return x[subject.takes(x)][:share]

    for _ in range(count // (4 * share)):
        spare = 12 * share  # since a domain may hold only a small part of them
        bits = rng.integers(0, 2**64, spare, np.uint64).view(np.float64)
        steps = rng.uniform(-1, 1, spare) * np.exp2(rng.uniform(-52, 0, spare))
        near = rng.choice(centres, spare) * (1 + steps)
        yield np.r_[taken(bits), uniform_within(4), uniform_within(1500), taken(near)]
