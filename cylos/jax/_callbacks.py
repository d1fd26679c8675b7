# mypy: allow-untyped-calls, no-warn-return-any
"""Running a loss's methods on XLA's own buffers."""

import logging
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from cylos._core.arrays.dtypes import computing_dtype
from cylos._core.operator import Differentiable, over_leading_axes
from cylos.cpu._compiled import runtime
from cylos.jax._sharding import is_in_shard_map, sharded_like, varying_like

Arrays = dict[str, jax.Array]  # the arguments that are traced, by name
Buffer = np.ndarray[Any, Any]
Buffers = dict[str, Buffer]

_HUGE_BYTES = 4 << 20


class Result(NamedTuple):
    name: str
    type: jax.ShapeDtypeStruct
    axes: tuple[int, ...]  # those of the first array's that it has


class Static(NamedTuple):
    """All of a call that is known when it is traced."""

    loss: Differentiable[...]
    options: tuple[tuple[str, Any], ...]
    results: tuple[Result, ...]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def run(static: Static, method: str, wrt: tuple[str, ...], arrays: Arrays) -> tuple[Arrays, Arrays]:
    """Return the declared results, which `grad` lacks, and the gradients, each by name."""
    results = () if method == "grad" else static.results
    # Gradients that come with the value are yet to be scaled, and so are not rounded to a half.
    dtypes = {n: computing_dtype(arrays[n].dtype) if results else arrays[n].dtype for n in wrt}
    grads = {name: jax.ShapeDtypeStruct(arrays[name].shape, dtypes[name]) for name in wrt}
    first, types = static.loss._declaration.first, {each.name: each.type for each in results}
    function = _Callback(static, method, arrays[first].ndim, is_in_shard_map())
    callback = buffer_callback(function, (types, grads), vmap_method="expand_dims")
    found, by_name = jax.lax.platform_dependent(arrays, cpu=callback)
    found = {name: sharded_like(found[name], arrays, first, axes) for name, _, axes in results}
    by_name = {n: sharded_like(grad, arrays, n, range(grad.ndim)) for n, grad in by_name.items()}
    return varying_like((found, by_name), arrays)


@run.defjvp
def _refuse(static: Static, *_: Any) -> NoReturn:
    raise NotImplementedError(f"cylos.jax has no second derivatives of {static.loss.__name__}")


def as_bits(option: float) -> Buffer:
    """Return a number as an operand that keeps all its digits, even where JAX has no float64."""
    return np.array([option], np.float64).view(np.uint32)


@dataclass(frozen=True)
class _Callback:
    static: Static
    method: str
    ndim: int  # of the first array. Any axes before those are vmap's.
    is_of_a_shard: bool

    def __call__(self, context: Any, results: Any, buffers: dict[str, Any]) -> None:
        try:
            self._fill(results, buffers)
        except Exception as error:
            # If the other shards wait for this one in a collective, XLA ends the process without
            # ever showing the error.
            if self.is_of_a_shard:
                name = self.static.loss.__name__
                logging.getLogger("cylos.jax").error("%s failed on a shard: %s", name, error)
            raise

    def _fill(self, results: Any, buffers: dict[str, Any]) -> None:
        values, grads = jax.tree.map(np.asarray, results)
        for grad in grads.values():
            if grad.nbytes >= _HUGE_BYTES:
                runtime.prefer_huge_pages(grad.ctypes.data, grad.nbytes)
        loss, given = self.static.loss, {name: np.asarray(b) for name, b in buffers.items()}
        batch_dims = given[loss._declaration.first].ndim - self.ndim
        numbers = {name: given.pop(name) for name in given.keys() - loss._array_names}
        for name, number in numbers.items():
            if number.ndim > batch_dims:  # it comes from as_bits, since a traced one is a scalar
                numbers[name] = number.view(np.float64)[..., 0]
        if not batch_dims:
            self._call(loss, given, numbers, values, grads)
            return
        batch = next(iter((values | grads).values())).shape[:batch_dims]
        given = {n: np.broadcast_to(a, batch + a.shape[batch_dims:]) for n, a in given.items()}
        if all(number.size == 1 for number in numbers.values()):
            self._call(
                over_leading_axes(loss, (*given,), batch_dims), given, numbers, values, grads
            )
            return
        # cylos.vmap takes no batch of options, and JAX's own loop refuses a sharded batch.
        numbers = {name: np.broadcast_to(number, batch) for name, number in numbers.items()}
        for index in np.ndindex(batch):
            example = itemgetter((*index, ...))
            self._call(loss, *jax.tree.map(example, (given, numbers, values, grads)))

    def _call(
        self,
        loss: Differentiable[...],
        given: Buffers,
        numbers: Buffers,
        values: Buffers,
        grads: Buffers,
    ) -> None:
        keywords: dict[str, Any] = dict(self.static.options)
        keywords |= {name: float(number.item()) for name, number in numbers.items()}
        declaration = loss._declaration
        # A reduced loss is a float64 and a class id an int64. JAX may lack both, so those are cast.
        is_reduced = declaration.is_loss and keywords.get("reduction") != "none"
        outs = {n: a for n, a in values.items() if not is_reduced and a.dtype.kind == "f"}
        if grads:
            keywords |= {"wrt": (*grads,), "out": (*grads.values(),)}
            outs = {}
        elif outs:
            in_order = (*map(outs.get, declaration.results),)
            keywords["out"] = in_order if declaration.returns else in_order[0]
        found = getattr(loss, self.method)(**given, **keywords)
        results = found if isinstance(found, tuple) else (found,)
        for name, result in zip(declaration.results, results, strict=False):
            if name in values and name not in outs:
                _store(values[name], result)


@np.errstate(over="ignore")
def _store(buffer: Buffer, result: Any) -> None:
    buffer[...] = result
