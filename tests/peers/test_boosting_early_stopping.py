"""XGBoost stops at the round of least loss, whatever the loss is called."""

import pickle

import numpy as np
import pytest
import xgboost

import cylos
from cylos.boosting import LightGBMObjective, XGBoostObjective
from tests.peers.test_boosting import problem

ROUNDS, PATIENCE = 100, 5
REPORTED_AS = {
    "prediction_error": "loss_prediction_error",
    "map_error": "loss_map_error",
    "mape_loss": "loss_mape_loss",
    "auction_loss": "loss_auction_loss",
    "ndcg_surrogate": "loss_ndcg_surrogate",
    "mape": "mape",
    "squared error: 2": "squared_error__2",
}


def squared_error_named(name):
    def formula(input, target):
        return (input - target) ** 2

    formula.__name__ = name
    return cylos.custom_loss(formula)


def with_estimator(objective, metric, x, y):
    model = xgboost.XGBRegressor(objective=objective, eval_metric=metric, n_jobs=1)
    model.set_params(n_estimators=ROUNDS, early_stopping_rounds=PATIENCE, base_score=0)
    model.fit(x[:400], y[:400], eval_set=[(x[400:], y[400:])], verbose=False)
    return model.evals_result()["validation_0"], model.best_iteration


def with_train(objective, metric, x, y):
    data, held_out = xgboost.DMatrix(x[:400], y[:400]), xgboost.DMatrix(x[400:], y[400:])
    history, custom = {}, {"obj": objective, "custom_metric": metric, "verbose_eval": False}
    watch = {"evals": [(held_out, "test")], "evals_result": history}
    model = xgboost.train(
        {"nthread": 1}, data, ROUNDS, early_stopping_rounds=PATIENCE, **custom, **watch
    )
    return history["test"], model.best_iteration


def with_cv(objective, metric, x, y):
    custom = {"obj": objective, "custom_metric": metric, "early_stopping_rounds": PATIENCE}
    table = xgboost.cv({"nthread": 1}, xgboost.DMatrix(x, y), ROUNDS, as_pandas=False, **custom)
    history = {key[5:-5]: table[key] for key in table if key[:5] + key[-5:] == "test--mean"}
    return history, len(history["rmse"]) - 1  # the table ends at the best round


@pytest.mark.parametrize("train", [with_estimator, with_train, with_cv])
@pytest.mark.parametrize("name", REPORTED_AS)
def test_the_best_round_has_the_least_loss(train, name):
    objective = XGBoostObjective(squared_error_named(name))
    history, best = train(objective, objective.metric, *problem("real")[:2])
    losses = history[REPORTED_AS[name]]
    assert best == np.argmin(losses)
    assert losses[best] < losses[0] / 10


def test_lightgbm_is_told_the_direction_and_keeps_the_name():
    metric = LightGBMObjective(squared_error_named("prediction_error")).metric
    assert metric([1.0], [3.0]) == ("prediction_error", 4, False)


@cylos.custom_loss
def prediction_error(input, target):
    return (input - target) ** 2


def test_a_pickled_metric_keeps_its_safe_name():
    metric = pickle.loads(pickle.dumps(XGBoostObjective(prediction_error).metric))
    assert metric.__name__ == "loss_prediction_error"


def test_a_tiny_loss_stops_well_in_larger_units():
    """XGBoost keeps six decimals of a custom metric. This is the remedy that the docs give."""
    (x, y, _), objective = problem("real"), XGBoostObjective(cylos.l1_loss)

    def nano_loss(*arrays, **weights):
        return 1e9 * objective.metric(*arrays, **weights)

    history, best = with_estimator(objective, nano_loss, x, 1e-9 * y)
    assert history["nano_loss"][best] < 1.2  # the noise alone gives 0.8
