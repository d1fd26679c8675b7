"""Every GPU kernel that some call can lead to."""

from dataclasses import replace
from itertools import product

import numpy as np

from cylos import _cpu
from cylos._plan import WANTS_GRAD, WANTS_VALUE, Plan, Slot, Space, Walk
from cylos.gpu._launches import Limits, launches_for
from tests.support.arrays import FLOATS

OVER_ROWS = [name for name in _cpu._kernels.DRIVERS if not name.startswith("addc")]


def every_kernel():
    """Plan each of the CPU's kernels for the GPU, in every way that changes the choice."""
    formulas = _cpu._kernels.FORMULAS
    others = [np.dtype(t) for t in (np.int8, np.complex64, np.complex128)]
    cases = [
        *product(formulas + OVER_ROWS, FLOATS),
        *product(["addcmul", "addcdiv"], FLOATS + others),
    ]
    kernels = set()
    for (name, dtype), rows, weighted, smooths in product(cases, [2, 2**20], [0, 1], [0, 1]):
        slots = [Slot.INPUT] * (name != "one") + [Slot.VALUE] + [Slot.WEIGHT] * weighted
        slots += [Slot.EXTRA] * name.startswith("pos_weighted")
        walks = tuple(
            Walk("", slot, dtype, ((rows, 2**20),), dtype.itemsize, None) for slot in slots
        )
        space = Space((rows, 2**16), (), (0,), 1 if name in OVER_ROWS else None)
        plan = Plan(name, WANTS_VALUE | WANTS_GRAD, dtype in (float, complex), space, walks)
        kernels |= {
            launch.kernel for launch in launches_for(replace(plan, has_options=smooths), Limits())
        }
    return sorted(kernels)
