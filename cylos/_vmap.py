"""vmap: a loss of each example in a batch, from one kernel call."""

from collections.abc import Mapping, Sequence

from cylos._batching import Batching
from cylos._linear import LinearLoss
from cylos._loss import AnyLoss, Loss
from cylos._options import optional_integer, shown

InAxes = int | Sequence[int | None] | Mapping[str, int | None]


def vmap(loss: AnyLoss, in_axes: InAxes = 0) -> AnyLoss:
    """Return a loss whose results equal a loop over a batch, stacked on axis 0.

    in_axes
        The batch axis: one for both `input` and `target`, a pair for the two, or a dict
        over the names of any array arguments. None, or leaving a name out, shares that
        argument among all examples.

    A mean divides by each example's own denominator, and `axis` counts an example's axes.
    The gradient has the batch axis first, even if `input` is shared. Calls may be nested.

    >>> predictions = np.array([[1.0, 2.0], [3.0, 5.0], [0.0, 2.0]])
    >>> cylos.vmap(cylos.mse_loss, in_axes=(0, None))(predictions, [1.0, 2.0])
    array([0. , 6.5, 0.5])
    """
    if not isinstance(loss, Loss):
        raise TypeError(f"loss is {shown(loss)}, expected one of cylos's losses")
    if isinstance(loss, LinearLoss):
        raise TypeError(f"loss is {loss!r}, expected a loss of two arrays")
    if isinstance(in_axes, tuple | list):
        if len(in_axes) != 2:
            raise ValueError(f"in_axes is {shown(in_axes)}, expected a pair, for input and target")
        in_axes = dict(zip(("input", "target"), in_axes, strict=True))
    named = in_axes if isinstance(in_axes, Mapping) else {"input": in_axes, "target": in_axes}
    level = []
    for name, given in named.items():
        if name not in loss._array_names:
            raise ValueError(
                f"in_axes names {shown(name)}, expected {', '.join(loss._array_names)}"
            )
        axis = optional_integer(f"in_axes for {name}", given)
        if axis is not None:
            level.append((name, axis))
    if not level:
        raise ValueError("in_axes batches no argument, expected at least one")
    return type(loss)(Batching((tuple(level), *loss._batching.levels)))


vmap.__module__ = "cylos"  # the name that pickles store
