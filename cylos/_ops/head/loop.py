"""The loop over chunks of rows. The row operator turns each one's logits into their gradient."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from cylos._core.arrays.conversion import Array
from cylos._core.calls.callers import Caller
from cylos._core.calls.prepared import Call, run
from cylos._core.declarations.arguments import Argument, Extent
from cylos._core.declarations.kernel import grad_of
from cylos._core.declarations.operator import Axes, Declaration, Output
from cylos._core.library import Library
from cylos._ops.head.chunks import chunks_of
from cylos._ops.head.layers import LAYER, TEACHER, Layer
from cylos._ops.head.memory import most_rows
from cylos._ops.head.passes import Passes
from cylos._ops.head.rows import Rows


@cache
def _between_products(of_logits: Declaration) -> Declaration:
    """Return the row operator with what only a head asks of its kernel.

    It adds the biases, and writes the gradient in the type in which that will be multiplied.
    A mean's gradient would underflow float16. So if `grad_unit` is wanted, the kernel divides each
    row's by a power of 2 that suits it, and returns those. Only a GPU's can, as only it needs to.
    """
    bias = Argument(Extent.PER_CLASS, differentiable=False)
    return replace(
        of_logits,
        arrays={**of_logits.arrays, LAYER.bias: bias, TEACHER.bias: bias},
        results={**of_logits.results, "grad_unit": Output(Axes.SAMPLES)},
        may_narrow=True,
    )


def run_in_chunks(
    rows: Rows, count: int | None, layers: Mapping[str, Layer], caller: Caller
) -> None:
    """Fill the call's outs. Its values have been checked, and `count` is as in `chunks_of`."""
    xp, call = caller.library, rows.call
    query, of_logits = call.query, rows.whole.aligned.declaration
    passes = {name: Passes(xp, layer, rows) for name, layer in layers.items()}
    learning = {name: each for name, each in passes.items() if each.learns}
    chunks = chunks_of(xp, rows.is_needed, count, most_rows(xp, rows, passes.values()))
    shared = rows.shared | {n: b for each in passes.values() for n, b in each.biases.items()}
    needs_units = any(each.products.dtype == np.float16 for each in learning.values())

    # A scalar loss adds up chunk by chunk. Of any other result, each row's part is kept.
    is_scalar = query.reduction != "none" and query.reduce_axes is None
    by_row = {name: call.outs[name][None] for name in rows.values}
    if total := query.total:
        by_row[total] = xp.empty(() if is_scalar else rows.is_needed.shape, float)
    for name, array in by_row.items():
        xp.fill(array, of_logits.results[name].of_masked)

    of_chunk = query._replace(
        declaration=_between_products(of_logits),
        results=(*rows.values, *map(grad_of, learning), *["grad_unit"] * needs_units),
        reduce_axes=None if query.reduce_axes is None else (),
    )
    for chunk in chunks if of_chunk.results else ():
        own = shared | {name: xp.gather(array, chunk) for name, array in rows.varying.items()}
        own |= {name: each.forward(chunk) for name, each in passes.items()}
        outs = {grad_of(n): each.products.room_for_gradient(own[n]) for n, each in learning.items()}
        found = run(Call(of_chunk, own, call.options, outs, check=False), caller, bool(outs))
        for name, each in learning.items():
            each.backward(outs[grad_of(name)], found.get("grad_unit"))
        for name, array in by_row.items():
            if is_scalar:
                xp.add(array, found[name], out=array)
            else:
                array[chunk] = found[name]
        del own, found  # They hold a copy of any probabilities, which `max_memory` counts once.

    for each in learning.values():
        each.finish()
    if total:
        call.outs[total][...] = by_row[total] if is_scalar else _summed(xp, by_row[total], rows)


def _summed(xp: Library, by_row: Array, rows: Rows) -> Array:
    """As in the kernels, a mean over rows that were all left out is NaN."""
    total = xp.sum(by_row, (0, *(axis + 1 for axis in rows.whole.reduced)))
    if (denominator := rows.call.arrays.get("denominator")) is None:
        return total
    return xp.where(xp.astype(xp.asarray(denominator), bool), total, np.nan)
