"""The kernels' argument, as a NumPy structure with the layout of `Job` in core/job.cuh."""

from math import inf
from typing import Any

import numpy as np

from cylos._arrays.conversion import Array
from cylos._arrays.dtypes import NAMES, is_integer
from cylos._declarations.kernel import MAX_OPTIONS
from cylos._planning.plan import Plan
from cylos.gpu._source import ROLES

_MAX_AXES = 192  # which keeps a Job within the 4 KiB that a kernel's arguments may take
_HOST_DOUBLE, _HOST_INT64, _HOST_UINT64 = range(len(NAMES), len(NAMES) + 3)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


OPERAND = np.dtype(
    [
        ("data", np.uint64),
        ("imaginary", np.float64),
        ("class_stride", np.int64),
        *_fields(np.float64, "low high"),
        *_fields(np.int32, "dtype itemsize ndim first_axis"),
    ],
    align=True,
)
JOB = np.dtype(
    [
        ("operands", (OPERAND, ROLES)),
        *_fields(np.int64, "groups group_size classes"),
        *_fields(np.float64, "scale divisor least_value"),
        ("options", (np.float64, MAX_OPTIONS)),
        ("ignored_label", np.int64),
        *_fields(np.int32, "has_ignored_label has_results writes_value summed"),
        *_fields(np.int64, "ranges range_size pieces blocks"),
        *_fields(np.int32, "threads_per_item threads_per_piece sums round"),
        *_fields(np.int64, "segments segment_size"),
        ("cached_packs", np.uint32),
        ("scratch_per_block", np.int64),
        *_fields(np.uint64, "piece_sums scratch fault"),
        ("axes", (np.int64, (_MAX_AXES, 2))),
    ],
    align=True,
)


def job_for(plan: Plan) -> np.ndarray[Any, Any]:
    """Return an array of one Job, with all that the plan knows filled in."""
    job = np.zeros(1, JOB)
    for name in "groups", "group_size", "classes", "scale", "divisor", "least_value":
        job[name] = getattr(plan, name)
    job["has_results"] = bool(plan.results)
    job["summed"] = plan.kernel.roles.index(plan.summed_grad or "value")
    job["has_ignored_label"] = plan.ignored_label is not None
    job["ignored_label"] = plan.ignored_label or 0
    operands, axes = job["operands"][0], job["axes"][0]
    operands["low"], operands["high"] = -inf, inf
    used = 0
    for role, planned in plan.operands.items():
        if used + len(planned.axes) > _MAX_AXES:
            raise ValueError(f"the arrays have over {_MAX_AXES} separate axes in all: copy some")
        operand = operands[plan.kernel.roles.index(role)]
        operand["dtype"], operand["itemsize"] = planned.code, planned.dtype.itemsize
        operand["class_stride"] = planned.class_stride
        operand["ndim"], operand["first_axis"] = len(planned.axes), used
        if planned.bounds:
            operand["low"], operand["high"] = planned.bounds
        axes[used : used + len(planned.axes)] = planned.axes
        used += len(planned.axes)
    return job


def set_data(operand: np.void, array: Array) -> None:
    if not isinstance(array, np.ndarray):
        operand["data"] = array.data.ptr
    elif is_integer(array.dtype):
        operand["data"] = int(array) % 2**64
        operand["dtype"] = _HOST_INT64 if int(array) < 0 else _HOST_UINT64
    else:
        number = complex(array)
        operand["data"], operand["imaginary"] = np.float64(number.real).view(np.uint64), number.imag
        operand["dtype"] = _HOST_DOUBLE
