# mypy: allow-untyped-calls, no-warn-return-any
"""Arrays on several devices. JAX cannot tell by itself how a callback's results lie on them."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


def is_in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying_like(tree: Tree, others: Any) -> Tree:
    """Under `shard_map`, mark arrays as varying along each mesh axis that any of the others does.

    Differentiating the mark is what sums a shared array's gradient over the shards.
    """
    if not is_in_shard_map():
        return tree
    # JAX marks the operands of a product by itself, and XLA drops a factor of 1. The names for
    # reading and setting the mark differ between JAX's releases.
    one: Any = prod(jax.lax.full_like(other, 1, "int32", ()) for other in jax.tree.leaves(others))
    return jax.tree.map(lambda array: array * one.astype(array.dtype), tree)


def without_reduced(array: jax.Array) -> jax.Array:
    """Drop the mark by which an array asks for its gradient as each device's partial sum."""
    sharding = jax.typeof(array).sharding
    if not sharding.spec.reduced:
        return array
    spec = sharding.spec.update(reduced=frozenset())
    return jax.sharding.reshard(array, NamedSharding(sharding.mesh, spec))


def sharded_like(
    result: jax.Array, arrays: Mapping[str, jax.Array], name: str, axes: Iterable[int]
) -> jax.Array:
    """On a mesh with explicit axes, shard a result as these axes of the named array are."""
    # A plain array is on no mesh, even beside others that are.
    for mesh in (jax.typeof(array).sharding.mesh for array in arrays.values()):
        if mesh.explicit_axes:
            spec = PartitionSpec(*(jax.typeof(arrays[name]).sharding.spec[axis] for axis in axes))
            return jax.sharding.reshard(result, NamedSharding(mesh, spec))
    return result
