"""From a user's function to a loss like any other."""

import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from inspect import Parameter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from cylos._core.declarations.arguments import PROBABILITY, Argument, Extent
from cylos._core.declarations.formula import MAX_ARGUMENTS
from cylos._core.declarations.kernel import MAX_OPTIONS, grad_of
from cylos._core.declarations.operator import Declaration, Selection
from cylos._core.declarations.options import real_number, shown
from cylos._core.interface import Common, Interface
from cylos._core.loss import SecondOrderLoss
from cylos._core.planning.batching import Batching
from cylos._core.tracing.program import Step
from cylos._ops.custom.elements import trace
from cylos._ops.custom.formula import CustomFormula, Names, formula_for
from cylos._stored import StoredCustomLoss, require_known_format

_RESERVED = {*Common.__optional_keys__, "vector", "inverse_link"}
_RESERVED |= {"common", "dtype", "evaluate", "batch_dims", "output_mask"}  # by cylos.torch
_RESULTS = {"value", "hessian"}

# Every release reads every earlier format. Raise this when the state changes its meaning.
_PICKLE_FORMAT = 1


class State(NamedTuple):
    """All that a loss keeps of its function, which might compute something else if run again."""

    name: str
    qualified_name: str
    module: str
    doc: str | None
    arrays: Names
    options: Names
    defaults: dict[str, float]
    steps: tuple[Step, ...]


class CustomLoss(SecondOrderLoss[...], StoredCustomLoss):
    _state: State
    _formula: CustomFormula

    def _by_name(self) -> tuple[Any, ...]:
        """Return the traced program, which is what both a pickle and a copy hold."""
        plain = self._state._asdict() | {"steps": [*map(tuple, self._state.steps)]}
        return _from_pickle, (_PICKLE_FORMAT, plain)

    def _shown(self) -> str:
        return f"cylos.custom_loss({self.__name__})"

    def _stand_in(self) -> "CustomLoss":
        """Return an equal loss for a framework's caches, which would keep this one alive."""
        return _new_loss(self._state)


# By the text of their states, in which NaN equals itself and the two zeros differ.
_living: WeakValueDictionary[str, CustomLoss] = WeakValueDictionary()


def custom_loss(function: Callable[..., Any]) -> SecondOrderLoss[...]:
    """Turn a NumPy formula of one element into a fused loss, with its derivatives.

    The function runs once, now, on symbols. The result has every method and common keyword of
    cylos's own losses, and needs no compiler.

    Parameters
    ----------
    function : callable
        Its 2 to 6 positional parameters are arrays: the first two of one shape, and any more
        broadcast to it. Up to 8 keyword-only ones are numbers, which may change from call to call.
        It may use up to 1000 operations: arithmetic, powers, comparisons, the ``&``, ``|`` and
        ``~`` of those and of bool arrays, NumPy's `where`, `clip`, `minimum`, `maximum`, `abs`,
        `sign`, `square`, `sqrt`, `exp`, `expm1`, `log`, `log1p`, `logaddexp` and `tanh`, and
        SciPy's `expit`, `log_expit`, `xlogy`, `gammaln`, `erf`, `erfc`, `ndtr` and `log_ndtr`.

    Examples
    --------
    >>> @cylos.custom_loss
    ... def asymmetric(input, target, *, under=3.0):
    ...     d = input - target
    ...     return np.where(d < 0, under * d**2, d**2)
    >>> asymmetric.value_and_grad([0.0, 2.0], [1.0, 1.0], under=5.0)
    (np.float64(3.0), array([-5.,  1.]))
    """
    if isinstance(function, CustomLoss):
        return function
    if not callable(function):
        raise TypeError(f"function is {shown(function)}, expected a function")
    # A loss that is made under no_grad may be trained with later, so it too refuses a parameter.
    with torch.enable_grad() if (torch := sys.modules.get("torch")) else nullcontext():
        arrays, options, defaults = _parameters_of(function)
        _check_names(arrays, options)
        steps = (*trace(function, len(arrays), options).steps,)
    name = getattr(function, "__name__", "loss")
    about = name, getattr(function, "__qualname__", name), function.__module__, function.__doc__
    return _loss_for(State(*about, arrays, options, defaults, steps))


