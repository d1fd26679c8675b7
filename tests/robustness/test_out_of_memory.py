"""A failed allocation is a MemoryError, and leaves the inputs as they were."""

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
