"""Longer runs of tests/robustness/test_concurrency.py."""

from tests.support.processes import output_of

CALLS, ROUNDS, POOLS = 1500, 12, 25


def test_eight_threads():
    script = f"""
from tests.support.workload import check_eight_threads, mixed_calls
check_eight_threads(mixed_calls({CALLS}, threaded_one_in=4), {ROUNDS})
print("same")
"""
    assert output_of(script) == "same\n"
    print(f"{CALLS * ROUNDS} calls in {CALLS} layouts, from eight threads: the same bits")


def test_forks_during_calls():
    script = f"""
from tests.support.workload import check_forks_during_calls
check_forks_during_calls({POOLS})
print("same")
"""
    assert output_of(script) == "same\n"
    print(f"{2 * POOLS} children, forked while three threads were calling: the same bits")
