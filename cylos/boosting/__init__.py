"""Losses as custom objectives and metrics for XGBoost and LightGBM. Neither is imported here."""

from cylos.boosting._objective import LightGBMObjective, XGBoostObjective

__all__ = ["LightGBMObjective", "XGBoostObjective"]
