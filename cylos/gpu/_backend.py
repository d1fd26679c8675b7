"""Running plans on CuPy arrays. CuPy is imported on first use, and is optional."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from cylos._arrays.conversion import Array, cupy_module
from cylos._arrays.dtypes import Dtype
from cylos._arrays.views import Shape
from cylos._planning.plan import Plan
from cylos._planning.results import public_name
from cylos.gpu._job import job_for, set_data
from cylos.gpu._launches import Launch, Limits, launches_for
from cylos.gpu._source import ENTRY, OPTIONS, ROLES, CudaKernel

LIMITS = Limits()
_SHARED_BYTES_WITHOUT_ASKING = 48 * 1024
_SHARED_BYTES_RESERVED = 1024  # by the driver, for each block

# A graph replays the addresses that it captured, and CuPy does not tell when one is gone.
_captured: list[Array] = []


def backend_for(arrays: Mapping[str, Array]) -> "Backend":
    """Return the backend of the one device that the arrays are on. Host scalars may join them."""
    places = {
        name: "the host" if isinstance(array, np.ndarray) else f"GPU {array.device.id}"
        for name, array in arrays.items()
        if array.ndim or public_name(name) == "out" or not isinstance(array, np.ndarray)
    }
    if len(set(places.values())) > 1:
        found = ", ".join(f"{public_name(name)} on {place}" for name, place in places.items())
        raise TypeError(f"found {found}, expected all arrays on one device")
    return _backend_of(arrays[next(iter(places))].device.id)


class Backend:
    """One GPU. Use it inside `with backend.device()`, which launches and allocations follow."""

    def __init__(self, device_id: int) -> None:
        self._cupy, self._device_id = cupy_module(), device_id
        self._kernels: dict[CudaKernel, Any] = {}
        # Half of a multiprocessor's shared memory, so that two blocks fit.
        half = self.device().attributes["MaxSharedMemoryPerMultiprocessor"] // 2
        shared_bytes = min(LIMITS.shared_bytes, half - _SHARED_BYTES_RESERVED)
        self.limits = replace(LIMITS, shared_bytes=shared_bytes)

    def device(self) -> Any:
        return self._cupy.cuda.Device(self._device_id)

    def empty(self, shape: Shape, dtype: Dtype) -> Array:
        return self._cupy.empty(shape, dtype)

    def make_readable(self, arrays: dict[str, Array]) -> Hashable:
        arrays |= {name: self._readable(array) for name, array in arrays.items()}
        return tuple((array.dtype, array.shape, array.strides) for array in arrays.values())

    def _readable(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):  # a scalar, which travels in the kernel's argument
            return array.astype(array.dtype.newbyteorder("="))
        if array.size and any(n % array.itemsize for n in (array.data.ptr, *array.strides)):
            raise ValueError(
                "a GPU array is unaligned, expected elements at multiples of their size"
            )
        return array

    def rearranged(self, plan: Plan) -> Plan:
        return plan

    def launcher(self, plan: Plan) -> "_Launcher":
        return _Launcher(self, plan)

    def launch(self, launch: Launch, job: Array) -> None:
        """Start a kernel on the current stream. Its one argument is passed by value."""
        if launch.kernel not in self._kernels:
            kernel = self._cupy.RawKernel(launch.kernel.source, ENTRY, OPTIONS)
            if self.limits.shared_bytes > _SHARED_BYTES_WITHOUT_ASKING:
                kernel.max_dynamic_shared_size_bytes = self.limits.shared_bytes
            self._kernels[launch.kernel] = kernel
        self._kernels[launch.kernel](
            (launch.grid,), (launch.block,), (job,), shared_mem=launch.shared_bytes
        )


_backend_of = cache(Backend)


class _Launcher:
    def __init__(self, backend: Backend, plan: Plan) -> None:
        self._backend, self._plan, self._job = backend, plan, job_for(plan)
        self._launches = launches_for(plan, backend.limits)
        # The caller never sees a mean's denominator, and may drop its value.
        is_reduced = plan.group_size != 1 or plan.groups == 1
        totals = ("denominator", "value") if is_reduced else ("denominator",)
        self._totals = [plan.views[role].name for role in totals if role in plan.views]
        self._arrays = {plan.kernel.roles.index(r): view.name for r, view in plan.views.items()}

    def __call__(
        self, arrays: dict[str, Array], options: Mapping[str, float], check: bool
    ) -> tuple[int, str] | None:
        """Run the plan. Only `check` makes this wait for the device, to learn of a bad value."""
        launches = self._launches
        if not launches:
            return None
        job, kernel = self._job.copy(), self._plan.kernel
        job["options"][0, : len(kernel.options)] = [options[name] for name in kernel.options]
        operands = job["operands"][0]
        for position, name in self._arrays.items():
            set_data(operands[position], arrays[name])

        # Each call takes its own working memory from the pool, so streams never share any.
        cupy, last = cupy_module(), launches[-1].fields
        sizes = {
            "piece_sums": 8 * last["ranges"] * last["pieces"] * last["sums"] * (last["pieces"] > 1),
            "scratch": launches[0].scratch_bytes,
        }
        memory = {name: cupy.empty((size,), np.uint8) for name, size in sizes.items() if size}
        if check:
            memory["fault"] = cupy.zeros((), np.uint64)
        for name, array in memory.items():
            job[name] = array.data.ptr
        if cupy.cuda.get_current_stream().is_capturing():
            _captured.extend([*memory.values(), *(arrays[name] for name in self._totals)])

        for launch in launches:
            argument = job.copy()
            for name, value in launch.fields.items():
                argument[name] = value
            self._backend.launch(launch, argument)
        complement = int(memory["fault"].get()) if check else 0
        position, role = divmod(2**64 - 1 - complement, ROLES)
        return (position, kernel.roles[role]) if complement else None
