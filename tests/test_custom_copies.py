"""A custom loss is its traced program: copies and pickles never run its function again."""

import copy
import gc
import pickle
import weakref

import cloudpickle
import numpy as np
import pytest

import cylos
from cylos.boosting import LightGBMObjective
from tests.support.processes import python

COPIERS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "protocol 2": lambda thing: pickle.loads(pickle.dumps(thing, 2)),
    "protocol 5": lambda thing: pickle.loads(pickle.dumps(thing, 5)),
    "cloudpickle": lambda thing: pickle.loads(cloudpickle.dumps(thing)),
}


def expectiles():
    """Their functions share one variable, which ends as 0.75."""
    return [
        cylos.custom_loss(lambda p, y: np.where(p < y, q, 1 - q) * (p - y) ** 2)  # noqa: B023
        for q in (0.25, 0.75)
    ]


@pytest.mark.parametrize("copied", COPIERS.values(), ids=COPIERS)
def test_a_copy_has_the_values_that_its_function_was_traced_with(copied):
    low, high = expectiles()
    assert copied(low) is low
    assert copied(high) is high
    assert copied(low.grad)([0.0], [1.0]) == -0.5
    assert copied(cylos.vmap(low))([0.0], [1.0]) == [0.25]
    objective, call = LightGBMObjective(low), ([1.0, 1.0], [0.0, 3.0])
    np.testing.assert_equal(copied(objective)(*call), objective(*call))


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_opens_where_its_function_is_unknown(protocol):
    def scaled(a, b, *, k=2.0, shift):
        """Of a distance."""
        return k * abs(a - b) + shift

    dumped = pickle.dumps(cylos.custom_loss(scaled), protocol)
    assert b"cylos._" not in dumped
    script = f"""if True:
        import pickle
        loss = pickle.loads({dumped!r})
        print(loss, loss.__module__, loss.__doc__.splitlines()[0], loss([1.0], [4.0], shift=1))
    """
    result = python("-c", script)
    expected = f"cylos.custom_loss(scaled) {__name__} Of a distance. 7.0\n"
    assert result.stdout == expected, result.stderr


def test_defaults_that_compare_equal_stay_apart():
    def with_default(default):
        return cylos.custom_loss(lambda a, b, *, k=default: a / k)

    losses = with_default(0.0), with_default(-0.0), with_default(np.nan)
    np.testing.assert_equal([loss([1.0], [0.0]) for loss in losses], [np.inf, -np.inf, np.nan])
    assert all(pickle.loads(pickle.dumps(loss)) is loss for loss in losses)


def test_a_pickle_from_a_later_release_is_refused():
    function, (format, state) = expectiles()[0].__reduce__()
    with pytest.raises(ValueError, match=f"format {format + 1}, .*upgrade cylos"):
        function(format + 1, state)


def test_a_loss_does_not_keep_its_functions_owner_alive():
    class Model:
        def formula(self, a, b):
            return (a - b) ** 2

    model = Model()
    loss, alive = cylos.custom_loss(model.formula), weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert loss([3.0], [1.0]) == 4
