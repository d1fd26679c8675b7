"""The loss object: four methods, built from one definition."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Literal, ParamSpec, TypedDict, TypeVar, get_origin

from cylos._arrays import Array
from cylos._batching import Batching
from cylos._evaluate import COMMON_ARRAYS, Request, evaluate, find_denominator
from cylos._plan import WANTS_GRAD, WANTS_VALUE

P = ParamSpec("P")
AnyLoss = TypeVar("AnyLoss", bound="Loss[Any]")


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
    _array_names: ClassVar[tuple[str, ...]]
    _own_defaults: ClassVar[dict[str, Any]]  # for common keywords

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


def define_loss(define: Callable[P, Request]) -> Loss[P]:
    """Make a loss from a function that checks its own options and returns a Request."""
    return new_loss(Loss[P], define)


def define_unreduced_loss(define: Callable[P, Request]) -> Loss[P]:
    return new_loss(Loss[P], define, reduction="none")


def new_loss(base: type[AnyLoss], define: Callable[..., Request], **defaults: Any) -> AnyLoss:
    """Give the loss a class of its own, where `help` and `inspect` look for signatures."""
    own = dict(list(inspect.signature(define).parameters.items())[2:-1])
    keywords = {name: parameter.default for name, parameter in own.items()} | _DEFAULTS | defaults
    own_arrays = [name for name, parameter in own.items() if parameter.annotation == Array | None]
    accepted = {
        method: {name: default for name, default in keywords.items() if name not in omitted}
        for method, omitted in _OMITTED.items()
    }
    namespace = {
        "__doc__": f"{inspect.getdoc(define)}\n{_COMMON_DOC}",
        "__module__": "cylos",
        "_define": define,
        "_keywords": {m: frozenset(["input", "target", *names]) for m, names in accepted.items()},
        "_array_names": ("input", "target", *own_arrays, *COMMON_ARRAYS),
        "_own_defaults": defaults,
        **{method: _with_keywords(method, names) for method, names in accepted.items()},
    }
    loss: AnyLoss = type(define.__name__, (get_origin(base) or base,), namespace)(Batching())
    return loss


def _with_keywords(name: str, defaults: dict[str, Any]) -> Any:
    """Copy a method of Loss, and give the copy a signature with these keywords."""
    original = getattr(Loss, name)
    method = type(original)(original.__code__, original.__globals__, name)
    make = inspect.Parameter
    method.__signature__ = inspect.Signature(
        [make(key, make.POSITIONAL_OR_KEYWORD) for key in ("self", "input", "target")]
        + [make(key, make.KEYWORD_ONLY, default=default) for key, default in defaults.items()]
    )
    return method
