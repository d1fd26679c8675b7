"""Labels that are weightless, huge or tiny, and the forms in which they come."""

import numpy as np
import pytest

import cylos
from cylos.boosting import LightGBMObjective, XGBoostObjective
from tests.peers.test_boosting import problem
from tests.peers.test_boosting_objectives import each_trainable

SENTINELS = [np.nan, np.inf, -np.inf, 1e30, -999, 255, 0.5]
ROBUST = [cylos.l1_loss, cylos.pinball_loss, cylos.huber_loss]
ROBUST += [cylos.smooth_l1_loss, cylos.log_cosh_loss]


@each_trainable
def test_weightless_rows_change_nothing(loss, options, kind, rng):
    _, y, truth = problem(kind)
    objective = XGBoostObjective(loss, **options)
    weight = rng.uniform(0.5, 2, len(y)) * (rng.random(len(y)) < 0.4)
    counts = weight > 0
    labels, scores = y.astype(float), truth.copy()
    labels[~counts] = rng.choice(SENTINELS, labels[~counts].shape)
    scores[~counts] = rng.choice(SENTINELS, scores[~counts].shape)
    kept = y[counts], truth[counts], weight[counts]

    for got, right in zip(objective(labels, scores, weight), objective(*kept), strict=True):
        np.testing.assert_allclose(got[counts], right, rtol=1e-14)
        assert not got[~counts].any()
    assert objective.metric(labels, scores, weight) == pytest.approx(objective.metric(*kept), 1e-14)
    np.testing.assert_array_equal(
        objective.starting_score(labels, weight), objective.starting_score(*kept[::2])
    )


@pytest.mark.parametrize(
    "loss", [cylos.mse_loss, cylos.huber_loss, cylos.binary_cross_entropy_with_logits], ids=str
)
def test_a_weightless_output_changes_nothing(loss):
    y, scores = np.array([[0.25, np.nan], [1, 1e30], [0, -5]]), np.zeros((3, 2))
    both, alone = XGBoostObjective(loss, weight=[1, 0]), XGBoostObjective(loss)
    for got, right in zip(both(y, scores), alone(y[:, 0], scores[:, 0]), strict=True):
        np.testing.assert_array_equal(got.T, [right, np.zeros(3)])
    start = both.starting_score(y)
    assert start[0] == pytest.approx(alone.starting_score(y[:, 0]), rel=1e-14)
    assert np.isfinite(start[1])


@pytest.mark.parametrize("loss", ROBUST, ids=str)
@pytest.mark.parametrize("rows", [4, 400])
@pytest.mark.parametrize("huge", [1e30, 1e300])
def test_how_far_off_one_label_lies_does_not_matter(loss, rows, huge, rng):
    y, scores = 10 * rng.normal(size=rows), np.zeros(rows + 1)
    objective, far, farther = XGBoostObjective(loss), np.r_[y, 100], np.r_[y, huge]
    assert objective.starting_score(farther) == pytest.approx(objective.starting_score(far), 1e-12)
    for got, right in zip(objective(farther, scores), objective(far, scores), strict=True):
        np.testing.assert_allclose(got[:-1], right[:-1], rtol=0.1)


@pytest.mark.parametrize("label", [np.nan, np.inf])
def test_a_label_that_is_not_finite_stays_in_its_row(label):
    objective = LightGBMObjective(cylos.l1_loss)
    got = objective([100, 200, label], np.zeros(3))
    np.testing.assert_array_equal(np.array(got)[:, :2], objective([100, 200], np.zeros(2)))


