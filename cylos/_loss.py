"""The loss object: its methods, built from one definition."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Literal, ParamSpec, TypedDict, TypeVar, get_origin

from cylos._arrays import Array
from cylos._batching import Batching
from cylos._evaluate import COMMON_ARRAYS, Request, evaluate, find_denominator
from cylos._plan import WANTS_GRAD, WANTS_HESSIAN, WANTS_VALUE

P = ParamSpec("P")
AnyLoss = TypeVar("AnyLoss", bound="Loss[Any]")


class Weighing(TypedDict, total=False):
    sample_weight: Array | None
    denominator: Array | None
    grad_output: Array | None
    check: bool


class Common(Weighing, total=False):
    """The keywords of every loss."""

    reduction: Literal["mean", "sum", "none"]
    out: Array | None


_DEFAULTS = {"reduction": "mean", **dict.fromkeys([*COMMON_ARRAYS, "out"]), "check": True}

# The common keywords that each method lacks.
_OMITTED = {
    "__call__": ["grad_output"],
    "grad": [],
    "value_and_grad": [],
    "grad_and_hessian_diag": [],
    "denominator": ["denominator", "grad_output", "out"],
}

_COMMON_DOCS = {
    "reduction": '"mean", "sum" or "none".',
    "sample_weight": """Multiplies the unreduced loss, and each sample's share of the mean's
    denominator. Its shape is a leading part of that loss's. A zero masks the sample.""",
    "denominator": 'With "mean", divide the sum by this number instead.',
    "grad_output": 'Scales the derivatives. With "none", it may be an array.',
    "out": 'Receives the gradient or, from a plain call with "none", the losses. May be `input`.',
    "check": "If false, a bad label or probability gives NaN for its sample instead of an error.",
}


class Loss(Generic[P]):
    """A loss function, with its gradient. Each loss is the instance of a class of its own."""

    _define: ClassVar[Callable[..., Any]]
    _keywords: ClassVar[dict[str, frozenset[str]]]  # by method
    _array_names: ClassVar[tuple[str, ...]]
    _own_defaults: ClassVar[dict[str, Any]]  # for common keywords
    _lacks: ClassVar[tuple[str, ...]] = ()  # of the common keywords
    _evaluate: Callable[[Any, Batching, int], Any] = staticmethod(evaluate)
    _find_denominator: Callable[[Any, Batching], Array] = staticmethod(find_denominator)

    def __init__(self, batching: Batching) -> None:
        self._batching = batching
        self.__name__ = type(self).__name__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Array:
        """Return the loss."""
        return self._evaluate(self._request("__call__", args, kwargs), self._batching, WANTS_VALUE)

    def grad(self, *args: P.args, **kwargs: P.kwargs) -> Array:
        """Return the gradient with respect to `input`."""
        return self._evaluate(self._request("grad", args, kwargs), self._batching, WANTS_GRAD)

    def value_and_grad(self, *args: P.args, **kwargs: P.kwargs) -> tuple[Array, Array]:
        """Return the loss and its gradient with respect to `input`, from one fused kernel."""
        request = self._request("value_and_grad", args, kwargs)
        value, grad = self._evaluate(request, self._batching, WANTS_VALUE | WANTS_GRAD)
        return value, grad

    def denominator(self, *args: P.args, **kwargs: P.kwargs) -> Array:
        """Return what a mean would divide by, whatever `reduction` is, without reading `input`."""
        return self._find_denominator(self._request("denominator", args, kwargs), self._batching)

    def _request(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs and not self._keywords[method].issuperset(kwargs):
            name = self.__name__ if method == "__call__" else f"{self.__name__}.{method}"
            unknown = min(kwargs.keys() - self._keywords[method])
            raise TypeError(f"{name}() got an unexpected keyword argument {unknown!r}")
        if self._own_defaults:
            kwargs = self._own_defaults | kwargs
        return type(self)._define(*args, **kwargs)

    def __repr__(self) -> str:
        text = f"cylos.{self.__name__}"
        for level in reversed(self._batching.levels):
            text = f"cylos.vmap({text}, in_axes={dict(level)})"
        return text

    def __reduce__(self) -> str | tuple[Any, ...]:
        if not self._batching.levels:
            return self.__name__
        import cylos

        outermost, *inner = self._batching.levels
        loss = type(self)(Batching(tuple(inner))) if inner else getattr(cylos, self.__name__)
        return cylos.vmap, (loss, dict(outermost))


class SecondOrderLoss(Loss[P]):
    def grad_and_hessian_diag(self, *args: P.args, **kwargs: P.kwargs) -> tuple[Array, Array]:
        """Return the gradient and the Hessian's diagonal, from one fused kernel.

        Both are scaled as `grad`'s result is. `out` is a pair, and either of it may be None.
        """
        request = self._request("grad_and_hessian_diag", args, kwargs)
        grad, hessian = self._evaluate(request, self._batching, WANTS_GRAD | WANTS_HESSIAN)
        return grad, hessian


def define_loss(define: Callable[P, Request]) -> SecondOrderLoss[P]:
    """Make a loss from a function that checks its own options and returns a Request."""
    return new_loss(SecondOrderLoss[P], define)


def define_unreduced_loss(define: Callable[P, Request]) -> SecondOrderLoss[P]:
    return new_loss(SecondOrderLoss[P], define, reduction="none")


def define_first_order_loss(define: Callable[P, Request]) -> Loss[P]:
    return new_loss(Loss[P], define)


def new_loss(generic: type[AnyLoss], define: Callable[..., Any], **defaults: Any) -> AnyLoss:
    """Give the loss a class of its own, where `help` and `inspect` look for signatures."""
    base = get_origin(generic) or generic
    parameters = inspect.signature(define).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    own = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
    common = {name: default for name, default in _DEFAULTS.items() if name not in base._lacks}
    keywords = {p.name: p.default for p in own} | common | defaults
    own_arrays = [p.name for p in own if p.annotation == Array | None]
    accepted = {
        method: {name: default for name, default in keywords.items() if name not in omitted}
        for method, omitted in _OMITTED.items()
        if hasattr(base, method)
    }
    docs = [inspect.getdoc(define), "\nIt also takes the common keywords.\n"]
    docs += [f"{name}\n    {_COMMON_DOCS[name]}" for name in common]
    namespace = {
        "__doc__": "\n".join(map(str, docs)),
        "__module__": "cylos",
        "_define": define,
        "_keywords": {m: frozenset([*positional, *names]) for m, names in accepted.items()},
        "_array_names": (*positional, *own_arrays, *COMMON_ARRAYS),
        "_own_defaults": defaults,
        **{
            m: _with_signature(getattr(base, m), positional, names) for m, names in accepted.items()
        },
    }
    loss: AnyLoss = type(define.__name__, (base,), namespace)(Batching())
    return loss


def _with_signature(original: Any, positional: list[str], defaults: dict[str, Any]) -> Any:
    """Copy a method, and give the copy a signature with these arguments and keywords."""
    method = type(original)(original.__code__, original.__globals__, original.__name__)
    make = inspect.Parameter
    method.__signature__ = inspect.Signature(
        [make(key, make.POSITIONAL_OR_KEYWORD) for key in ("self", *positional)]
        + [make(key, make.KEYWORD_ONLY, default=default) for key, default in defaults.items()]
    )
    return method
