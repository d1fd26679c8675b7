"""The calls that are timed, by asv and by compare.py."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .catalogue import LOSSES, Shape

DTYPES = {
    np.dtype(t).name: np.dtype(t) for t in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)
}


class Case(NamedTuple):
    function: str
    shape: Shape
    dtype: str = "float32"
    options: Mapping[str, Any] = {}

    @property
    def name(self) -> str:
        size = "x".join(
            f"2^{n.bit_length() - 1}" if n >= 2**20 and n.bit_count() == 1 else str(n)
            for n in self.shape
        )
        details = [f"{key}={value}" for key, value in self.options.items()]
        return " ".join([self.function, size, *details, self.dtype]).removesuffix(" float32")

    def arguments(self) -> tuple[np.ndarray, ...]:
        rng = np.random.default_rng(0)
        arrays = LOSSES[self.function].sample(rng, self.shape, self.options.get("axis", -1))
        return tuple(a.astype(DTYPES[self.dtype]) if a.dtype.kind == "f" else a for a in arrays)

    def call(self, *arguments: np.ndarray) -> Callable[[], Any]:
        """Return a function that computes the case's results with cylos."""
        method, options = LOSSES[self.function].loss.value_and_grad, self.options
        return lambda: method(*arguments, **options)


ELEMENTWISE = [name for name, entry in LOSSES.items() if not entry.over_classes]
LOGITS = "binary_cross_entropy_with_logits"

CASES = {
    case.name: case
    for case in [
        *(Case(name, (2**20,)) for name in ELEMENTWISE),
        Case("cross_entropy", (100000, 10)),
        Case("cross_entropy", (1024, 1024)),
        Case("cross_entropy", (512, 50257)),
        Case("cross_entropy", (8, 21, 256, 256), options={"axis": 1}),
        *(Case(name, (2**24,)) for name in ELEMENTWISE),
        Case(LOGITS, (2**20,), "float64"),
        Case("cross_entropy", (1024, 1024), "float64"),
        *(Case(LOGITS, (2**24,), half) for half in ("float16", "bfloat16")),
        *(Case("cross_entropy", (512, 50257), half) for half in ("float16", "bfloat16")),
        Case(LOGITS, (256,)),
        Case("cross_entropy", (32, 10)),
    ]
}
