"""From a call to a loss to the arrays and settings that `execute` takes, and back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cylos import _options
from cylos._arrays import Array, as_array, is_on_gpu
from cylos._batching import Batching
from cylos._execute import execute
from cylos._families import Family
from cylos._plan import WANTS_GRAD, WANTS_HESSIAN, WANTS_VALUE
from cylos._reductions import prepare_denominator, prepare_loss

REDUCTIONS = ("mean", "sum", "none")
COMMON_ARRAYS = ("sample_weight", "denominator", "grad_output")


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
    arrays, reduction, check = arguments_of(request)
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
    arrays, _, check = arguments_of(request)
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


def arguments_of(request: Request) -> tuple[dict[str, Array], str, bool]:
    """Return the arrays by name, the reduction, and whether to check."""
    _, input, target, common, own, _, _ = request
    arrays = {"input": as_array("input", input), "target": as_array("target", target)}
    for name, value in own.items():
        if value is not None:
            arrays[name] = as_array(name, value)
    if not common:
        return arrays, "mean", True
    for name in COMMON_ARRAYS:
        if common.get(name) is not None:
            arrays[name] = as_array(name, common[name])
    if "denominator" in arrays and not is_on_gpu(arrays["denominator"]):
        given = arrays["denominator"]
        _options.non_negative("denominator", given.min() if given.size else 0)
    reduction = _options.choice("reduction", common.get("reduction", "mean"), REDUCTIONS)
    return arrays, reduction, _options.flag("check", common.get("check", True))
