"""Under a real limit on memory, a call raises MemoryError and leaves its inputs as they were."""

import os
import sys

import pytest

from tests.support.operators import OPERATORS
from tests.support.processes import output_of


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="it reserves its memory")
def test_under_a_limit_on_the_address_space():
    script = "from tests.support import starvation as s; print(s.raise_the_limit_until_calls_fit())"
    # With these, large blocks come from the system and not from memory that was freed.
    failures = int(output_of(script, MALLOC_MMAP_THRESHOLD_="65536", MALLOC_TOP_PAD_="0"))
    print(f"{failures} calls failed under a limit")
    assert failures >= len(OPERATORS)
