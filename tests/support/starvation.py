"""Calls that run out of memory. Only for a process of its own."""

import mmap
from functools import partial
from itertools import count, product
from pathlib import Path

import numpy as np

import cylos
from cylos._core.calls.callers import NUMPY
from cylos.cpu import _backend as cpu
from tests.support import arrays
from tests.support.operators import OPERATORS, any_call, flat


def _calls(shapes, layouts):
    """Yield calls of every operator, each with its first array, which is `out` if it can be."""
    rng = np.random.default_rng(0)
    for name in OPERATORS:
        for shape, layout in zip(shapes, layouts, strict=True):
            call = any_call(name, rng, shape).with_arrays(layout)
            first, results = next(iter(call.arrays.values())), call()
            written = [] if "linear_weight" in call.arguments else call.written_to_out(results)
            if written and (written[0].shape, written[0].dtype) == (first.shape, first.dtype):
                call.arguments["out"] = call.as_out(results, [first])
            yield call, first


class _Saboteur:
    """Counts a call's results and launches, and fails an allocation in one of them.

    CPython and NumPy can crash when allocations of their own fail, so those are left alone.
    """

    def __init__(self):
        self.steps_left, self.allocation = -1, 0
        self._launcher, cpu.launcher = cpu.launcher, self.launcher
        self._allocate, NUMPY.allocate = NUMPY.allocate, self.allocate
        cpu._kernels.read_call = lambda *_: None  # the compiled front would pass over those two

    def _is_due(self):
        self.steps_left -= 1
        return self.steps_left == -1

    def allocate(self, new):
        huge = new._replace(dense_shape=(2**58,))
        return self._allocate(huge if self._is_due() else new)

    def launcher(self, plan):
        return partial(self._launch, self._launcher(plan))

    def _launch(self, launch, arrays, options, check):
        import _testcapi

        if not self._is_due():
            return launch(arrays, options, check)
        _testcapi.set_nomemory(self.allocation, self.allocation + 1)
        try:
            return launch(arrays, options, check)
        finally:
            _testcapi.remove_mem_hooks()


def fail_each_allocation():
    """Return how many calls failed, and how many of them for a kernel's working memory."""
    saboteur, messages = _Saboteur(), []
    for call, first in _calls([(4, 3, 2), (9, 2049)], [arrays.unaligned, arrays.fortran]):
        original = first.copy()
        wanted = arrays.bits(*flat(call()))
        for step, allocation in product(range(7), range(5)):
            first[...], saboteur.steps_left, saboteur.allocation = original, step, allocation
            try:
                assert arrays.bits(*flat(call())) == wanted
            except MemoryError as error:
                messages.append(str(error))
                assert np.array_equal(first, original)
            if saboteur.steps_left >= 0:  # the call has no more steps
                break
        saboteur.steps_left = -1
    return len(messages), sum("working memory" in message for message in messages)


def raise_the_limit_until_calls_fit():
    """Return how many calls failed under a limit on the address space."""
    import resource

    cylos.set_num_threads(1)
    failures, limits = 0, resource.getrlimit(resource.RLIMIT_AS)
    for call, first in _calls([(32, 2048), (1, 2**16 + 1)], [arrays.fortran, arrays.unaligned]):
        if "linear_weight" in call.arguments:  # OpenBLAS ends the process if it gets no memory
            continue
        original = first.copy()
        for room in count(0, 1 << 18):
            used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
            resource.setrlimit(resource.RLIMIT_AS, (used + room, limits[1]))
            try:
                call()
                break
            except MemoryError:
                failures += 1
            finally:
                resource.setrlimit(resource.RLIMIT_AS, limits)
            assert np.array_equal(first, original)
    return failures
