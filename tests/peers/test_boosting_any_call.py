"""Whatever it is given, an objective returns a result or raises a clear error."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cylos.boosting import LightGBMObjective, XGBoostObjective
from tests.peers.test_boosting import TRAINABLE, problem
from tests.robustness.test_any_call import spoilt, stretched
from tests.support import arrays, misuse
from tests.support.calls import LENGTHS, REALS, exact_dtypes
from tests.support.effort import fewer_examples
from tests.support.misuse import check_outcome, is_clear
from tests.support.operators import Call, flat, parameters_of

CASES = [case[:3] for case in TRAINABLE]
each_loss = pytest.mark.parametrize(
    ("loss", "options", "kind"), {case[0]: case for case in CASES}.values(), ids=str
)


def calls_of(objective, **arguments):
    """Return a call of each member, with its arguments named as its errors name them."""

    def derivatives(target, scores, sample_weight=None):
        return objective(target, scores, sample_weight)

    def metric(target, scores, sample_weight=None):
        report = objective.metric(target, scores, sample_weight)
        return report[1] if isinstance(report, tuple) else report

    return [
        Call(function, {k: v for k, v in arguments.items() if k in parameters_of(function)})
        for function in (derivatives, metric, objective.starting_score, objective.inverse_link)
    ]


def plain_calls(loss, options, kind):
    _, y, truth = problem(kind)
    rows = {"target": y[:7], "scores": truth[:7], "sample_weight": np.linspace(0, 2, 7)}
    return calls_of(XGBoostObjective(loss, **options), **rows)


@st.composite
def valid_calls(draw, loss, options, kind):
    """Return an objective and arguments for it, in any dtypes and layouts."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    objective = draw(st.sampled_from([XGBoostObjective, LightGBMObjective]))(loss, **options)
    _, y, truth = problem(kind)
    rows = draw(LENGTHS)
    outputs = () if kind == "classes" else draw(st.sampled_from([(), (), (1,), (3,)]))
    chosen = rng.integers(0, len(y), (rows, *outputs))
    target = y[chosen]
    if kind == "classes" and draw(st.booleans()):
        target = np.eye(3)[target]

    def stored(values):
        dtypes = REALS if (values % 1).any() else exact_dtypes(values)
        return draw(st.sampled_from(arrays.LAYOUTS))(values.astype(draw(st.sampled_from(dtypes))))

    arguments = {"target": stored(target), "scores": stored(truth[chosen])}
    if draw(st.booleans()):
        weight = np.r_[1, rng.integers(0, draw(st.integers(2, 4)), rows - 1)]
        arguments["sample_weight"] = stored(weight * draw(st.sampled_from([1, 0.25])))
    return objective, arguments


@pytest.mark.parametrize(("loss", "options", "kind"), CASES, ids=str)
@fewer_examples(0.12)
@given(data=st.data())
def test_dtypes_and_layouts_do_not_matter(loss, options, kind, data):
    objective, arguments = data.draw(valid_calls(loss, options, kind))
    for call in calls_of(objective, **arguments):
        results = check_outcome(call)
        assert not isinstance(results, Exception), results
        wanted = call.with_arrays(lambda array: np.array(array, float, order="C"))()
        for got, right in zip(flat(results), flat(wanted), strict=True):
            assert np.isfinite(got).all()
            np.testing.assert_allclose(got, right, rtol=1e-4, atol=1e-5)


@each_loss
@fewer_examples(0.3)
@given(data=st.data())
def test_any_mix_of_good_and_bad_arguments(loss, options, kind, data):
    objective, arguments = data.draw(valid_calls(loss, options, kind))
    call = calls_of(objective, **arguments)[data.draw(st.integers(0, 3))]
    check_outcome(data.draw(spoilt(call)))


@each_loss
def test_every_odd_value_and_array_for_every_argument(loss, options, kind):
    for call in plain_calls(loss, options, kind):
        for name, array in call.arrays.items():
            for value in *misuse.ODD_VALUES, *(make() for make in misuse.odd_arrays(array)):
                check_outcome(Call(call.function, call.arguments | {name: value}))


@each_loss
def test_empty_and_huge_shapes(loss, options, kind):
    for call in plain_calls(loss, options, kind):
        for length in 7, 3:
            for new_length in 0, 2**59:
                check_outcome(stretched(call, length, new_length))


@each_loss
def test_every_odd_value_for_every_option(loss, options, kind):
    _, y, truth = problem(kind)
    for name in "loss", *parameters_of(loss), "unknown":
        for value in misuse.ODD_VALUES:
            try:
                if name == "loss":
                    objective = XGBoostObjective(value)
                else:
                    objective = XGBoostObjective(loss, **{name: value})
            except MemoryError:
                continue
            except (TypeError, ValueError) as error:
                is_refusal = "cannot be boosted" in str(error) or "is not an option" in str(error)
                assert is_clear(error, [name]) or (is_refusal and name in str(error))  # noqa: PT017
                continue
            copy = pickle.loads(pickle.dumps(objective))
            assert repr(copy) == repr(objective)
            for call in calls_of(copy, target=y[:7], scores=truth[:7]):
                try:
                    assert flat(call())
                except ValueError as error:
                    assert is_clear(error, [name, *call.parameters])  # noqa: PT017
