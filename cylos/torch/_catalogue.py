"""What PyTorch has to know of each loss without running it."""

import inspect
from enum import Enum, auto
from typing import Any

import torch

import cylos
from cylos._arrays.conversion import Array
from cylos.torch import _backports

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
_DIFFERENTIABLE = ("input", "linear_weight", "linear_bias")


class Sample(Enum):
    """What part of `input` has one unreduced loss."""

    ELEMENT = auto()
    ROW = auto()  # the last axis, which `target` has too
    CLASSES = auto()  # the class axis, which a `target` of ids lacks
    FEATURES = auto()  # the last axis, which a linear layer turns into classes


class Entry:
    """A loss, its operators' arguments in order, and which of them PyTorch's namesake lacks."""

    def __init__(self, loss: Any, sample: Sample, dtype_from: str) -> None:
        self.loss, self.sample = loss, sample
        self.name: str = loss.__name__
        self.dtype_from = dtype_from.split()  # what PyTorch promotes to get its result's dtype

        *own, _ = inspect.signature(loss._interface.definition).parameters.values()
        self.types = {p.name: _SCHEMA_TYPES[p.annotation] for p in own} | _COMMON_TYPES
        self.defaults = {p.name: p.default for p in inspect.signature(loss).parameters.values()}
        self.tensors = [name for name, type_ in self.types.items() if type_.startswith("Tensor")]
        self.differentiable = [name for name in self.types if name in _DIFFERENTIABLE]

        library = _backports if self.name in _backports.__all__ else torch.nn.functional
        self.counterpart: Any = getattr(library, self.name, None)
        shared = inspect.signature(self.counterpart).parameters if self.counterpart else ()
        self.extras = tuple(name for name in self.types if name not in shared)


_ENTRIES = [
    Entry(cylos.mse_loss, Sample.ELEMENT, "input target weight"),
    Entry(cylos.l1_loss, Sample.ELEMENT, "input target weight"),
    Entry(cylos.huber_loss, Sample.ELEMENT, "input weight"),
    Entry(cylos.smooth_l1_loss, Sample.ELEMENT, "input target"),
    Entry(cylos.log_cosh_loss, Sample.ELEMENT, "input target"),
    Entry(cylos.pinball_loss, Sample.ELEMENT, "input target"),
    Entry(cylos.poisson_nll_loss, Sample.ELEMENT, "input target"),
    Entry(cylos.tweedie_loss, Sample.ELEMENT, "input target"),
    Entry(cylos.kl_div, Sample.ELEMENT, "input target"),
    Entry(cylos.binary_cross_entropy, Sample.ELEMENT, "input"),
    Entry(cylos.binary_cross_entropy_with_logits, Sample.ELEMENT, "target"),
    Entry(cylos.sigmoid_focal_loss, Sample.ELEMENT, "input target"),
    Entry(cylos.soft_margin_loss, Sample.ELEMENT, "input"),
    Entry(cylos.hinge_embedding_loss, Sample.ELEMENT, "input"),
    Entry(cylos.sigmoid_cross_entropy_with_logits, Sample.ROW, "input target weight"),
    Entry(cylos.multilabel_soft_margin_loss, Sample.ROW, "input target weight"),
    Entry(cylos.multilabel_margin_loss, Sample.ROW, "input"),
    Entry(cylos.multi_margin_loss, Sample.CLASSES, "input"),
    Entry(cylos.nll_loss, Sample.CLASSES, "input"),
    Entry(cylos.cross_entropy, Sample.CLASSES, "input target weight"),
    Entry(cylos.linear_cross_entropy, Sample.FEATURES, "input target weight"),
]
CATALOGUE = {entry.name: entry for entry in _ENTRIES}
