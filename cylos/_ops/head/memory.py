"""How many rows of logits a call may hold at once."""

from collections.abc import Collection

from cylos._core.library import Library
from cylos._ops.head.passes import Passes
from cylos._ops.head.rows import Rows

_DEFAULT_BYTES = 1 << 30  # for each layer, unless its weight's float32 gradient is larger
# Each chunk reads the whole weight and rewrites its gradient, so a GPU is fastest with the tallest.
# A CPU spends so much longer on the arithmetic that more rows than this gain it nothing.
_ROWS_ON_A_CPU = 768
_SMALL_BYTES = 4 << 20  # A smaller chunk would spend much of its time in Python.


def most_rows(xp: Library, rows: Rows, layers: Collection[Passes]) -> int:
    row_bytes = sum(layer.products.bytes_of_a_row(layer.learns) for layer in layers)
    row_bytes += rows.bytes_of_probabilities
    if (max_memory := rows.call.options.get("max_memory")) is not None:
        if max_memory < row_bytes:
            raise ValueError(
                f"max_memory is {max_memory:.0f}, expected at least {row_bytes}: "
                "the bytes for one row of logits and its gradient"
            )
    else:
        max_memory = sum(max(_DEFAULT_BYTES, 4 * layer.weight_grad_size) for layer in layers)
    most = max(int(max_memory // row_bytes), 1)
    return most if xp.is_on_gpu else min(most, max(_ROWS_ON_A_CPU, _SMALL_BYTES // row_bytes))
