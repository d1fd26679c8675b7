"""Losses of rows of scores that each choose several classes."""

from collections.abc import Callable
from functools import partial
from typing import Unpack

import numpy as np

from cylos._core.arrays.conversion import Array, as_array
from cylos._core.calls.evaluation import execute
from cylos._core.calls.prepared import Call
from cylos._core.declarations.arguments import Argument, CoreAxis, Extent
from cylos._core.declarations.kernel import Kernel
from cylos._core.declarations.operator import Declaration, Output, Selection, Settings
from cylos._core.interface import Common
from cylos._core.loss import Loss
from cylos._core.operator import P, define
from cylos._core.plan import Plan
from cylos._core.planning.query import Query
from cylos.gpu._drivers import block_per_item, row_kernel, with_scratch
from cylos.gpu._grid import PACK_BYTES, Launch, Limits, c_type_of
from cylos.gpu._source import REDUCTION_BYTES

_LISTS = Argument(Extent.ID_LISTS, differentiable=False)
_LOSS = Declaration(
    {"input": Argument(), "target": _LISTS},
    core_axis=CoreAxis.LAST,
    is_at_most_2d=True,
    averages_core_axis=True,
)
_MASK = Declaration(
    {"target": _LISTS},
    core_axis=CoreAxis.LAST,
    is_at_most_2d=True,
    results={"mask": Output(dtype=np.dtype(bool))},
    reductions=(),
)


def _on_gpu(call: str, plan: Plan, limits: Limits) -> list[Launch]:
    """A block works on a whole row, in shared memory if that has room."""
    c_type = c_type_of(plan, plan.operands.get("input"))
    kernel = row_kernel(plan, ("ops/multilabel",), call, c_type)
    launch = block_per_item(plan, limits, kernel, plan.classes // 4)
    size = PACK_BYTES * plan.classes  # a score and two counts for each class
    if size <= limits.room(2):
        return [launch._replace(shared_bytes=REDUCTION_BYTES + size)]
    return [with_scratch(launch, size, limits.most_list_blocks)]


_MARGIN = Kernel(
    "multilabel_margin",
    cpu="multilabel.run_multilabel_margin",
    gpu=partial(_on_gpu, "multilabel_margin(job)"),
    reads=_LOSS.arrays,
    writes=["input_grad"],
)
_LISTED_CLASSES = Kernel(
    "listed_classes",
    cpu="multilabel.run_listed_classes",
    gpu=partial(_on_gpu, "listed_classes(job)"),
    reads=_MASK.arrays,
    writes=_MASK.results,
)


class MultilabelLoss(Loss[P]):
    def is_target(self, target: Array) -> Array:
        """Return a bool array of `target`'s shape that marks the classes each row lists."""
        query = Query(_MASK, _LISTED_CLASSES, Settings(), self._batching, ("mask",))
        return execute(Call(query, {"target": as_array("target", target)}))["mask"]


def _define(definition: Callable[P, Selection]) -> MultilabelLoss[P]:
    return define(MultilabelLoss, _LOSS, definition)


@_define
def multilabel_margin_loss(input: Array, target: Array, **common: Unpack[Common]) -> Selection:
    """Multilabel hinge loss.

    ``sum(max(0, 1 - x[j] + x[i])) / C`` over listed j and unlisted i, for x of shape (), (C,) or
    (N, C). ``multilabel_margin_loss.is_target(target)`` gives the mask of listed classes.

    Parameters
    ----------
    input : array_like
        The scores x.
    target : array_like
        Of the same shape. Each row lists class ids up to its first -1, and a repeat counts again.

    References
    ----------
    PyTorch, `torch.nn.MultiLabelMarginLoss`.
    https://github.com/pytorch/pytorch/blob/0051a7c6/torch/nn/modules/loss.py

    Examples
    --------
    >>> cylos.multilabel_margin_loss([[0.5, 2.0, 0.0, 1.0]], [[3, 1, -1, 0]])
    np.float64(0.125)
    >>> cylos.multilabel_margin_loss.is_target([[3, 1, -1, 0]])
    array([[False,  True, False,  True]])
    """
    return Selection(_MARGIN)
