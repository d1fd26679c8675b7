"""The kernels' argument, as a NumPy structure with the layout of `Argument` in core/job.cuh."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from cylos._core.arrays.conversion import Array
from cylos._core.arrays.dtypes import NAMES, is_integer
from cylos._core.declarations.kernel import MAX_DIMS
from cylos._core.plan import Plan
from cylos.gpu._grid import Launch
from cylos.gpu._source import MAX_AXES, OPTIONS, ROLES

_HOST_DOUBLE, _HOST_INT64, _HOST_UINT64 = range(len(NAMES), len(NAMES) + 3)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


_SIZES = "groups group_size classes"
OPERAND = np.dtype(
    [
        ("data", np.uint64),
        ("imaginary", np.float64),
        *_fields(np.int64, "class_stride dim_stride stride"),
        *_fields(np.float64, "low high"),
        *_fields(np.int8, "has_bounds bounds_magnitude dtype loads_tile stores_tile"),
        *_fields(np.uint8, "ndim first_axis"),
        *_fields(np.uint32, "tile_start tile_class_stride"),
    ],
    align=True,
)
JOB = np.dtype(
    [
        ("operands", (OPERAND, ROLES)),
        *_fields(np.int64, _SIZES),
        ("dims", (np.int64, MAX_DIMS)),
        *_fields(np.float64, "scale divisor"),
        ("options", (np.float64, OPTIONS)),
        ("ignored_label", np.int64),
        *_fields(np.int32, "has_ignored_label has_results writes_value nonzero_options"),
        *_fields(np.int32, "is_scaled has_own_scales summed"),
        *_fields(np.int64, "ranges range_size pieces blocks"),
        *_fields(np.int32, "threads_per_item threads_per_piece sums round is_tiled tile_items"),
        *_fields(np.int64, "piece_items run_items sections section_size"),
        *_fields(np.int32, "kept_packs keeps_target is_streamed"),
        *_fields(np.int64, "scratch_per_block lists_start"),
        *_fields(np.uint64, "piece_sums scratch fault"),
    ],
    align=True,
)
ARGUMENT = np.dtype([("job", JOB), ("axes", (np.int64, (MAX_AXES, 2)))], align=True)

_FORM = (
    *("has_results", "writes_value", "is_scaled", "has_own_scales", "summed", "sums", "round"),
    *("threads_per_item", "is_tiled", "keeps_target", "is_streamed", "nonzero_options"),
)
# With so few classes, counting a row's loops is much of its work. So that number is a constant too.
_FEW_CLASSES = 32
# Up to this many, the loops are also unrolled. With twenty, a kernel could take minutes to compile.
_UNROLLED_CLASSES = 4

# CuPy would spend 30 microseconds on the fields of each structure that it passes.
OPAQUE_ARGUMENT = np.dtype((np.void, ARGUMENT.itemsize))

_WORD, _DOUBLE, _BYTE = struct.Struct("Q"), struct.Struct("d"), struct.Struct("b")
set_address, set_double = _WORD.pack_into, _DOUBLE.pack_into  # (job, offset, value)


def offset_of(field: str, of: np.dtype[Any] = JOB) -> int:
    assert of.fields is not None
    return of.fields[field][1]


def offset_of_operand(plan: Plan, role: str) -> int:
    """Which is also that of its address."""
    return offset_of("operands") + plan.kernel.roles.index(role) * OPERAND.itemsize


def offset_of_option(position: int) -> int:
    return offset_of("options") + position * _DOUBLE.size


def job_for(plan: Plan, launch: Launch, are_zero: Sequence[bool]) -> bytes:
    """Return a Job that lacks only what changes from call to call: addresses and options."""
    argument = np.zeros(1, ARGUMENT)
    job, axes = argument["job"], argument["axes"][0]
    for name in *_SIZES.split(), "scale", "divisor":
        job[name] = getattr(plan, name)
    for i, dim in enumerate(plan.kernel.dims):
        job["dims"][0, i] = plan.dims.get(dim, 0)
    job["has_results"] = bool(plan.results)
    job["summed"] = plan.kernel.roles.index(plan.summed_grad or "value")
    job["is_scaled"] = plan.scale != 1 or plan.divisor != 1 or "denominator" in plan.views
    scales = [plan.operands[role] for role in ("grad_output", "denominator") if role in plan.views]
    job["has_own_scales"] = (plan.group_size == 1 or plan.scales_each_item) and any(
        stride for scale in scales for _, stride in scale.axes
    )
    job["nonzero_options"] = sum(1 << i for i, is_zero in enumerate(are_zero) if not is_zero)
    job["has_ignored_label"] = plan.ignored_label is not None
    job["ignored_label"] = plan.ignored_label or 0
    for name, value in launch.fields.items():
        job[name] = value
    operands = job["operands"][0]
    operands["dtype"] = -1
    used = 0
    for role, planned in plan.operands.items():
        if used + len(planned.axes) > MAX_AXES:
            raise ValueError(f"the arrays have over {MAX_AXES} separate axes in all: copy some")
        operand = operands[plan.kernel.roles.index(role)]
        operand["dtype"], operand["class_stride"] = planned.code, planned.class_stride
        operand["stride"], operand["dim_stride"] = planned.axes[0][1], planned.dim_stride
        operand["ndim"], operand["first_axis"] = len(planned.axes), used
        if planned.bounds:
            operand["has_bounds"] = True
            operand["low"], operand["high"], operand["bounds_magnitude"] = planned.bounds
        if slot := launch.slots.get(role):
            operand["stores_tile" if role in plan.results else "loads_tile"] = True
            operand["tile_start"], operand["tile_class_stride"] = slot
        axes[used : used + len(planned.axes)] = planned.axes
        used += len(planned.axes)
    return argument.tobytes()


def constant_fields(plan: Plan, job: bytes) -> dict[str, str]:
    """Return the fields that jobs of this form share at any size, with their values in C++."""
    fields = np.frombuffer(job, ARGUMENT)[0]["job"]
    constants = {name: fields[name] for name in _FORM}
    if fields["ranges"] == 1:  # With several, this follows their length, which may be the batch's.
        constants["threads_per_piece"] = fields["threads_per_piece"]
    for i in range(len(plan.kernel.options)):
        if not fields["nonzero_options"] >> i & 1:
            constants[f"options[{i}]"] = 0
    is_small_tile = fields["is_tiled"] and plan.classes <= _FEW_CLASSES
    if is_small_tile:
        constants |= {name: fields[name] for name in ("classes", "tile_items")}
        if plan.classes <= _UNROLLED_CLASSES:
            constants["row_unrolling"] = _UNROLLED_CLASSES
    for i, role in enumerate((*plan.kernel.roles, *[""] * ROLES)[:ROLES]):
        operand, known = fields["operands"][i], ["ndim", "first_axis", "has_bounds", "dtype"]
        known += ["loads_tile", "stores_tile"]
        if planned := plan.operands.get(role):
            dense = planned.dtype.itemsize
            known += [name for name in ("class_stride", "stride") if operand[name] in (0, dense)]
            known += ["low", "high", "bounds_magnitude"] if planned.bounds else []
            if is_small_tile and (operand["loads_tile"] or operand["stores_tile"]):
                known += ["stride", "tile_start", "tile_class_stride"]
            if not plan.views[role].array_strides:  # a scalar, which may come from the host
                known.remove("dtype")
        constants |= {f"operands[{i}].{name}": operand[name] for name in known}
    return {name: str(value).replace("inf", "infinity()") for name, value in constants.items()}


def set_host_scalar(job: bytearray, operand: int, scalar: Array) -> None:
    """`operand` is its offset."""
    if is_integer(scalar.dtype):
        set_address(job, operand, int(scalar) % 2**64)
        dtype = _HOST_INT64 if int(scalar) < 0 else _HOST_UINT64
    else:
        number, dtype = complex(scalar), _HOST_DOUBLE
        set_double(job, operand, number.real)
        set_double(job, operand + offset_of("imaginary", OPERAND), number.imag)
    _BYTE.pack_into(job, operand + offset_of("dtype", OPERAND), dtype)
