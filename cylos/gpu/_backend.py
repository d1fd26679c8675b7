"""Running plans on a GPU. CuPy compiles and launches, and is imported on first use."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from threading import Thread
from typing import Any

from cylos._core.arrays.conversion import cupy_module
from cylos._core.arrays.dtypes import Dtype
from cylos._core.plan import Fault, Plan, Stage
from cylos.gpu._grid import RESERVED_BYTES, Limits
from cylos.gpu._launcher import Host, Launcher
from cylos.gpu._source import ENTRY, ROLES, CudaKernel

LIMITS = Limits()

# Compute capabilities, times ten.
_FIRST_WITH_GRID_CONSTANTS = 70  # which every kernel's argument is
_FIRST_WITH_CLUSTERS = 90
_FIRST_WITH_TENSOR_CORES = {"float16": 70, "bfloat16": 80}


class Backend:
    """One GPU, which has to be the current one while it launches."""

    def __init__(self, device_id: int) -> None:
        self._cupy = cupy_module()
        self._kernels: dict[CudaKernel, Any] = {}
        self.device = self._cupy.cuda.Device(device_id)
        self._capability = int(self.device.compute_capability)
        self._require_new_enough()
        shared_bytes = self.device.attributes["MaxSharedMemoryPerMultiprocessor"]
        has_clusters = self._capability >= _FIRST_WITH_CLUSTERS
        self._limits = replace(
            LIMITS,
            shared_bytes=min(LIMITS.shared_bytes, shared_bytes),
            blocks_per_cluster=LIMITS.blocks_per_cluster if has_clusters else 1,
        )

    def _require_new_enough(self) -> None:
        least = max(_FIRST_WITH_GRID_CONSTANTS, min(self._cupy.cuda.nvrtc.getSupportedArchs()))
        if self._capability < least:
            raise RuntimeError(
                f"GPU {self.device.id} has compute capability {self._capability / 10}, "
                f"expected at least {least / 10}: cylos needs 7.0 (a V100) with CUDA 12, "
                "and 7.5 (a T4 or an RTX 20) with CUDA 13"
            )

    def has_tensor_cores_for(self, dtype: Dtype) -> bool:
        return dtype.itemsize == 2 and self._capability >= _FIRST_WITH_TENSOR_CORES[dtype.name]

    def rearranged(self, plan: Plan) -> Plan:
        return plan

    def launcher(self, plan: Plan) -> Launcher:
        return Launcher(plan, self._limits, self._compiled)

    def launch(
        self,
        stages: list[Stage],
        addresses: dict[str, Any],
        options: Mapping[str, float],
        host: Host,
        report: int,
    ) -> Fault | None:
        """The stages to check come first. Each has a word to report in, and one wait reads all.

        With the address of a word as `report`, they all share that, and nothing waits.
        """
        if new := [stage.launch.suited_to(addresses) for stage in stages if stage.launch.is_new]:
            self._compiled(kernel for launcher in new for kernel in launcher.kernels(options))
        if checked := [stage for stage in stages if stage.check and not report]:
            words, address = host.zeros(len(checked))
            for i, stage in enumerate(checked):
                stage.launch(addresses, options, host, address + i * words.itemsize)
            for stage, complement in zip(checked, words.tolist(), strict=True):
                if complement:
                    position, role = divmod(~complement, ROLES)
                    return Fault(stage.plan, position, stage.plan.kernel.roles[role])
        for stage in stages[len(checked) :]:
            stage.launch(addresses, options, host, report if stage.check else 0)
        return None

    def _compiled(self, kernels: Iterable[CudaKernel]) -> Mapping[CudaKernel, Any]:
        """Return CuPy's function for each. NVRTC takes a second or so, but without the GIL."""
        missing = {kernel for kernel in kernels if kernel not in self._kernels}
        # An executor refuses work once the main thread has ended, and a ThreadPool would fix the
        # start method of the user's processes.
        threads = [Thread(target=self._try_to_compile, args=(kernel,)) for kernel in missing]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        for kernel in missing.difference(self._kernels):
            self._compile(kernel)  # This raises its error in the caller's thread.
        return self._kernels

    def _try_to_compile(self, kernel: CudaKernel) -> None:
        with suppress(Exception):
            self._compile(kernel)

    def _compile(self, kernel: CudaKernel) -> None:
        # Going back to a new thread's first device afterwards would make a context on GPU 0.
        self.device.use()
        raw = self._cupy.RawKernel(kernel.source, ENTRY, kernel.options)
        raw.max_dynamic_shared_size_bytes = self._limits.shared_bytes - RESERVED_BYTES
        self._kernels[kernel] = raw.kernel  # this device's, which is quicker to call


backend_on = cache(Backend)
