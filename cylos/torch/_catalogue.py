"""What PyTorch has to know of each operator without running it, all read from its declaration."""

import hashlib
import inspect
from typing import Any

import torch
from torch import Tensor

from cylos._core.declarations.arguments import Extent
from cylos._core.loss import SecondOrderLoss
from cylos._core.operator import Differentiable, differentiable_operators
from cylos._ops.custom.loss import CustomLoss
from cylos.torch import _backports

Arguments = dict[str, Any]  # by name, in their schema's order

_OPTION_TYPES = {
    bool: "bool",
    int: "int",
    int | None: "int?",
    float: "float",
    float | None: "float?",
    str: "str",
}
# Exported programs pass these by position, so new ones go last.
_COMMON_TYPES = {
    "reduction": "str",
    "sample_weight": "Tensor?",
    "denominator": "Tensor?",
    "check": "bool",
    "reduce_axes": "int[]?",
}
_BROADCASTING = (Extent.BROADCAST, Extent.PER_ROW_OR_BROADCAST)


class Entry:
    """An operator, its arguments in its schemas' order, and which of them PyTorch's own lacks."""

    def __init__(self, operator: Differentiable[...]) -> None:
        self.operator, self.name = operator, _registered_name(operator)
        # PyTorch 2.10's compiler cannot look into `operator`, which it takes for a descriptor.
        self.public_name = operator.__name__
        self.declaration = declaration = operator._declaration
        self.first, self.differentiable = declaration.first, declaration.differentiable
        self.has_hessian = isinstance(operator, SecondOrderLoss)
        self.extents = {name: array.extent for name, array in declaration.arrays.items()}
        self.positional, wrt = operator._interface.positional, declaration.wrt
        self.predictions = (wrt,) if isinstance(wrt, str) else wrt
        self.defaults = {p.name: p.default for p in operator.__signature__.parameters.values()}
        self.ops: dict[str, Any] = {}  # each method's `TorchOp`, once they are registered

        own = inspect.signature(operator.__wrapped__).parameters
        types = {name: "Tensor" if name in self.positional else "Tensor?" for name in self.extents}
        types |= {name: _OPTION_TYPES[own[name].annotation] for name in declaration.options}
        self.types = {name: types[name] for name in own if name in types}
        self.types |= {
            name: type_ for name, type_ in _COMMON_TYPES.items() if name in self.defaults
        }
        self.tensors = [name for name, type_ in self.types.items() if type_.startswith("Tensor")]
        # These may be given as numbers.
        self.scalars = [name for name in self.positional if self.extents[name] in _BROADCASTING]
        self.scalars += ["denominator"] * declaration.is_loss

        library = _backports if self.name in _backports.__all__ else torch.nn.functional
        self.counterpart: Any = getattr(library, self.name, None)
        shared = inspect.signature(self.counterpart).parameters if self.counterpart else ()
        self.extras = tuple(name for name in self.types if name not in shared)

    def has_gradient(self, name: str, arguments: Arguments) -> bool:
        """A target that may hold class ids has one only as probabilities."""
        return name in self.differentiable and (
            self.extents[name] is not Extent.IDS_OR_PROBABILITIES
            or arguments[name].ndim == arguments[self.first].ndim
        )


def _registered_name(loss: Differentiable[...]) -> str:
    """A user's loss is known by its formula, so that an exported program finds it again."""
    if not isinstance(loss, CustomLoss):
        return loss.__name__
    formula = loss._formula.__reduce__()[1]
    return f"custom_{hashlib.sha256(repr(formula).encode()).hexdigest()[:16]}"


def tensors_among(arguments: Arguments) -> dict[str, Tensor]:
    return {name: value for name, value in arguments.items() if isinstance(value, Tensor)}


CATALOGUE = {name: Entry(operator) for name, operator in differentiable_operators().items()}
