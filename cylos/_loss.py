"""The loss object: four methods, built from one definition."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Generic, Literal, ParamSpec, TypedDict

from cylos._arrays import Array
from cylos._batching import Batching
from cylos._evaluate import Request, evaluate, find_denominator
from cylos._plan import WANTS_GRAD, WANTS_VALUE

P = ParamSpec("P")


class Common(TypedDict, total=False):
    """The keywords of every loss."""

    reduction: Literal["mean", "sum", "none"]
    sample_weight: Array | None
    denominator: Array | None
    grad_output: Array | None
    out: Array | None
    check: bool


_DEFAULTS = dict.fromkeys(Common.__annotations__) | {"reduction": "mean", "check": True}

# The common keywords that each method lacks.
_OMITTED = {
    "__call__": ["grad_output"],
    "grad": [],
    "value_and_grad": [],
    "denominator": ["denominator", "grad_output", "out"],
}

_COMMON_DOC = """
Every loss also takes these keywords.

reduction
    "mean", "sum" or "none".
sample_weight
    Multiplies the unreduced loss, and each sample's share of the mean's denominator.
    Its shape is a leading part of that loss's. A zero masks the sample.
denominator
    With "mean", divide the sum by this number instead.
grad_output
    Scales the gradient. With "none", it may be an array.
out
    Receives the gradient or, from a plain call with "none", the losses. May be `input`.
check
    If false, a bad label or probability gives NaN for its sample instead of an error.
"""


class Loss(Generic[P]):
    """A loss function, with its gradient. Each loss is the instance of a class of its own."""

    _define: ClassVar[Callable[..., Request]]
    _keywords: ClassVar[dict[str, frozenset[str]]]  # by method

    def __init__(self, batching: Batching) -> None:
        self._batching = batching
        self.__name__ = type(self).__name__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Array:
        """Return the loss."""
        return evaluate(self._request("__call__", args, kwargs), self._batching, WANTS_VALUE)

    def grad(self, *args: P.args, **kwargs: P.kwargs) -> Array:
        """Return the gradient with respect to `input`."""
        return evaluate(self._request("grad", args, kwargs), self._batching, WANTS_GRAD)

    def value_and_grad(self, *args: P.args, **kwargs: P.kwargs) -> tuple[Array, Array]:
        """Return the loss and its gradient with respect to `input`, from one fused kernel."""
        request = self._request("value_and_grad", args, kwargs)
        pair: tuple[Array, Array] = evaluate(request, self._batching, WANTS_VALUE | WANTS_GRAD)
        return pair

    def denominator(self, *args: P.args, **kwargs: P.kwargs) -> Array:
        """Return what a mean would divide by, whatever `reduction` is, without reading `input`."""
        return find_denominator(self._request("denominator", args, kwargs), self._batching)

    def _request(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        if kwargs and not self._keywords[method].issuperset(kwargs):
            name = self.__name__ if method == "__call__" else f"{self.__name__}.{method}"
            unknown = min(kwargs.keys() - self._keywords[method])
            raise TypeError(f"{name}() got an unexpected keyword argument {unknown!r}")
        return type(self)._define(*args, **kwargs)

    def __repr__(self) -> str:
        return f"cylos.{self.__name__}"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.__name__


def define_loss(define: Callable[P, Request]) -> Loss[P]:
    """Make a loss from a function that checks its own options and returns a Request.

    The loss gets a class of its own, since that is where `help` and `inspect.signature`
    look for the methods' signatures.
    """
    methods = {name: _with_signature(name, define, omitted) for name, omitted in _OMITTED.items()}
    namespace = {
        "__doc__": f"{inspect.getdoc(define)}\n{_COMMON_DOC}",
        "__module__": "cylos",
        "_define": define,
        "_keywords": {
            name: frozenset(inspect.signature(method).parameters) - {"self"}
            for name, method in methods.items()
        },
    }
    loss: Loss[P] = type(define.__name__, (Loss,), namespace | methods)(Batching())
    return loss


def _with_signature(
    name: str, define: Callable[..., Request], omitted: Collection[str]
) -> Callable[..., Any]:
    """Copy a method of Loss, and give the copy the signature that `define` implies."""
    original = getattr(Loss, name)
    method = type(original)(original.__code__, original.__globals__, name)
    own = inspect.signature(define).parameters
    defaults = _DEFAULTS | {key: parameter.default for key, parameter in own.items()}
    keywords = dict.fromkeys([*list(own)[2:-1], *_DEFAULTS])
    make = inspect.Parameter
    method.__signature__ = inspect.Signature(
        [make(key, make.POSITIONAL_OR_KEYWORD) for key in ("self", "input", "target")]
        + [make(k, make.KEYWORD_ONLY, default=defaults[k]) for k in keywords if k not in omitted]
    )
    method.__qualname__ = f"{define.__name__}.{name}"
    copy: Callable[..., Any] = method
    return copy
