"""The multilabel margin loss, whose targets are lists of class ids."""

from collections.abc import Callable, Mapping
from typing import Unpack

import numpy as np

from cylos._arrays import Array, as_array
from cylos._batching import Batching
from cylos._evaluate import Request
from cylos._execute import Prepared, execute
from cylos._families import ListedClasses
from cylos._loss import Common, Loss, P, new_loss
from cylos._plan import WANTS_GRAD, Plan, Slot, Space, plan_walks
from cylos._results import new_result
from cylos._views import View, memory_order, require_real

_MARGIN = ListedClasses("multilabel_margin")


class MultilabelLoss(Loss[P]):
    def is_target(self, target: Array) -> Array:
        """Return a bool array of `target`'s shape that marks the classes each row lists."""
        arrays = {"target": as_array("target", target)}
        execute(_prepare_mask, (self._batching,), arrays)
        return arrays["mask"]


def _define_multilabel_loss(define: Callable[P, Request]) -> MultilabelLoss[P]:
    return new_loss(MultilabelLoss[P], define)


@_define_multilabel_loss
def multilabel_margin_loss(input: Array, target: Array, **common: Unpack[Common]) -> Request:
    """Multilabel hinge loss: sum(max(0, 1 - x[j] + x[i])) / C over listed j and unlisted i.

    `input` has shape (), (C,) or (N, C). Each row of `target`, of the same shape, lists
    class ids up to its first -1. An id that is listed twice counts twice.

    >>> cylos.multilabel_margin_loss([[0.5, 2.0, 0.0, 1.0]], [[3, 1, -1, 0]])
    np.float64(0.125)
    >>> cylos.multilabel_margin_loss.is_target([[3, 1, -1, 0]])
    array([[False,  True, False,  True]])
    """
    return Request(_MARGIN, input, target, common)


def _prepare_mask(views: Mapping[str, View], outs: object, batching: Batching) -> Prepared:
    require_real(views)
    batch, views = batching.split(views)
    target = views["target"]
    own = _MARGIN.arrange({"input": target, "target": target})
    mask = new_result("mask", np.dtype(bool), batch, target.shape, memory_order(target))
    shape = batch + target.shape
    rows = tuple(range(len(shape) - bool(target.shape)))
    space = Space(shape, rows, (), len(rows) if target.shape else None)
    walks = plan_walks(space, {Slot.TARGET: target, Slot.GRAD: mask.view})
    plan = Plan("listed_classes", WANTS_GRAD, False, space, walks)
    return Prepared(plan, (mask,), expected=own.expected, batching=batching)
