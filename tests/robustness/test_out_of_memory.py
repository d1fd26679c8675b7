"""A failed allocation is a MemoryError, and leaves the inputs as they were."""

import os
import sys
from importlib.util import find_spec

import pytest

from tests.support.operators import OPERATORS
from tests.support.processes import output_of


@pytest.mark.skipif(not find_spec("_testcapi"), reason="needs CPython's allocation hooks")
def test_each_allocation_failing_in_turn():
    script = "from tests.support import starvation; print(*starvation.fail_each_allocation())"
    failures, in_kernels = map(int, output_of(script).split())
    print(f"{failures} failed allocations, {in_kernels} of them in kernels")
    assert failures > in_kernels >= 2 * len(OPERATORS)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="it reserves its memory")
def test_under_a_limit_on_the_address_space():
    script = "from tests.support import starvation as s; print(s.raise_the_limit_until_calls_fit())"
    # With these, large blocks come from the system and not from memory that was freed.
    failures = int(output_of(script, MALLOC_MMAP_THRESHOLD_="65536", MALLOC_TOP_PAD_="0"))
    print(f"{failures} calls failed under a limit")
    assert failures >= len(OPERATORS)
