"""Dividing a plan's items among threads, as core/grid.cuh expects.

Every choice depends on the plan and the device model alone, so results repeat bit for bit.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cylos._core.plan import Operand, Plan
from cylos.gpu._source import REDUCTION_BYTES, CudaKernel

WARP = 32
PACK_BYTES = 16
RESERVED_BYTES = 1024  # of shared memory, by the driver for each block
_C_TYPES = {"float16": "__half", "bfloat16": "__nv_bfloat16", "float32": "float"}


@dataclass(frozen=True)
class Limits:
    """Every choice of design and size. benchmarks/gpu_tuning.py tries other values on a GPU.

    Tests lower them, so that small inputs reach each regime.
    """

    block: int = 256  # threads
    wide_block: int = 256  # for a row that has a block or more to itself
    # Starting a block takes time, so a large call gives each several rows. This is still about
    # eight times as many blocks as an H100 runs at once, which keeps its multiprocessors busy.
    most_blocks: int = 3072
    busy_threads: int = 2**17  # until this many are at work, each takes less than is given below
    items_per_thread: int = 8  # packs, labels or short rows
    row_packs_per_thread: int = 16
    streamed_packs: int = 16  # that each thread keeps of a row that does not fit on chip
    most_segments: int = 64  # that a warp streams. A longer row is split.
    tiled_row_bytes: int = 1024  # Rows up to this long move in tiles,
    tile_bytes: int = 48 * 1024  # of about this size.
    resident_threads: int = 512  # that a softmax's registers must leave a multiprocessor room for
    light_resident_threads: int = 768  # if its loops are short
    most_list_blocks: int = 512
    # A device may allow less of these.
    blocks_per_cluster: int = 8
    shared_bytes: int = 2**20  # of a multiprocessor

    def room(self, blocks: int) -> int:
        """Return the shared memory that is a kernel's own, if that many blocks are to fit."""
        return self.shared_bytes // blocks - RESERVED_BYTES - REDUCTION_BYTES


class Slot(NamedTuple):
    """Where an operand lies in a tile, in bytes."""

    start: int
    class_stride: int


class Launch(NamedTuple):
    kernel: CudaKernel
    grid: int
    block: int
    fields: dict[str, int]  # of the Job
    shared_bytes: int = REDUCTION_BYTES
    scratch_bytes: int = 0
    slots: Mapping[str, Slot] = {}  # of the operands that move in tiles, by role

    @property
    def piece_sum_bytes(self) -> int:
        """Of the sums that it leaves for a second stage."""
        fields = self.fields
        return 8 * fields["ranges"] * fields["pieces"] * (fields["sums"] and fields["pieces"] > 1)

    def with_fields(self, **fields: int) -> "Launch":
        return self._replace(fields=self.fields | fields)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_from(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def c_type_of(plan: Plan, operand: Operand | None = None) -> str:
    """Return the `element` of a kernel that is led by this operand."""
    if plan.is_double:
        return "double"
    return _C_TYPES.get(operand.dtype.name, "float") if operand else "float"


def pack_size(c_type: str) -> int:
    return PACK_BYTES // {"double": 8, "float": 4}.get(c_type, 2)


def distribute(
    plan: Plan, kernel: CudaKernel, per_item: int, block: int, limits: Limits, items: int = 1
) -> Launch:
    """Cut the plan's items into ranges and pieces, so that each thread meets about `items`."""
    ranges, size = (1, plan.groups) if plan.group_size == 1 else (plan.groups, plan.group_size)
    per_range = max(ceil_div(size, items), 1) * per_item  # threads, as are the others
    shares_blocks = ranges > 1 and per_range <= WARP
    per_piece = power_of_two_from(per_range) if shares_blocks else block * kernel.cluster
    most_clusters = max(limits.most_blocks // kernel.cluster, 1)
    pieces = max(1, min(ceil_div(per_range, per_piece), most_clusters // ranges))
    blocks = ceil_div(ranges * pieces * per_piece, block)
    writes_value = "value" in plan.views
    fields = {"ranges": ranges, "range_size": size, "pieces": pieces, "blocks": blocks}
    fields |= {"threads_per_item": per_item, "threads_per_piece": per_piece}
    fields |= {"writes_value": writes_value, "sums": writes_value and plan.group_size != 1}
    return Launch(kernel, min(blocks, most_clusters * kernel.cluster), block, fields)
