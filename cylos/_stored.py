"""What only the files that other releases stored have a use for.

Format 1 is what release 0.1 wrote, and format 2 what 0.2 did. `tests/data` has a file for each
piece here that serves one of them.
"""

import sys
from typing import Any, ClassVar, Self

# Both formats pickle some functions, and the class of the token statistics, under
# these modules' names.
_STORED_MODULES = ("_arithmetic", "_softmax", "_softmax_output", "_tokens.calls")


def alias_stored_modules() -> None:
    """Let pickle find them in the package itself, which exports all of them."""
    for name in _STORED_MODULES:
        sys.modules[f"cylos.{name}"] = sys.modules["cylos"]


def require_known_format(kind: str, found: int, latest: int) -> None:
    """Refuse a later release's pickle, whose state may mean something else."""
    if found > latest:
        raise ValueError(
            f"the pickled {kind} has format {found}, expected at most {latest}: upgrade cylos"
        )


class StoredCustomLoss:
    @property
    def _namesake(self) -> Self:
        """Format 2 pickles a module's custom loss as `custom_loss(module.loss._namesake)`."""
        return self


class StoredModule:
    reduce_axes: int | tuple[int, ...] | None = None  # which a module of format 1 lacks
    _added: ClassVar[dict[str, Any]]  # the keywords that cylos adds, with their defaults

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Supply any later options. On the class, they would keep a tensor from taking the name."""
        super().__setstate__(state)  # type: ignore[misc]
        for name, default in self._added.items():
            if not hasattr(self, name):
                setattr(self, name, default)
