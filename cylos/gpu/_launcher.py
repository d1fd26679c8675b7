"""Starting a plan's kernels, with as little as possible left to do for each call."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from cylos._core.arrays.conversion import Array
from cylos._core.plan import Plan
from cylos.gpu._grid import PACK_BYTES, Limits
from cylos.gpu._job import (
    OPAQUE_ARGUMENT,
    constant_fields,
    job_for,
    offset_of,
    offset_of_operand,
    offset_of_option,
    set_address,
    set_double,
    set_host_scalar,
)
from cylos.gpu._launches import ADD_PIECES, launches_for
from cylos.gpu._source import CudaKernel

_Start = tuple[Any, tuple[int], tuple[int], int]  # a kernel, its grid, block and shared bytes
_Starts = tuple[bytes, list[_Start]]  # with their job
_Compiler = Callable[[Iterable[CudaKernel]], Mapping[CudaKernel, Any]]

_FAULT = offset_of("fault")


class Host(Protocol):
    """What launches borrow from the library that makes the call."""

    def stream(self) -> Any:
        """Return the CuPy stream that stands for the library's current one."""

    def working_memory(self, size: int) -> tuple[object, int]:
        """Return an owner of that many bytes, and their address."""

    def zeros(self, count: int) -> tuple[Array, int]:
        """Return an array of that many int64 zeros, whose `tolist` waits, and its address."""


class Launcher:
    """Many threads may call it at once. Offsets are those of a Job's fields."""

    def __init__(self, plan: Plan, limits: Limits, compiled: _Compiler) -> None:
        self._plan, self._limits, self._compiled = plan, limits, compiled
        self._launches = launches = launches_for(plan, limits)
        self.is_new = True  # until it has run
        # These go by which of the options are 0.
        self._jobs: dict[tuple[bool, ...], list[bytes]] = {}
        self._kernels: dict[tuple[bool, ...], list[CudaKernel]] = {}
        self._starts: dict[tuple[bool, ...], list[_Starts]] = {}
        self._arrays = [
            (offset_of_operand(plan, role), view.name, view.offset)
            for role, view in plan.views.items()
        ]
        self._options = [(offset_of_option(i), name) for i, name in enumerate(plan.kernel.options)]
        self._in_packs = _arrays_in_packs(plan) if plan.is_aligned else []
        sizes = {
            "piece_sums": max((launch.piece_sum_bytes for launch in launches), default=0),
            "scratch": max((launch.scratch_bytes for launch in launches), default=0),
        }
        self._memory = [(offset_of(field), size) for field, size in sizes.items() if size]

    def suited_to(self, addresses: dict[str, Any]) -> "Launcher":
        """Plans do not depend on addresses, so a second launcher serves misaligned arrays."""
        for name in self._in_packs:
            if addresses[name] % PACK_BYTES:
                return self._unaligned
        return self

    @cached_property
    def _unaligned(self) -> "Launcher":
        return Launcher(replace(self._plan, is_aligned=False), self._limits, self._compiled)

    def _are_zero(self, options: Mapping[str, float]) -> tuple[bool, ...]:
        return (*[options[name] == 0 for _, name in self._options],)

    def kernels(self, options: Mapping[str, float]) -> list[CudaKernel]:
        """Return each launch's kernel, and then the one that a larger batch could add."""
        if (are_zero := self._are_zero(options)) not in self._kernels:
            jobs = [job_for(self._plan, launch, are_zero) for launch in self._launches]
            self._jobs[are_zero] = jobs
            own = [
                launch.kernel.specialised(constant_fields(self._plan, job))
                for launch, job in zip(self._launches, jobs, strict=True)
            ]
            self._kernels[are_zero] = [*own, ADD_PIECES]
        return self._kernels[are_zero]

    def _prepare(self, options: Mapping[str, float], are_zero: tuple[bool, ...]) -> list[_Starts]:
        """Not before the first call, since a validation may be planned and never run."""
        kernels = self.kernels(options)
        compiled = self._compiled(kernels)
        by_job: dict[bytes, list[_Start]] = {}  # a second stage shares that of the first
        for launch, job, kernel in zip(self._launches, self._jobs[are_zero], kernels, strict=False):
            start = compiled[kernel], (launch.grid,), (launch.block,), launch.shared_bytes
            by_job.setdefault(job, []).append(start)
        self.is_new = False
        return self._starts.setdefault(are_zero, [*by_job.items()])

    def __call__(
        self, addresses: dict[str, Any], options: Mapping[str, float], host: Host, fault: int = 0
    ) -> None:
        """Start the kernels, without waiting for them. A scalar on the host has no address.

        `fault` is the address at which they report a bad value, or 0 if nobody will look.
        """
        if (suited := self.suited_to(addresses)) is not self:
            self.is_new = False
            return suited(addresses, options, host, fault)
        # Each call takes working memory of its own, so that streams never share any.
        memory = [(offset, *host.working_memory(size)) for offset, size in self._memory]
        stream = host.stream()
        are_zero = self._are_zero(options) if self._options else ()
        for planned, starts in self._starts.get(are_zero) or self._prepare(options, are_zero):
            job = bytearray(planned)
            set_address(job, _FAULT, fault)
            for offset, name, start in self._arrays:
                if type(address := addresses[name]) is int:
                    set_address(job, offset, address + start)
                else:
                    set_host_scalar(job, offset, address)
            for offset, _, address in memory:
                set_address(job, offset, address)
            for offset, name in self._options:
                set_double(job, offset, options[name])
            arguments = (np.frombuffer(job, OPAQUE_ARGUMENT)[0],)
            for kernel, grid, block, shared_bytes in starts:
                kernel(grid, block, arguments, shared_bytes, stream)
        return None


def _arrays_in_packs(plan: Plan) -> list[str]:
    """Return the names of those that are dense along the axis that packs follow."""
    has_rows = plan.space.class_axis is not None
    return [
        plan.views[role].name
        for role, operand in plan.operands.items()
        if (operand.class_stride if has_rows else operand.axes[0][1]) == operand.dtype.itemsize
    ]
