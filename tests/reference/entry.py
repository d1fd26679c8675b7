"""What the tests and the benchmarks know of a loss."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

import cylos
from tests.reference.samplers import Sampler, Shape, class_ids
from tests.reference.terms import Terms

Formula = Callable[..., Terms]


class Kink(NamedTuple):
    """Arguments that are exactly at a kink, and the sum's gradient for the first of them."""

    arguments: Sequence[Any]
    grad: Sequence[float]
    options: Mapping[str, Any] = {}


@dataclass(frozen=True)
class Entry:
    """The fields are a test's own. The loss's structure follows from its declaration."""

    reference: Formula  # takes the positional arrays in extended precision, and the options
    kinds: Mapping[str, Sequence[Sampler]]  # of each positional array, the typical first
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # values worth trying
    unrounded: Sequence[str] = ()  # options that are not first rounded to the computing type
    kinks: Sequence[Kink] = ()

    @property
    def name(self) -> str:
        return self.reference.__name__

    @property
    def loss(self) -> Any:
        return getattr(cylos, self.name)

    @property
    def positional(self) -> tuple[str, ...]:
        return tuple(self.kinds)

    @property
    def first(self) -> str:
        return self.positional[0]

    @property
    def samplers(self) -> Mapping[str, Sequence[Sampler]]:
        """The kinds that have the first array's shape."""
        return {n: [k for k in kinds if k is not class_ids] for n, kinds in self.kinds.items()}

    @property
    def targets(self) -> Sequence[Sampler]:
        return self.samplers.get("target", [])

    @property
    def may_be_rough(self) -> bool:
        """Whether its reference has looser bounds for half inputs on a GPU."""
        return "rough" in inspect.signature(self.reference).parameters

    @property
    def has_hessian(self) -> bool:
        return hasattr(self.loss, "grad_and_hessian_diag")

    @property
    def declaration(self) -> Any:
        """asv must do without this, since it also times releases that have none."""
        return self.loss._declaration

    @property
    def arrays(self) -> tuple[str, ...]:
        """Its own array options."""
        return tuple(name for name in self.declaration.arrays if name not in self.positional)

    @property
    def broadcasts(self) -> tuple[str, ...]:
        """The positional arrays that broadcast to the first."""
        return self._with_extent("BROADCAST", "PER_ROW_OR_BROADCAST")

    @property
    def by_row(self) -> tuple[str, ...]:
        """Those of them that may lack its last axis."""
        return self._with_extent("PER_ROW_OR_BROADCAST")

    def broadcasting(self, name: str, lengths: Shape, shape: Shape) -> Shape:
        """Return these trailing lengths of `shape`, in a form that is not taken for the rows'."""
        return (1, *lengths) if name in self.by_row and len(lengths) == len(shape) - 1 else lengths

    @property
    def over_classes(self) -> bool:
        """It takes class ids, and one weight for each class."""
        return bool(self._with_extent("IDS", "IDS_OR_PROBABILITIES"))

    @property
    def over_rows(self) -> bool:
        """It takes no class ids, but a sample is a row, and the last axis is not empty."""
        return not (self.is_elementwise or self.over_classes)

    @property
    def is_elementwise(self) -> bool:
        return self.declaration.core_axis.name == "NONE"

    @property
    def has_axis(self) -> bool:
        return self.declaration.core_axis.name == "CHOSEN"

    @property
    def max_ndim(self) -> int:
        return 2 if self.declaration.is_at_most_2d else 4

    @property
    def predictions(self) -> tuple[str, ...]:
        """The arrays whose gradients are returned by default."""
        wrt = self.declaration.wrt
        return (wrt,) if isinstance(wrt, str) else wrt

    @property
    def differentiable(self) -> tuple[str, ...]:
        """What `wrt` may name, unless the target that is passed holds class ids."""
        return self.declaration.differentiable

    def _with_extent(self, *extents: str) -> tuple[str, ...]:
        arrays = self.declaration.arrays
        return tuple(name for name in self.positional if arrays[name].extent.name in extents)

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
        return tuple(
            np.asarray(class_ids(rng, shape, axis) if kind is class_ids else kind(rng, shape))
            for kind, *_ in self.kinds.values()
        )


ENTRIES: dict[str, Entry] = {}


def case(**keywords: Any) -> Callable[[Formula], Formula]:
    """Enter the decorated formula as the reference for the loss of its name.

    A keyword is a field of `Entry`, or else the loss's next positional array, with a sampler or a
    list of them.
    """
    given = {f.name: keywords.pop(f.name) for f in fields(Entry) if f.name in keywords}
    kinds = {name: [kind] if callable(kind) else kind for name, kind in keywords.items()}

    def enter(reference: Formula) -> Formula:
        ENTRIES[reference.__name__] = Entry(reference, kinds, **given)
        return reference

    return enter
