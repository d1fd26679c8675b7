"""Objectives of more than two arrays: survival, and values that must stay with their rows."""

import copy
import inspect
import json
import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

import cylos
from cylos.boosting import LightGBMObjective, XGBoostObjective
from examples import survival
from examples.survival import log_normal
from tests.peers.test_boosting_against_built_ins import PREDICT, each_booster

QUIET = {"verbose": -1, "num_threads": 1, "metric": "None"}


@pytest.fixture
def train(rng):
    return survival.draw(rng, 300)


@pytest.fixture
def valid(rng, train):
    return survival.draw(rng, len(train.time))


def objective_for(make, patients):
    return make(log_normal, died=patients.died, sigma=0.7)


def value_of(found):
    return found[1] if isinstance(found, tuple) else found


def xgboost_s_derivatives(score, time, died, sigma):
    """A tree of one row has its Hessian as the cover, and -gradient / (Hessian + 1) as the leaf."""
    bounds = {"label_lower_bound": [time], "label_upper_bound": [time if died else np.inf]}
    data = xgboost.DMatrix([[0.0]], base_margin=[score], **bounds)
    params = {"objective": "survival:aft", "aft_loss_distribution_scale": sigma, "nthread": 1}
    model = xgboost.train(params | {"eta": 1, "min_child_weight": 0}, data, 1)
    leaf = json.loads(model.get_dump(with_stats=True, dump_format="json")[0])
    return -leaf["leaf"] * (leaf["cover"] + 1), leaf["cover"]


@pytest.mark.parametrize("died", [True, False])
@pytest.mark.parametrize("sigma", [0.7, 1.5])
def test_the_gradients_are_xgboost_s_own(died, sigma):
    scores = np.log(6) + sigma * np.linspace(-4.5, 4.5, 12)
    time = np.full_like(scores, 6)
    wanted = np.transpose([xgboost_s_derivatives(score, 6, died, sigma) for score in scores])
    found = log_normal.grad_and_hessian_diag(scores, time, died, sigma=sigma, reduction="sum")
    assert_allclose(found, wanted, rtol=1e-4)
    grad, curvature = XGBoostObjective(log_normal, died=died, sigma=sigma)(time, scores)
    assert_array_equal(grad, found[0])
    assert (curvature >= found[1]).all()


def test_the_example_reaches_xgboost_s_own_likelihood():
    losses = survival.held_out_losses()
    assert losses["xgboost_aft"] < 0.85 * losses["constant"]
    for name in "xgboost_with_cylos", "lightgbm_with_cylos":
        assert losses[name] == pytest.approx(losses["xgboost_aft"], rel=0.01)


@each_booster
@pytest.mark.parametrize("form", [np.asarray, list, pd.Series, lambda a: 1.0 * a[:, None]])
def test_objective_metric_and_start_all_read_them(make, form, train, rng):
    weight, scores = rng.integers(0, 3, 300), rng.standard_normal(300)
    objective = make(log_normal, died=form(train.died), sigma=0.7)
    keywords = {"died": train.died, "sigma": 0.7, "sample_weight": weight}
    grad = log_normal.grad(scores, train.time, reduction="sum", **keywords)
    assert_array_equal(objective(train.time, scores, weight)[0], grad)
    found = value_of(objective.metric(train.time, scores, weight))
    assert found == log_normal(scores, train.time, **keywords)
    start = np.full(300, objective.starting_score(train.time, weight))
    assert abs(log_normal.grad(start, train.time, **keywords).sum()) < 1e-12


@each_booster
def test_a_row_without_weight_may_hold_anything(make, rng):
    y, scores, weight = rng.poisson(3, 50), rng.standard_normal(50), rng.integers(0, 2, 50)
    counts, results = rng.uniform(1, 5, 50), []
    for junk in 1, -7, np.nan:
        given = np.where(weight, counts, junk)
        objective = make(cylos.negative_binomial_nll_loss, total_count=given)
        results.append(
            [*np.ravel(objective(y, scores, weight)), objective.starting_score(y, weight)]
        )
    assert results[0] == results[1] == results[2]


@each_booster
@pytest.mark.parametrize("rows", [500, 20000])
def test_they_follow_their_rows_through_a_robust_recipe(make, rows, rng):
    """It samples the rows, and takes them in blocks."""
    y, scores = rng.standard_t(2, (2, rows, 2))
    scores[::7], quantile = y[::7], rng.choice([0.25, 0.75], rows)
    loss = cylos.custom_loss(lambda x, t, q: np.maximum(q * (t - x), (1 - q) * (x - t)))
    grad, curvature = make(loss, q=quantile)(y, scores)
    plain = loss.grad(scores, y, quantile[:, None], reduction="sum") * (scores != y)
    factor = abs(grad).max(axis=0) / 0.75
    assert_allclose(grad, factor * plain)
    assert (curvature > 0).all()
    constant = make(loss, q=np.full(rows, 0.75))(y, scores)
    assert_allclose(constant, make(cylos.pinball_loss, quantile=0.75)(y, scores), rtol=1e-9)


