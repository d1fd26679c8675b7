"""Draw docs/images/: the losses from cylos itself, and the speeds from the benchmarks' results."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import cylos
from benchmarks import report

DOCS = Path(__file__).parents[1] / "docs"
plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
plt.rcParams |= {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}

# Each panel has a target, and the losses that are drawn against it, with their options.
PANELS: dict[str, tuple[float, dict[str, dict[str, Any]]]] = {
    "Regression": (
        0,
        {
            **{f"{name}_loss": {} for name in ("mse", "l1", "huber", "log_cosh")},
            "smooth_l1_loss": {"beta": 2},
            "pinball_loss": {"quantile": 0.8},
        },
    ),
    "Two classes": (
        1,
        {
            "binary_cross_entropy_with_logits": {},
            "binary_cross_entropy": {},
            "sigmoid_focal_loss": {"alpha": None},
        },
    ),
    "Margins": (-1, {"soft_margin_loss": {}, "hinge_embedding_loss": {}}),
    "Likelihoods": (1, {"poisson_nll_loss": {}, "tweedie_loss": {}, "kl_div": {}}),
}
DOMAINS = {"binary_cross_entropy": (0.001, 1), "kl_div": (-3, 0)}


def save(figure: Any, name: str) -> None:
    figure.savefig(DOCS / "images" / name, metadata={"Date": None, "Creator": None})


def draw_losses() -> None:
    figure, panels = plt.subplots(2, 2, figsize=(9, 6), layout="constrained", sharey=True)
    for axes, (title, (target, losses)) in zip(panels.flat, PANELS.items(), strict=True):
        for name, options in losses.items():
            x = np.linspace(*DOMAINS.get(name, (-3, 3)), 121)
            y = getattr(cylos, name)(x, np.full_like(x, target), reduction="none", **options)
            axes.plot(x, y, label=", ".join([name, *(f"{k}={v}" for k, v in options.items())]))
        axes.set(title=f"{title}, with a target of {target}", xlabel="input", ylim=(0, 5))
        axes.legend(loc="upper center", frameon=True, edgecolor="none")
    save(figure, "losses.svg")


def draw_speeds() -> None:
    results = report.read()
    ratios = {name: round(report.lead(results[name]) or 0, 1) for name in report.HEADLINES}
    ratios = dict(sorted(ratios.items(), key=lambda item: item[1]))
    figure, axes = plt.subplots(figsize=(9, 0.8 + 0.25 * len(ratios)), layout="constrained")
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), list(ratios.values()), color=colours)
    axes.bar_label(bars, [f"{ratio:g}x" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="times as fast as the fastest peer")
    save(figure, "speed.svg")


if __name__ == "__main__":
    draw_losses()
    draw_speeds()
