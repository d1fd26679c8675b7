"""Pickles that the first release wrote still open, and what they hold still works."""

import numpy as np
import pytest

import cylos
from cylos.boosting import LightGBMObjective, XGBoostObjective
from tests.support.pickles import released


@pytest.mark.parametrize(("kind", "count"), [("losses", 21), ("functions", 10)])
def test_losses_and_functions_are_the_present_ones(kind, count):
    stored = released(kind)
    assert len(stored) == count
    assert all(thing is getattr(cylos, name) for name, thing in stored.items())


def test_methods():
    stored, arguments = released("methods"), ([0.5, 4.0], [0.0, 1.0])
    assert stored["__call__"](*arguments) == 1.3125
    assert stored["denominator"](*arguments) == 2
    np.testing.assert_equal(stored["grad"](*arguments), [0.25, 0.5])
    np.testing.assert_equal(stored["value_and_grad"](*arguments), (1.3125, [0.25, 0.5]))
    np.testing.assert_equal(stored["grad_and_hessian_diag"](*arguments), ([0.25, 0.5], [0.5, 0]))
    assert stored["is_target"]([1, -1]).tolist() == [False, True]
    assert stored["linear"]([2.0], [[0.0], [0.0]], 0)[1].tolist() == [[-1], [1]]


def test_vmaps():
    stored, input = released("vmaps"), [[1.0], [2.0]]
    assert stored["plain"](input, [4.0]).tolist() == [9, 4]
    np.testing.assert_equal(stored["method"](input, [4.0]), ([9, 4], [[-6], [-4]]))
    found = stored["nested"](input, [[0.0, 4.0]], sample_weight=[[1], [2]], reduction="sum")
    assert found.tolist() == [[1, 4], [18, 8]]


@pytest.mark.parametrize(
    ("name", "new", "scores"),
    [
        ("xgboost", XGBoostObjective(cylos.huber_loss, delta=2.0), [0.5, 9.0]),
        (
            "lightgbm",
            LightGBMObjective(cylos.cross_entropy, weight=[1.0, 2.0]),
            [[0.5, 3], [-1, 2]],
        ),
    ],
)
def test_objectives_and_their_metrics(name, new, scores):
    stored = released("objectives")
    assert repr(stored[name]) == repr(new)
    np.testing.assert_equal(stored[name]([0, 1], scores), new([0, 1], scores))
    assert stored[f"{name} metric"]([0, 1], scores) == new.metric([0, 1], scores)
