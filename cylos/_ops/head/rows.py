"""What a call over a linear head has for each row of logits, and which rows it needs at all.

Every array that varies by row has a leading axis of length 1, so that even a single sample can be
indexed by a chunk.
"""

from collections.abc import Mapping
from functools import reduce

import numpy as np

from cylos._core.arrays import dtypes
from cylos._core.arrays.conversion import Array
from cylos._core.calls.callers import Caller
from cylos._core.calls.prepared import Call
from cylos._core.planning.aligned_call import aligned_call
from cylos._core.planning.alignment import label_as_read
from cylos._ops.head.layers import Layer


class Rows:
    """The row operator's side of one call without vmap.

    A chunk takes its own rows of the arguments in `varying`, and the whole of those in `shared`.
    `values` names the wanted results that are not gradients. `is_needed` has a bool for each row.
    """

    def __init__(self, call: Call, layers: Mapping[str, Layer], caller: Caller) -> None:
        self.call, self._xp, self.views = call, caller.library, caller.views_of(call.arrays, ())
        self.whole = aligned_call(self.views, call.query._replace(results=()))
        self.values = [name for name in self.whole.aligned.declaration.results if name in call.outs]
        own = {name for layer in layers.values() for name in layer}
        self.varying = self._varying()
        self.shared = {n: a for n, a in call.arrays.items() if n not in own | self.varying.keys()}
        self.is_needed = self._is_needed()

    def _varying(self) -> dict[str, Array]:
        """Return the arguments that vary by sample, each with all of the samples' axes."""
        xp, arrays, samples = self._xp, self.call.arrays, self.whole.aligned.shape[:-1]
        found = {"target": xp.asarray(arrays["target"])} if "target" in arrays else {}
        for name, view in self.whole.common.items():
            if arrays[name].ndim or name == "sample_weight":
                lengths = [
                    1 if axis is None else n for axis, n in zip(view.axes, samples, strict=False)
                ]
                found[name] = xp.broadcast_to(xp.asarray(arrays[name]).reshape(lengths), samples)
        return {name: array[None] for name, array in found.items()}

    def _is_needed(self) -> Array:
        """A masked row needs no logits, and nor does one whose gradient is known to be 0."""
        xp, query, arrays = self._xp, self.call.query, self.shared | self.varying
        conditions = [xp.full((1, *self.whole.aligned.shape[:-1]), True, bool)]
        if "sample_weight" in arrays:
            conditions.append(xp.astype(arrays["sample_weight"], bool))
        if ids := self.whole.aligned.ids:
            dtype = self.views[ids].dtype
            if (ignored := label_as_read(query.settings.ignore_index, dtype)) is not None:
                as_read = xp.astype(arrays[ids], np.int64 if dtypes.is_integer(dtype) else float)
                conditions.append(xp.not_equal(as_read, ignored))
        incoming = [arrays[name] for name in query.declaration.incoming.values() if name in arrays]
        if query.reduction == "none" and not self.values and any(grad.ndim for grad in incoming):
            nonzero = [xp.astype(xp.asarray(grad), bool) for grad in incoming]
            conditions.append(reduce(xp.logical_or, nonzero))
        return reduce(xp.logical_and, conditions)
