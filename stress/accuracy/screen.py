"""Cap the errors of runs of consecutive float32 inputs, at a small part of the cost of measuring.

A run is so narrow that a cubic through four exact results gives the others to a thousandth of an
eps, which two more exact results confirm. A run with a kink fails that, and has no cap.
"""

import numpy as np

from cylos.cpu import _backend as cpu
from stress.accuracy.building import probe
from stress.accuracy.errors import overflow_of, unit_of_error
from stress.accuracy.subject import Exact

RUN = 2048
FITTED, CHECKED = [0, 512, 1535, RUN - 1], [200, 1023]
NODES = np.uint32(FITTED + CHECKED)  # positions in a run
LARGEST_MISFIT = 0.001  # eps

_POWERS = np.vander(NODES.astype(float), 4, increasing=True)
_FIT = np.linalg.inv(_POWERS[:4])


class Screen:
    def __init__(self, exact: Exact) -> None:
        """`exact` has a row for each of the nodes, and a column for each run."""
        value = exact.value
        underflows = (abs(value) < np.finfo(np.float32).tiny).all(axis=0)
        overflow = overflow_of(np.float32, np.float64)
        overflows = (value >= overflow).all(axis=0) | (value <= -overflow).all(axis=0)
        is_nan = np.isnan(value).all(axis=0)
        self.is_constant = underflows | overflows | is_nan
        self.unit = unit_of_error(exact.size, np.float32).min(axis=0)
        self.bound = np.broadcast_to(exact.bound, value.shape).min(axis=0)

        cubics = _FIT @ (value[:4] - value[0])
        cubics[0] = value[0]
        self.fits = (abs(_POWERS @ cubics - value) <= LARGEST_MISFIT * self.unit).all(axis=0)
        cubics[:, underflows] = 0
        cubics[0, overflows] *= np.inf
        self.cubics = np.ascontiguousarray(cubics.T)
        self._deviations = np.empty(len(self.cubics))

    def compare(self, runs: slice, found: np.ndarray) -> None:
        probe(cpu.SIMD_LEVEL).find_deviations(found, self.cubics[runs], self._deviations[runs])

    def caps(self) -> np.ndarray:
        """For each run, a number of eps that no error in its last comparison exceeds."""
        caps = self._deviations / self.unit + LARGEST_MISFIT
        caps[self.is_constant | ~self.fits | np.isnan(caps)] = np.inf
        caps[self.is_constant & (self._deviations == 0)] = 0
        return caps
