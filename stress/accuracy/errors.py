"""The error of a result, as docs/numerics.md defines it, and the worst seen so far."""

from dataclasses import dataclass

import numpy as np

from stress.accuracy.subject import Exact


def unit_of_error(size: np.ndarray, dtype: type) -> np.ndarray:
    info = np.finfo(dtype)
    return np.clip(size, info.tiny, info.max) * info.eps


def overflow_of(dtype: type, wide: type) -> np.floating:
    """The number that would follow the largest one."""
    return np.ldexp(wide(1), np.finfo(dtype).maxexp)


def errors_in_eps(found: np.ndarray, exact: Exact) -> np.ndarray:
    """The errors, which are infinite where a special value is wrong."""
    dtype, wide = found.dtype.type, exact.value.dtype.type
    unit, overflow = unit_of_error(exact.size, dtype), overflow_of(dtype, wide)
    errors = abs(found.astype(wide) - exact.value) / unit

    zeros = np.flatnonzero(found == 0)
    least = (abs(exact.value) - exact.bound * unit)[zeros]
    errors[zeros[least < exact.scale * wide(np.finfo(dtype).tiny)]] = 0

    odd = np.flatnonzero(~np.isfinite(errors))
    got, wanted = found[odd].astype(wide), exact.value[odd]
    # A result that is within its bound of overflowing may overflow.
    shortfall = np.maximum(overflow - wanted * np.sign(got), 0) / unit[odd]
    overflows = np.isinf(got) & (shortfall <= np.broadcast_to(exact.bound, found.shape)[odd])
    both_nan = np.isnan(got) & np.isnan(wanted)
    errors[odd] = np.where(overflows, shortfall, np.where(both_nan, 0, np.inf))
    return errors


@dataclass
class Tally:
    worst: float = 0
    input: np.floating | None = None
    target: int | None = None
    found: float = np.nan
    beyond: int = 0  # how many exceeded the bound
    count: int = 0

    def add(self, x: np.ndarray, target: int | None, found: np.ndarray, exact: Exact) -> None:
        errors = errors_in_eps(found, exact)
        self.beyond += np.count_nonzero(errors > exact.bound)
        self.count += errors.size
        if errors.size and errors[at := errors.argmax()] > self.worst:
            self.worst, self.found = float(errors[at]), float(found[at])
            self.input, self.target = x[at], target
