"""Time Dice with cross-entropy in cylos.torch, beside MONAI and torch.compile."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from monai.losses import DiceCELoss
from torch import Tensor, nn

import cylos.torch

from . import tables, torch_ports
from .timing import in_turns, median_seconds, restart_with_a_warm_allocator

Loss = Callable[[Tensor, Tensor], Tensor]
Step = Callable[[Loss], Tensor]  # It returns a gradient, to compare.
SHAPES = (8, 21, 256, 256), (2, 2, 128, 128, 128), (2, 1, 128, 128, 128)
TRAINED = 8, 21, 128, 128
ROUNDS, TURN_SECONDS = 7, 0.5


def losses_for(classes: int) -> dict[str, Loss]:
    """All have MONAI's defaults."""
    is_binary = classes == 1
    options = {"smooth": 1e-5, "per_sample": True, "cross_entropy_weight": 1.0}
    options["activation"] = "sigmoid" if is_binary else "softmax"
    monai = DiceCELoss(sigmoid=is_binary, softmax=not is_binary, to_onehot_y=not is_binary)
    return {
        "cylos.torch": cylos.torch.DiceLoss(**options),
        "MONAI": monai,
        "MONAI, compiled": torch.compile(monai, dynamic=False),
        "A plain formula, compiled": torch.compile(torch_ports.dice_with_entropy, dynamic=False),
    }


def labels_for(shape: tuple[int, ...]) -> Tensor:
    labels = torch.randint(max(shape[1], 2), (shape[0], 1, *shape[2:]))
    return labels.float() if shape[1] == 1 else labels


def passes(shape: tuple[int, ...], memory_format: torch.memory_format) -> Step:
    logits = torch.randn(shape).contiguous(memory_format=memory_format).requires_grad_()
    labels = labels_for(shape)
    return lambda loss: torch.autograd.grad(loss(logits, labels), logits)[0]


def training(shape: tuple[int, ...]) -> Step:
    """A step of SGD on two convolutions of 16 channels, and a last one of a single pixel."""
    first, second = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)
    model = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Conv2d(16, shape[1], 1))
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-6)
    images, labels = torch.randn(shape[0], 3, *shape[2:]), labels_for(shape)

    def step(loss: Loss) -> Tensor:
        optimiser.zero_grad()
        loss(model(images), labels).backward()
        optimiser.step()
        return first.weight.grad

    return step


def _row(name: str, classes: int, step: Step) -> tables.Row:
    losses = losses_for(classes)
    wanted, *others = map(step, losses.values())
    assert all((found - wanted).norm() <= 1e-3 * wanted.norm() for found in others)
    turns = {n: partial(median_seconds, partial(step, f), TURN_SECONDS) for n, f in losses.items()}
    ours, *theirs = (1e3 * seconds for seconds in in_turns(turns, ROUNDS).values())
    return [name, *(f"{ms:.3g}" for ms in (ours, *theirs)), f"{min(theirs) / ours:.1f}x"]


def _name(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) + ", sigmoid" * (shape[1] == 1)


def rows() -> Iterator[tables.Row]:
    yield ["ms", *losses_for(2), "against the fastest peer"]
    for shape in SHAPES:
        yield _row(_name(shape), shape[1], passes(shape, torch.contiguous_format))
    shape = SHAPES[0]
    yield _row(f"{_name(shape)}, channels last", shape[1], passes(shape, torch.channels_last))
    yield _row(f"Training step, {_name(TRAINED)}", TRAINED[1], training(TRAINED))


def main() -> None:
    record = tables.parser_for(__doc__).parse_args().record
    restart_with_a_warm_allocator()
    tables.show("segmentation", rows(), record)


if __name__ == "__main__":
    main()
