"""Sharded tensors in two processes, since one process hides a gradient that was not reduced."""

import copy
from datetime import timedelta

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import loss_parallel

from cylos.torch import causal_lm_loss, linear_cross_entropy

LABELS = torch.tensor([[-100, -100, 3, 1], [2, 0, 6, -100]])


def as_rank(rank, store, check):
    distributed.init_process_group("gloo", store, timedelta(minutes=2), world_size=2, rank=rank)
    torch.manual_seed(0)
    check(rank)
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.fixture
def on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return lambda check: torch.multiprocessing.spawn(as_rank, (f"file://{tmp_path}/s", check), 2)


def check_loss_parallel(rank):
    mesh = init_device_mesh("cpu", (2,))
    for dtype, options in [
        (torch.float32, {}),
        (torch.bfloat16, {}),
        (torch.float32, {"num_items_in_batch": torch.tensor([11])}),
        (torch.float32, {"reduction": "sum", "shift_labels": LABELS.flatten()}),
        (torch.float32, {"reduction": "none"}),
        (torch.float32, {"labels": LABELS.relu().to(torch.uint16), "ignore_index": 0}),
    ]:
        logits, options = torch.randn(2, 4, 7).to(dtype), {"labels": LABELS} | options
        sharded = distribute_tensor(logits, mesh, [Shard(2)]).requires_grad_()
        wanted = causal_lm_loss(logits.requires_grad_(), **options)
        wanted.sum().backward()
        with loss_parallel():
            loss = causal_lm_loss(sharded, **options)
            loss.sum().backward()
        torch.testing.assert_close(loss.full_tensor(), wanted)
        torch.testing.assert_close(sharded.grad.full_tensor(), logits.grad)

    refused = {"weight": torch.ones(7), "sample_weight": torch.ones(2), "reduce_axes": 1}
    refused |= {"label_smoothing": 0.1, "z_loss": 0.1, "softcap": 1.0}
    with loss_parallel():
        for name, value in refused.items():
            with pytest.raises(NotImplementedError, match=rf"no {name}: .*full_tensor\(\)"):
                causal_lm_loss(sharded, LABELS, **{name: value})
        with pytest.raises(ValueError, match=r"class id in \[0, 7\)"):
            causal_lm_loss(sharded, LABELS.relu() + 1)
        with pytest.raises(ValueError, match="expected 'mean' beside a denominator"):
            causal_lm_loss(sharded, LABELS, reduction="sum", denominator=2)
        # This is the remedy that the messages give.
        loss = causal_lm_loss(sharded.full_tensor(), LABELS, **refused)
        grad = torch.autograd.grad(loss.sum(), sharded)[0].full_tensor()
    wanted = causal_lm_loss(logits, LABELS, **refused)
    torch.testing.assert_close((loss, grad), (wanted, *torch.autograd.grad(wanted.sum(), logits)))


def test_causal_lm_loss_of_logits_sharded_by_class(on_two_ranks):
    on_two_ranks(check_loss_parallel)


def check_fsdp2(rank):
    hidden, labels = torch.randn(2, 5, 4), torch.randint(7, (2, 5))
    for shape in (2,), (2, 1), (1, 2):  # with two axes, the first replicates
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        head = torch.nn.Linear(4, 7, bias=False)
        weight = fully_shard(copy.deepcopy(head), mesh=mesh).weight
        whole = weight.full_tensor(grad_placements=[Partial("avg")] * weight.device_mesh.ndim)
        linear_cross_entropy(hidden[rank], whole, labels[rank], z_loss=0.1).backward()
        linear_cross_entropy(hidden, head.weight, labels, z_loss=0.1).backward()
        assert weight.grad.placements == weight.placements
        torch.testing.assert_close(weight.grad.full_tensor(), head.weight.grad)


def test_the_docs_advice_averages_the_gradient_of_fsdp2s_weight(on_two_ranks):
    on_two_ranks(check_fsdp2)
