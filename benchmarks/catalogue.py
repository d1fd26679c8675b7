"""The table of losses. A row here puts a loss through the tests and the benchmarks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import cylos

Shape = tuple[int, ...]
Sampler = Callable[[np.random.Generator, Shape], np.ndarray]


def scores(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return 2 * rng.standard_normal(shape)


def probabilities(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.uniform(0.01, 0.99, shape)


def coin_flips(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.integers(0, 2, shape).astype(float)


def signs(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return 2 * coin_flips(rng, shape) - 1


def counts(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.integers(0, 6, shape).astype(float)


def amounts(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.uniform(0.1, 4, shape)


def log_amounts(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.uniform(-3, 3, shape)


def weights(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.uniform(0.25, 2, shape)


def label_lists(rng: np.random.Generator, shape: Shape, labels: int | None = None) -> np.ndarray:
    """Rows of class ids, ended by -1: any ids and number of them, or `labels` distinct ones."""
    classes = shape[-1] if shape else 1
    if labels is None:
        ids, ends = rng.integers(0, classes, shape), rng.integers(0, classes + 1, shape)
        return np.where(np.arange(classes) == ends[..., :1], -1, ids) if shape else ids - ends
    return np.where(np.arange(classes) < labels, rng.random(shape).argsort(), -1)


class Entry(NamedTuple):
    name: str
    input: Sampler
    targets: Sequence[Sampler]  # the kinds of target that have input's shape
    options: Mapping[str, Sequence[Any]] = {}  # values worth trying for each scalar option
    arrays: Sequence[str] = ()  # its own array options
    over_classes: bool = False  # it takes class ids, and one weight for each class
    has_axis: bool = False
    over_rows: bool = False  # a sample is a row, and the last axis is not empty
    max_ndim: int = 4

    @property
    def loss(self) -> Any:
        return getattr(cylos, self.name)

    @property
    def has_hessian(self) -> bool:
        return hasattr(self.loss, "grad_and_hessian_diag")

    def sample(
        self, rng: np.random.Generator, shape: Shape, axis: int = -1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a typical input and target."""
        input = np.asarray(self.input(rng, shape))
        if self.over_classes:
            return input, np.asarray(rng.integers(0, shape[axis], np.delete(shape, axis)))
        return input, np.asarray(self.targets[0](rng, shape))


LOSSES = {
    entry.name: entry
    for entry in [
        Entry("mse_loss", scores, [scores], arrays=["weight"]),
        Entry("l1_loss", scores, [scores], arrays=["weight"]),
        Entry("huber_loss", scores, [scores], {"delta": [0.25, 3.0]}, ["weight"]),
        Entry("smooth_l1_loss", scores, [scores], {"beta": [0.0, 0.3, 4.0]}),
        Entry("log_cosh_loss", scores, [scores]),
        Entry("pinball_loss", scores, [scores], {"quantile": [0.0, 0.9]}),
        Entry("binary_cross_entropy", probabilities, [coin_flips, probabilities], {}, ["weight"]),
        Entry(
            "binary_cross_entropy_with_logits",
            scores,
            [coin_flips, probabilities],
            {"label_smoothing": [0.1, 1.0]},
            ["weight", "pos_weight"],
        ),
        Entry(
            "sigmoid_focal_loss",
            scores,
            [coin_flips, probabilities],
            {"alpha": [None, 0.9], "gamma": [0.0, 0.5, 3.0]},
        ),
        Entry("soft_margin_loss", scores, [signs, probabilities]),
        Entry("hinge_embedding_loss", scores, [signs, coin_flips], {"margin": [-0.5, 2.0]}),
        Entry("kl_div", scores, [probabilities, coin_flips], {"log_target": [True]}),
        Entry(
            "poisson_nll_loss",
            amounts,
            [counts, amounts],
            {"log_input": [False], "full": [True], "eps": [0.01]},
        ),
        Entry("tweedie_loss", log_amounts, [amounts], {"power": [-1.0, 0.0, 1.0, 1.1, 2.0, 3.0]}),
        Entry(
            "cross_entropy",
            scores,
            [probabilities, coin_flips],
            {
                "label_smoothing": [0.1, 1.0],
                "ignore_index": [0, 1, None],
                "z_loss": [1e-4, 0.5],
                "softcap": [1.5, 30.0],
            },
            ["weight"],
            over_classes=True,
            has_axis=True,
        ),
        Entry(
            "nll_loss",
            scores,
            [],
            {"ignore_index": [0, 1, None]},
            ["weight"],
            over_classes=True,
            has_axis=True,
        ),
        Entry(
            "multi_margin_loss",
            scores,
            [],
            {"p": [2], "margin": [0.25, 3.0]},
            ["weight"],
            over_classes=True,
            max_ndim=2,
        ),
        Entry(
            "multilabel_soft_margin_loss",
            scores,
            [coin_flips, probabilities],
            arrays=["weight"],
            over_rows=True,
        ),
        Entry("multilabel_margin_loss", scores, [label_lists], over_rows=True, max_ndim=2),
        Entry(
            "sigmoid_cross_entropy_with_logits",
            scores,
            [coin_flips, probabilities, scores],
            {"log_D_trick": [True], "unjoined_lr_loss": [True]},
            ["weight"],
            over_rows=True,
        ),
    ]
}
