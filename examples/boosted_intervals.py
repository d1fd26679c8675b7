"""Predict 80% intervals with XGBoost and LightGBM, by boosting the pinball loss at two quantiles.

The noise grows with one feature, so a good interval has to change its width as well as its centre.
"""

import numpy as np
from lightgbm import LGBMRegressor
from xgboost import XGBRegressor

import cylos
from cylos.boosting import LightGBMObjective, XGBoostObjective

QUANTILES = 0.1, 0.9
SETTINGS = {"n_estimators": 150, "learning_rate": 0.1, "max_depth": 3, "n_jobs": 1}


def draw(rng: np.random.Generator, rows: int) -> tuple[np.ndarray, np.ndarray]:
    x = rng.uniform(size=(rows, 2))
    return x, 100 + 10 * np.sin(6 * x[:, 0]) + rng.normal(scale=0.5 + 3 * x[:, 1])


def constant(quantile: float, x: np.ndarray, y: np.ndarray, new_x: np.ndarray) -> np.ndarray:
    return np.full(len(new_x), np.quantile(y, quantile))


def xgboost(quantile: float, x: np.ndarray, y: np.ndarray, new_x: np.ndarray) -> np.ndarray:
    objective = XGBoostObjective(cylos.pinball_loss, quantile=quantile)
    model = XGBRegressor(objective=objective, base_score=objective.starting_score(y), **SETTINGS)
    return model.fit(x, y).predict(new_x)


def lightgbm(quantile: float, x: np.ndarray, y: np.ndarray, new_x: np.ndarray) -> np.ndarray:
    objective = LightGBMObjective(cylos.pinball_loss, quantile=quantile)
    start = objective.starting_score(y)
    model = LGBMRegressor(objective=objective, verbose=-1, **SETTINGS)
    model.fit(x, y, init_score=np.full(len(y), start))
    return start + model.predict(new_x)  # LightGBM does not keep the starting score


def main() -> None:
    rng = np.random.default_rng(0)
    (x, y), (test_x, test_y) = draw(rng, 4000), draw(rng, 4000)
    print(f"{'':10}{'held-out coverage':>18}{'mean width':>12}")
    for predict in constant, xgboost, lightgbm:
        low, high = (predict(quantile, x, y, test_x) for quantile in QUANTILES)
        coverage = ((low <= test_y) & (test_y <= high)).mean()
        print(f"{predict.__name__:10}{coverage:18.1%}{(high - low).mean():12.2f}")


if __name__ == "__main__":
    main()
