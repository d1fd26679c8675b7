"""The operators' reverse-mode rule."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from cylos._core.operator import Differentiable
from cylos.jax._callbacks import Arrays, Static, run
from cylos.jax._sharding import varying_like, without_reduced

# First, each argument's gradient, or else a bool array: with an axis if the gradient is still to be
# found, and with none if it is not wanted. Then the arrays to find gradients from, or to
# take their half types from.
# The structure must not depend on which arguments are differentiated. Up to 0.10 at least, JAX
# keeps one structure for each traced call, and would hand one argument's gradient to another.
_Residuals = tuple[Arrays, Arrays]


def evaluate(static: Static, arrays: Arrays) -> Arrays:
    # Both steps are outside the rule, so that JAX itself sums the gradients over the devices.
    arrays = jax.tree.map(without_reduced, arrays)
    return _values(static, varying_like(arrays, arrays))  # type: ignore[no-any-return]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _values(static: Static, arrays: Arrays) -> Any:
    return run(static, "__call__", (), arrays)[0]


def _forward(static: Static, primals: dict[str, Any]) -> tuple[Arrays, _Residuals]:
    arrays = {name: primal.value for name, primal in primals.items()}
    floats = [name for name, array in arrays.items() if jnp.issubdtype(array.dtype, jnp.floating)]
    wrt = tuple(name for name in floats if primals[name].perturbed)
    # A scalar's gradients come with it, and XLA drops their scaling by a constant 1. Those of a
    # half type have to wait in float32, which is worth it only to spare a layer's product.
    differentiable = set(floats).intersection(static.loss._declaration.differentiable)
    is_scalar = static.loss._declaration.is_loss and static.results[0].type.shape == ()
    wide = {name for name in differentiable if is_scalar and arrays[name].itemsize >= 4}
    early = differentiable if is_scalar and static.loss._declaration.head else wide
    if wrt and early.issuperset(wrt):
        values, grads = run(static, "value_and_grad", wrt, arrays)
    else:
        values, grads = run(static, "__call__", (), arrays)
    marks = {name: jnp.zeros((1,) if name in wrt else (), bool) for name in arrays}
    return values, (marks | grads, {} if wide == differentiable else arrays)


def _backward(static: Static, residuals: _Residuals, of_results: Any) -> tuple[dict[str, Any]]:
    found, arrays = residuals
    incoming = {
        keyword: of_results[name]
        for name, keyword in static.loss._declaration.incoming.items()
        if not isinstance(of_results[name], SymbolicZero)
    }
    if not incoming:
        return (dict.fromkeys(found),)
    missing = tuple(name for name, mark in found.items() if mark.dtype == bool and mark.ndim)
    # This check is not in _forward, since JAX fails obscurely at the next attempt if that raises.
    for name in missing:
        _require_differentiable(static.loss, name)
    if missing:
        _, grads = run(static, "grad", missing, arrays | incoming)
    else:
        factor = incoming["grad_output"]
        grads = {n: _scaled(factor, grad) for n, grad in found.items() if grad.dtype != bool}
        grads |= {n: grad.astype(arrays[n].dtype) for n, grad in grads.items() if n in arrays}
    return (dict.fromkeys(found) | grads,)


def _require_differentiable(loss: Differentiable[...], name: str) -> None:
    if name not in loss._array_names:
        raise TypeError(
            f"{name} is differentiated, but cylos.jax.{loss.__name__} has no gradient by an "
            "option: scale the input by it, or make it an array argument of a custom loss. "
            f"To hold it constant, pass jax.lax.stop_gradient({name})"
        )
    if name not in loss._declaration.differentiable:
        raise NotImplementedError(
            f"cylos.jax.{loss.__name__} has no gradient by {name}: "
            f"pass jax.lax.stop_gradient({name})"
        )


def _scaled(factor: jax.Array, grad: jax.Array) -> jax.Array:
    """As in the kernels, a zero factor cancels even an infinity or a NaN."""
    # The finite elements stay in the product, so that its derivative by the factor is right at 0.
    return factor.astype(grad.dtype) * jnp.where((factor == 0) & ~jnp.isfinite(grad), 0, grad)


_values.defvjp(_forward, _backward, symbolic_zeros=True)
