"""Memory grows no faster than the input. benchmarks/scaling.py has the times."""

import pytest

from benchmarks.cases import CASES
from benchmarks.scaling import FACTOR, NAMES, enlarged
from tests.support.allocations import extra_bytes


@pytest.mark.parametrize("name", NAMES)
def test_memory_beyond_the_results(set_threads, name):
    set_threads(2)
    case = CASES[name]
    arguments = case.arguments()
    small, large = (extra_bytes(case.call(*given)) for given in (arguments, enlarged(arguments)))
    share = large / (FACTOR * arguments[0].nbytes)
    print(f"{name}: {small} bytes, and {large} at {FACTOR} times the size ({share:.3%} of input)")
    assert large <= FACTOR * small
