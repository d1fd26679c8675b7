# mypy: allow-untyped-calls
"""Float options that reach an operator in tensors, so that a trace does not fix their values.

After its other parameters, an operator has an optional tensor for each float, which overrides it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from cylos.torch._catalogue import Arguments

FLOAT_TYPES = ("float", "float?")


class Boxed(NamedTuple):
    """An option in a 0-d float64 tensor on the host. Unlike an array, it has no batch axes."""

    tensor: Tensor


def tensor_of(number: Any) -> Tensor:
    """The compiler keeps an operand symbolic, but compiles torch.tensor(number) for each value."""
    return torch.ones((), dtype=torch.float64, device="cpu") * number  # type: ignore[no-any-return]


def with_symbols_boxed(arguments: Arguments) -> Arguments:
    """The compiler makes a symbol of a float that has changed, which a schema's float would fix."""
    if not torch.compiler.is_compiling():
        return arguments
    return {
        name: Boxed(tensor_of(value)) if _is_symbol(value) else value
        for name, value in arguments.items()
    }


def _is_symbol(value: object) -> bool:
    return isinstance(value, float | torch.SymFloat) and not has_static_value(value)


def unboxed(arguments: Arguments) -> Arguments:
    return {name: a.tensor.item() if type(a) is Boxed else a for name, a in arguments.items()}
