"""Users' own losses train with the boosters' default parameters, whatever the labels' unit."""

import numpy as np
import pytest
from scipy.special import gammaln, log_expit

import cylos
from cylos.boosting import LightGBMObjective, XGBoostObjective
from tests.peers.test_boosting import problem
from tests.peers.test_boosting_against_built_ins import PREDICT, each_booster

ROBUST = {
    "pseudo-Huber": lambda x, t: np.sqrt(1 + (x - t) ** 2) - 1,
    "log-cosh": lambda x, t: np.logaddexp(x - t, t - x),
    "absolute": lambda x, t: abs(x - t),
    "quantile": lambda x, t: np.maximum(0.7 * (t - x), 0.3 * (x - t)),
    "insensitive": lambda x, t: np.maximum(abs(x - t) - 0.5, 0),
    "linex": lambda x, t: np.expm1((x - t) / 100) - (x - t) / 100,
    "Cauchy": lambda x, t: np.log1p((x - t) ** 2),
    "percentage": lambda x, t: abs((x - t) / t),
}
each_robust = pytest.mark.parametrize("name", ROBUST)


def far_groups(rng):
    """Return a feature, labels with unit noise, and their means."""
    group = rng.integers(4, size=800)
    mean = np.array([8.0, 40, 150, 600])[group]
    return group[:, None].astype(float), mean + rng.standard_normal(800), mean


@each_booster
@each_robust
def test_a_robust_loss_reaches_labels_far_from_the_start(make, name, rng):
    x, y, mean = far_groups(rng)
    # The far rows of these two have so little gradient that LightGBM counts them as none.
    fades = make is LightGBMObjective and name in ("Cauchy", "percentage")
    params = {"min_child_samples": 0} if fades else {}
    predictions = PREDICT[make](make(cylos.custom_loss(ROBUST[name])), x, y, x, **params)
    assert abs(predictions - mean).mean() < 1


@each_booster
@pytest.mark.parametrize("loss", [cylos.l1_loss, cylos.huber_loss, cylos.pinball_loss], ids=str)
def test_so_does_a_built_in_one(make, loss, rng):
    x, y, mean = far_groups(rng)
    assert abs(PREDICT[make](make(loss), x, y, x) - mean).mean() < 1


@each_booster
@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_a_built_in_formula_gets_the_built_in_steps(make, unit, rng):
    y, scores = unit * rng.standard_t(2, (2, 500, 2))
    weight = rng.integers(0, 3, 500)
    ours = make(cylos.custom_loss(ROBUST["quantile"]))(y, scores, weight)
    built_in = make(cylos.pinball_loss, quantile=0.7)(y, scores, weight)
    np.testing.assert_allclose(ours, built_in, rtol=1e-9)


@each_booster
@pytest.mark.parametrize("unit", [1e-6, 1, 1e9])
@pytest.mark.parametrize("power", [1, 2])
def test_a_relative_error_is_learnt_in_any_unit(make, power, unit):
    x, y, truth = problem("amounts")
    loss = cylos.custom_loss(lambda x, t: abs((x - t) / t) ** power)
    predictions = PREDICT[make](make(loss), x, unit * y, x) / unit
    assert loss(predictions, y) < loss(0.6 * np.exp(truth), y)  # near the best multiple of the mean


@each_booster
@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
@pytest.mark.parametrize("loss", [cylos.mse_loss, cylos.custom_loss(lambda x, t: (x - t) ** 2)])
def test_a_squared_error_is_learnt_in_any_unit(make, loss, unit):
    x, y, truth = problem("real")
    assert abs(PREDICT[make](make(loss), x, unit * y, x) / unit - truth).mean() < 1


def negative_binomial(x, t):
    return (t + 2.7) * np.logaddexp(x, 1) - t * x - gammaln(t + 2.7) + gammaln(t + 1)


@each_booster
@pytest.mark.parametrize(
    ("formula", "kind", "unit"),
    [
        *((lambda x, t: (x - t) ** 2, "real", unit) for unit in (1, 1e9)),
        *((lambda x, t: np.exp(x) - t * x, "counts", unit) for unit in (1e-3, 1, 1e6)),
        (negative_binomial, "counts", 1),
        (lambda x, t: np.logaddexp(x, 0) - t * x, "binary", 1),
        (lambda x, t: -log_expit(t * x), "signs", 1),
    ],
)
def test_squares_and_likelihoods_keep_their_derivatives(make, formula, kind, unit):
    _, y, truth = problem(kind)
    loss, y = cylos.custom_loss(formula), unit * y
    scores = truth + np.log(unit) if kind == "counts" else unit * truth
    grad, curvature = make(loss)(y, scores)
    exact, hessian = loss.grad_and_hessian_diag(scores, y, reduction="sum")
    np.testing.assert_array_equal(grad, exact)
    guarded = np.maximum(hessian, abs(exact) / np.maximum(abs(scores - y), 2))
    np.testing.assert_array_equal(curvature, guarded)


@each_booster
@pytest.mark.parametrize("unit", [1, 1e4])
def test_a_loss_that_needs_positive_scores_is_learnt_within_its_domain(make, unit):
    x, y, truth = problem("amounts")
    loss = cylos.custom_loss(lambda x, t: (np.log1p(x) - np.log1p(t)) ** 2)
    predictions = PREDICT[make](make(loss), x, unit * y, x)
    assert loss(predictions, unit * y) < 1.5 * loss(unit * np.exp(truth), unit * y)


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_a_bounded_loss_starts_among_its_labels(unit, rng):
    _, y, _ = far_groups(rng)
    welsch = cylos.custom_loss(lambda x, t: -np.expm1(-(((x - t) / unit / 10) ** 2)))
    start = XGBoostObjective(welsch).starting_score(unit * y)
    assert welsch(np.full_like(y, start), unit * y) < 0.8  # a quarter of the rows fit


@each_booster
@pytest.mark.parametrize("formula", [*ROBUST.values(), lambda x, t: ((x - t) / t) ** 2])
def test_weightless_rows_change_nothing(make, formula, rng):
    _, y, mean = far_groups(rng)
    objective, weight = make(cylos.custom_loss(formula)), rng.integers(0, 3, len(y))
    counts = weight > 0
    padded = objective(np.where(counts, y, np.nan), mean, weight)
    for got, right in zip(padded, objective(y[counts], mean[counts], weight[counts]), strict=True):
        np.testing.assert_allclose(got[counts], right, rtol=1e-12)
        assert not got[~counts].any()


@each_booster
@pytest.mark.parametrize("formula", [*ROBUST.values(), lambda x, t: (x - t) ** 2])
@pytest.mark.parametrize("weight", [None, [0, 0]])
@pytest.mark.parametrize("rows", [0, 2])
def test_a_perfect_fit_stays_put(make, formula, weight, rows):
    y = np.float32([1, 2])[:rows]
    grad, curvature = make(cylos.custom_loss(formula))(y, y, weight and weight[:rows])
    assert grad.tolist() == [0] * rows
    assert np.isfinite(curvature).all()
    assert (curvature > 0).tolist() == [weight is None] * rows
