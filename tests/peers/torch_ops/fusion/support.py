"""Heads to fuse, and a count of the times that their real logits are made."""

import copy
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cylos.torch import fuse_head

CLASSES = 11
LABELS = torch.tensor([[3, -100, 1, 8], [0, 7, -100, 2], [5, 5, 4, 6]])
IDS = LABELS.relu()


def pair(dtype=torch.float64, bias=True, **options):
    """Return a fused head, a plain one that is its equal, and an input."""
    plain = torch.nn.Linear(5, CLASSES, bias, dtype=dtype)
    torch.nn.init.normal_(plain.weight)
    fused = copy.deepcopy(plain)
    fuse_head(fused, **options)
    return fused, plain, torch.randn(3, 4, 5, dtype=dtype, requires_grad=True)


def with_grads(result, module, *others):
    """Return a result, and the gradients of an uneven sum of it."""
    wanted = [tensor for tensor in (*module.parameters(), *others) if tensor.requires_grad]
    weights = torch.linspace(0.5, 2, result.numel()).reshape(result.shape).to(result.dtype)
    return result, torch.autograd.grad(result, wanted, weights, materialize_grads=True)


def flat_entropy(logits, labels=LABELS, **options):
    rows = logits.reshape(-1, logits.shape[-1])
    return torch.nn.functional.cross_entropy(rows, labels.reshape(-1), **options)


@contextmanager
def counted_logits(classes=CLASSES):
    """Yield an object whose `count` is of PyTorch's own products that have a column for each class.

    cylos's products are inside its operators, where this does not look.
    """
    tally, aten = SimpleNamespace(count=0), torch.ops.aten

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if operator.overloadpacket in (aten.mm, aten.addmm, aten.bmm, aten.linear):
                is_forward = torch._C._current_graph_task_id() == -1
                tally.count += is_forward and result.shape[-1] == classes
            return result

    with Counting():
        yield tally


class Doubled(torch.autograd.Function):
    """Its gradient is not that of its value, so that it shows whether `backward` has run."""

    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


class SumOfSquares(torch.autograd.Function):
    """It saves its argument, and reads its memory as a kernel would."""

    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return torch.from_numpy(logits.detach().numpy() ** 2).sum()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]
