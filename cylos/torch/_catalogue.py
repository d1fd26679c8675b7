"""What PyTorch has to know of each loss without running it."""

import inspect
from enum import Enum, auto
from typing import Any

import torch

import cylos
from cylos._arrays import Array

_SCHEMA_TYPES = {
    Array: "Tensor",
    Array | None: "Tensor?",
    bool: "bool",
    int: "int",
    int | None: "int?",
    float: "float",
    float | None: "float?",
}
_COMMON_TYPES = {
    "reduction": "str",
    "sample_weight": "Tensor?",
    "denominator": "Tensor?",
    "check": "bool",
}


class Sample(Enum):
    """What part of `input` has one unreduced loss."""

    ELEMENT = auto()
    ROW = auto()  # the last axis, which `target` has too
    CLASSES = auto()  # the class axis, which a `target` of ids lacks


class Entry:
    def __init__(self, loss: Any, sample: Sample, dtype_from: tuple[str, ...]) -> None:
        self.loss, self.sample = loss, sample
        self.name: str = loss.__name__
        self.dtype_from = dtype_from  # the arguments that PyTorch promotes to its result's dtype

        *own, _ = inspect.signature(type(loss)._define).parameters.values()
        self.types = {p.name: _SCHEMA_TYPES[p.annotation] for p in own} | _COMMON_TYPES
        self.defaults = {p.name: p.default for p in inspect.signature(loss).parameters.values()}
        self.differentiable = ("input",)

        self.counterpart: Any = getattr(torch.nn.functional, self.name, None)
        shared = inspect.signature(self.counterpart).parameters if self.counterpart else ()
        self.extras = tuple(name for name in self.types if name not in shared)


_INPUT, _TARGET, _BOTH = ("input",), ("target",), ("input", "target")
_ALL = ("input", "target", "weight")

CATALOGUE = {
    entry.name: entry
    for entry in [
        Entry(cylos.mse_loss, Sample.ELEMENT, _ALL),
        Entry(cylos.huber_loss, Sample.ELEMENT, ("input", "weight")),
        Entry(cylos.smooth_l1_loss, Sample.ELEMENT, _BOTH),
        Entry(cylos.binary_cross_entropy, Sample.ELEMENT, _INPUT),
        Entry(cylos.binary_cross_entropy_with_logits, Sample.ELEMENT, _TARGET),
        Entry(cylos.sigmoid_cross_entropy_with_logits, Sample.ROW, _ALL),
        Entry(cylos.multilabel_margin_loss, Sample.ROW, _INPUT),
        Entry(cylos.cross_entropy, Sample.CLASSES, _ALL),
    ]
}
