"""What a call over a linear head has for each row of logits, and which rows it needs at all.

Every array that varies by row has a leading axis of length 1, so that even a single sample can be
indexed by a chunk.
"""

from collections.abc import Mapping
from functools import cached_property, reduce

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
    So has `has_gradient`, which is false where the arguments alone show that the gradient is 0.
    """

    def __init__(self, call: Call, layers: Mapping[str, Layer], caller: Caller) -> None:
        self.call, self._xp, self.views = call, caller.library, caller.views_of(call.arrays, ())
        self.whole = aligned_call(self.views, call.query._replace(results=()))
        self.values = [name for name in self.whole.aligned.declaration.results if name in call.outs]
        own = {name for layer in layers.values() for name in layer}
        self.varying = self._varying()
        self.shared = {n: a for n, a in call.arrays.items() if n not in own | self.varying.keys()}
        self._is_unmasked = self._unmasked()
        # A masked row needs no logits, and nor does one that only a gradient of 0 would come of.
        incoming = call.query.declaration.incoming.values()
        skips_zeros = not self.values and any(name in self.varying for name in incoming)
        skips_zeros &= call.query.reduction == "none"
        self.is_needed = self.has_gradient if skips_zeros else self._is_unmasked

    @property
    def bytes_of_probabilities(self) -> int:
        """For each row of a chunk, which has a copy of such a target."""
        aligned = self.whole.aligned
        if aligned.ids or "target" not in self.varying:
            return 0
        return aligned.classes * self.views["target"].dtype.itemsize

    def _varying(self) -> dict[str, Array]:
        """Return the arguments that vary by sample, each with all of the samples' axes."""
        xp, arrays, samples = self._xp, self.call.arrays, self.whole.aligned.shape[:-1]
        found = {"target": xp.asarray(arrays["target"])} if "target" in arrays else {}
        for name, view in self.whole.common.items():
            if arrays[name].ndim or name == "sample_weight":
                lengths = [
                    1 if axis is None else n for axis, n in zip(view.axes, samples, strict=False)
                ]
                # A gradient for each id keeps that axis, even where it broadcasts along it.
                own = (self.whole.aligned.own_length(view) or (1,)) if view.own_dim else ()
                array = xp.asarray(arrays[name]).reshape((*lengths, *own))
                found[name] = xp.broadcast_to(array, (*samples, *own))
        return {name: array[None] for name, array in found.items()}

    def _unmasked(self) -> Array:
        xp, query, arrays = self._xp, self.call.query, self.varying
        conditions = [xp.full((1, *self.whole.aligned.shape[:-1]), True, bool)]
        if "sample_weight" in arrays:
            conditions.append(self._is_nonzero(arrays["sample_weight"]))
        if ids := self.whole.aligned.ids:
            dtype = self.views[ids].dtype
            if (ignored := label_as_read(query.settings.ignore_index, dtype)) is not None:
                as_read = xp.astype(arrays[ids], np.int64 if dtypes.is_integer(dtype) else float)
                conditions.append(self._is_nonzero(xp.not_equal(as_read, ignored)))
        return reduce(xp.logical_and, conditions)

    @cached_property
    def has_gradient(self) -> Array:
        xp, arrays, conditions = self._xp, self.shared | self.varying, [self._is_unmasked]
        for names in self.call.query.declaration.incoming.values(), ["denominator"]:
            if given := [self._is_nonzero(arrays[name]) for name in names if name in arrays]:
                conditions.append(reduce(xp.logical_or, given))
        return reduce(xp.logical_and, conditions)

    def _is_nonzero(self, array: Array) -> Array:
        """Whether each row's number is, or any in its list."""
        flags = self._xp.astype(self._xp.asarray(array), bool, copy=False)
        return self._xp.any(flags, -1) if flags.ndim > len(self.whole.aligned.shape) else flags
