"""The registered ops that only the programs which other releases exported have a use for."""

from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any

from cylos.torch._catalogue import Entry

# An op's name, its parameters' types, its number of results, and what computes them.
Overload = tuple[str, dict[str, str], int, Callable[..., Any]]

LOSSES_OF_FORMAT_1 = (
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "hinge_embedding_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "linear_cross_entropy",
    "log_cosh_loss",
    "mse_loss",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "multilabel_soft_margin_loss",
    "nll_loss",
    "pinball_loss",
    "poisson_nll_loss",
    "sigmoid_cross_entropy_with_logits",
    "sigmoid_focal_loss",
    "smooth_l1_loss",
    "soft_margin_loss",
    "tweedie_loss",
)
# Format 2 calls these without `batch_dims`, and with `axis` straight after the arrays.
_UNBATCHED_IN_FORMAT_2 = ("token_statistics", "linear_token_statistics")
# Stored programs pass their arguments by position, and lack these keywords. They also lack the
# tensors that stand for float options, so those can still come last.
_LATER_OPTIONS = {
    "dice_loss": (
        *("activation", "per_sample", "include_background", "weight", "alpha", "beta"),
        "cross_entropy_weight",
    ),
    "distillation_loss": ("softcap", "teacher_softcap"),
    "token_statistics": ("softcap",),
    "linear_cross_entropy": ("logit_scale", "max_memory"),
    "linear_distillation_loss": (
        *("softcap", "teacher_softcap", "logit_scale", "teacher_logit_scale", "max_memory"),
    ),
    "linear_token_statistics": ("softcap", "logit_scale", "max_memory"),
}


def later_options(entry: Entry) -> dict[str, Any]:
    """Return the defaults of those that must come after all that a stored program gives."""
    return {name: entry.defaults[name] for name in _LATER_OPTIONS.get(entry.name, ())}


def overload_for(name: str, method: str) -> str:
    """Return the name of a method's op. Stored programs have taken some of the plain ones."""
    if method == "__call__":
        return f"{name}.batched" if name in _UNBATCHED_IN_FORMAT_2 else name
    return f"{name}_{method}" if method == "hessian_vector_product" else f"{name}_{method}.masked"


def stored_overloads(entry: Entry) -> Iterator[Overload]:
    grad = entry.ops["grad"]
    if entry.name in LOSSES_OF_FORMAT_1:
        # It has no `reduce_axes`, and returns the loss's default gradients alone.
        mask = [name in entry.predictions for name in entry.differentiable]
        names = [name for name in grad.types if name not in ("reduce_axes", "output_mask")]
        yield _calling(grad, f"{entry.name}_grad", names, mask, output_mask=mask)
    if entry.name in _UNBATCHED_IN_FORMAT_2:
        first = [name for name in (*entry.tensors, "axis") if name in entry.types]
        for op, name, results in [
            (entry.ops["__call__"], entry.name, entry.declaration.results),
            (grad, f"{entry.name}_grad", entry.differentiable),
        ]:
            names = [n for n in dict.fromkeys([*first, *op.types]) if n != "batch_dims"]
            yield _calling(op, name, names, [True] * len(results), batch_dims=0)


def _calling(
    op: Any, name: str, parameters: list[str], returned: list[bool], **fixed: Any
) -> Overload:
    parameters = [name for name in parameters if name not in op.defaults]
    fixed |= op.defaults

    def kernel(*given: Any) -> Any:
        results = [*compress(op(dict(zip(parameters, given, strict=True), **fixed)), returned)]
        return results[0] if len(results) == 1 else tuple(results)

    return name, {parameter: op.types[parameter] for parameter in parameters}, sum(returned), kernel
