"""The loop over chunks of rows. The row operator turns each one's logits into their gradient."""

from collections.abc import Mapping

import numpy as np

from cylos._core.arrays.conversion import Array
from cylos._core.calls.callers import Caller
from cylos._core.calls.prepared import Call, run
from cylos._core.declarations.kernel import grad_of
from cylos._core.library import Library
from cylos._ops.head.chunks import Chunks
from cylos._ops.head.layers import Layer
from cylos._ops.head.passes import Passes
from cylos._ops.head.rows import Rows


def run_in_chunks(
    rows: Rows, count: int | None, layers: Mapping[str, Layer], caller: Caller
) -> None:
    """Fill the call's outs. Its values have been checked, and `count` is as `Chunks` takes it."""
    xp, call, aligned = caller.library, rows.call, rows.whole.aligned
    query, of_logits = call.query, aligned.declaration
    weights = [call.arrays[layer.weight] for layer in layers.values()]
    chunks = Chunks(xp, weights, aligned.dtype.itemsize, rows.is_needed, count)
    passes = {name: Passes(xp, layer, rows, chunks) for name, layer in layers.items()}
    learning = [name for name, each in passes.items() if each.learns]

    # A scalar loss adds up chunk by chunk. Of any other result, each row's part is kept.
    is_scalar = query.reduction != "none" and query.reduce_axes is None
    by_row = {name: call.outs[name][None] for name in rows.values}
    if total := query.total:
        by_row[total] = xp.empty(() if is_scalar else rows.is_needed.shape, float)
    for name, array in by_row.items():
        xp.fill(array, of_logits.results[name].of_masked)

    of_chunk = query._replace(
        declaration=of_logits,
        results=(*rows.values, *map(grad_of, learning)),
        reduce_axes=None if query.reduce_axes is None else (),
    )
    for chunk in chunks if of_chunk.results else ():
        own = rows.shared | {name: xp.gather(array, chunk) for name, array in rows.varying.items()}
        own |= {name: each.forward(chunk) for name, each in passes.items()}
        outs = {grad_of(name): own[name] for name in learning}
        found = run(Call(of_chunk, own, call.options, outs, check=False), caller, bool(outs))
        for name in learning:
            passes[name].backward(own[name])
        for name, array in by_row.items():
            if is_scalar:
                xp.add(array, found[name], out=array)
            else:
                array[chunk] = found[name]

    for name in learning:
        passes[name].finish()
    if total:
        call.outs[total][...] = by_row[total] if is_scalar else _summed(xp, by_row[total], rows)


def _summed(xp: Library, by_row: Array, rows: Rows) -> Array:
    """As in the kernels, a mean over rows that were all left out is NaN."""
    total = xp.sum(by_row, (0, *(axis + 1 for axis in rows.whole.reduced)))
    if (denominator := rows.call.arrays.get("denominator")) is None:
        return total
    return xp.where(xp.astype(xp.asarray(denominator), bool), total, np.nan)
