"""Putting a row operator over a linear head, and checking a call before any product is taken."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

import numpy as np

from cylos._core.arrays.conversion import Array, stand_in
from cylos._core.arrays.views import require_real
from cylos._core.calls.callers import Caller
from cylos._core.calls.prepared import Call, run
from cylos._core.declarations.arguments import Argument, CoreAxis, Extent
from cylos._core.declarations.operator import Check, Declaration, Selection, Views
from cylos._core.declarations.options import byte_count, finite_positive, optional
from cylos._core.loss import Loss
from cylos._core.operator import Differentiable, define
from cylos._core.planning.aligned_call import AlignedCall, aligned_call
from cylos._core.planning.batching import Batching
from cylos._ops.head.layers import LAYER, Layer
from cylos._ops.head.loop import run_in_chunks
from cylos._ops.head.rows import Rows

_OPTIONS: dict[str, Check] = {
    "logit_scale": finite_positive,
    "teacher_logit_scale": finite_positive,
    "max_memory": optional(byte_count),
}


def over_linear_head(
    operator: Differentiable[Any], **layers: Layer
) -> Callable[[Callable[..., Selection]], Any]:
    """Decorate a definition. Each keyword is an argument of `operator` that a layer gives."""
    of_logits = operator._declaration
    arrays = {n: a._replace(differentiable=False) for n, a in of_logits.arrays.items()}
    arrays |= {name: Argument(Extent.OWN) for layer in layers.values() for name in layer}
    arrays["input"] = Argument()  # which sets the precision, and all of the samples' axes
    options = {**of_logits.options, **_OPTIONS}

    def decorate(definition: Callable[..., Selection]) -> Differentiable[Any]:
        names = inspect.signature(definition).parameters
        declaration = replace(
            of_logits,
            arrays={name: arrays[name] for name in names if name in arrays},
            options={name: options[name] for name in names if name in options},
            core_axis=CoreAxis.LAST,
            wrt=tuple(LAYER),
            head=LinearHead(of_logits, layers),
        )
        # A Hessian by the logits would not give one by the layer's arrays.
        return define(Loss if of_logits.is_loss else Differentiable, declaration, definition)

    return decorate


def within(max_memory: int | None, selection: Selection) -> Selection:
    """The limit goes with the kernel's options, so that a change of it needs no new plan."""
    if max_memory is None:
        return selection
    return selection._replace(options={**selection.options, "max_memory": max_memory})


@dataclass(frozen=True)
class LinearHead:
    """See `Head`."""

    of_logits: Declaration
    layers: Mapping[str, Layer]

    def line_up(self, given: Views) -> tuple[Views, Views]:
        require_real(given)
        logits = {name: layer.logits(name, given) for name, layer in self.layers.items()}
        own: dict[str, Any] = {}
        for layer in self.layers.values():
            own |= layer.lined_up(given, logits["input"])
        return {n: view for n, view in given.items() if n not in own} | logits, own

    def run(self, call: Call, caller: Caller) -> dict[str, Array]:
        views = caller.views_of({**call.arrays, **call.outs}, call.outs)
        outs = {name: views.pop(name) for name in call.outs}
        whole = aligned_call(views, call.query, outs)
        for name in outs.keys() - whole.results.keys():
            raise ValueError(f"out has an array for {name}, expected None, since that is absent")
        checks = self._checks(call, whole, caller)
        if call.query.results == ("denominator",):
            return run(checks[0], caller)
        # Infinities and NaN pass through the products silently, as through the kernels.
        with caller.on_device(), np.errstate(all="ignore"):
            results = {new.name: caller.allocate(new)[0] for new in whole.places.allocations}
            results |= call.outs
            # The first word is for the checks to report in, and each other for an example's count.
            words, report = caller.zeros(1 + prod(whole.aligned.batch))
            found = run(checks[0], caller, report=report)
            examples = [*self._examples(call._replace(outs=results), whole, found, caller)]
            for check in checks[1:]:  # These come last, since rows beyond all memory have raised.
                run(check, caller, report=report)
            may_wait = not caller.library.is_on_gpu or (call.check and caller.may_wait())
            counts = (
                _counts(examples, words, checks, caller) if may_wait else [None] * len(examples)
            )
            for rows, count in zip(examples, counts, strict=True):
                run_in_chunks(rows, count, self.layers, caller)
        return results

    def _checks(self, call: Call, whole: AlignedCall, caller: Caller) -> list[Call]:
        """Return calls of the row operator that check all values. A loss's first is its mean's.

        They read no logits, for which they have stand-ins that take no memory.
        """
        aligned, declared = whole.aligned, self.of_logits
        blank = stand_in(aligned.batch + aligned.shape, aligned.dtype, caller.library)
        own = {name for layer in self.layers.values() for name in layer}
        arrays = {name: array for name, array in call.arrays.items() if name not in own}
        arrays |= dict.fromkeys(self.layers, blank)
        batching = call.query.batching.leading(self.layers)
        query = call.query._replace(declaration=declared, batching=batching, results=())
        checks = []
        if declared.is_loss:  # Finding a denominator checks the weights and any class ids.
            checks.append((query._replace(results=("denominator",)), arrays))
        if not (declared.is_loss and aligned.ids):
            read = {n: a for n, a in arrays.items() if n in (*declared.arrays, "sample_weight")}
            checks.append((query._replace(reduction="none", reduce_axes=None), read))
        return [call._replace(query=query, arrays=arrays, outs={}) for query, arrays in checks]

    def _examples(
        self, call: Call, whole: AlignedCall, found: Mapping[str, Array], caller: Caller
    ) -> Iterator[Rows]:
        """Under vmap each example may have a weight of its own, so they are taken in turn."""
        query, unbatched = call.query, call.query._replace(batching=Batching())
        for index in product(*map(range, whole.aligned.batch)):
            arrays = query.batching.example(call.arrays, index)
            if query.reduction == "mean" and "denominator" not in arrays:
                arrays["denominator"] = found["denominator"][*index, ...]
            outs = {name: out[*index, ...] for name, out in call.outs.items()}
            yield Rows(
                call._replace(query=unbatched, arrays=arrays, outs=outs), self.layers, caller
            )


def _counts(examples: list[Rows], words: Array, checks: list[Call], caller: Caller) -> list[Any]:
    """Return how many rows each example needs. The same wait tells whether a value was bad."""
    for i, rows in enumerate(examples, 1):
        words[i, ...] = rows.is_needed.sum()
    is_bad, *counts = map(int, words.tolist())
    if is_bad:
        for check in checks:
            run(check, caller)  # This time it raises, and names the value.
    return counts