def _from_pickle(format: int, plain: dict[str, Any]) -> CustomLoss:
    require_known_format("loss", format, _PICKLE_FORMAT)
    return _loss_for(State(**plain)._replace(steps=(*map(Step._make, plain["steps"]),)))


# These are the names that pickles store.
custom_loss.__module__ = _from_pickle.__module__ = "cylos"
vars(custom_loss)["_from_pickle"] = _from_pickle
_from_pickle.__qualname__ = "custom_loss._from_pickle"


def _loss_for(state: State) -> CustomLoss:
    key = repr(state)
    return _living.get(key) or _living.setdefault(key, _new_loss(state))


def _new_loss(state: State) -> CustomLoss:
    formula = formula_for(state.arrays, state.options, state.steps)
    extents = [Extent.SAME] * 2 + [Extent.BROADCAST] * (len(state.arrays) - 2)
    # Of other numbers than 0 and 1, NumPy's & | and ~ would work on the bits.
    bounds = [PROBABILITY if name in formula.masks else None for name in state.arrays]
    declaration = Declaration(
        dict(zip(state.arrays, map(Argument, extents, bounds), strict=True)),
        dict.fromkeys(state.options, real_number),
        wrt=state.arrays[0],
    )
    loss = CustomLoss(Interface(_definition(state, formula), declaration, CustomLoss), Batching())
    loss._state, loss._formula = state, formula
    loss.__module__, loss.__qualname__ = state.module, state.qualified_name
    return loss


def _parameters_of(function: Callable[..., Any]) -> tuple[Names, Names, dict[str, float]]:
    """Return the arrays, the options, and the defaults of those that have one."""
    arrays, options, defaults = [], [], {}
    for p in inspect.signature(function).parameters.values():
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            raise TypeError(f"the function takes {p}, expected a name for each parameter")
        if p.kind is p.KEYWORD_ONLY:
            options.append(p.name)
            if p.default is not p.empty:
                defaults[p.name] = real_number(p.name, p.default)
        elif p.default is p.empty:
            arrays.append(p.name)
        else:
            raise TypeError(
                f"{p.name} is positional, and so an array, but has a default: "
                "put a * before the parameters that are numbers"
            )
    return tuple(arrays), tuple(options), defaults


def _check_names(arrays: Names, options: Names) -> None:
    if not 2 <= len(arrays) <= MAX_ARGUMENTS:
        raise TypeError(f"the function takes the arrays {arrays}, expected 2 to {MAX_ARGUMENTS}")
    if len(options) > MAX_OPTIONS:
        raise TypeError(
            f"the function takes {len(options)} options, expected {MAX_OPTIONS} at most"
        )
    taken = _RESERVED.intersection(arrays + options)
    for name in taken | {*_RESULTS, *map(grad_of, arrays)}.intersection(arrays):
        raise TypeError(f"the function takes {name}, which cylos has a use for: rename it")


def _definition(state: State, formula: CustomFormula) -> Callable[..., Selection]:
    own = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in state.arrays]
    for name in state.options:
        default = state.defaults.get(name, Parameter.empty)
        own.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=float))
    signature = inspect.Signature([*own, Parameter("common", Parameter.VAR_KEYWORD)])

    def definition(*args: Any, **kwargs: Any) -> Selection:
        try:
            given = state.defaults | signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{state.name}() {error}") from None
        return Selection(formula, {name: given[name] for name in state.options})

    definition.__name__, definition.__qualname__ = state.name, state.qualified_name
    definition.__module__, definition.__doc__ = state.module, state.doc
    vars(definition)["__signature__"] = signature
    return definition