@each_booster
@pytest.mark.parametrize("per_row", [False, True])
def test_the_negative_binomial_is_boosted(make, per_row, rng):
    x = rng.uniform(-1, 1, (3000, 2))
    truth, r = 3 + 2 * np.sign(x[:, 0]), rng.uniform(1, 9, 3000) if per_row else 2.0
    y = rng.negative_binomial(r, r / (r + np.exp(truth)))
    loss = cylos.negative_binomial_nll_loss
    objective = make(loss, total_count=r)
    start = np.full(3000, objective.starting_score(y))
    assert abs(loss.grad(start, y, r, wrt="input").sum()) < 1e-10
    predictions = PREDICT[make](objective, x, y, x, max_depth=1)
    assert abs(predictions - truth).mean() < 0.1
    assert_allclose(objective.inverse_link(predictions), np.exp(predictions))
    assert objective(y, truth)[1].min() > 0


@each_booster
def test_a_gaussian_loss_weighs_rows_by_their_precision(make, rng):
    y, scores, var = *rng.standard_normal((2, 50)), rng.uniform(0.1, 1, 50)
    objective = make(cylos.gaussian_nll_loss, var=var)
    assert_allclose(objective(y, scores), make(cylos.mse_loss)(y, scores, 1 / var))
    assert objective.starting_score(y) == pytest.approx(np.average(y, weights=1 / var))


@each_booster
@pytest.mark.parametrize("unit", [1e-6, 1e2, 1e6])
def test_a_gaussian_loss_is_learnt_in_any_unit(make, unit, rng):
    x, deviation = rng.uniform(-1, 1, (2000, 1)), rng.uniform(0.1, 0.3, 2000)
    y = unit * rng.normal(3 * x[:, 0], deviation)
    objective = make(cylos.gaussian_nll_loss, var=(unit * deviation) ** 2, eps=0)
    assert abs(PREDICT[make](objective, x, y, x) / unit - 3 * x[:, 0]).mean() < 0.1


def fit_natively(objective, train, valid):
    """Return the metric's last value on the validation set, and the scores that it was for."""
    log = {}
    if isinstance(objective, XGBoostObjective):
        data = [xgboost.DMatrix(each.x, each.time) for each in (train, valid)]
        keywords = {"obj": objective, "custom_metric": objective.metric, "verbose_eval": False}
        watched = {"evals": [(data[1], "valid")], "evals_result": log}
        scores = xgboost.train({"nthread": 1}, data[0], 3, **watched, **keywords).predict(data[1])
    else:
        data = [lightgbm.Dataset(each.x, each.time) for each in (train, valid)]
        keywords = {"feval": objective.metric, "callbacks": [lightgbm.record_evaluation(log)]}
        params = QUIET | {"objective": objective}
        model = lightgbm.train(params, data[0], 3, data[1:], ["valid"], **keywords)
        scores = model.predict(valid.x, num_threads=1)
    return log["valid"]["log_normal"][-1], scores


@each_booster
def test_a_validation_set_of_the_same_length_is_refused_until_it_has_its_own(make, train, valid):
    with pytest.raises(ValueError, match=r"other labels.*with_rows\(its_labels, died=\.\.\.\)"):
        fit_natively(objective_for(make, train), train, valid)
    objective = objective_for(make, train).with_rows(valid.time, died=valid.died)
    found, scores = fit_natively(objective, train, valid)
    assert found == pytest.approx(log_normal(scores, valid.time, valid.died, sigma=0.7), rel=1e-5)


@each_booster
def test_so_it_is_in_a_cloned_estimator(make, train, valid):
    def fit(objective):
        if make is XGBoostObjective:
            model = xgboost.XGBRegressor(
                objective=objective, eval_metric=objective.metric, n_jobs=1
            )
            return clone(model).fit(train.x, train.time, eval_set=[valid[:2]], verbose=False)
        model = clone(lightgbm.LGBMRegressor(objective=objective, n_jobs=1, verbose=-1))
        has_eval_x = "eval_X" in inspect.signature(model.fit).parameters  # from LightGBM 4.7
        sets = (
            {"eval_X": valid.x, "eval_y": valid.time} if has_eval_x else {"eval_set": [valid[:2]]}
        )
        return model.fit(train.x, train.time, eval_metric=objective.metric, **sets)

    with pytest.raises(ValueError, match="other labels"):
        fit(objective_for(make, train))
    model = fit(objective_for(make, train).with_rows(valid.time, died=valid.died))
    [log] = model.evals_result_.values()
    wanted = log_normal(model.predict(valid.x), valid.time, valid.died, sigma=0.7)
    assert log["log_normal"][-1] == pytest.approx(wanted, rel=1e-5)


