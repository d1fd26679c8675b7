"""Running checks in several processes, since one hides a gradient that was not reduced."""

import os
import warnings
from datetime import timedelta

import torch
from torch import distributed


def _as_rank(rank, ranks, store, checks):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", store, timedelta(minutes=1), world_size=ranks, rank=rank)
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "fuse_head")
    for check in checks:
        torch.manual_seed(0)
        check(rank, ranks)
    distributed.barrier()
    distributed.destroy_process_group()


def on_ranks(ranks, folder, module):
    """Call each `check_` function with its rank and their number, in one set of processes."""
    checks = [check for name, check in module.items() if name.startswith("check_")]
    torch.multiprocessing.spawn(_as_rank, (ranks, f"file://{folder}/store", checks), ranks)
