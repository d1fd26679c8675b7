"""Checking class ids against the whole vocabulary, which no rank's kernels know of."""

from typing import Any

import torch
from torch import Tensor

from cylos.torch._sharded.shards import IGNORED


class Ids:
    """A list of class ids for each row, where a bad one stands as 0 and is noted."""

    def __init__(self, given: Tensor, classes: int, ignore_index: int | None, mask: Any) -> None:
        self._given, self._classes, self._ignore_index = given, classes, ignore_index
        exact, ids = given.double() if given.is_floating_point() else given.long(), given.long()
        counts = (
            torch.ones_like(ids, dtype=torch.bool)
            if ignore_index is None
            else exact != ignore_index
        )
        counts = counts & mask
        self._is_bad = counts & ((ids != exact) | (ids < 0) | (ids >= classes))
        self.ids = ids.where(~self._is_bad, 0).where(counts, IGNORED)
        # As in the kernels, a bad id that is not checked makes its row's results and gradient NaN.
        self.poison = torch.where(self._is_bad.any(-1), torch.nan, 1.0)

    def check(self) -> None:
        if self._is_bad.any():
            ignored = (
                "" if self._ignore_index is None else f" or ignore_index, {self._ignore_index}"
            )
            place = self._is_bad.nonzero()[0].tolist()
            raise ValueError(
                f"target has {self._given[tuple(place)].item()} for the row at {place[:-1]}, "
                f"expected a class id in [0, {self._classes}){ignored}"
            )
