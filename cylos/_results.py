"""The arrays that a call returns: their layout before the call, and their allocation."""

from collections.abc import Mapping
from typing import NamedTuple

from cylos._arrays import Array
from cylos._dtypes import Dtype
from cylos._views import Shape, View, dense_strides

# The results that `out` may stand in for.
RESULT_NAMES = ("value", "grad", "hessian", "result")


def argument_name(name: str) -> str:
    """Return what the caller knows an array as."""
    return "out" if name in RESULT_NAMES else name


def outs_for(name: str, out: Array | None) -> dict[str, Array] | None:
    return None if out is None else {name: out}


class Result(NamedTuple):
    """A new dense array. Its batch axes come first, and are outermost."""

    view: View
    batch: Shape
    dense_shape: Shape
    transposition: Shape | None  # from the dense array's axes to the result's


def new_result(
    name: str, dtype: Dtype, batch: Shape, shape: Shape = (), order: Shape = ()
) -> Result:
    """Lay out a result whose example axes lie in memory in `order`, outermost first."""
    whole = batch + shape
    axes = [*range(len(batch)), *(len(batch) + axis for axis in order)]
    strides = dense_strides(whole, axes, dtype.itemsize)
    return Result(
        View(name, dtype, shape, strides[len(batch) :], strides[: len(batch)]),
        batch,
        tuple(whole[axis] for axis in axes),
        None if axes == sorted(axes) else tuple(map(axes.index, range(len(axes)))),
    )


def result_or_out(
    result: Result, outs: Mapping[str, View], also: Dtype | None = None
) -> tuple[View, list[Result]]:
    """Return where the result goes, and what is left to allocate. `out` may have dtype `also`."""
    view, batch, out = result.view, result.batch, outs.get(result.view.name)
    if out is None:
        return view, [result]
    if out.shape != batch + view.shape:
        raise ValueError(f"out has shape {out.shape}, expected {batch + view.shape}")
    allowed = dict.fromkeys([view.dtype] if also is None else [view.dtype, also])
    if out.dtype not in allowed:
        raise TypeError(f"out has dtype {out.dtype}, expected {' or '.join(map(str, allowed))}")
    strides = out.strides
    return View(view.name, out.dtype, view.shape, strides[len(batch) :], strides[: len(batch)]), []
