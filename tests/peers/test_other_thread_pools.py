"""cylos beside other libraries' OpenMP runtimes, whichever is loaded first."""

import pytest

from cylos.cpu import _backend as cpu
from tests.support.processes import output_of
from tests.support.workload import digests_of_every_operator

PEERS = """
import numpy as np, torch, lightgbm
from sklearn.ensemble import HistGradientBoostingRegressor

def use_peers():
    x = np.random.default_rng(0).random((400, 4))
    torch.set_num_threads(2)
    assert torch.ones(1 << 20).exp().sum() > 0
    HistGradientBoostingRegressor(max_iter=1).fit(x, x[:, 0])
    lightgbm.train({"num_threads": 2, "verbose": -1}, lightgbm.Dataset(x, x[:, 0]), 1)

use_peers()
"""
OURS = """
import cylos
from tests.support.workload import check_forked_pools, digests_of_every_operator
cylos.set_num_threads(2)
print(*digests_of_every_operator())
"""
BOTH = """
check_forked_pools(1)
use_peers()
print(*digests_of_every_operator())
"""


@pytest.mark.parametrize("start", [PEERS + OURS, OURS + PEERS], ids=["peers first", "cylos first"])
def test_the_same_bits_before_and_after_a_fork(start):
    lines = output_of(start + BOTH, CYLOS_SIMD=cpu.SIMD_LEVEL).splitlines()
    assert [line.split() for line in lines] == [digests_of_every_operator()] * 2
