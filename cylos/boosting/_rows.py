"""A loss's further arrays that have a value for each row, and which data they belong to.

A booster tells an objective nothing of its rows but their labels. So a set of arrays is known by
those, and data with other labels is refused: it may be a fold, a validation set or another order.
"""

from collections.abc import Mapping
from typing import TypedDict

import numpy as np

from cylos._core.arrays.conversion import Array, real_array

_TRIAL_QUANTILES = 0.1, 0.5, 0.9
_LARGEST_LABEL = 1e38  # in LightGBM, which also reads NaN as 0


class Rows(TypedDict):
    """It is a plain dict, since pickles hold it."""

    arrays: dict[str, Array]
    labels: Array | None  # as a booster holds them, or None until the first use shows them


def rows_for(arrays: Mapping[str, object], labels: Array | None = None) -> Rows:
    """Check and copy the arrays."""
    copies = {name: np.array(real_array(name, array)) for name, array in arrays.items()}
    lengths = {} if labels is None else {"target": len(labels)}
    for name, array in copies.items():
        if array.ndim not in (1, 2) or not array.size:
            raise ValueError(f"{name} has shape {array.shape}, expected (N,) or (N, K) for N rows")
        lengths[name] = len(array)
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{length} for {name}" for name, length in lengths.items())
        raise ValueError(f"the numbers of rows are {found}, expected them to be equal")
    return Rows(arrays=copies, labels=None if labels is None else _as_boosters_hold(labels))


def arrays_for(known: list[Rows], labels: Array, is_training: bool) -> dict[str, Array]:
    """Return the arrays of the rows that have these labels. The first set is for training."""
    training, held = known[0], _as_boosters_hold(labels)
    matches = [rows for rows in known if _has_labels(rows, len(labels), held)]
    may_be_first_use = training["labels"] is None and _length_of(training) == len(labels)
    if may_be_first_use and not matches:
        training["labels"] = held
        return training["arrays"]
    if not matches:
        raise ValueError(_refusal(training, len(labels)))
    # Until the training rows' labels are known, they could be the same as another set's.
    is_unsure = may_be_first_use and is_training
    arrays, *others = (rows["arrays"] for rows in matches + [training] * is_unsure)
    for name, array in arrays.items():
        if not all(np.array_equal(array, other[name], equal_nan=True) for other in others):
            remedy = "call starting_score with the first set's labels, or " * is_unsure
            raise ValueError(
                f"these labels could be those of two sets of rows, with another {name} in each: "
                f"{remedy}if both have the same labels, shuffle the rows of one"
            )
    return arrays


def lined_up(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    """Return it with the scores' shape. One value for a row serves all of its outputs."""
    if array.shape not in (shape, shape[:1], (shape[0], 1)):
        raise ValueError(f"{name} has shape {array.shape}, expected one per row, or {shape}")
    if array.shape == shape:
        return array
    return np.broadcast_to(array.reshape(shape[0], *[1] * (len(shape) - 1)), shape)


def typical_values(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return those of a few rows, which cover each array's usual range."""
    columns = {name: array.reshape(len(array), -1)[:, 0] for name, array in arrays.items()}
    chosen = [
        np.argsort(column)[[int(share * len(column)) for share in _TRIAL_QUANTILES]]
        for column in columns.values()
    ]
    return {name: column[np.concatenate(chosen)] for name, column in columns.items()}


def _as_boosters_hold(labels: Array) -> Array:
    narrow = np.clip(labels.ravel().astype(np.float32), -_LARGEST_LABEL, _LARGEST_LABEL)
    return np.nan_to_num(narrow, copy=False)


def _length_of(rows: Rows) -> int:
    return len(next(iter(rows["arrays"].values())))


def _has_labels(rows: Rows, length: int, held: Array) -> bool:
    own = rows["labels"]
    return own is not None and _length_of(rows) == length and np.array_equal(own, held)


def _refusal(training: Rows, length: int) -> str:
    names, own = " and ".join(training["arrays"]), _length_of(training)
    found = f"has {length} rows, expected the {own}"
    if length == own:
        found = "has other labels, or another order, than the rows"
    given = ", ".join(f"{name}=..." for name in training["arrays"])
    return (
        f"the data {found} that {names} was given for. For a validation set or a fold, "
        f"use objective.with_rows(its_labels, {given})"
    )
