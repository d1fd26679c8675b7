"""A fixed mix of calls, and ways of making them from many threads and processes."""

import hashlib
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import cycle, islice

import numpy as np

import cylos
from tests.support import arrays
from tests.support.operators import OPERATORS, any_call, flat, pick

PATIENCE = 240  # seconds, after which a wait counts as a hang
_THREADED_SHAPES = [(130, 260), (5000, 7), (12, 21, 140)]


@cache
def mixed_calls(count, threaded_one_in=1):
    """Every operator in turn, in any dtype and layout. Small ones have many shapes."""
    rng, calls = np.random.default_rng(0), []
    for name in islice(cycle(OPERATORS), count):
        small = tuple(rng.integers(1, 20, 2).tolist())
        shape = small if rng.integers(threaded_one_in) else pick(rng, _THREADED_SHAPES)
        call = any_call(name, rng, shape, pick(rng, arrays.FLOATS))
        calls.append(call.with_arrays(pick(rng, arrays.LAYOUTS)))
    return calls


def digest(call):
    return hashlib.sha1(b"".join(arrays.bits(*flat(call())))).hexdigest()


def digests_of_every_operator(_=None):
    return [digest(call) for call in mixed_calls(len(OPERATORS))]


@contextmanager
def repeating(action, threads=1):
    """Have threads do this over and over. The body starts once each has done it once."""
    done, started = threading.Event(), threading.Barrier(threads + 1, timeout=PATIENCE)

    def repeat():
        action()
        started.wait()
        while not done.is_set():
            action()

    with ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(repeat) for _ in range(threads)]
        try:
            started.wait()
            yield
        finally:
            done.set()
    for future in futures:
        future.result()


def check_eight_threads(calls, rounds):
    """They share out the calls, and change the thread count before each."""
    cylos.set_num_threads(1)
    wanted, counts = list(map(digest, calls)), cycle([2, 1, 5, None, 3])

    def make(index):
        cylos.set_num_threads(next(counts))
        return digest(calls[index]) == wanted[index]

    rng = np.random.default_rng(0)
    order = np.concatenate([rng.permutation(len(calls)) for _ in range(rounds)])
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda part: all(map(make, part)), np.array_split(order, 8)))


def check_forked_pools(pools):
    """Children, which use threads of their own, get the bits that their parent got."""
    cylos.set_num_threads(2)
    wanted = digests_of_every_operator()
    for _ in range(pools):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map_async(digests_of_every_operator, range(2)).get(PATIENCE) == [wanted] * 2
    assert digests_of_every_operator() == wanted


def check_forks_during_calls(pools):
    with repeating(digests_of_every_operator, threads=3):
        check_forked_pools(pools)
