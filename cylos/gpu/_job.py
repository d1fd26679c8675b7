"""The kernels' argument, as a NumPy structure with the layout of `Job` in kernels/job.cuh."""

from math import inf
from typing import Any

import numpy as np

from cylos._arrays import Array
from cylos._dtypes import is_integer
from cylos._plan import Plan, Slot

_MAX_AXES = 192  # which keeps a Job within the 4 KiB that a kernel's arguments may take
_HOST_DOUBLE, _HOST_INT64, _HOST_UINT64 = 16, 17, 18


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
        ("operands", (OPERAND, len(Slot))),
        *_fields(np.int64, "groups group_size classes"),
        *_fields(np.float64, "scale divisor least_value"),
        ("options", (np.float64, 4)),
        ("ignored_label", np.int64),
        *_fields(np.int32, "has_ignored_label wants"),
        *_fields(np.int64, "spans span_size pieces blocks"),
        *_fields(np.int32, "team crew sums round"),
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
    for name in "groups", "group_size", "classes", "scale", "divisor", "least_value", "wants":
        job[name] = getattr(plan, name)
    job["has_ignored_label"] = plan.ignored_label is not None
    job["ignored_label"] = plan.ignored_label or 0
    operands, axes = job["operands"][0], job["axes"][0]
    operands["low"], operands["high"] = -inf, inf
    used = 0
    for walk in plan.walks:
        if used + len(walk.axes) > _MAX_AXES:
            raise ValueError(f"the arrays have over {_MAX_AXES} separate axes in all: copy some")
        operand = operands[walk.slot]
        operand["dtype"], operand["itemsize"] = walk.code, walk.dtype.itemsize
        operand["class_stride"] = walk.class_stride
        operand["ndim"], operand["first_axis"] = len(walk.axes), used
        if walk.bounds:
            operand["low"], operand["high"] = walk.bounds
        axes[used : used + len(walk.axes)] = walk.axes
        used += len(walk.axes)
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
