"""Elementwise kernels, each written once as a Python function of one element.

The function's positional parameters are arrays, and its keyword-only ones are options. It runs on
symbols when kernels are made, and never during a call. Let NaN reach the loss and the gradients,
since that is how a value out of range sets its sample to NaN.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Generic, NamedTuple, ParamSpec

from cylos._core.declarations.kernel import KERNELS, Kernel, grad_of
from cylos._core.tracing.program import Program, Real, Traced, program_for

P = ParamSpec("P")

# The CPU's compiled loops take few arrays. It interprets a formula that has more.
MAX_ARGUMENTS, COMPILED_ARGUMENTS = 6, 3
# One driver serves every formula, so it knows their arrays by number.
ARGUMENT_ROLES = tuple(f"argument_{i}" for i in range(MAX_ARGUMENTS))
GRAD_ROLES = tuple(f"grad_{i}" for i in range(MAX_ARGUMENTS))


def numbered_roles(arrays: Collection[str]) -> dict[str, str]:
    grads = zip(map(grad_of, arrays), GRAD_ROLES, strict=False)
    return dict(zip(arrays, ARGUMENT_ROLES, strict=False)) | dict(grads)


class Terms(NamedTuple):
    """One element's results. Derivatives are written by hand, since the tails depend on how."""

    loss: Real
    grads: Mapping[str, Real]  # by argument
    hessian: Real = 0  # by the first argument, twice


class Formula(Kernel, Generic[P]):
    """Decorates the function, which other formulas can still call."""

    is_rough_on_halves = False

    def __init__(self, function: Callable[P, Terms]) -> None:
        self.__wrapped__ = function
        signature = inspect.getfullargspec(function)
        if len(signature.args) > MAX_ARGUMENTS:
            raise ValueError(f"a formula takes {signature.args}, expected {MAX_ARGUMENTS} at most")
        self._declare(function.__name__, signature.args, signature.kwonlyargs)

    def _declare(self, name: str, arguments: Iterable[str], options: Iterable[str]) -> None:
        self.arguments = tuple(arguments)
        self.width = width = max(len(self.arguments), COMPILED_ARGUMENTS)  # its roles for them
        self.is_compiled = self.is_built_in and width == COMPILED_ARGUMENTS
        super().__init__(
            name,
            cpu="",  # Each backend's elementwise driver runs every formula.
            gpu=None,
            reads=(*ARGUMENT_ROLES[:width], "vector", *["weight"] * self.is_compiled),
            writes=(*GRAD_ROLES[:width], "hessian"),
            options=options,
            aliases=numbered_roles(self.arguments),
        )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Terms:
        return self.__wrapped__(*args, **kwargs)

    def trace(self) -> Program:
        """Return a program whose outputs are the loss, the Hessian and `width` gradients."""
        function: Callable[..., Terms] = self.__wrapped__
        terms = function(
            *(Traced("argument", i) for i in range(len(self.arguments))),
            **{name: Traced("option", i) for i, name in enumerate(self.options)},
        )
        return self._program_of(terms)

    def _program_of(self, terms: Terms) -> Program:
        in_order: list[Real] = [0] * self.width
        for name, grad in terms.grads.items():
            in_order[self.arguments.index(name)] = grad
        return program_for([terms.loss, terms.hessian, *in_order])


def rough_on_halves(formula: Formula[P]) -> Formula[P]:
    """Let a GPU approximate the formula for half inputs, whose bytes leave it too little time.

    Its divisors and the arguments of its log1p must not be negative. See math/rough.cuh.
    """
    formula.is_rough_on_halves = True
    return formula


INLINED: dict[str, Program] = {}


def inlined(function: Callable[P, tuple[Real, ...]]) -> Callable[P, tuple[Real, ...]]:
    """Have hand-written kernels know a function by its name, with an array in and an array out."""
    traced: Callable[..., tuple[Real, ...]] = function
    count = len(inspect.signature(function).parameters)
    INLINED[function.__name__] = program_for(traced(*(Traced("argument", i) for i in range(count))))
    return function


def formulas() -> list[Formula[...]]:
    """Return those that are compiled for the CPU."""
    return [each for each in KERNELS.values() if isinstance(each, Formula) and each.is_compiled]


def hand_written_kernels() -> list[Kernel]:
    return [kernel for kernel in KERNELS.values() if not isinstance(kernel, Formula)]
