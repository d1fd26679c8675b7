"""The loss of a head whose vocabulary is sharded over the ranks, as under tensor parallelism.

torchrun --nproc-per-node 2 examples/sharded_head.py
"""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import cylos.torch


def sharded_loss(head: nn.Linear, hidden: Tensor, labels: Tensor) -> Tensor:
    hidden = DTensor.from_local(hidden, head.weight.device_mesh)  # the same on every rank
    loss = cylos.torch.linear_cross_entropy(
        hidden, head.weight, labels, linear_bias=head.bias, z_loss=1e-4
    )
    return loss.to_local()


def main() -> None:
    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    torch.manual_seed(0)
    head = parallelize_module(nn.Linear(64, 5003), mesh, ColwiseParallel())
    hidden, labels = torch.randn(4, 32, 64), torch.randint(5003, (4, 32))
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    for step in range(5):
        optimizer.zero_grad()
        (loss := sharded_loss(head, hidden, labels)).backward()
        optimizer.step()
        if mesh.get_rank() == 0:
            print(f"{step} {loss.item():.3f}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
