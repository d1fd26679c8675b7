# mypy: allow-untyped-calls, no-warn-return-any
"""A loss as a function of JAX arrays: its arguments, sorted into what is traced and what is not."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp

from cylos._core.arrays.conversion import stand_in
from cylos._core.arrays.views import views_of
from cylos._core.calls.evaluation import pick
from cylos._core.declarations.operator import Declaration
from cylos._core.declarations.options import optional_axes
from cylos._core.declarations.shapes import own_length, result_lengths
from cylos._core.operator import Differentiable, unbatched
from cylos._core.planning.aligned_call import aligned_parts
from cylos._ops.custom.loss import CustomLoss
from cylos.jax._autodiff import evaluate
from cylos.jax._callbacks import Arrays, Result, Static, as_bits

# For each loss that is alive, the one that JAX may keep in its place, and its compiled calls.
_compiled: WeakKeyDictionary[Differentiable[...], tuple[Differentiable[...], Callable[..., Any]]]
_compiled = WeakKeyDictionary()


def wrap(loss: Differentiable[...]) -> Callable[..., Any]:
    """Return a loss, such as one of `cylos.custom_loss`, as a differentiable function for JAX.

    It has the loss's own arguments and keywords, but for `out`.
    """
    return _Function(unbatched(loss, "jax.vmap"))


wrap.__module__ = "cylos.jax"  # the name that pickles store


class _Function:
    def __init__(self, loss: Differentiable[...]) -> None:
        self._loss, self.__name__ = loss, loss.__name__
        self.__doc__ = loss._interface.summary
        parameters = loss.__signature__.parameters.values()
        self.__signature__ = inspect.Signature([p for p in parameters if p.name != "out"])
        own = inspect.signature(loss.__wrapped__).parameters.values()
        self._numbers = {p.name for p in own if p.annotation in (float, float | None)}
        if loss not in _compiled:
            # JAX keeps what it has compiled for as long as the function lives, so each loss has a
            # function of its own.
            jitted = jax.jit(partial(evaluate), static_argnums=0, inline=True)
            # JAX's caches also keep a callback, and all that it refers to, after its last use.
            _compiled[loss] = loss._stand_in() if isinstance(loss, CustomLoss) else loss, jitted
        self._stand_in, self._evaluate = _compiled[loss]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            given = self.__signature__.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self.__name__}() {error}") from None
        loss, arrays, numbers, options = self._stand_in, {}, {}, {}
        for name, value in given.items():
            if name in loss._array_names:
                if value is not None or name in loss._interface.positional:
                    arrays[name] = _jax_array(name, value)
            elif not isinstance(value, jax.core.Tracer):
                options[name] = value
            elif name in self._numbers and value.shape == ():
                numbers[name] = value
            else:
                kind = "a scalar" if name in self._numbers else "a static argument"
                raise TypeError(f"{name} is traced with shape {value.shape}, expected {kind}")
        first = arrays[loss._declaration.first]
        if not jnp.issubdtype(first.dtype, jnp.inexact):
            first = arrays[loss._declaration.first] = first.astype(float)

        # All that is wrong with the shapes or the options is raised here, and not from XLA.
        loss._check_keywords("__call__", options)
        if "reduce_axes" in options:  # A list could not be hashed.
            options["reduce_axes"] = optional_axes("reduce_axes", options["reduce_axes"])
        blanks = {name: stand_in(array.shape, array.dtype) for name, array in arrays.items()}
        defaults = {name: self.__signature__.parameters[name].default for name in numbers}
        defaults = {n: value if isinstance(value, float) else 1.0 for n, value in defaults.items()}
        call, returned = loss._parse("__call__", (), blanks | defaults | options)
        aligned_parts(views_of(call.arrays), call.query)

        # A real number goes in as an operand, so that another value compiles nothing.
        floats = {n: as_bits(options.pop(n)) for n in self._numbers if options.get(n) is not None}
        every = {name: p.default for name, p in self.__signature__.parameters.items()} | options
        static = Static(loss, (*options.items(),), _results(loss._declaration, arrays, every))
        return pick(self._evaluate(static, arrays | numbers | floats), returned)

    def __repr__(self) -> str:
        return f"cylos.jax.wrap({self._loss!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, (self._loss,)


def _results(
    declaration: Declaration, arrays: Arrays, options: dict[str, Any]
) -> tuple[Result, ...]:
    results = []
    first, shapes = arrays[declaration.first], {name: a.shape for name, a in arrays.items()}
    floats = jnp.float64 if first.dtype == jnp.float64 else jnp.float32
    for name, lengths in result_lengths(declaration, first.shape, options).items():
        dtype = jax.dtypes.canonicalize_dtype(declaration.results[name].dtype or floats)
        shape = (*lengths.values(), *own_length(declaration, name, shapes))
        results.append(Result(name, jax.ShapeDtypeStruct(shape, dtype), (*lengths,)))
    return tuple(results)


def _jax_array(name: str, value: Any) -> jax.Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is a {type(value).__name__}, expected a JAX array") from error