@pytest.mark.parametrize("unit", [1e-300, 1e-30, 1.0, 1e30, 1e307])
@pytest.mark.parametrize("weight_unit", [1e-300, 1.0, 1e307])
def test_starting_scores_hold_at_any_scale(unit, weight_unit):
    y, weight = unit * np.array([1, 2, 4, 16]), weight_unit * np.array([6, 3, 6, 1])

    def start(loss, **options):
        return XGBoostObjective(loss, **options).starting_score(y, weight)

    assert start(cylos.l1_loss) == y[1]
    assert start(cylos.pinball_loss, quantile=0.9) == y[2]
    np.testing.assert_allclose(start(cylos.mse_loss), 3.25 * unit, rtol=1e-15)
    smooth = start(cylos.smooth_l1_loss, beta=2 * unit)
    np.testing.assert_allclose(smooth, 38 / 15 * unit, rtol=1e-14)
    for power in 1, 1.5, 3:
        got = start(cylos.tweedie_loss, power=power)
        np.testing.assert_allclose(got, np.log(3.25 * unit), rtol=1e-15)


@pytest.mark.parametrize(
    ("loss", "options", "y", "start"),
    [
        (cylos.l1_loss, {}, [0, 100], 50),
        (cylos.huber_loss, {}, [0, 100], 50),
        (cylos.l1_loss, {}, [0, 0, 0, 5, 1e30], 0),
        (cylos.pinball_loss, {"quantile": 0.8}, [1, 2, 3, 4, 1e30], 4),
        (cylos.pinball_loss, {"quantile": 0.2}, [-1e30, 2, 3, 4, 5], 2),
    ],
    ids=str,
)
def test_of_equally_good_starts_the_nearest_to_the_median_wins(loss, options, y, start):
    assert XGBoostObjective(loss, **options).starting_score(y) == start


def test_a_last_class_without_weight_has_a_score_and_a_sentinel_has_none():
    objective = XGBoostObjective(cylos.cross_entropy)
    start = objective.starting_score([0, 1, 2, 999, np.nan], [1, 1, 0, 0, 0])
    np.testing.assert_allclose(objective.inverse_link(start), [0.5, 0.5, 0], atol=1e-15)


def test_a_rare_class_keeps_its_digits():
    start = XGBoostObjective(cylos.cross_entropy).starting_score([0, 1], [1, 1e-14])
    np.testing.assert_allclose(start[1], np.log(1e-14), rtol=1e-14)


@pytest.mark.parametrize("label", [1e30, -1, 0.5])
def test_a_label_that_is_no_class_is_named(label):
    with pytest.raises(ValueError, match=r"target\[2\] is .*expected a class id"):
        XGBoostObjective(cylos.cross_entropy).starting_score([0, 1, label])


@each_trainable
def test_labels_may_come_as_a_column(loss, options, kind):
    _, y, truth = problem(kind)
    objective = XGBoostObjective(loss, **options)
    np.testing.assert_array_equal(objective(y[:, None], truth), objective(y, truth))
    assert objective.metric(y[:, None], truth) == objective.metric(y, truth)
    np.testing.assert_array_equal(objective.starting_score(y[:, None]), objective.starting_score(y))


def test_one_number_weighs_every_class():
    _, y, truth = problem("classes")
    one, each = (XGBoostObjective(cylos.cross_entropy, weight=w) for w in (2.0, [2.0] * 3))
    np.testing.assert_array_equal(one(y, truth), each(y, truth))
    assert one.metric(y, truth) == each.metric(y, truth)
    np.testing.assert_array_equal(one.starting_score(y), each.starting_score(y))


@pytest.mark.parametrize("unit", [1e-8, 1])
@pytest.mark.parametrize("first_weight", [0, 1])
def test_the_order_of_many_rows_does_not_change_their_derivatives(unit, first_weight, rng):
    """Sorted data begins with rows that say nothing of the labels' scale."""
    labels = unit * np.concatenate([np.zeros(10_000), rng.standard_normal(10_000)])
    weight = np.repeat([first_weight, 1.0], 10_000)
    scores, objective = np.zeros_like(labels), XGBoostObjective(cylos.mse_loss)
    forwards = np.array(objective(labels, scores, weight))
    backwards = np.array(objective(labels[::-1], scores, weight[::-1]))
    np.testing.assert_allclose(forwards, backwards[:, ::-1], rtol=1e-10)
