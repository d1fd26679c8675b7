"""What the tests and the benchmarks know of a loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

import cylos

from .samplers import Sampler, Shape, label_lists
from .terms import Terms

Formula = Callable[..., Terms]


class Kink(NamedTuple):
    """Arguments that are exactly at a kink, and the sum's gradient for the first of them."""

    arguments: Sequence[Any]
    grad: Sequence[float]
    options: Mapping[str, Any] = {}


@dataclass(frozen=True)
class Entry:
    reference: Formula  # takes the positional arrays in extended precision, and the options
    samplers: Mapping[str, Sequence[Sampler]]  # each positional array's kinds, the typical first
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # values worth trying
    kinks: Sequence[Kink] = ()
    arrays: Sequence[str] = ()  # its own array options
    broadcasts: Sequence[str] = ()  # positional arrays that broadcast to the first
    by_row: Sequence[str] = ()  # and those that may lack its last axis
    over_classes: bool = False  # it takes class ids, and one weight for each class
    has_axis: bool = False
    over_rows: bool = False  # a sample is a row, and the last axis is not empty
    max_ndim: int = 4

    @property
    def name(self) -> str:
        return self.reference.__name__

    @property
    def loss(self) -> Any:
        return getattr(cylos, self.name)

    @property
    def has_hessian(self) -> bool:
        return hasattr(self.loss, "grad_and_hessian_diag")

    @property
    def is_elementwise(self) -> bool:
        return not (self.over_classes or self.over_rows)

    @property
    def positional(self) -> tuple[str, ...]:
        return tuple(self.samplers)

    @property
    def first(self) -> str:
        return self.positional[0]

    @property
    def targets(self) -> Sequence[Sampler]:
        """The kinds of target that have the first array's shape."""
        return self.samplers["target"]

    @property
    def predictions(self) -> tuple[str, ...]:
        """The arrays whose gradients are returned by default."""
        return tuple(name for name in self.positional if name != "target")

    @property
    def differentiable(self) -> tuple[str, ...]:
        """What `wrt` may name, unless the target that is passed holds class ids."""
        has_real_targets = self.targets and label_lists not in self.targets
        return self.positional if has_real_targets else self.predictions

    def like_grad(self, first: Any, other: Any = None) -> Any:
        """Return `first` in the structure of the default gradient, and so of `out`."""
        others = len(self.predictions) - 1
        return (first, *[other] * others) if others else first

    def named(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.positional, arrays, strict=True))

    def sample(
        self, rng: np.random.Generator, shape: Shape, axis: int = -1
    ) -> tuple[np.ndarray, ...]:
        """Return typical positional arrays."""

        def one(name: str) -> np.ndarray:
            if name == "target" and self.over_classes:
                return rng.integers(0, shape[axis], np.delete(shape, axis))
            return self.samplers[name][0](rng, shape)

        return tuple(np.asarray(one(name)) for name in self.positional)


ENTRIES: dict[str, Entry] = {}


def case(**keywords: Any) -> Callable[[Formula], Formula]:
    """Enter the decorated formula as the reference for the loss of its name.

    A keyword is a field of `Entry`, or else the loss's next positional array, with a sampler or a
    list of them.
    """
    given = {f.name: keywords.pop(f.name) for f in fields(Entry) if f.name in keywords}
    samplers = {name: [kinds] if callable(kinds) else kinds for name, kinds in keywords.items()}

    def enter(reference: Formula) -> Formula:
        ENTRIES[reference.__name__] = Entry(reference, samplers, **given)
        return reference

    return enter
