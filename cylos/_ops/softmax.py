"""softmax, log_softmax and logsumexp, on the kernels of cross-entropy."""

from dataclasses import replace
from functools import partial
from typing import Unpack

from cylos._core.arrays.conversion import Array
from cylos._core.declarations.arguments import Argument, CoreAxis
from cylos._core.declarations.kernel import Kernel
from cylos._core.declarations.operator import Axes, Declaration, Output, Selection, Settings
from cylos._core.declarations.options import optional_integer
from cylos._core.interface import WithOut
from cylos._core.operator import define_operator
from cylos._core.plan import Plan
from cylos.gpu._grid import Launch, Limits
from cylos.gpu._softmax import RowOperator, has_like_target, over_softmax

_OF_ROWS = Declaration(
    {"input": Argument()},
    {"axis": optional_integer},
    core_axis=CoreAxis.CHOSEN,
    results={"result": Output()},
    reductions=(),
)
_TOTALS = replace(_OF_ROWS, results={"value": Output(Axes.SAMPLES)})


def adjustment(softcap: float | None, logit_scale: float = 1, prefix: str = "") -> dict[str, float]:
    """Return the options by which a kernel scales and caps logits. There, 0 leaves a step out."""
    scale = 0.0 if logit_scale == 1 else logit_scale
    return {prefix + "logit_scale": scale, prefix + "softcap": softcap or 0.0}


def entropy_on_gpu(goal: str, plan: Plan, limits: Limits, is_capped: bool = False) -> list[Launch]:
    """Launch ops/cross_entropy.cuh, whose `Goal` says what it is to find of each row."""
    if goal == "IDS" and "hessian" in plan.views:
        goal = "ADJUSTED_IDS"
    if "target_grad" in plan.views:
        goal = "LEARNED_PROBABILITIES"
    is_light = goal in ("SOFTMAX", "LOG_SOFTMAX", "IDS", "FOCAL")
    if goal == "ADJUSTED_IDS" and not (is_capped or plan.views.keys() & {"hessian", "weight"}):
        # With only smoothing or z-loss, halves write their gradient by the same short loop as IDS.
        is_light = plan.operands["input"].dtype.itemsize == 2
    operator = RowOperator(
        ("ops/cross_entropy",),
        f"EntropyRow<{goal}>",
        has_output=plan.has_derivatives,
        is_light=is_light,
        inlined=("focal_factors",),
        keeps_target="PROBABILITIES" in goal and has_like_target(plan),
    )
    if "vector" in plan.views and "hessian" in plan.views:
        files = "softmax/jacobian", *operator.files, "ops/cross_entropy_product"
        operator = operator._replace(files=files, row=f"ProductRow<{goal}>", stages=2)
    return over_softmax(plan, limits, operator)


SOFTMAX = Kernel(
    "softmax",
    cpu="softmax.run_softmax",
    gpu=partial(entropy_on_gpu, "SOFTMAX"),
    reads=["input"],
    writes=["result"],
)
_LOG_SOFTMAX = Kernel(
    "log_softmax",
    cpu="softmax.run_log_softmax",
    gpu=partial(entropy_on_gpu, "LOG_SOFTMAX"),
    reads=["input"],
    writes=["result"],
)
_LOGSUMEXP = Kernel(
    "logsumexp",
    cpu="softmax.run_logsumexp",
    gpu=partial(entropy_on_gpu, "SOFTMAX"),
    reads=["input"],
)


@define_operator(_OF_ROWS)
def softmax(input: Array, *, axis: int | None = None, **common: Unpack[WithOut]) -> Selection:
    """Return exp(input) / sum(exp(input)) over an axis.

    Parameters
    ----------
    input : array_like
        The logits.
    axis : int, optional
        It defaults to the last for up to two axes, and is required beyond.

    Returns
    -------
    ndarray
        Of `input`'s shape and float type.

    References
    ----------
    SciPy, `scipy.special.softmax`.
    https://github.com/scipy/scipy/blob/01c1c43a/scipy/special/_logsumexp.py

    Blanchard, Higham and Higham, "Accurately computing the log-sum-exp and softmax functions".
    https://www.swmath.org/software/42124

    Examples
    --------
    >>> cylos.softmax([[0.0, 0.0], [1000.0, -np.inf]])
    array([[0.5, 0.5],
           [1. , 0. ]])
    """
    return Selection(SOFTMAX, {}, Settings(axis))


@define_operator(_OF_ROWS)
def log_softmax(input: Array, *, axis: int | None = None, **common: Unpack[WithOut]) -> Selection:
    """Return input - log(sum(exp(input))) over an axis.

    Parameters
    ----------
    input : array_like
        The logits.
    axis : int, optional
        It defaults to the last for up to two axes, and is required beyond.

    Returns
    -------
    ndarray
        Of `input`'s shape and float type.

    References
    ----------
    SciPy, `scipy.special.log_softmax`.
    https://github.com/scipy/scipy/blob/01c1c43a/scipy/special/_logsumexp.py

    Examples
    --------
    >>> cylos.log_softmax([50.0, 0.0])
    array([-1.92874985e-22, -5.00000000e+01])
    """
    return Selection(_LOG_SOFTMAX, {}, Settings(axis))


@define_operator(_TOTALS)
def logsumexp(input: Array, *, axis: int | None = None, **common: Unpack[WithOut]) -> Selection:
    """Return log(sum(exp(input))) over an axis.

    Parameters
    ----------
    input : array_like
        The logits.
    axis : int, optional
        It defaults to the last for up to two axes, and is required beyond.

    Returns
    -------
    ndarray
        Of `input`'s shape without the axis, in float32 for half types.

    References
    ----------
    SciPy, `scipy.special.logsumexp`.
    https://github.com/scipy/scipy/blob/01c1c43a/scipy/special/_logsumexp.py

    Blanchard, Higham and Higham, "Accurately computing the log-sum-exp and softmax functions".
    https://www.swmath.org/software/42124

    Examples
    --------
    >>> cylos.logsumexp([[1000.0, 1000.0], [-np.inf, -np.inf]]).round(4)
    array([1000.6931,      -inf])
    """
    return Selection(_LOGSUMEXP, {}, Settings(axis))
