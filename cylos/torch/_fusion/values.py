"""The real logits, by a replay of the model's own operations, so that they have the same bits.

A replay runs with gradients on and autocast off, whenever it is asked for. So an operation that ran
under `no_grad` is recorded after a `detach`, and one that autocast concerns with its types.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Operation(NamedTuple):
    """A function, and its arguments after the first. Nothing else may write to those."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def on(self, first: Any) -> Tensor:
        first, *args = [a.result() if isinstance(a, Recipe) else a for a in (first, *self.args)]
        return self.function(first, *args, **self.kwargs)


class Recipe:
    """An operation on a tensor or on another recipe. It runs once, and then lets go of both."""

    def __init__(self, operation: Operation, first: "Tensor | Recipe") -> None:
        self._operation: Operation | None = operation
        self._tensor: Any = first

    def result(self) -> Tensor:
        if self._operation is not None:
            self._tensor, self._operation = self._operation.on(self._tensor), None
        result: Tensor = self._tensor
        return result


class Memory:
    """What a tensor and its views share."""

    first_node: Any = None  # of the exposed tensor, which a write to it replaces

    def __init__(self, recipe: Recipe | None) -> None:
        self.recipe: Any = recipe
        self.statistics: Any = None  # the latest token statistics, after the form's input
        self.has_views = self.has_copies = False
        self.is_read_without_grad = False  # as it would be by a custom function
        self.is_bypassed = False  # Some gradient may reach the head without passing these values.


class Values(NamedTuple):
    """A tensor's values: in memory of their own, or as a `view` of their `parent`'s.

    Once they are *exposed*, other code holds the memory and may write to it. A view has to see
    such a write, and a copy that was made earlier, though it is yet to be computed, must not.

    Compiled code rebuilds tuples and lists before it rebuilds a stand-in, and other objects after.
    So the tensor, once there is one, is in a list.
    """

    memory: Memory
    tensor: list[Tensor]
    parent: Any = None
    view: Any = None

    @staticmethod
    def of(recipe: Recipe) -> "Values":
        return Values(Memory(recipe), [])

    @staticmethod
    def at(tensor: Tensor) -> "Values":
        return Values(Memory(None), [tensor])

    def base(self) -> "Values":
        return self if self.parent is None else self.parent.base()

    def is_exposed(self) -> bool:
        return len(self.base().tensor) > 0

    def viewed(self, view: Operation) -> "Values":
        self.memory.has_views = True
        return Values(self.memory, [], self, view)

    def copied(self, operation: Operation) -> "Values":
        if self.is_exposed():  # They may be written to at any time.
            return Values.at(operation.on(self.exposed()))
        return Values.of(Recipe(operation, self.recipe()))

    def recipe(self) -> Recipe:
        """Return that of the values as they are now, which must not be exposed."""
        if self.parent is not None:
            return Recipe(self.view, self.parent.recipe())
        self.memory.has_copies = True
        recipe: Recipe = self.memory.recipe
        return recipe

    def exposed(self) -> Tensor:
        if not self.tensor and self.parent is not None:
            self.tensor.append(self.view.on(self.parent.exposed()))
        elif not self.tensor:
            result = self.memory.recipe.result()
            if not torch.compiler.is_dynamo_compiling():  # whose code may yet look for it there
                self.memory.recipe = None
            self.tensor.append(result.clone() if self.memory.has_copies else result)
        return self.tensor[0]
