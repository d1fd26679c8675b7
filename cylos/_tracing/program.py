"""Symbols that record the arithmetic done on them, and the straight-line program that results."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn, TypeAlias

Real: TypeAlias = "Traced | float"


CONDITIONS = ("<", "<=", ">", ">=", "==", "!=", "&", "|")  # whose result is true or false


def _binary(operation: str) -> Callable[["Traced", Real], "Traced"]:
    return lambda self, other: Traced(operation, self, other)


def _reflected(operation: str) -> Callable[["Traced", Real], "Traced"]:
    return lambda self, other: Traced(operation, other, self)


class Traced:
    """One element's worth of an operation. The operations "argument" and "option" take a number."""

    def __init__(self, operation: str, *operands: Real) -> None:
        self.operation, self.operands = operation, operands

    __add__, __radd__ = _binary("+"), _reflected("+")
    __sub__, __rsub__ = _binary("-"), _reflected("-")
    __mul__ = _binary("*")
    __truediv__, __rtruediv__ = _binary("/"), _reflected("/")
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")
    __eq__, __ne__ = _binary("=="), _binary("!=")  # type: ignore[assignment]
    __and__, __or__ = _binary("&"), _binary("|")

    def __rmul__(self, factor: float) -> "Traced":
        return self if factor == 1 else Traced("*", factor, self)

    def __neg__(self) -> "Traced":
        return Traced("negative", self)

    def __abs__(self) -> "Traced":
        return Traced("magnitude", self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a formula cannot branch on an element: compute both sides, and use where")


class Step(NamedTuple):
    operation: str
    operands: tuple[int, ...] = ()  # the numbers of earlier steps
    literal: str = ""  # a constant, or the number of an argument or an option


class Program(NamedTuple):
    steps: list[Step]
    outputs: list[int]


def program_for(outputs: Iterable[Real]) -> Program:
    """Put the operations in order, with each distinct one once."""
    numbers: dict[Step, int] = {}
    visited: dict[int, int] = {}

    def number_of(value: Real) -> int:
        if not isinstance(value, Traced):
            return numbers.setdefault(Step("constant", literal=repr(float(value))), len(numbers))
        if id(value) not in visited:
            if value.operation in ("argument", "option"):
                step = Step(value.operation, literal=str(value.operands[0]))
            else:
                step = Step(value.operation, tuple(map(number_of, value.operands)))
            visited[id(value)] = numbers.setdefault(step, len(numbers))
        return visited[id(value)]

    results = [number_of(value) for value in list(outputs)]
    return Program(list(numbers), results)