def test_folds_and_subsets_are_refused(train):
    ours, theirs = objective_for(XGBoostObjective, train), objective_for(LightGBMObjective, train)
    message = "the data has 200 rows, expected the 300 that died was given for"
    with pytest.raises(ValueError, match=message):
        xgboost.cv({"nthread": 1}, xgboost.DMatrix(train.x, train.time), 2, obj=ours)
    params, data = QUIET | {"objective": theirs}, lightgbm.Dataset(train.x, train.time)
    with pytest.raises(ValueError, match=message):
        lightgbm.cv(params, data, 2, nfold=3, stratified=False)
    with pytest.raises(ValueError, match=message):
        lightgbm.train(params, data.subset(range(200)), 2)
    model = xgboost.XGBRegressor(objective=ours, n_jobs=1)
    with pytest.raises(ValueError, match=message):
        cross_val_score(model, train.x, train.time, cv=3, error_score="raise")


def test_folds_train_once_they_are_known(train):
    objective, halves = objective_for(XGBoostObjective, train), [*np.arange(300).reshape(2, -1)]
    for rows in halves:
        objective = objective.with_rows(train.time[rows], died=train.died[rows])
    data, folds = xgboost.DMatrix(train.x, train.time), [(*halves,), (*halves[::-1],)]
    keywords = {"obj": objective, "custom_metric": objective.metric, "folds": folds}
    losses = xgboost.cv({"nthread": 1}, data, 5, **keywords)["test-log_normal-mean"]
    assert losses.is_monotonic_decreasing


@each_booster
def test_another_order_is_refused_also_by_copies(make, train):
    objective = objective_for(make, train)
    objective.starting_score(train.time)
    for each in objective, copy.deepcopy(objective), pickle.loads(pickle.dumps(objective)):
        with pytest.raises(ValueError, match="other labels, or another order"):
            each(train.time[::-1], np.zeros(300))
        assert_array_equal(each(train.time, np.zeros(300)), objective(train.time, np.zeros(300)))


@each_booster
def test_sets_that_cannot_be_told_apart_are_refused(make, train):
    objective = objective_for(make, train).with_rows(train.time, died=~train.died)
    with pytest.raises(ValueError, match="two sets of rows, with another died in each"):
        objective(train.time, np.zeros(300))


@each_booster
def test_another_set_of_the_same_length_trains_once_the_first_is_known(make, train, valid):
    objective = objective_for(make, train).with_rows(valid.time, died=valid.died)
    with pytest.raises(ValueError, match="call starting_score with the first set's labels"):
        objective.starting_score(valid.time)
    for each in train, valid:
        wanted = objective_for(make, each).starting_score(each.time)
        assert objective.starting_score(each.time) == wanted


@each_booster
def test_an_objective_keeps_its_own_copy_and_pickles_all_of_its_rows(make, train, valid):
    objective = objective_for(make, train).with_rows(valid.time, died=valid.died)
    wanted = [log_normal(0 * t, t, died, sigma=0.7) for _, t, died in (train, valid)]
    train.died[:] = valid.died[:] = False
    pickled = pickle.dumps(objective.metric)
    assert b"cylos.boosting._" not in pickled
    found = [pickle.loads(pickled)(each.time, np.zeros(300)) for each in (train, valid)]
    assert [*map(value_of, found)] == wanted


def test_bad_arrays(train):
    with pytest.raises(TypeError, match=r"died is missing.*a number, or one value for each"):
        XGBoostObjective(log_normal, sigma=1)
    with pytest.raises(TypeError, match="died has dtype <U3"):
        XGBoostObjective(log_normal, sigma=1, died=["yes"])
    with pytest.raises(ValueError, match=r"died has shape \(0,\)"):
        XGBoostObjective(log_normal, sigma=1, died=[])
    with pytest.raises(ValueError, match=r"died has shape \(300, 2\), expected one per row"):
        XGBoostObjective(log_normal, sigma=1, died=np.ones((300, 2)))(train.time, train.time)
    with pytest.raises(ValueError, match=r"total_count\[1\] is -1"):
        XGBoostObjective(cylos.negative_binomial_nll_loss, total_count=[1, -1])([1, 2], [0.0, 0])
    with pytest.raises(ValueError, match=r"died\[1\] is nan, expected a number"):
        XGBoostObjective(log_normal, sigma=1, died=[1, np.nan]).starting_score([1, 2])
    objective = objective_for(XGBoostObjective, train)
    with pytest.raises(ValueError, match="rows are 300 for target, 5 for died"):
        objective.with_rows(train.time, died=train.died[:5])
    with pytest.raises(TypeError, match=r"is given event, expected .*: died"):
        objective.with_rows(train.time, event=train.died)
