"""The statistics of each token that reinforcement learning and evaluation need."""

from typing import Generic, NamedTuple, TypeVar, Unpack

import numpy as np

from cylos._core.arrays.conversion import Array
from cylos._core.declarations.arguments import Argument, CoreAxis, Extent
from cylos._core.declarations.kernel import Kernel
from cylos._core.declarations.operator import Axes, Declaration, Output, Selection, Settings
from cylos._core.declarations.options import finite_positive, optional_integer
from cylos._core.interface import WithOut
from cylos._core.operator import define_differentiable
from cylos._core.plan import Plan
from cylos.gpu._grid import Launch, Limits
from cylos.gpu._softmax import RowOperator, over_softmax

T = TypeVar("T")


class TokenStatistics(NamedTuple, Generic[T]):
    """One of each for each row of logits."""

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
    {"input": Argument(), "target": Argument(Extent.IDS, differentiable=False)},
    {"temperature": finite_positive, "axis": optional_integer, "ignore_index": optional_integer},
    core_axis=CoreAxis.CHOSEN,
    results={
        "log_prob": Output(Axes.SAMPLES, incoming="grad_log_prob"),
        "entropy": Output(Axes.SAMPLES, incoming="grad_entropy"),
        "logsumexp": Output(Axes.SAMPLES, incoming="grad_logsumexp"),
        "argmax": Output(Axes.SAMPLES, np.dtype(np.int64), of_masked=-1),
    },
    returns=TokenStatistics,
    reductions=(),
)


def _on_gpu(plan: Plan, limits: Limits) -> list[Launch]:
    has_grad, row = "input_grad" in plan.views, f"TokenRow<{'argmax' in plan.views:d}>"
    operator = RowOperator(("ops/token_statistics",), row, has_grad, is_light=True)
    return over_softmax(plan, limits, operator)


_KERNEL = Kernel(
    "token_statistics",
    cpu="token_statistics.run_token_statistics",
    gpu=_on_gpu,
    reads=[*_STATISTICS.arrays, *_STATISTICS.incoming.values()],
    writes=["log_prob", "entropy", "lse", "argmax", "input_grad"],
    options=["temperature"],
    aliases={"logsumexp": "lse"},
)


@define_differentiable(_STATISTICS)
def token_statistics(
    input: Array,
    target: Array,
    *,
    temperature: float = 1.0,
    axis: int | None = None,
    ignore_index: int | None = -100,
    **common: Unpack[TokenKeywords],
) -> Selection:
    """Return `log_prob`, `entropy`, `logsumexp` and `argmax` of each row of input / temperature.

    They come from one read of the logits. The backward pass takes the gradients by any of the
    first three.

    Parameters
    ----------
    input, target : array_like
        The logits, and the class ids whose log-probabilities are wanted, which lack the class axis.
    temperature : float
        Divides the logits.
    axis : int, optional
        The class axis. It defaults to the last for up to two axes, and is required beyond.
    ignore_index : int or None
        Rows with this class id have zeros, and -1 for `argmax`.

    Returns
    -------
    TokenStatistics
        A named tuple of arrays of `target`'s shape. The floats are float32, unless `input` is of
        float64 or of integers. `argmax` is int64, and is the first of equals.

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
    """
    return Selection(_KERNEL, {"temperature": temperature}, Settings(axis, ignore_index))
