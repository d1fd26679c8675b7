"""Boost a log-normal model of survival times, of which some are censored.

For a censored row, all that is known is that it outlived its time. XGBoost has this model as
`survival:aft`. LightGBM has none, and here trains with the same formula.
"""

from typing import NamedTuple

import lightgbm
import numpy as np
import xgboost
from scipy.special import log_ndtr

import cylos
from cylos.boosting import LightGBMObjective, XGBoostObjective

SIGMA, MOST_ROUNDS, PATIENCE = 0.7, 500, 20
SETTINGS = {"learning_rate": 0.05, "max_depth": 3, "nthread": 1}


@cylos.custom_loss
def log_normal(mu: np.ndarray, time: np.ndarray, died: np.ndarray, *, sigma: float) -> np.ndarray:
    z = (np.log(time) - mu) / sigma
    of_death = z**2 / 2 + np.log(time * sigma * np.sqrt(2 * np.pi))
    return np.where(died, of_death, -log_ndtr(-z))


class Patients(NamedTuple):
    x: np.ndarray
    time: np.ndarray
    died: np.ndarray


def draw(rng: np.random.Generator, rows: int) -> Patients:
    x = rng.uniform(-1, 1, (rows, 4))
    life = rng.lognormal(2 + np.sin(3 * x[:, 0]) + x[:, 1] * (x[:, 2] > 0), SIGMA)
    follow_up = rng.uniform(2, 30, rows)
    return Patients(x, np.minimum(life, follow_up), life <= follow_up)


def constant(train: Patients, valid: Patients, new_x: np.ndarray) -> np.ndarray:
    objective = XGBoostObjective(log_normal, died=train.died, sigma=SIGMA)
    return np.full(len(new_x), objective.starting_score(train.time))


def xgboost_aft(train: Patients, valid: Patients, new_x: np.ndarray) -> np.ndarray:
    data = [
        xgboost.DMatrix(x, label_lower_bound=time, label_upper_bound=np.where(died, time, np.inf))
        for x, time, died in (train, valid)
    ]
    params = {"objective": "survival:aft", "aft_loss_distribution_scale": SIGMA}
    return _with_xgboost(params | {"base_score": np.median(train.time)}, *data, new_x)


def xgboost_with_cylos(train: Patients, valid: Patients, new_x: np.ndarray) -> np.ndarray:
    objective = XGBoostObjective(log_normal, died=train.died, sigma=SIGMA)
    objective = objective.with_rows(valid.time, died=valid.died)
    data = [xgboost.DMatrix(x, time) for x, time, _ in (train, valid)]
    params = {"base_score": objective.starting_score(train.time), "disable_default_eval_metric": 1}
    return _with_xgboost(params, *data, new_x, obj=objective, custom_metric=objective.metric)


def _with_xgboost(
    params: dict, train: xgboost.DMatrix, valid: xgboost.DMatrix, new_x: np.ndarray, **own: object
) -> np.ndarray:
    stop = xgboost.callback.EarlyStopping(rounds=PATIENCE, save_best=True)
    watching = {"evals": [(valid, "valid")], "callbacks": [stop], "verbose_eval": False}
    model = xgboost.train(SETTINGS | params, train, MOST_ROUNDS, **watching, **own)
    return model.predict(xgboost.DMatrix(new_x), output_margin=True)


def lightgbm_with_cylos(train: Patients, valid: Patients, new_x: np.ndarray) -> np.ndarray:
    objective = LightGBMObjective(log_normal, died=train.died, sigma=SIGMA)
    objective = objective.with_rows(valid.time, died=valid.died)
    start = objective.starting_score(train.time)
    data = [lightgbm.Dataset(x, time, init_score=0 * time + start) for x, time, _ in (train, valid)]
    params = SETTINGS | {"objective": objective, "metric": "None", "verbose": -1}
    stop = lightgbm.early_stopping(PATIENCE, verbose=False)
    watching = {"valid_sets": data[1:], "feval": objective.metric, "callbacks": [stop]}
    model = lightgbm.train(params, data[0], MOST_ROUNDS, **watching)
    return start + model.predict(new_x, num_threads=1)  # LightGBM does not keep the starting score


def held_out_losses() -> dict[str, float]:
    rng = np.random.default_rng(0)
    train, valid, test = (draw(rng, 4000) for _ in range(3))
    return {
        fit.__name__: log_normal(fit(train, valid, test.x), test.time, test.died, sigma=SIGMA)
        for fit in (constant, xgboost_aft, xgboost_with_cylos, lightgbm_with_cylos)
    }


if __name__ == "__main__":
    print("Held-out negative log-likelihood")
    for name, loss in held_out_losses().items():
        print(f"{name:20}{loss:8.4f}")
