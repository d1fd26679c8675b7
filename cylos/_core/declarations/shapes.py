"""Which of the first array's axes a sample takes in, and which each result has.

Nothing here compares lengths, so it also serves a compiler's trace, in which they are symbols.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from cylos._core.arrays.views import Shape, without
from cylos._core.declarations.arguments import CoreAxis
from cylos._core.declarations.operator import Axes, Declaration


def core_axis_of(declaration: Declaration, shape: Sequence[Any], axis: int | None) -> int | None:
    """`shape` is the first array's, and `axis` is the option of that name."""
    name, ndim = declaration.first, len(shape)
    if declaration.core_axis is not CoreAxis.CHOSEN:
        return ndim - 1 if declaration.core_axis is CoreAxis.LAST and ndim else None
    if ndim == 0:
        raise ValueError(f"{name} has shape (), expected an axis of classes")
    if axis is None and ndim > 2:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, so axis is required: "
            "axis=1 for (batch, classes, ...), or axis=-1 for (..., classes)"
        )
    axis = -1 if axis is None else axis
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis is {axis}, expected one of {name}'s {ndim} axes")
    return axis % ndim


def axes_of(declaration: Declaration, which: Axes, ndim: int, core_axis: int | None) -> Shape:
    if which is Axes.CLASSES:
        return () if core_axis is None else (core_axis,)
    if which is Axes.NONE:
        return ()
    every = tuple(range(ndim))
    if which is Axes.ALL:
        return every
    return without(every, core_axis)[1 if declaration.leading_dim else 0 :]


def kept_axes(unreduced: Shape, reduction: str, reduce_axes: Sequence[int] | None) -> Shape:
    """Return those of the unreduced loss's axes that the reduction leaves."""
    if reduce_axes is None:
        return unreduced if reduction == "none" else ()
    if reduction == "none":
        raise ValueError("reduce_axes is given with reduction='none', expected 'mean' or 'sum'")
    ndim = len(unreduced)
    for axis in reduce_axes:
        if not -ndim <= axis < ndim:
            raise ValueError(
                f"reduce_axes has {axis}, expected one of the unreduced loss's {ndim} axes"
            )
    reduced = {unreduced[axis] for axis in reduce_axes}
    if len(reduced) < len(reduce_axes):
        raise ValueError(f"reduce_axes is {tuple(reduce_axes)}, expected no axis twice")
    return tuple(axis for axis in unreduced if axis not in reduced)


def result_lengths(
    declaration: Declaration, shape: Sequence[Any], options: Mapping[str, Any]
) -> dict[str, dict[int, Any]]:
    """Return each declared result's length along those of the first array's axes that it has.

    `options` has all of the call's, with `reduction` and `reduce_axes` for a loss.
    """
    core_axis = core_axis_of(declaration, shape, options.get("axis"))
    reducing = options.get("reduction", "none"), options.get("reduce_axes")
    results = {}
    for name, output in declaration.results.items():
        if output.lengths:
            unreduced = output.lengths(shape, core_axis, options)
        else:
            axes = axes_of(declaration, output.axes, len(shape), core_axis)
            unreduced = {axis: shape[axis] for axis in axes}
        results[name] = {axis: unreduced[axis] for axis in kept_axes((*unreduced,), *reducing)}
    return results


def own_length(
    declaration: Declaration, result: str, shapes: Mapping[str, Sequence[Any]]
) -> tuple[Any, ...]:
    """Return a result's shape after the first array's axes: (K,) for K ids in a row, or else ()."""
    ids = declaration.results[result].like
    if ids is None or len(shapes[ids]) != len(shapes[declaration.first]):
        return ()
    return (shapes[ids][-1],)
