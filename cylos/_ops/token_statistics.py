"""The statistics of each token that reinforcement learning and evaluation need."""

from collections.abc import Mapping
from functools import partial
from typing import Generic, NamedTuple, TypeVar, Unpack

import numpy as np

from cylos._core.arrays.conversion import Array
from cylos._core.declarations.arguments import Argument, CoreAxis, Extent
from cylos._core.declarations.kernel import Kernel
from cylos._core.declarations.operator import Axes, Declaration, Output, Selection, Settings
from cylos._core.declarations.options import finite_positive, optional, optional_integer
from cylos._core.interface import WithOut
from cylos._core.operator import define_differentiable
from cylos._core.plan import Plan
from cylos._ops.softmax import adjustment
from cylos.gpu._drivers import row_kernel
from cylos.gpu._grid import WARP, Launch, Limits, distribute
from cylos.gpu._softmax import RowOperator, over_softmax
from cylos.gpu._source import LISTED_REALS

T = TypeVar("T")


class TokenStatistics(NamedTuple, Generic[T]):
    """One of each for each row of logits, but a `log_prob` for each class id."""

    log_prob: T
    entropy: T
    logsumexp: T
    argmax: T


class TokenKeywords(WithOut, total=False):
    grad_log_prob: Array | None
    grad_entropy: Array | None
    grad_logsumexp: Array | None
    check: bool
    wrt: str | tuple[str, ...]


_STATISTICS = Declaration(
    {"input": Argument(), "target": Argument(Extent.IDS, differentiable=False, dim="ids")},
    {
        "temperature": finite_positive,
        "axis": optional_integer,
        "ignore_index": optional_integer,
        "softcap": optional(finite_positive),
    },
    core_axis=CoreAxis.CHOSEN,
    results={
        "log_prob": Output(Axes.SAMPLES, incoming="grad_log_prob", like="target"),
        "entropy": Output(Axes.SAMPLES, incoming="grad_entropy"),
        "logsumexp": Output(Axes.SAMPLES, incoming="grad_logsumexp"),
        "argmax": Output(Axes.SAMPLES, np.dtype(np.int64), of_masked=-1),
    },
    returns=TokenStatistics,
    reductions=(),
)


def _on_gpu(is_light: bool, plan: Plan, limits: Limits) -> list[Launch]:
    files, has_lists = ("ops/token_lists", "ops/token_statistics"), plan.dims["ids"] != 1
    row = f"TokenRow<{'argmax' in plan.views:d}, {has_lists:d}>"
    operator = RowOperator(files, row, has_output="input_grad" in plan.views, is_light=is_light)
    if not has_lists:
        return over_softmax(plan, limits, operator)
    # A first launch reads the lists, which is all that checking them takes.
    launches = over_softmax(plan, limits, operator) if plan.results else []
    reader = row_kernel(plan, files[:1], "read_lists(job)")
    launches.insert(0, distribute(plan, reader, WARP, limits.block, limits))
    start = max(launch.scratch_bytes for launch in launches)
    places = plan.groups * plan.group_size * (plan.dims["ids"] + 1)
    end = start + places * LISTED_REALS * (8 if plan.is_double else 4)
    return [each.with_fields(lists_start=start)._replace(scratch_bytes=end) for each in launches]


# A cap has a kernel of its own, since on a GPU it needs more registers.
_PLAIN, _CAPPED = (
    Kernel(
        name,
        cpu="token_statistics.run_token_statistics",
        gpu=partial(_on_gpu, is_light),
        reads=[*_STATISTICS.arrays, *_STATISTICS.incoming.values(), "linear_bias"],
        writes=["log_prob", "entropy", "lse", "argmax", "input_grad", "grad_unit"],
        options=["temperature", *adjustment(None)],
        dims=["ids"],
        aliases={"logsumexp": "lse"},
    )
    for name, is_light in [("token_statistics", True), ("capped_token_statistics", False)]
)


@define_differentiable(_STATISTICS)
def token_statistics(
    input: Array,
    target: Array,
    *,
    temperature: float = 1.0,
    axis: int | None = None,
    ignore_index: int | None = -100,
    softcap: float | None = None,
    **common: Unpack[TokenKeywords],
) -> Selection:
    """Return `log_prob`, `entropy`, `logsumexp` and `argmax` of each row of input / temperature.

    They come from one read of the logits. The backward pass takes the gradients by any of the
    first three.

    Parameters
    ----------
    input, target : array_like
        The logits, and the class ids whose log-probabilities are wanted, which lack the class axis.
        For K ids in each row, `target` has one more axis, which is its last. An id may repeat.
    temperature : float
        Divides the logits.
    axis : int, optional
        The class axis. It defaults to the last for up to two axes, and is required beyond.
    ignore_index : int or None
        This class id has a `log_prob` of 0. A row with no other has zeros, and -1 for `argmax`.
    softcap : float, optional
        The cap on the logits, as in `cross_entropy`. It comes before the temperature.

    Returns
    -------
    TokenStatistics
        A named tuple of arrays. `log_prob` has `target`'s shape, and the others have a number for
        each row. The floats are float32, unless `input` is of float64 or of integers. `argmax` is
        int64, and is the first of equals.

    References
    ----------
    verl, `FusedLinearForPPO`, which has the same log-probability, entropy and gradients.
    https://github.com/volcengine/verl/blob/0a1b97a1/verl/utils/experimental/torch_functional.py

    Examples
    --------
    >>> found = cylos.token_statistics([[0.0, 0.0], [1.0, 3.0]], [1, -100])
    >>> found.log_prob.round(4), found.entropy.round(4), found.argmax
    (array([-0.6931,  0.    ]), array([0.6931, 0.    ]), array([ 0, -1]))
    >>> cylos.token_statistics.grad([0.0, 0.0], 1, grad_log_prob=2.0)
    array([-1.,  1.])
    >>> cylos.token_statistics([[0.0, 1.0, 2.0]], [[2, 0, -100]]).log_prob.round(4)
    array([[-0.4076, -2.4076,  0.    ]])
    """
    return select_statistics(temperature, axis, ignore_index, adjustment(softcap))


def select_statistics(
    temperature: float, axis: int | None, ignore_index: int | None, adjusted_by: Mapping[str, float]
) -> Selection:
    options = {"temperature": temperature, **adjusted_by}
    return Selection(
        _CAPPED if options["softcap"] else _PLAIN, options, Settings(axis, ignore_index)
    )
