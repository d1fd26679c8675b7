"""From a call to a loss to the arrays and settings that `execute` takes, and back."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cylos import _dtypes, _options
from cylos._arrays import Array, DaskArrayError, as_array
from cylos._batching import Batching
from cylos._dimensions import REMEDY, require_aligned, with_dimensions
from cylos._execute import execute
from cylos._families import Family
from cylos._placement import labelled_views, placements_of
from cylos._plan import WANTS_GRAD, WANTS_HESSIAN, WANTS_VALUE
from cylos._reductions import line_up, prepare_denominator, prepare_loss
from cylos._views import Placement

REDUCTIONS = ("mean", "sum", "none")
COMMON_ARRAYS = ("sample_weight", "denominator", "grad_output")
_UNBATCHED = Batching()


class Request(NamedTuple):
    """A call to a loss, as its definition restates it."""

    family: Family
    input: object
    target: object
    common: Mapping[str, Any]
    arrays: Mapping[str, object] = {}  # the loss's own array arguments, which may be None
    options: tuple[float, ...] = ()  # numbers for the kernel
    settings: tuple[Any, ...] = ()  # what the family needs to arrange the arguments


def evaluate(request: Request, batching: Batching, wants: int) -> Any:
    """Return the wanted result, or the pair of them."""
    try:
        arrays, reduction, check = arguments_of(request, batching)
    except DaskArrayError:
        arrays = None  # go on outside the handler, lest later errors be chained to this one
    if arrays is None:
        from cylos._dask._graphs import lazy_results

        return lazy_results(request, batching, wants)
    out = request.common.get("out")
    outs = None if out is None else _outs(out, wants)
    may_overwrite = ["input"] if outs and batching.leads("input") else []
    settings = request.family, request.settings, batching, wants, reduction
    execute(prepare_loss, settings, arrays, request.options, outs, may_overwrite, check)
    if wants & WANTS_HESSIAN:
        return arrays["grad"], arrays["hessian"]
    if not wants & WANTS_VALUE:
        return arrays["grad"]
    value = arrays["value"] if reduction == "none" else arrays["value"][()]
    return (value, arrays["grad"]) if wants & WANTS_GRAD else value


def find_denominator(request: Request, batching: Batching) -> Array:
    """Return what a mean would divide by."""
    try:
        arrays, _, check = arguments_of(request, batching)
    except DaskArrayError:
        arrays = None
    if arrays is None:
        from cylos._dask._graphs import lazy_denominator

        return lazy_denominator(request, batching)
    execute(prepare_denominator, (request.family, request.settings, batching), arrays, check=check)
    return arrays["denominator"][()]


def _outs(out: Any, wants: int) -> dict[str, Array]:
    if not wants & WANTS_HESSIAN:
        return {"grad" if wants & WANTS_GRAD else "value": out}
    if not isinstance(out, tuple | list):
        raise TypeError(f"out is a {type(out).__name__}, expected a pair of arrays")
    if len(out) != 2:
        raise ValueError(f"out has length {len(out)}, expected a pair of arrays")
    pair = {"grad": out[0], "hessian": out[1]}
    return {name: array for name, array in pair.items() if array is not None}


def arguments_of(
    request: Request,
    batching: Batching = _UNBATCHED,
    convert: Callable[[str, Any], Array] = as_array,
) -> tuple[dict[str, Array], str, bool]:
    """Return the arrays by name, the reduction, and whether to check."""
    _, input, target, common, own, _, _ = request
    arrays = {"input": convert("input", input), "target": convert("target", target)}
    for name, value in own.items():
        if value is not None:
            arrays[name] = convert(name, value)
    reduction, check = "mean", True
    if common:
        for name in COMMON_ARRAYS:
            if common.get(name) is not None:
                arrays[name] = convert(name, common[name])
        if "denominator" in arrays and isinstance(arrays["denominator"], np.ndarray):
            checked_denominator(arrays["denominator"])
        reduction = _options.choice("reduction", common.get("reduction", "mean"), REDUCTIONS)
        check = _options.flag("check", common.get("check", True))
    # Only arguments that needed converting can have names, and it takes two to disagree.
    may_disagree = arrays["input"] is not input or arrays["target"] is not target or len(arrays) > 3
    if may_disagree and "xarray" in sys.modules and (named := with_dimensions(_given(request))):
        require_aligned(named, _placements(request, batching, arrays, reduction, named))
    return arrays, reduction, check


def check_layer_dimensions(entropy: Request, input: object, weight: object, bias: object) -> None:
    """Compare the names of dimensions across a linear layer and the loss of its logits."""
    layer = {"input": input, "linear_weight": weight, "linear_bias": bias}
    if named := with_dimensions(_given(entropy) | layer):
        arrays, reduction, _ = arguments_of(entropy)
        *samples, classes, features = range(arrays["input"].ndim + 1)
        placements = _placements(entropy, _UNBATCHED, arrays, reduction, named)
        placements["input"] = (*samples, features)
        placements |= {"linear_weight": (classes, features), "linear_bias": (classes,)}
        require_aligned(named, placements)


def _given(request: Request) -> dict[str, Any]:
    _, input, target, common, own, _, _ = request
    return {"input": input, "target": target, **own, **{n: common.get(n) for n in COMMON_ARRAYS}}


def _placements(
    request: Request,
    batching: Batching,
    arrays: Mapping[str, Array],
    reduction: str,
    named: Mapping[str, Any],
) -> dict[str, Placement]:
    try:
        problem = line_up(labelled_views(arrays), request.family, request.settings, batching)
        return placements_of(arrays, problem, reduction)
    except ValueError as error:  # the order of the dimensions may be the cause
        found = ", ".join(f"{array.dims} for {name}" for name, array in named.items())
        raise ValueError(f"{error}. Dimensions are {found}, read by position: {REMEDY}") from None


def checked_denominator(given: Array) -> Array:
    """Check the values. Its dtype and shape are checked with those of the other arrays."""
    if given.ndim == 0 and _dtypes.is_real(given.dtype):
        _options.non_negative("denominator", given)
    elif given.size and _dtypes.is_real(given.dtype):
        distinct = given[tuple(slice(None if stride else 1) for stride in given.strides)]
        with np.errstate(invalid="ignore"):  # bfloat16 warns of NaN
            _options.non_negative("denominator", distinct.min())
    return given
