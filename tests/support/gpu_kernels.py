"""Every GPU kernel that a call can lead to, before it is specialised."""

from itertools import product

import numpy as np

from cylos._core.arrays.views import View
from cylos._core.declarations.formula import Formula
from cylos._core.declarations.kernel import KERNELS
from cylos._core.plan import Plan, Space
from cylos.gpu._grid import Limits
from cylos.gpu._launches import launches_for
from tests.support.arrays import FLOATS

OTHER_DTYPES = [np.dtype(t) for t in (np.int8, np.complex64, np.complex128)]
# Each of these may need another kernel.
CHOOSING_ROLES = ["hessian"], ["hessian", "vector"], ["target_grad"], ["input_grad", "grad_unit"]


def every_kernel(kernels=None):
    """Plan each declared kernel for the GPU, in every way that changes the choice."""
    found = set()
    for kernel in kernels or KERNELS.values():
        is_update, is_formula = kernel.name.startswith("addc"), isinstance(kernel, Formula)
        roles = ["input", "target", "result"]
        if "argument_0" in kernel.roles:
            roles = [*map(kernel.role_of, kernel.arguments)] if is_formula else ["argument_0"]
        extras = [[], *(each for each in CHOOSING_ROLES if set(each) <= set(kernel.roles))]
        dtypes = FLOATS + OTHER_DTYPES * is_update
        lengths = [1, 8] if "ids" in kernel.dims else [1]
        for dtype, classes, optional, length in product(dtypes, [2**10, 2**24], extras, lengths):
            if "grad_unit" in optional and dtype.itemsize == 2:  # A head's logits are never halves.
                continue
            view = View(
                "", dtype, (2**12, classes), (classes * dtype.itemsize, dtype.itemsize), (0, 1)
            )
            space = Space(view.shape, (), (0,), None if is_formula or is_update else 1)
            views = dict.fromkeys(["value", *roles, *optional], view)
            plan = Plan(
                kernel,
                dtype in (float, complex),
                space,
                views,
                dims=dict.fromkeys(kernel.dims, length),
            )
            found |= {launch.kernel for launch in launches_for(plan, Limits())}
    return sorted(found, key=lambda kernel: (kernel.call, repr(kernel.declared)))
